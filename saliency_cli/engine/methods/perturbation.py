"""Methods that hide parts of the input and watch the output. A hidden pixel takes the mean colour."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from saliency_cli.engine.methods.sweeps import once_for_all_targets, per_image
from saliency_cli.engine.probe import Probe
from saliency_cli.engine.spatial import resized


def occlusion(probe: Probe, patch: int, stride: int) -> Tensor:
    size = probe.inputs.shape[2:]

    def spans(side: int) -> list[slice]:
        width = min(patch or max(side // 7, 1), side)
        step = stride or max(width // 2, 1)
        return [slice(start, start + width) for start in range(0, side - width + step, step)]

    def falls(row: int) -> Tensor:
        image, whole = probe.inputs[row], probe.scores(probe.outputs[row : row + 1], row)
        total, covered = image.new_zeros(len(whole), *size), image.new_zeros(size)
        windows = itertools.product(*map(spans, size))
        while part := list(itertools.islice(windows, probe.chunk)):
            hidden = image.new_zeros(len(part), *size)
            for index, window in enumerate(part):
                hidden[index][window] = 1
            fall = whole - probe.scores(probe.evaluate(image * (1 - hidden[:, None])), row)
            total += torch.tensordot(fall, hidden, 1)
            covered += hidden.sum(0)
        return total / covered.clamp_min(1)

    return once_for_all_targets(probe, falls)


def rise(probe: Probe, masks: int, grid: int, keep: float) -> Tensor:
    def mean_probabilities(row: int) -> Tensor:
        image, rng = probe.inputs[row], probe.rng(row)
        total = covered = image.new_zeros(())
        for done in range(0, masks, probe.chunk):
            shown = _rise_masks(rng, min(probe.chunk, masks - done), image, grid, keep)
            confidences = probe.confidences(probe.evaluate(image * shown[:, None]), row)
            total = total + torch.tensordot(confidences, shown, 1)
            covered = covered + shown.sum(0)
        # The paper divides by the expected coverage, which leaves the masks' own noise in the map.
        return total / covered.clamp_min(1e-12)

    return once_for_all_targets(probe, mean_probabilities)


def _rise_masks(rng: np.random.Generator, count: int, image: Tensor, grid: int, keep: float) -> Tensor:
    """Coarse coin flips, smoothed, and shifted by up to one cell."""
    size = image.shape[1:]
    cell = [math.ceil(side / grid) for side in size]
    draws = rng.random((count, len(size) + grid ** len(size)))  # a row per mask, so chunking changes nothing
    shifts = (draws[:, : len(size)] * cell).astype(int).tolist()
    flips = torch.from_numpy(draws[:, len(size) :] < keep).to(image).reshape(count, *[grid] * len(size))
    smooth = resized(flips, [(grid + 1) * side for side in cell])
    crops = [
        [slice(start, start + side) for start, side in zip(shift, size, strict=True)] for shift in shifts
    ]
    return torch.stack([mask[*crop] for mask, crop in zip(smooth, crops, strict=True)])


def random(probe: Probe, grid: int) -> Tensor:
    shape = [grid] * (probe.inputs.ndim - 2)
    return per_image(probe, lambda row: torch.from_numpy(probe.rng(row).random(shape))).to(probe.inputs)
