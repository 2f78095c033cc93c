"""Attention rollout: how much of each patch reaches the tokens that the head reads."""

from torch import Tensor

from saliency_cli.engine.probe import Probe


def rollout(probe: Probe) -> Tensor:
    assert probe.layer.layout is not None
    layout = probe.layer.layout
    reaching = probe.attention[:, list(probe.readout_tokens)].mean(1)
    return reaching[:, layout.prefix : reaching.shape[1] - layout.suffix].unflatten(1, layout.grid)
