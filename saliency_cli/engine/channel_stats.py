"""Per-channel statistics over a data set: replicas return partial results, and the caller merges them."""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from saliency_cli.engine.job import Results
from saliency_cli.engine.shared_pass import SharedPass
from saliency_cli.errors import SaliencyError, UsageError
from saliency_cli.models.survey import Layer

Table = dict[str, np.ndarray]  # a value per channel, by column

log = logging.getLogger(__name__)

# The percentile comes from logarithmic buckets, whose counts merge exactly in any order.
_RELATIVE_ERROR, _SMALLEST, _LARGEST = 0.01, 1e-12, 1e12
_GROWTH = (1 + _RELATIVE_ERROR) / (1 - _RELATIVE_ERROR)
_PER_SIGN = math.ceil(math.log(_LARGEST / _SMALLEST, _GROWTH))
_BUCKETS = 2 * _PER_SIGN + 1


def require_channels(layers: Sequence[Layer]) -> None:
    if not layers:
        raise UsageError("No layer of this model has a spatial layout. Name one with --layer.")
    for layer in layers:
        if layer.layout is None and sum(side > 1 for side in layer.shape) > 1:
            raise UsageError(
                f"Cannot tell which axis of {layer.name!r} {layer.shape} holds its channels. "
                "Choose another with --layer."
            )
        if not layer.has_gradient:
            raise UsageError(f"No gradient reaches the layer {layer.name!r}. Choose another with --layer.")


def partials(shared: SharedPass) -> Results:
    """In a replica: each usable image's channel means, and the occupied buckets of all of them."""
    gradients = shared.gradients(0).layers
    pairs = {
        layer.name: [_by_channel(layer, found[layer.name]) for found in (shared.activations, gradients)]
        for layer in shared.job.layers
    }
    checked = [shared.logits, *(tensor for pair in pairs.values() for tensor in pair)]
    finite = torch.stack([tensor.isfinite().flatten(1).all(1) for tensor in checked]).all(0)
    return {name: _partial(a[finite], g[finite]) for name, (a, g) in pairs.items()}


def _by_channel(layer: Layer, tensor: Tensor) -> Tensor:
    """(N, channels, cells)."""
    return layer.layout.to_grid(tensor).flatten(2) if layer.layout else tensor.reshape(len(tensor), -1, 1)


def _partial(activations: Tensor, gradients: Tensor) -> Results:
    levels = (activations.abs().double().log_() - math.log(_SMALLEST)).div_(math.log(_GROWTH))
    signed = levels.ceil_().clamp_(0, _PER_SIGN).mul_(activations.sign()).long()
    channels = torch.arange(activations.shape[1], device=activations.device)
    buckets, counts = (signed + _PER_SIGN + _BUCKETS * channels[:, None]).unique(return_counts=True)
    figures = (activations, activations == 0, gradients, activations * gradients)
    means = torch.stack([figure.mean(2, dtype=torch.float64) for figure in figures], dim=1)
    return {"means": means, "buckets": buckets, "counts": counts}


class _Totals:
    """One layer's running totals. Their size does not depend on the number of images."""

    def __init__(self, channels: int, decay: float) -> None:
        self.images = 0
        self._decay = decay
        self._sums = np.zeros((5, channels))
        self._ema = np.zeros(channels)
        self._histogram = np.zeros((channels, _BUCKETS), dtype=np.int64)

    def add(self, partial: Results) -> None:
        np.add.at(self._histogram.reshape(-1), partial["buckets"].numpy(), partial["counts"].numpy())
        for activation, zeros, gradient, taylor in partial["means"].numpy():
            self._sums += (activation, zeros, gradient, taylor, np.abs(taylor))
            self._ema = self._decay * self._ema + (1 - self._decay) * gradient if self.images else gradient
            self.images += 1

    def table(self) -> Table:
        activation, zeros, gradient, signed, absolute = self._sums / self.images
        return {
            "mean_activation": activation,
            "zero_share": zeros,
            "p90_activation": np.array([_ninetieth_percentile(counts) for counts in self._histogram]),
            "mean_gradient": gradient,
            "gradient_ema": self._ema.copy(),
            "taylor_signed": signed,
            "taylor_abs": absolute,
            "taylor_rank": absolute.argsort(kind="stable").argsort() + 1,
        }


def _ninetieth_percentile(counts: np.ndarray) -> float:
    below = counts.cumsum()
    level = int(np.searchsorted(10 * below, 9 * below[-1])) - _PER_SIGN
    # The one value that is within the relative error of both ends of its bucket.
    return float(np.sign(level)) * _SMALLEST * _GROWTH ** abs(level) * 2 / (1 + _GROWTH)


def merge(batches: Iterable[Results], decay: float) -> dict[str, Table]:
    """In the caller: the tables by layer, from the replicas' results in input order."""
    totals: dict[str, _Totals] = {}
    seen = 0
    for results in batches:
        seen += len(results["logits"])
        for name, partial in results["statistics"].items():
            if name not in totals:
                totals[name] = _Totals(partial["means"].shape[2], decay)
            totals[name].add(partial)
    if not seen:
        raise UsageError("There are no images to gather statistics from.")
    used = next(iter(totals.values())).images
    if not used:
        raise SaliencyError("Every image gave NaN or infinite values. Check the weights and --precision.")
    if used < seen:
        log.warning("Left out %d of %d images, which gave NaN or infinite values.", seen - used, seen)
    return {name: layer.table() for name, layer in totals.items()}
