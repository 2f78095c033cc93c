"""What goes into a replica and what comes out, in the forms that scatter and gather handle."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from saliency_cli import catalog
from saliency_cli.catalog import Need
from saliency_cli.engine.views import View
from saliency_cli.models.survey import Layer

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std, per channel
Results = dict[str, Any]  # tensors and further Results, all joined along their first dimension


class Batch(NamedTuple):
    """Everything that differs by image. It is split by rows, so each tensor has all N of them."""

    inputs: Tensor  # the model's own input, or uint8 pixels (N, H, W, C) to normalise on the device
    wanted: Tensor  # (N, T): a class, or -k for the k-th ranked
    against: Tensor  # (N, T): a class whose logit is subtracted, or -1
    keys: Tensor  # (N,): with the seed and the method, these fix an image's noise
    boxes: Tensor | None = None

    def rows(self, start: int, stop: int) -> "Batch":
        return Batch._make(None if tensor is None else tensor[start:stop] for tensor in self)


@dataclass(frozen=True)
class Job:
    """Everything that the images share. Not a tuple or a dict, so each replica receives it whole."""

    layers: tuple[Layer, ...]
    methods: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    options: catalog.Options = field(default_factory=dict)
    tensors: bool = False
    statistics: bool = False
    seed: int = 0
    # The unchanged input comes first. A rescaled view has other grids, so each brings its own layers.
    views: tuple[tuple[View, tuple[Layer, ...]], ...] = ()
    early_layers: bool = False  # convolutions run after one of them
    readout_tokens: tuple[int, ...] = ()
    normalisation: Normalisation | None = None
    chunk: int = 1
    pulse: Callable[[int], None] = lambda passes: None

    @property
    def needs(self) -> Need:
        needs = Need.NOTHING
        for method in self.methods:
            needs |= catalog.METHODS[method].needs
        if self.tensors or self.statistics:
            needs |= Need.ACTIVATIONS | Need.GRADIENTS
        return needs | Need.INPUT_GRADIENTS if self.tensors else needs

    @property
    def multi_pass(self) -> bool:
        return catalog.is_multi_pass(self.methods, self.metrics)
