"""Maps at the input's own resolution, from gradients with respect to it."""

import numpy as np
import torch
from torch import Tensor

from saliency_cli.engine.methods.cam import gradcam
from saliency_cli.engine.methods.sweeps import per_image
from saliency_cli.engine.probe import Probe
from saliency_cli.engine.spatial import blurred, resized, spread


def _magnitude(gradients: Tensor) -> Tensor:
    return gradients.abs().amax(1)


def saliency(probe: Probe) -> Tensor:
    return _magnitude(probe.input_gradients)


def inputxgrad(probe: Probe) -> Tensor:
    return (probe.inputs * probe.input_gradients).sum(1)


def guidedbackprop(probe: Probe) -> Tensor:
    return _magnitude(probe.guided_gradients)


def guidedgradcam(probe: Probe) -> Tensor:
    return guidedbackprop(probe) * resized(gradcam(probe), probe.inputs.shape[2:])


def smoothgrad(probe: Probe, samples: int, noise: float) -> Tensor:
    def mean(row: int) -> Tensor:
        image, rng = probe.inputs[row], probe.rng(row)
        deviation = noise * (image.max() - image.min())
        total = torch.zeros_like(image[0])
        for done in range(0, samples, probe.chunk):
            draws = rng.standard_normal((min(probe.chunk, samples - done), *image.shape), dtype=np.float32)
            noisy = image + deviation * torch.from_numpy(draws).to(image)
            total += _magnitude(probe.input_gradients_at(noisy, row)).sum(0)
        return total / samples

    return per_image(probe, mean)


def integratedgradients(probe: Probe, steps: int, baseline: str) -> Tensor:
    nodes, weights = (torch.from_numpy(v).to(probe.inputs) for v in np.polynomial.legendre.leggauss(steps))
    shares, weights = (nodes + 1) / 2, weights / 2
    maps, errors = [], []
    for row, image in enumerate(probe.inputs):
        start = _baseline(probe, image, baseline)
        path = (image - start)[None]
        mean_gradient = torch.zeros_like(image)
        for share, weight in zip(shares.split(probe.chunk), weights.split(probe.chunk), strict=True):
            gradients = probe.input_gradients_at(start + spread(share, path) * path, row)
            mean_gradient += (spread(weight, path) * gradients).sum(0)
        maps.append((path[0] * mean_gradient).sum(0))
        # An exact integral would sum to the rise in the score.
        score = probe.objective.of(row).score
        [rise] = score(probe.outputs[row : row + 1]) - score(probe.evaluate(start[None]))
        errors.append(torch.where(path.any(), (maps[-1].sum() - rise).abs() / rise.abs().clamp_min(1e-6), 0))
    probe.notes["completeness_error"] = torch.stack(errors)
    return torch.stack(maps)


def _baseline(probe: Probe, image: Tensor, kind: str) -> Tensor:
    if kind == "blur":
        return blurred(image)
    mean_colour = torch.zeros_like(image)
    return mean_colour + probe.black if kind == "black" else mean_colour
