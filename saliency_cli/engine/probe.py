"""All that a method may know of the model."""

import zlib
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from saliency_cli.engine import taps
from saliency_cli.engine.job import Normalisation
from saliency_cli.engine.shared_pass import SharedPass, aimed
from saliency_cli.errors import UsageError
from saliency_cli.models.survey import Layer

Value = TypeVar("Value")


class Probe:
    """One shard, as one method sees it for one target at one layer.

    Tensors are on the replica's device, detached, and at least float32. N is the shard's images, K the
    classes, T the targets and M any number of rows up to `chunk`.
    """

    def __init__(self, shared: SharedPass, method: str, target: int, layer: Layer | None) -> None:
        self._shared, self._method, self._layer = shared, method, layer
        self._network, self._job = shared.network, shared.job
        self.target = target
        self.inputs = shared.batch.inputs  # (N, C, ...), normalised
        self.logits = shared.logits  # (N, K)
        self.classes = shared.batch.wanted[:, target]
        self.against = shared.batch.against[:, target]  # the class that a contrast subtracts, or -1
        self.chunk = self._job.chunk
        self.readout_tokens = self._job.readout_tokens
        self.notes: dict[str, Tensor] = {}

    @property
    def layer(self) -> Layer:
        assert self._layer is not None, "the method must declare a need of the layer"
        return self._layer

    @property
    def score(self) -> Tensor:
        return self.score_of(self.logits)

    @property
    def activations(self) -> Tensor:
        """(N, C, *grid), whatever the architecture."""
        return self._on_grid(self._shared.activations[self.layer.name])

    @property
    def gradients(self) -> Tensor:
        """Of the score with respect to `activations`."""
        return self._on_grid(self._shared.gradients(self.target).layers[self.layer.name])

    @property
    def input_gradients(self) -> Tensor:
        gradients = self._shared.gradients(self.target).inputs
        assert gradients is not None, "the method must declare Need.INPUT_GRADIENTS"
        return gradients

    @property
    def guided_gradients(self) -> Tensor:
        return self._shared.guided_gradients(self.target)

    @property
    def attention(self) -> Tensor:
        """The product over the blocks of (mean attention + identity) / 2: (N, tokens, tokens)."""
        return self._shared.attention

    @property
    def black(self) -> Tensor:
        """A black image after normalisation, to broadcast against one input."""
        if self._job.normalisation is None:
            raise UsageError("To know what black is, Explainer needs normalisation=(mean, std).")
        return normalised(torch.zeros_like(self.inputs[:1]), self._job.normalisation)[0]

    def layer_gradients_of(self, scores: Callable[[Tensor], Tensor]) -> Tensor:
        """Like `gradients`, for another function of the logits. Costs a backward pass."""
        return self._on_grid(self._shared.layer_gradients(scores(self._shared.live_logits), self.layer.name))

    def score_of(self, logits: Tensor) -> Tensor:
        """Each image's target, from its own row of (N, K) values."""
        return self._shared.scores(logits, self.target)

    def probabilities_of(self, logits: Tensor) -> Tensor:
        return self._network.head.probabilities(logits)

    def aim(self, values: Tensor, row: int) -> Tensor:
        """One image's target, from (M, K) logits or probabilities: (M,)."""
        return self.aim_all(values, row)[:, self.target]

    def aim_all(self, values: Tensor, row: int) -> Tensor:
        """All of one image's targets: (M, T)."""
        batch, rows = self._shared.batch, len(values)
        return aimed(values, batch.wanted[row].expand(rows, -1), batch.against[row].expand(rows, -1))

    def evaluate(self, inputs: Tensor) -> Tensor:
        """The (M, K) logits of other inputs."""
        with torch.no_grad():
            return self._class_logits(inputs)

    def evaluate_edited(self, inputs: Tensor, edit: taps.Edit) -> Tensor:
        """The logits when `edit` replaces the layer's output, which it gets in the module's own layout."""
        with taps.editing([self.layer], {self.layer.name: edit}):
            return self.evaluate(inputs)

    def input_gradients_at(self, inputs: Tensor, row: int) -> Tensor:
        """The gradients of one image's target at M other inputs."""
        with torch.enable_grad():
            leaf = inputs.detach().requires_grad_()
            scores = self.aim(self._class_logits(leaf), row)
            return self._network.gradients(scores, [leaf], keep_graph=False)[0]

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Share a result among the targets of this method and layer."""
        memo, key = self._shared.memo, (self._method, self._layer and self._layer.name, key)
        if key not in memo:
            memo[key] = compute()
        return memo[key]

    def rng(self, row: int) -> np.random.Generator:
        """A fresh generator that does not depend on the image's batch, place or device."""
        return np.random.default_rng(
            [self._job.seed, self._shared.keys[row], zlib.crc32(self._method.encode())]
        )

    def pulse(self, passes: int) -> None:
        """Report progress. Raises when the run has been cancelled."""
        self._job.pulse(passes)

    def note(self, name: str, values: Tensor) -> None:
        """Record a figure per image beside the metrics."""
        self.notes[name] = values

    def _class_logits(self, inputs: Tensor) -> Tensor:
        logits = self._network.head.class_logits(self._network(inputs.to(self.inputs.dtype)))
        self.pulse(len(logits))
        return logits

    def _on_grid(self, tensor: Tensor) -> Tensor:
        assert self.layer.layout is not None, "layers without a layout are refused at the start"
        return self.layer.layout.to_grid(tensor)


def normalised(images: Tensor, normalisation: Normalisation) -> Tensor:
    """From (N, C, ...) on a scale of 0 to 1 to the model's input."""
    per_channel = torch.tensor(normalisation, dtype=images.dtype).to(images.device)
    mean, std = per_channel.reshape(2, -1, *[1] * (images.dim() - 2))
    return (images - mean) / std
