"""torchvision's classifiers by name."""

import math
import re
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torchvision import models

from saliency_cli.errors import SaliencyError, UsageError, gist, nearest, reported_as
from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.models.preprocessing import resized
from saliency_cli.models.sources import BuildOptions, SourceModel

PATIENCE_SECONDS = 8.0  # without a new byte


class NotDownloadable(SaliencyError):
    """Published weights are neither cached nor to be had."""


def names() -> list[str]:
    return models.list_models(module=models)


def build(name: str, request: BuildOptions) -> SourceModel:
    name = name.lower()
    if name not in names():
        raise UsageError(
            f"torchvision has no classifier {name!r}.{nearest(name, names())} "
            "See `saliency models`; other sources start with timm:, hf: or py:."
        )
    choices = models.get_model_weights(name)
    if request.published is None:
        return _bare(name, next(iter(choices)), request)
    wanted = "DEFAULT" if request.published == "auto" else request.published.rpartition(".")[2].upper()
    if wanted not in choices.__members__:
        raise UsageError(
            f"{request.published!r} is neither a file nor one of {name}'s weights: "
            f"{', '.join(choices.__members__)}."
        )
    weights = choices[wanted]
    path = _fetch(weights.url)
    with reported_as(f"{path} is damaged", "Delete it and run again."):
        module = models.get_model(name, weights=weights, progress=False)
    return SourceModel(
        module, _preprocessing(weights), list(weights.meta["categories"]), published=weights.name
    )


def _bare(name: str, oldest: Any, request: BuildOptions) -> SourceModel:
    """With the oldest weights' preprocessing, which is what most training scripts use."""
    how, checkpoint = _preprocessing(oldest), request.checkpoint
    tensors = dict(checkpoint.tensors()) if checkpoint else {}
    size = request.settings.input_size
    options: dict[str, Any] = {}
    notes = []
    if name.startswith("vit_"):  # its position embedding fixes the input's size
        tokens = next((t.shape[1] for key, t in tensors.items() if key.endswith("pos_embedding")), None)
        side = math.isqrt(tokens - 1) * int(name.rpartition("_")[2]) if tokens else (size or (224,))[0]
        how, options = resized(how, (side,)), {"image_size": side}
    elif name == "maxvit_t" and size:
        options = {"input_size": (size[0], size[-1])}
    elif name in ("googlenet", "inception_v3"):
        rescales = checkpoint is not None and checkpoint.preprocessing is None
        has_aux = any(re.search(r"AuxLogits\.|aux[12]\.", key) for key in tensors)
        options = {"aux_logits": has_aux, "transform_input": rescales, "init_weights": False}
        if rescales:
            notes.append("Assumed transform_input=True, as when fine-tuning torchvision's weights.")
    module = models.get_model(name, **options)
    return SourceModel(module, how, list(oldest.meta["categories"]), notes=notes)


def _preprocessing(weights: Any) -> Preprocessing:
    steps = weights.transforms()
    return Preprocessing(
        input_size=(steps.crop_size[0], steps.crop_size[-1]),
        resize=tuple(steps.resize_size),
        mean=tuple(steps.mean),
        std=tuple(steps.std),
        interpolation=steps.interpolation.value,
    )


def _fetch(url: str) -> Path:
    """Into torch's own cache. Its downloader has no timeout, so it runs in a thread that we can leave."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file():
        return path
    outcome: Future[None] = Future()

    def download() -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    received = _bytes_so_far(path)
    threading.Thread(target=download, daemon=True).start()
    while not wait([outcome], PATIENCE_SECONDS).done:
        before, received = received, _bytes_so_far(path)
        if received == before:
            break
    error = outcome.exception() if outcome.done() else TimeoutError("no answer")
    if error:
        raise NotDownloadable(
            f"Cannot download {url} ({gist(error)}). Put that file in {path.parent}, "
            "or give --weights a checkpoint file or hf:ORG/NAME."
        ) from error
    return path


def _bytes_so_far(path: Path) -> int:
    with suppress(OSError):  # the partial file has just been renamed
        return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*"))
    return -1
