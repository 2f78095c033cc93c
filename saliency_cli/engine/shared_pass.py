"""The forward pass that all of a shard's methods share, and its one backward pass per target."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from saliency_cli.catalog import Need
from saliency_cli.engine import taps
from saliency_cli.engine.job import Job, Shard
from saliency_cli.engine.modes import AttentionRollout, GuidedRelus
from saliency_cli.engine.precision import autocast, gradients, widened
from saliency_cli.tasks.base import Objective


class Gradients(NamedTuple):
    layers: dict[str, Tensor]
    inputs: Tensor | None


class SharedPass:
    """The weights are frozen, so the graph starts at the earliest tensor whose gradient the job needs.

    A pass over another view, or of another model, is given the `objectives` of the clean one.
    """

    def __init__(
        self, model: nn.Module, shard: Shard, job: Job, objectives: Sequence[Objective] | None = None
    ) -> None:
        self.model, self.shard, self.job = model, shard, job
        from_input = bool(job.needs & (Need.INPUT_GRADIENTS | Need.GUIDED_GRADIENTS))
        self._leaf = shard.inputs.detach().requires_grad_(from_input)
        self._guide, self._rollout = GuidedRelus(), AttentionRollout(len(shard.inputs))
        self._tapped: dict[str, Tensor] = {}
        self._gradients: dict[int, Gradients] = {}
        self._guided: dict[int, Tensor] = {}
        self.memo: dict[Hashable, Any] = {}

        tapped = job.layers if Need.ACTIVATIONS in job.needs else ()
        with (
            taps.editing(tapped, {layer.name: partial(self._keep, layer.name) for layer in tapped}),
            self._guide if Need.GUIDED_GRADIENTS in job.needs else nullcontext(),
            self._rollout if Need.ATTENTION in job.needs else nullcontext(),
        ):
            self.live_outputs = self.run_model(self._leaf)
        self.outputs = self.live_outputs.detach()
        if objectives is None:
            self.predictions, objectives = job.task.interpret(self.outputs, shard.queries)
        self.objectives = objectives

    def run_model(self, inputs: Tensor) -> Tensor:
        with autocast(inputs.device.type, self.job.precision):
            outputs = self.job.task.run(self.model, inputs.clone())  # some models normalise in place
        self.job.on_passes(len(outputs))
        return widened(outputs)

    def _keep(self, name: str, output: Tensor) -> Tensor:
        # Two copies: the first is no other path's tensor, as an Identity's output would be, and the
        # second takes the later in-place operations, which would corrupt activation and gradient.
        kept = output.clone()
        if Need.GRADIENTS in self.job.needs and not kept.requires_grad:
            kept.requires_grad_()
        self._tapped[name] = kept
        return kept.clone()

    @cached_property
    def activations(self) -> dict[str, Tensor]:
        """In each module's own layout."""
        return {name: widened(tensor.detach()) for name, tensor in self._tapped.items()}

    @cached_property
    def attention(self) -> Tensor:
        assert self._rollout.product is not None, "the method must declare Need.ATTENTION"
        return self._rollout.product.to(self.outputs.dtype)

    def gradients(self, target: int) -> Gradients:
        """All that the job needs for one target, from one backward pass."""
        if target not in self._gradients:
            layers = self._tapped if Need.GRADIENTS in self.job.needs else {}
            leaves = [self._leaf] if Need.INPUT_GRADIENTS in self.job.needs else []
            found = self._backward(self._score(target), [*layers.values(), *leaves])
            by_layer = dict(zip(layers, found, strict=False))
            self._gradients[target] = Gradients(by_layer, found[-1] if leaves else None)
        return self._gradients[target]

    def guided_gradients(self, target: int) -> Tensor:
        if target not in self._guided:
            self._guide.guiding = True
            try:
                [self._guided[target]] = self._backward(self._score(target), [self._leaf])
            finally:
                self._guide.guiding = False
        return self._guided[target]

    def layer_gradients(self, scores: Tensor, layer: str) -> Tensor:
        return self._backward(scores, [self._tapped[layer]])[0]

    def _score(self, target: int) -> Tensor:
        return self.objectives[target].score(self.live_outputs)

    def _backward(self, scores: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        return gradients(scores, tensors, self.job.precision, keep_graph=True)
