"""From --model and --weights to a module with its preprocessing and class names."""

import fnmatch
import hashlib
import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from saliency_cli.errors import SaliencyError, UsageError, counted, reported_as, warn
from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.inputs.classes import classes_for_model
from saliency_cli.models import fitting, hub, preprocessing
from saliency_cli.models.checkpoints import Checkpoint, read_checkpoint
from saliency_cli.models.outputs import find_readout
from saliency_cli.models.sources import (
    BuildOptions,
    SourceModel,
    from_python,
    from_timm,
    from_torchvision,
    from_transformers,
)
from saliency_cli.models.survey import has_zero_weight
from saliency_cli.settings import Settings
from saliency_cli.store.card import Weights

_SOURCES = {
    "torchvision": from_torchvision.build,
    "timm": from_timm.build,
    "hf": from_transformers.build,
    "py": from_python.build,
}
FALLBACKS = {"resnet18": "hf:timm/resnet18.a1_in1k", "resnet50": "hf:timm/resnet50.a1_in1k"}


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    preprocessing: Preprocessing
    class_names: list[str]  # empty if unknown
    head: Literal["auto", "softmax", "sigmoid"]
    weights: Weights
    notes: list[str]  # what was inferred or assumed
    libraries: dict[str, str]
    import_paths: list[str]  # what another process needs on sys.path to unpickle the module


def model_names(pattern: str | None = None) -> list[str]:
    """torchvision's classifiers; with a pattern (a part of the name, or a glob), timm's too."""
    names = from_torchvision.names()
    if not pattern:
        return names
    pattern = pattern.lower()
    if pattern.startswith("timm:") or importlib.util.find_spec("timm"):
        names += [f"timm:{name}" for name in from_timm.names()]
    glob = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
    return [name for name in names if fnmatch.filter([name, name.removeprefix("timm:")], glob)]


def load_model(settings: Settings, weights: str | None = None) -> LoadedModel:
    """`weights` overrides the settings', so that a resumed run keeps to the source that it began with."""
    weights = weights or settings.weights
    fallback = FALLBACKS.get(settings.model.lower().removeprefix("torchvision:"))
    fallback = fallback if settings.weights == "auto" else None
    try:
        return _load(settings, weights, is_fallback=weights == fallback)
    except from_torchvision.NotDownloadable as error:
        if weights != "auto" or fallback is None:
            raise
        try:
            loaded = _load(settings, fallback, is_fallback=True)
        except UsageError:
            raise
        except SaliencyError as second:
            raise SaliencyError(f"{error.message}\nThe fallback failed too. {second.message}") from second
        warn(
            f"torchvision's {settings.model} weights are not cached and cannot be downloaded, so other "
            f"weights are used: {fallback}. To choose them without this warning, add `--weights {fallback}`"
        )
        return loaded


def _load(settings: Settings, weights: str, is_fallback: bool) -> LoadedModel:
    source, name = _split(settings.model)
    weights, checkpoint = _find_checkpoint(weights, has_named_weights=source == "torchvision")
    given_names = classes_for_model(settings.classes, checkpoint.class_names if checkpoint else ())
    published = None if checkpoint or weights == "random" else weights
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(settings.seed)
        with reported_as(f"Cannot load {settings.model}", "-v shows where."):
            built = _SOURCES[source](name, BuildOptions(settings, published, checkpoint))
        if weights == "random":
            _draw_zero_heads(built.module)
            built.notes.append(f"The weights are random (seed {settings.seed}).")
        if checkpoint:
            _apply(checkpoint, built, source)
        built.module.eval()
        how = _preprocessing(built, settings)
        class_names = given_names or built.class_names
        if given_names or checkpoint or len(class_names) == 1:
            class_names = _checked_names(built, how, given_names, checkpoint)
    return LoadedModel(
        module=built.module,
        preprocessing=how,
        class_names=class_names,
        head=built.head if settings.head == "auto" else settings.head,
        weights=Weights(
            source=built.published if published else weights,
            fallback=is_fallback,
            digest=_digest(built.module),
            file_sha256=checkpoint.sha256 if checkpoint else None,
        ),
        notes=built.notes,
        libraries={
            each: importlib.metadata.version(each) for each in ("torch", "torchvision", *built.libraries)
        },
        import_paths=built.import_paths,
    )


