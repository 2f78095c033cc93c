"""Reading a checkpoint file, however a training script saved it, without running anything in it."""

import hashlib
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from saliency_cli.errors import SaliencyError, UsageError, gist, reported_as
from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.inputs.classes import names_from_data

State = dict[str, Tensor]

INDEX_SUFFIX = ".index.json"
_USUAL_PLACES = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module")
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "id2label", "classes", "class_names")
_DEEPEST = 3


@dataclass
class Checkpoint:
    name: str  # for messages
    states: dict[str, State]  # each state dict in the file by where it lies, likeliest first
    sha256: str
    class_names: list[str] = field(default_factory=list)
    preprocessing: Preprocessing | None = None

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for state in self.states.values():
            yield from state.items()


def read_checkpoint(path: Path) -> Checkpoint:
    """One file, or the index of several shards."""
    if not (path.name.endswith(INDEX_SUFFIX) and path.is_file()):
        return _read_file(path)
    shards = [_read_file(path.with_name(name), is_shard=True) for name in shard_names(path)]
    sha256 = hashlib.sha256("".join(shard.sha256 for shard in shards).encode()).hexdigest()
    return Checkpoint(str(path), {"": dict(pair for shard in shards for pair in shard.tensors())}, sha256)


def shard_names(index: Path) -> list[str]:
    with reported_as(f"{index} is not an index of shards", "Save the model again."):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("it must name files beside it")
    return names


def _read_file(path: Path, is_shard: bool = False) -> Checkpoint:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. --weights takes a checkpoint file."
        ) from error
    if start.startswith(b"version https://git-lfs"):
        raise SaliencyError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    try:
        data = safetensors.torch.load_file(path) if start[8:9] == b"{" else _unpickle(path)
    except SaliencyError:
        raise
    except Exception as error:
        refused = isinstance(error, pickle.UnpicklingError) and start.startswith((b"PK", b"\x80"))
        if refused:
            raise SaliencyError(
                f"{_needs_converting(path, 'holds objects that cannot be read without running code')}\n"
                "If it turns out to be a dictionary, save only its entry with the weights."
            ) from error
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({gist(error)})"
        raise SaliencyError(
            f"{path} is damaged, or is not a PyTorch or safetensors checkpoint{reason}. Copy it again."
        ) from error
    if is_shard:  # it may hold nothing but biases
        return Checkpoint(str(path), {"": data}, sha256)
    states = dict(sorted(_states(data), key=lambda found: _rank(found[0])))
    if not states:
        if _is_module(data):
            raise _needs_converting(path, "is a whole pickled model, and loading it could run any code")
        for key, value in data.items() if isinstance(data, Mapping) else ():
            if _is_module(value):
                raise _needs_converting(path, "holds a whole pickled model", f"[{key!r}]")
        raise SaliencyError(f"{path} holds no state dict. Save one: torch.save(model.state_dict(), FILE)")
    return Checkpoint(str(path), states, sha256, _class_names(data))


def _unpickle(path: Path) -> Any:
    foreign: list[str] = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise SaliencyError(
                    f"{path} is a TorchScript program. If you trust it, convert it:\n"
                    f"  model = torch.jit.load({str(path)!r}, map_location='cpu')\n"
                    "  torch.save(model.state_dict(), 'weights.pt')"
                )
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins = [(_StandInDict if name.lower().endswith("dict") else _StandIn, name) for name in foreign]
    with (
        torch.serialization.safe_globals([*stand_ins]),
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,  # given a path, torch would choose the format by its suffix
    ):
        return torch.load(file, map_location="cpu", weights_only=True)


class _StandIn:
    """Takes the place of a hyperparameter's class (Namespace, Path, NumPy), which is never imported."""

    def __new__(cls, *args: Any) -> Any:
        # A plain object is made without arguments, and the unpickler can fill an OrderedDict like one.
        return super().__new__(cls) if args else OrderedDict()

    def __setstate__(self, state: Any) -> None:
        """Dropped: only tensors and class names are wanted."""


class _StandInDict:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def _is_module(value: Any) -> bool:
    return hasattr(value, "_modules")


def _needs_converting(path: Path, why: str, place: str = "") -> SaliencyError:
    return SaliencyError(
        f"{path} {why}. If you trust it, convert it:\n"
        f"  model = torch.load({str(path)!r}, map_location='cpu', weights_only=False){place}\n"
        "  torch.save(model.state_dict(), 'weights.pt')"
    )


def _states(data: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    if isinstance(data, list | tuple) and not place:
        data = dict(enumerate(data))
    if not isinstance(data, Mapping) or len(place) > _DEEPEST:
        return
    state = {key: value for key, value in data.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if any(tensor.ndim > 1 for tensor in state.values()) and "exp_avg" not in state:
        yield "/".join(place), state
    for key, value in data.items():
        if not str(key).startswith("optim"):
            yield from _states(value, (*place, str(key)))


def _rank(place: str) -> int:
    return next((rank for rank, usual in enumerate(_USUAL_PLACES) if place == usual), len(_USUAL_PLACES))


def _class_names(data: Any) -> list[str]:
    if not isinstance(data, Mapping):
        return []
    for key in _CLASS_KEYS:
        with suppress(UsageError):
            if names := names_from_data(data.get(key)):
                return names
    return _class_names(data.get("hyper_parameters"))
