"""Combining CAMs: over several layers, and over mirrored, enlarged and shifted views of the input."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from saliency_cli.engine.methods.spatial import peaks, resized
from saliency_cli.models.survey import Layer

Shape = tuple[int, ...]

# Each is (scale, mirrored). The first six are the cheapest that help most; the rest fill in between.
_SCALES = [(1, False), (10 / 7, True), (2, False), (1, True), (10 / 7, False), (2, True)]
_SCALES += [(scale / 7, mirrored) for scale in (12, 8, 9, 11, 13) for mirrored in (False, True)]
# In cells of the layer's grid, as (down, across): patches are then cut at other places.
_SHIFTS = [(0, 0), (0.5, 0.5), (-0.5, -0.5), (0, 0), (0.5, -0.5), (-0.5, 0.5), (0.25, 0.25), (-0.25, -0.25)]
_SHIFTS += [(0, 0.5), (0.5, 0), (0, -0.5), (-0.5, 0), (0.25, -0.25), (-0.25, 0.25), (0.25, 0), (0, 0.25)]
_COARSEST_STRIDE = 32  # sizes stay multiples of it, so that every stage of a usual backbone divides evenly


@dataclass(frozen=True)
class View:
    """The input resized to `shape`, moved by `shift` (a share of each side), then mirrored left to right."""

    shape: Shape
    mirrored: bool = False
    shift: tuple[float, ...] = ()

    def apply(self, inputs: Tensor) -> Tensor:
        planes = _moved(resized(inputs.flatten(0, 1), self.shape[1:]), self.shift)
        return (planes.flip(-1) if self.mirrored else planes).reshape(len(inputs), *self.shape)

    def undo(self, maps: Tensor, size: Shape) -> Tensor:
        """This view's maps, laid over the unchanged input at the given resolution."""
        maps = resized(maps, size)
        return _moved(maps.flip(-1) if self.mirrored else maps, [-share for share in self.shift])


def _moved(planes: Tensor, shift: Sequence[float]) -> Tensor:
    """(N, *spatial) moved by a share of each side, with the edges repeated."""
    for axis, share in enumerate(shift, 1):
        side = planes.shape[axis]
        places = (torch.arange(side, dtype=torch.float64) - share * side).clamp(0, side - 1)
        below, above = (
            planes.index_select(axis, near.long().to(planes.device))
            for near in (places.floor(), places.ceil())
        )
        planes = below.lerp(above, places.frac().to(planes).reshape(-1, *[1] * (planes.ndim - axis - 1)))
    return planes


def plan_views(count: int, shape: Shape, accepts: Callable[[Shape], bool], layer: Layer) -> tuple[View, ...]:
    """The unchanged input first. A model that takes one size only gets shifts in place of scales."""
    assert layer.layout is not None
    views = tuple(itertools.islice(_rescaled(shape, layer.layout.grid), count))
    if all(accepts(other) for other in {view.shape for view in views} - {shape}):
        return views
    return tuple(itertools.islice(_shifted(shape, layer.layout.grid), count))


def _rescaled(shape: Shape, grid: Shape) -> Iterator[View]:
    def scaled(side: int, cells: int, scale: float) -> int:
        unit = max(round(side / cells), 1)
        if side % _COARSEST_STRIDE == 0 and side >= 4 * _COARSEST_STRIDE:
            unit = math.lcm(unit, _COARSEST_STRIDE)
        return side + unit * round(side * (scale - 1) / unit)

    for scale, mirrored in _SCALES:
        sides = (scaled(side, cells, scale) for side, cells in zip(shape[1:], grid, strict=True))
        yield View((shape[0], *sides), mirrored)


def _shifted(shape: Shape, grid: Shape) -> Iterator[View]:
    for index, cells in enumerate(_SHIFTS):
        # Whole pixels, which leave the picture sharp, along the last two axes.
        steps = (*[0] * len(grid), *cells)[-len(grid) :]
        shift = (round(step * side / n) / side for step, side, n in zip(steps, shape[1:], grid, strict=True))
        yield View(shape, index % 2 == 1, tuple(shift))


def merge_views(views: Sequence[View], maps: Sequence[Tensor]) -> Tensor:
    """The mean of the views' maps, at twice the finest of their resolutions."""
    if len(maps) == 1:
        return maps[0]
    size = tuple(min(2 * cells, side) for cells, side in zip(_finest(maps), views[0].shape[1:], strict=True))
    return fuse([view.undo(each, size) for view, each in zip(views, maps, strict=True)])


def fuse(maps: Sequence[Tensor]) -> Tensor:
    """The mean of maps whose units differ: each is first scaled to a peak of 1. One map passes unchanged."""
    if len(maps) == 1:
        return maps[0]
    return torch.stack([resized(each / peaks(each), _finest(maps)) for each in maps]).mean(0)


def _finest(maps: Sequence[Tensor]) -> Shape:
    return max((tuple(each.shape[1:]) for each in maps), key=math.prod)
