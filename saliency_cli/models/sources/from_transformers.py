"""Hugging Face vision models, from the Hub or a folder. Code that comes with a model is never run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from saliency_cli.errors import SaliencyError, UsageError, first_few, import_extra, warn
from saliency_cli.imaging.geometry import Preprocessing, model_input, place
from saliency_cli.models import hub
from saliency_cli.models.preprocessing import IMAGENET, resized, whole_photo
from saliency_cli.models.sources import BuildOptions, SourceModel, from_timm, prompted

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CONVNEXT_WARPS_FROM = 384  # pixels
_MOST_MEAN_DIFFERENCE = 2 / 255
_CLASSIFIER, _WITH_TEXT = "AutoModelForImageClassification", "AutoModelForZeroShotImageClassification"
_TASKS = {  # by the class that loads such a model
    _CLASSIFIER: "auto",
    "AutoModelForObjectDetection": "detect",
    "AutoModelForSemanticSegmentation": "segment",
    _WITH_TEXT: "classify",
    "AutoModel": "embed",
}


def build(name: str, request: BuildOptions) -> SourceModel:
    repo = str(Path(name).expanduser()) if name.startswith("~") else name
    saved = hub.read_config(repo)
    if not saved:
        raise SaliencyError(f"{repo} has no config.json. Give the folder that save_pretrained wrote.")
    if "architecture" in saved and "model_type" not in saved:
        return from_timm.build_from_repo(repo, request)
    if request.settings.model_arg:
        raise UsageError("A transformers model takes no --model-arg. Edit the config.json in its folder.")
    transformers = import_extra("transformers", "hf")
    with _quiet(transformers):
        if saved.get("model_type") not in transformers.CONFIG_MAPPING:
            raise SaliencyError(
                f"transformers does not know {repo}'s architecture, and a model's own code is never run. "
                "Upgrade transformers, or load it yourself in a factory: `--model py:FILE.py:FACTORY`"
            )
        config = _local_first(transformers.AutoConfig, repo)
        kind = _kind(transformers, repo, config, request)
        module = _module(getattr(transformers, kind), repo, config, request)
        has_processor = hub.find_file(repo, _PROCESSOR_FILES) is not None
        if has_processor:
            how = _preprocessing(_local_first(transformers.AutoImageProcessor, repo))
        else:
            how = resized(IMAGENET, tuple(np.atleast_1d(getattr(config, "image_size", 224)).tolist()))
    class_names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    problem = getattr(config, "problem_type", None)
    built = SourceModel(
        module,
        how,
        [] if all(re.fullmatch(r"LABEL_\d+", label) for label in class_names) else class_names,
        head="sigmoid" if problem == "multi_label_classification" else "auto",
        task="regress" if problem == "regression" else _TASKS[kind],
        preprocessing_is_a_guess=not has_processor,
        libraries=("transformers",),
    )
    if kind == _WITH_TEXT and request.wants_embedding:
        built.finish = lambda whole, _: (prompted.ImageTower(whole), [])
    elif kind == _WITH_TEXT:
        prompts = built.prompts = prompted.prompts_for(module, request.settings.prompt, request.class_names)
        with _quiet(transformers):
            tokenizer = _local_first(transformers.AutoTokenizer, repo)
        built.head = prompted.head_of(module)
        note = f"Each class is a text, such as {prompts[0]!r}; --prompt sets another."
        built.finish = lambda whole, shape: (prompted.prompted(whole, tokenizer, prompts, shape), [note])
    return built


def _kind(transformers: Any, repo: str, config: Any, request: BuildOptions) -> str:
    """What the model was saved as. One that was saved bare, or without a word, is taken as it is wanted."""
    fitting = {kind: getattr(transformers, kind)._model_mapping.get(type(config), None) for kind in _TASKS}
    saved_as = set(config.architectures or ())
    kinds = {
        kind: {it.__name__ for it in np.atleast_1d(classes)} for kind, classes in fitting.items() if classes
    }
    for kind, classes in kinds.items():
        if classes & saved_as and (kind != "AutoModel" or request.wants_embedding):
            return kind
    wanted = "embed" if request.wants_embedding else request.settings.task
    preferred = [_WITH_TEXT, *(kind for kind in kinds if _TASKS[kind] == wanted), *list(_TASKS)[:-1]]
    if chosen := next((kind for kind in preferred if kind in kinds), None):
        return chosen
    raise UsageError(
        f"{repo} is a {config.model_type} model, not an image classifier, detector or semantic segmenter. "
        "If it embeds images, give one to compare with as --reference."
    )


def _module(auto: Any, repo: str, config: Any, request: BuildOptions) -> torch.nn.Module:
    if request.published is None:
        return auto.from_config(config, trust_remote_code=False, dtype=torch.float32)
    module, report = _local_first(auto, repo, output_loading_info=True, dtype=torch.float32)
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{repo} has no trained head: {first_few(missing)} would be random. "
            "Choose a model that was fine-tuned, or explain the likeness to an image with --reference."
        )
    return module


def _local_first(auto: Any, repo: str, **options: Any) -> Any:
    repo, options["revision"] = hub.split_revision(repo)
    with suppress(OSError):
        return auto.from_pretrained(repo, local_files_only=True, trust_remote_code=False, **options)
    return auto.from_pretrained(repo, trust_remote_code=False, **options)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Its load reports and progress bars would break into ours."""
    logs = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def _preprocessing(processor: Any) -> Preprocessing:
    """Processors are many and differ, so this one is measured, and the result is checked against it."""

    def processed(photo: Image.Image) -> np.ndarray:
        return processor(photo, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()

    black, white = (processed(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white"))
    height, width, _ = black.shape
    std = 1 / (white - black)[height // 2, width // 2]
    mean = 0 - black[height // 2, width // 2] * std
    options = processor.to_dict()
    how = Preprocessing(
        input_size=(height, width),
        resize=_resize(options) or (height, width),
        mean=tuple(mean.round(6).tolist()),
        std=tuple(float(f"{value:.6g}") for value in std),
        interpolation=Image.Resampling(options.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        crop_rounds_down=True,
        bgr=bool(options.get("do_flip_channel_order")),
    )
    if longest := _longest(options):
        how = whole_photo(how, how.resize[0], longest)
    ramps = np.stack(np.meshgrid(np.arange(500), np.arange(375)), -1) @ [[0.05, 0, 0.02], [0, 0.05, 0.03]]
    photo = Image.fromarray((127.5 + 127.5 * np.sin(ramps)).astype(np.uint8))
    ours, theirs = model_input(photo, place(photo.size, how), how) / 255, processed(photo)
    if ours.shape != theirs.shape or np.abs(theirs * std + mean - ours).mean() > _MOST_MEAN_DIFFERENCE:
        warn(
            f"The model's image processor does something other than: {how}. Predictions may differ from "
            "transformers'. --resize, --input-size and --fit adjust it."
        )
    return how


def _longest(options: dict[str, Any]) -> int | None:
    """Of the longer side, if the processor keeps a photo's proportions."""
    size = dict(options.get("size") or {})
    return (
        size.get("longest_edge") if size.get("shortest_edge") and not options.get("do_center_crop") else None
    )


def _resize(options: dict[str, Any]) -> tuple[int, ...] | None:
    """None stands for straight to the input's size."""
    size = dict(options.get("size") or {})
    if size.get("height"):
        return size["height"], size["width"]
    side, share = size.get("shortest_edge"), options.get("crop_pct")
    if not side or (share and side >= _CONVNEXT_WARPS_FROM):
        return None
    if options.get("image_processor_type", "").startswith("Levit"):
        share = 224 / 256  # written into its code
    return (int(side / (share or 1)),)
