"""Which layers to explain."""

import re
from collections.abc import Sequence

from torch import nn

from saliency_cli.errors import UsageError, nearest
from saliency_cli.models.survey import Layer, Survey

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_INDEX = re.compile(r"\[(-?\d+)\]")


def usable_layers(survey: Survey) -> list[Layer]:
    """The layers that a CAM can be made of, in the order in which they finish."""
    return [layer for layer in survey.layers.values() if layer.layout and layer.has_gradient]


def automatic_layer(survey: Survey) -> Layer | None:
    """The last usable layer: a ResNet's last stage, or the first norm in a ViT's last block."""
    usable = usable_layers(survey)
    preferred = [layer for layer in usable if not layer.incidental] or usable
    return preferred[-1] if preferred else None


def choose_layers(survey: Survey, model: nn.Module, names: Sequence[str]) -> tuple[Layer, ...]:
    """The named layers, each once. "auto" adds nothing when no layer is usable."""
    chosen = (automatic_layer(survey) if name == "auto" else _named(survey, model, name) for name in names)
    return tuple(dict.fromkeys(layer for layer in chosen if layer))


def require_spatial(layers: Sequence[Layer], survey: Survey) -> None:
    """Refuses layers whose CAM would be blank or meaningless."""
    if not layers:
        raise UsageError(
            "No layer of this model has both a spatial layout and a gradient, so it has no CAM. "
            f"Try `--method {'saliency' if survey.input_has_gradient else 'occlusion'}`."
        )
    for layer in layers:
        if layer.layout is None:
            output = f"{'x'.join(map(str, layer.shape))} values" if layer.shape else "no tensor"
            raise UsageError(
                f"The layer {layer.name!r} has no spatial layout: it gives {output} per image."
                f"{_advice(survey)}"
            )
        if not layer.has_gradient:
            raise UsageError(
                f"The layer {layer.name!r} has no gradient at the image's positions, so its map would be "
                f"blank.{_advice(survey)}"
            )


def _named(survey: Survey, model: nn.Module, given: str) -> Layer:
    for name in (given, _WRAPPERS.sub("", given)):
        if (module := _find(model, name)) is None:
            continue
        # A module that is registered twice is surveyed under its first name.
        name = next(known for known, candidate in model.named_modules() if candidate is module)
        if name in survey.layers:
            return survey.layers[name]
        raise UsageError(
            f"The module {given!r} is never called, so it has no output."
            f"{nearest(given, survey.layers)}{_advice(survey)}"
        )
    raise UsageError(f"The model has no layer {given!r}.{nearest(given, survey.layers)}{_advice(survey)}")


def _find(model: nn.Module, name: str) -> nn.Module | None:
    """Takes Python's spelling too: layer4[-1].conv2."""
    for part in _INDEX.sub(r".\1", name).removeprefix(".").split("."):
        children = {key: child for key, child in model._modules.items() if child is not None}
        if isinstance(model, nn.Sequential | nn.ModuleList):
            children |= {str(index - len(model)): child for index, child in enumerate(model)}
        if part not in children:
            return None
        model = children[part]
    return model


def _advice(survey: Survey) -> str:
    layer = automatic_layer(survey)
    return f" The automatic choice is {layer.name!r}; `saliency inspect` lists the others." if layer else ""
