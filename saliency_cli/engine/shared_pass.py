"""The forward pass that all of a shard's methods share, and its one backward pass per target."""

from collections.abc import Hashable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from saliency_cli.catalog import Need
from saliency_cli.engine import taps
from saliency_cli.engine.job import Batch, Job
from saliency_cli.engine.modes import AttentionRollout, GuidedRelus
from saliency_cli.engine.network import Network, widened


class Gradients(NamedTuple):
    layers: dict[str, Tensor]
    inputs: Tensor | None


class SharedPass:
    """The weights are frozen, so the graph starts at the earliest tensor whose gradient the job needs."""

    def __init__(self, network: Network, batch: Batch, job: Job) -> None:
        self.network, self.job = network, job
        needs = self._needs = job.needs
        from_input = bool(needs & (Need.INPUT_GRADIENTS | Need.GUIDED_GRADIENTS))
        self._leaf = batch.inputs.detach().requires_grad_(from_input)
        self._guide, self._rollout = GuidedRelus(), AttentionRollout(len(batch.inputs))
        self._tapped: dict[str, Tensor] = {}
        self._gradients: dict[int, Gradients] = {}
        self._guided: dict[int, Tensor] = {}
        self.memo: dict[Hashable, Any] = {}

        tapped = job.layers if Need.ACTIVATIONS in needs else ()
        with (
            taps.editing(tapped, {layer.name: partial(self._keep, layer.name) for layer in tapped}),
            self._guide if Need.GUIDED_GRADIENTS in needs else nullcontext(),
            self._rollout if Need.ATTENTION in needs else nullcontext(),
        ):
            raw = network(self._leaf, from_input or (Need.GRADIENTS in needs and job.early_layers))
        job.pulse(len(raw))

        self.raw_logits = raw.detach()
        self.live_logits = network.head.class_logits(raw)
        self.logits = self.live_logits.detach()
        ranked = self.logits.argsort(dim=1, descending=True, stable=True)
        by_rank = ranked.gather(1, (-batch.wanted - 1).clamp(min=0))
        # With the classes settled, passes over other views and models explain the same ones.
        self.batch = batch._replace(wanted=torch.where(batch.wanted < 0, by_rank, batch.wanted))

    def _keep(self, name: str, output: Tensor) -> Tensor:
        # Two copies: the first is no other path's tensor, as an Identity's output would be, and the
        # second takes the later in-place operations, which would corrupt activation and gradient.
        kept = output.clone()
        if Need.GRADIENTS in self._needs and not kept.requires_grad:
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
        return self._rollout.product.to(self.logits.dtype)

    @cached_property
    def keys(self) -> list[int]:
        return self.batch.keys.tolist()

    def scores(self, logits: Tensor, target: int) -> Tensor:
        column = slice(target, target + 1)
        return aimed(logits, self.batch.wanted[:, column], self.batch.against[:, column])[:, 0]

    def gradients(self, target: int) -> Gradients:
        """All that the job needs for one target, from one backward pass."""
        if target not in self._gradients:
            layers = self._tapped if Need.GRADIENTS in self._needs else {}
            leaves = [self._leaf] if Need.INPUT_GRADIENTS in self._needs else []
            found = self._backward(self.scores(self.live_logits, target), [*layers.values(), *leaves])
            by_layer = dict(zip(layers, found, strict=False))
            self._gradients[target] = Gradients(by_layer, found[-1] if leaves else None)
        return self._gradients[target]

    def guided_gradients(self, target: int) -> Tensor:
        if target not in self._guided:
            self._guide.guiding = True
            try:
                [self._guided[target]] = self._backward(self.scores(self.live_logits, target), [self._leaf])
            finally:
                self._guide.guiding = False
        return self._guided[target]

    def layer_gradients(self, scores: Tensor, layer: str) -> Tensor:
        return self._backward(scores, [self._tapped[layer]])[0]

    def _backward(self, scores: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        return self.network.gradients(scores, tensors, keep_graph=True)


def aimed(values: Tensor, classes: Tensor, against: Tensor) -> Tensor:
    """From (M, K) values, the (M, T) of `classes`, less those of `against` where that names a class."""
    rival = values.gather(1, against.clamp(min=0))
    return values.gather(1, classes) - rival.masked_fill(against < 0, 0)
