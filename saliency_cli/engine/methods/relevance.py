"""Each position's share of the score, under balanced gradients."""

import math

import torch
from torch import Tensor

from saliency_cli.engine.probe import Probe
from saliency_cli.engine.spatial import resized


def libra(probe: Probe, blocks: float, biases: str, scratch: float) -> Tensor:
    """`blocks` and `biases` have set up the pass: they say where the graph starts, and what it keeps."""
    terms = probe.relevances
    finest = max((term.shape[1:] for term in terms), key=math.prod)
    # A coarse cell's relevance is shared among the fine cells that it covers.
    laid = [resized(term, finest) * term[0].numel() / math.prod(finest) for term in terms]
    total = torch.stack(laid).sum(0)
    if (unread := probe.scratch_tokens(scratch)) is not None and unread.shape == total.shape:
        total = total * ~unread
    return total.relu()
