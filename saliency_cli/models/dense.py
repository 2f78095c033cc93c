"""Choosing the layers of detectors and segmenters, whose last layers merely redraw their answers."""

import math

from saliency_cli.errors import warn
from saliency_cli.models.choice import Selection, candidate_layers
from saliency_cli.models.survey import Layer, Survey

_OWN_CELLS = 4  # that interpolation alone lets one answer read
_COARSEST_STRIDE = 40  # beyond it lie pooling branches, which are no bottleneck


def neck(survey: Survey) -> Selection | None:
    """The pyramid that a detector's heads read; or else the last layer that all of its answers pass."""
    if survey.pyramid:
        return Selection(
            tuple(survey.layers[name] for name in survey.pyramid), are_branches=True, are_levels=True
        )
    layers, flow = _with_context(survey), survey.flow
    passed = [layer for layer in layers if not (flow and flow.is_bypassed([layer.name]))]
    return Selection(tuple((passed or layers)[:1])) if layers else None


def bottleneck(survey: Survey) -> Selection | None:
    """The widest layer on a segmenter's coarsest grid, outside its residual blocks."""
    layers, flow = _with_context(survey), survey.flow
    if not layers:
        return None
    side = max(survey.example.shape[2:])
    layers = [it for it in layers if it.layout and side <= _COARSEST_STRIDE * max(it.layout.grid)] or layers
    coarse = [layer for layer in layers if _cells(layer) == min(map(_cells, layers))]  # the last first

    def is_bypassed(place: int) -> bool:
        if flow is None:
            return False
        around = flow.around([coarse[place].name])
        return any(flow.nodes[earlier.name] in around for earlier in coarse[place + 1 :])

    widest = sorted(range(len(coarse)), key=lambda place: -math.prod(coarse[place].shape))
    return Selection((coarse[next(place for place in widest if not is_bypassed(place))],))


def _redraws(layer: Layer, survey: Survey) -> bool:
    """One answer reads no more of it than of the last layer with weights."""
    weighted = (survey.layers.get(name) for name in reversed(survey.call_order))
    last = next((it for it in weighted if it and it.reach), layer)
    return 0 < layer.reach <= _OWN_CELLS and layer.reach * _cells(last) <= last.reach * _cells(layer)


def warn_if_redrawing(selection: Selection, survey: Survey) -> None:
    for layer in () if selection.are_levels else selection.layers:
        if _redraws(layer, survey):
            warn(
                f"After {layer.name!r} the model looks at no neighbouring cell, so maps there only redraw "
                "its answer. Choose an earlier --layer, or try `--method occlusion`."
            )


def _with_context(survey: Survey) -> list[Layer]:
    layers = candidate_layers(survey)
    return [layer for layer in layers if not _redraws(layer, survey)] or layers


def _cells(layer: Layer) -> int:
    return math.prod(layer.layout.grid) if layer.layout else 0