def _split(model: str) -> tuple[str, str]:
    source, colon, name = model.partition(":")
    if colon and source in _SOURCES:
        return source, name
    if ".py:" in model or model.endswith(".py"):
        raise UsageError(f"For a model in your own code, write `--model py:{source}:{name or 'FACTORY'}`")
    if os.path.isfile(model) or Path(model).suffix in (".pt", ".pth", ".ckpt", ".safetensors"):
        raise UsageError(f"--model names the architecture. Try `--model resnet18` with `--weights {model}`")
    if "/" in model and not colon:
        raise UsageError(f"For a Hugging Face model or folder, write `--model hf:{model}`")
    return "torchvision", model


def _find_checkpoint(weights: str, has_named_weights: bool) -> tuple[str, Checkpoint | None]:
    if weights in ("auto", "random"):
        return weights, None
    if weights.startswith("hf:"):
        return weights, hub.read_hub_checkpoint(weights.removeprefix("hf:"))
    path = Path(os.path.abspath(os.path.expanduser(weights)))
    if has_named_weights and not (os.path.exists(path) or path.suffix.islower() or "/" in weights):
        return weights, None
    return str(path), read_checkpoint(path)


def _draw_zero_heads(model: nn.Module) -> None:
    """Some heads and residual branches start at zero, which would make every map blank."""
    for layer in fitting.weighted_layers(model).values():
        if has_zero_weight(layer):
            layer.reset_parameters()


def _apply(checkpoint: Checkpoint, built: SourceModel, source: str) -> None:
    remedy = {
        "py": "Make the factory build the architecture that was trained.",
        "hf": "For a folder from save_pretrained use `--model hf:FOLDER`; otherwise py:FILE.py:FACTORY.",
    }.get(
        source, "Check --model. If the architecture was changed, build it with `--model py:FILE.py:FACTORY`."
    )
    built.notes += fitting.load_into(built.module, checkpoint, remedy)
    built.preprocessing_is_a_guess = checkpoint.preprocessing is None
    if checkpoint.preprocessing:
        built.preprocessing = checkpoint.preprocessing
    elif fitting.has_cifar_stem(built.module):
        built.preprocessing = preprocessing.CIFAR


def _preprocessing(built: SourceModel, settings: Settings) -> Preprocessing:
    stem = fitting.first_convolution(built.module)
    grey = stem is not None and stem.in_channels == 1
    how = preprocessing.greyed(built.preprocessing) if grey else built.preprocessing
    how = preprocessing.with_settings(how, settings)
    if settings.resize and settings.fit != "crop":
        built.notes.append(f"--resize has no effect with --fit {settings.fit}.")
    if built.preprocessing_is_a_guess and not (settings.input_size and settings.mean and settings.std):
        built.notes.append(
            "The preprocessing is assumed. If training differed, set --input-size, --resize, --mean, --std."
        )
    return how


def _checked_names(
    built: SourceModel, how: Preprocessing, given: list[str], checkpoint: Checkpoint | None
) -> list[str]:
    """The user's names, else the checkpoint's or the architecture's if there is one for each class."""
    dtype = next((parameter.dtype for parameter in built.module.parameters()), torch.float32)
    outputs = find_readout(built.module, torch.zeros(2, *how.shape, dtype=dtype), quiet=True).width
    saved = checkpoint.class_names if checkpoint else []
    for names in [given] if given else [saved, built.class_names]:
        if len(names) not in (outputs, max(2, outputs)):
            continue
        if names is saved:
            built.notes.append("The class names are the checkpoint's.")
        elif names is not given and checkpoint and not checkpoint.preprocessing:
            built.notes.append(
                f"Assumed the architecture's {len(names):,} class names; --classes sets others."
            )
        return [f"not {names[0]}", *names] if len(names) == 1 else names
    if given:
        has = "one logit, for 2 classes" if outputs == 1 else f"{outputs:,} outputs"
        raise UsageError(
            f"--classes gives {counted(len(given), 'name')}, but the model has {has}. "
            "Give one name per class, in training order, and check --weights."
        )
    return []


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            digest.update(key.encode())
            digest.update(value.float().contiguous().numpy().data)
    return digest.hexdigest()
