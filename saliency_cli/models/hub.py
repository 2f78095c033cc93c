"""Files of a Hugging Face repository, or of a folder laid out like one."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from saliency_cli.errors import SaliencyError, UsageError, gist
from saliency_cli.inputs.classes import names_from_data
from saliency_cli.models.checkpoints import Checkpoint, read_checkpoint
from saliency_cli.models.preprocessing import from_timm_config

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def find_file(repo: str, names: Sequence[str]) -> Path | None:
    """The first of the names that the repository has. The cache comes first, so reruns need no network."""
    if (folder := Path(repo).expanduser()).is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    if repo.startswith((".", "/", "~")) or repo.count("/") > 1 or not repo:
        raise UsageError(f"There is no folder {repo!r}. hf: takes a model's folder, or ORG/NAME on the Hub.")
    try:
        for name in names:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repo, name), str):
                return Path(cached)
        for name in names:
            try:
                return Path(huggingface_hub.hf_hub_download(repo, name))
            except LocalEntryNotFoundError:  # the Hub was not reached
                raise
            except EntryNotFoundError:
                continue
    except Exception as error:
        raise SaliencyError(
            f"Cannot get {repo} from the Hugging Face Hub, and it is no folder here ({gist(error)}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error
    return None


def read_config(repo: str) -> dict[str, Any]:
    """Empty when there is none."""
    path = find_file(repo, ["config.json"])
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise SaliencyError(f"{path} is not a JSON object ({gist(error)}). Save the model again.") from error


def weights_file(repo: str) -> Path:
    if (path := find_file(repo, WEIGHTS)) is None:
        raise SaliencyError(f"{repo} has no {' or '.join(WEIGHTS)}. Give the checkpoint file to --weights.")
    return path


def read_hub_checkpoint(repo: str) -> Checkpoint:
    """A state dict, with the preprocessing and class names that were published beside it."""
    config = read_config(repo)
    checkpoint = read_checkpoint(weights_file(repo))
    checkpoint.name = f"hf:{repo}"
    if "architecture" in config:
        checkpoint.preprocessing = from_timm_config(config.get("pretrained_cfg", config))
    with suppress(UsageError):
        checkpoint.class_names = names_from_data(config.get("label_names") or config.get("id2label"))
    return checkpoint
