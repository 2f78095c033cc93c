"""Where the image's positions and the channels lie in a layer's output."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

Grid = tuple[int, ...]

_CHANNELS_FIRST = (
    nn.modules.conv._ConvNd,
    nn.modules.pooling._MaxPoolNd,
    nn.modules.pooling._AvgPoolNd,
    nn.modules.pooling._AdaptiveAvgPoolNd,
    nn.modules.pooling._AdaptiveMaxPoolNd,
    nn.Upsample,
)
_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, where they cannot be counted


@dataclass(frozen=True)
class Layout:
    kind: Literal["channels_first", "channels_last", "tokens"]
    grid: Grid
    channels: int
    prefix: int = 0  # tokens before and after the grid's, which stand for no position
    suffix: int = 0

    @property
    def channel_axis(self) -> int:
        """In the layer's own tensor, batch axis included."""
        return {"channels_first": 1, "channels_last": len(self.grid) + 1, "tokens": 2}[self.kind]

    def to_grid(self, tensor: Tensor) -> Tensor:
        """A view as (N, C, *grid)."""
        if self.kind == "tokens":
            tensor = tensor[:, self.prefix : tensor.shape[1] - self.suffix].unflatten(1, self.grid)
        return tensor if self.kind == "channels_first" else tensor.movedim(-1, 1)

    def describe(self) -> str:
        text = f"{'x'.join(map(str, self.grid))} grid, {self.channels} channels"
        if self.kind == "tokens":
            extra = self.prefix + self.suffix
            return text + ", tokens" + (f" ({extra} more left out)" if extra else "")
        return text + (", channels last" if self.kind == "channels_last" else "")


class LayoutReader:
    """Infers layouts during one forward pass, from the grids that earlier layers are known to have."""

    def __init__(self, input_grid: Grid) -> None:
        self._input = input_grid
        self._seen: list[Grid] = []
        self._extra_tokens: dict[int, tuple[int, int]] = {}
        # Patches can also be cut with a reshape, which no module shows.
        self._cut = [
            tuple(side // patch for side in input_grid)
            for patch in range(1, min(input_grid, default=0) + 1)
            if all(side % patch == 0 for side in input_grid)
        ]

    def read(self, module: nn.Module, tensor: Tensor) -> Layout | None:
        """`tensor` is the module's output for two different images."""
        layout = None
        if self._input and tensor.ndim == len(self._input) + 2:
            layout = self._as_grid(module, tensor)
        if self._input and layout is None and tensor.ndim == 3:
            layout = self._as_tokens(tensor)
        return layout if layout and math.prod(layout.grid) > 1 else None

    def _grids(self) -> list[Grid]:
        """Most certain first: the latest seen, then halvings of those, then the input cut into patches."""
        seen = self._seen[::-1]
        halved = [
            tuple(max(1, rounded(side / 2**times)) for side in grid)
            for grid in (*seen, self._input)
            for times in range(1, 6)
            for rounded in (math.ceil, math.floor)
        ]
        return [*seen, *halved, *self._cut]

    def _as_grid(self, module: nn.Module, tensor: Tensor) -> Layout | None:
        shape = tuple(tensor.shape[1:])
        first, last = (
            Layout("channels_first", shape[1:], shape[0]),
            Layout("channels_last", shape[:-1], shape[-1]),
        )
        if isinstance(module, _CHANNELS_FIRST):
            if first.grid not in self._seen:
                self._seen.append(first.grid)
            return first
        grids = self._grids()
        fitting = [layout for layout in (first, last) if layout.grid in grids]
        if len(fitting) == 2 and first.grid == last.grid:
            return max(fitting, key=lambda layout: _channel_contrast(layout.to_grid(tensor)))
        if fitting:
            return min(fitting, key=lambda layout: grids.index(layout.grid))
        scales = [side / whole for side, whole in zip(first.grid, self._input, strict=True)]
        return first if len(scales) > 1 and max(scales) < 1.2 * min(scales) <= 1.2 else None

    def _as_tokens(self, tensor: Tensor) -> Layout | None:
        _, count, channels = tensor.shape
        if count not in self._extra_tokens:
            # Until attention has mixed them, learnt tokens are the same for every image.
            learnt = (tensor[0] == tensor[1]).all(1).int()
            self._extra_tokens[count] = int(learnt.cumprod(0).sum()), int(learnt.flip(0).cumprod(0).sum())
        prefix, suffix = self._extra_tokens[count]
        grids = self._grids()
        for grid in grids if prefix or suffix else ():
            if math.prod(grid) == count - prefix - suffix:
                return Layout("tokens", grid, channels, prefix, suffix)
        for grid in grids:
            if 0 <= (extra := count - math.prod(grid)) <= min(_MOST_EXTRA_TOKENS, math.prod(grid) // 2):
                return Layout("tokens", grid, channels, extra)
        return None


def _channel_contrast(tensor: Tensor) -> float:
    """Tells the axes of a cube apart: on noise all positions look alike, and channels do not."""
    spread, mean = torch.std_mean(tensor.transpose(0, 1).flatten(1).double(), dim=1)
    return float(spread.var() + mean.var())
