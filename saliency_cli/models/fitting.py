"""Putting a checkpoint into an architecture: strictly, after the changes that fine-tuning usually makes."""

import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import nn
from torchvision.models import DenseNet, ResNet

from saliency_cli.errors import SaliencyError, first_few
from saliency_cli.models.checkpoints import Checkpoint, State

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TRAINING_ONLY = re.compile(
    r"loss|criterion|metric|teacher|n_averaged|(?<![a-z])(?:ema|acc|accuracy|f1|auroc|(?:class|pos)_weights?)(?![a-z])"
)
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")  # they do not bear on the output
_OLD_NAMES = {
    ResNet: {r"\.shortcut\.": ".downsample.", r"(?<![^.])linear\.(?=weight|bias)": "fc."},
    DenseNet: {r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2."},
}


def load_into(model: nn.Module, checkpoint: Checkpoint, remedy: str) -> list[str]:
    """Changes the model in place, and returns what was inferred."""
    own = model.state_dict()
    # A model may have a part of its own called "module", so its names are unwrapped too.
    names = {_WRAPPERS.sub("", key): key for key in own if not key.endswith(_COUNTERS)}
    options = [(place, _tidied(state, model)) for place, state in checkpoint.states.items()]
    place, state = max(options, key=lambda option: _alignment(option[1], names)[0])
    _, drop, add = _alignment(state, names)
    outside = [key for key in state if not key.startswith(drop)]
    state = {add + key.removeprefix(drop): value for key, value in state.items() if key.startswith(drop)}
    # What is left outside the prefix could be a head or a normalisation, and must not vanish.
    extra = [*outside, *(key for key in state if key not in names)]
    unexpected = [key for key in extra if not _TRAINING_ONLY.search(key.lower())]
    missing = [key for key in names if key not in state]
    state = {names[key]: value for key, value in state.items() if key in names}

    notes = _adapt_head(model, state) + _adapt_stem(model, state)
    own = model.state_dict()
    shapes = [
        f"{key} is {tuple(value.shape)} in the file and {tuple(own[key].shape)} in the model"
        for key, value in state.items()
        if value.shape != own[key].shape
    ]
    problems = {"missing": missing, "unexpected": unexpected, "other shapes": shapes}
    if any(problems.values()):
        lines = "".join(f"\n  {kind}: {first_few(keys)}" for kind, keys in problems.items() if keys)
        raise SaliencyError(f"{checkpoint.name} does not fit this model.{lines}\n{remedy}")
    own.update(state)  # keeps the modules' version metadata
    model.load_state_dict(own)

    if len(options) > 1 or drop:
        under = f" under {place!r}" if place else ""
        notes.append(
            f"Took the checkpoint's weights{under}" + (f" with the prefix {drop!r}." if drop else ".")
        )
    if extra:
        notes.append(f"Left out what serves only training: {first_few(extra, 3)}.")
    return notes


def _tidied(state: State, model: nn.Module) -> State:
    tidy = {_WRAPPERS.sub("", key): value for key, value in state.items() if not key.endswith(_COUNTERS)}
    for pattern, replacement in _OLD_NAMES.get(type(model), {}).items():
        tidy = {re.sub(pattern, replacement, key): value for key, value in tidy.items()}
    if not any(name.endswith("_orig") for name, _ in model.named_parameters()):
        for key in [key.removesuffix("_mask") for key in tidy if key.endswith("_mask")]:
            if f"{key}_orig" in tidy:  # saved while torch.nn.utils.prune was active
                tidy[key] = tidy.pop(f"{key}_orig") * tidy.pop(f"{key}_mask")
    return tidy


def _alignment(state: State, names: Collection[str]) -> tuple[int, str, str]:
    """How many keys match at best, and the prefix to drop from the file's keys or to add for that."""
    votes = Counter({("", ""): sum(key in names for key in state)})
    votes.update((prefix, "") for key in state for prefix, rest in _splits(key) if rest in names)
    votes.update(("", prefix) for key in names for prefix, rest in _splits(key) if rest in state)
    drop, add = max(votes, key=lambda pair: (votes[pair], not _TRAINING_ONLY.search(pair[0].lower())))
    return votes[drop, add], drop, add


def _splits(key: str) -> list[tuple[str, str]]:
    return [(key[: dot.end()], key[dot.end() :]) for dot in re.finditer(r"\.", key)]


def weighted_layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {
        name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)
    }


def first_convolution(model: nn.Module) -> nn.Conv2d | None:
    return next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)


def _adapt_head(model: nn.Module, state: State) -> list[str]:
    layers = weighted_layers(model)
    if not layers:
        return []
    classes = len([*layers.values()][-1].weight)
    notes = []
    for name, layer in layers.items():  # auxiliary and distillation heads too
        weight = state.get(f"{name}.weight")
        is_head = len(layer.weight) == classes
        if (
            is_head
            and weight is not None
            and weight.shape[1:] == layer.weight.shape[1:]
            and len(weight) != classes
        ):
            layer.weight = nn.Parameter(torch.empty(weight.shape))
            if layer.bias is not None:
                layer.bias = nn.Parameter(torch.empty(len(weight)))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(weight))
            outputs = "one output" if len(weight) == 1 else f"{len(weight):,} outputs"
            notes.append(f"The checkpoint's head ({name}) has {outputs}.")
    return notes


def _adapt_stem(model: nn.Module, state: State) -> list[str]:
    stem = first_convolution(model)
    name = next((name for name, module in model.named_modules() if module is stem), None)
    weight = state.get(f"{name}.weight")
    if stem is None or weight is None or weight.ndim != 4 or len(weight) != stem.out_channels:
        return []
    notes = []
    if weight.shape[1] == 1 and stem.in_channels == 3 and stem.groups == 1:
        stem.in_channels = 1
        notes.append("The checkpoint takes one input channel, so photos are made grey.")
    is_resnet = name == "conv1" and hasattr(model, "maxpool") and stem.kernel_size == (7, 7)
    if is_resnet and weight.shape[2:] == (3, 3):
        stem.kernel_size, stem.stride, stem.padding = (3, 3), (1, 1), (1, 1)
        model.maxpool = nn.Identity()
        notes.append("The checkpoint has the 3x3 CIFAR stem; assumed stride 1 and no max-pool.")
    if notes:
        stem.weight = nn.Parameter(torch.empty(stem.out_channels, stem.in_channels, *stem.kernel_size))
    return notes


def has_cifar_stem(model: nn.Module) -> bool:
    stem, pool = getattr(model, "conv1", None), getattr(model, "maxpool", None)
    return isinstance(stem, nn.Conv2d) and stem.kernel_size == (3, 3) and isinstance(pool, nn.Identity)
