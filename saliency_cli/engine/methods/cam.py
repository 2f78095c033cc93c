"""Class activation maps: a layer's channels, weighted and summed."""

import torch
from torch import Tensor

from saliency_cli.engine.methods.sweeps import once_for_all_targets
from saliency_cli.engine.probe import Probe
from saliency_cli.engine.spatial import resized, spread


def weighted(weights: Tensor, activations: Tensor) -> Tensor:
    return (spread(weights, activations) * activations).sum(1).relu()


def gradcam(probe: Probe) -> Tensor:
    return weighted(probe.gradients.flatten(2).mean(2), probe.activations)


def gradcampp(probe: Probe) -> Tensor:
    a, g = probe.activations.flatten(2), probe.gradients.flatten(2).relu()
    alpha = g**2 / (2 * g**2 + a.sum(2, keepdim=True) * g**3 + 1e-6)
    return weighted((alpha * g).sum(2), probe.activations)


def xgradcam(probe: Probe) -> Tensor:
    a, g = probe.activations.flatten(2), probe.gradients.flatten(2)
    return weighted((g * a).sum(2) / (a.sum(2) + 1e-7), probe.activations)


def hirescam(probe: Probe) -> Tensor:
    return weighted(probe.gradients, probe.activations)


def layercam(probe: Probe) -> Tensor:
    return weighted(probe.gradients.relu(), probe.activations)


def eigencam(probe: Probe) -> Tensor:
    return probe.once("component", lambda: _first_component(probe.activations))


def eigengradcam(probe: Probe) -> Tensor:
    return _first_component(probe.gradients * probe.activations)


def _first_component(values: Tensor) -> Tensor:
    cells = values.flatten(2).mT
    cells = cells - cells.mean(1, keepdim=True)
    # One NaN would make the SVD raise for the whole batch. It returns through the sign, in its own row.
    left, sizes, _ = torch.linalg.svd(cells.nan_to_num(0, 0, 0), full_matrices=False)
    component = left[:, :, 0] * sizes[:, :1]
    agreement = (component * cells.sum(2)).sum(1, keepdim=True)
    # After a plain LayerNorm the channel sum is rounding noise. The sign then puts the longer tail on top.
    undecided = agreement.abs() < 1e-3 * sizes[:, :1] ** 2
    agreement = torch.where(undecided, (component**3).sum(1, keepdim=True), agreement)
    component = torch.where(agreement < 0, -component, component) + 0 * agreement
    return component.relu().reshape(len(values), *values.shape[2:])


def finercam(probe: Probe, rivals: int, strength: float) -> Tensor:
    own = probe.classes[:, None]
    distance = (probe.logits - probe.logits.gather(1, own)).abs().scatter(1, own, -1.0)
    nearest = distance.argsort(dim=1, stable=True)[:, 1 : rivals + 1]

    def margin(logits: Tensor) -> Tensor:
        theirs = logits.gather(1, nearest)
        # Taken from every logit, so that it cancels in a contrast, which names its own rival.
        return probe.score_of(logits - strength * (theirs.softmax(1) * theirs).sum(1, keepdim=True))

    return weighted(probe.layer_gradients_of(margin).flatten(2).mean(2), probe.activations)


def scorecam(probe: Probe) -> Tensor:
    def scores(row: int) -> Tensor:
        image, channels = probe.inputs[row], probe.activations[row]
        varies = channels.flatten(1).amax(1) > channels.flatten(1).amin(1)
        # Every constant channel scales to the same empty mask, which goes first and is evaluated once.
        distinct = torch.cat([torch.zeros_like(channels[:1]), channels[varies]])
        found = []
        for part in distinct.split(probe.chunk):
            masks = resized(part, image.shape[1:], align_corners=True)
            masks = masks - spread(masks.flatten(1).amin(1), masks)
            masks = masks / spread(masks.flatten(1).amax(1) + 1e-8, masks)
            found.append(probe.aim_all(probe.evaluate(image * masks[:, None]), row))
        return torch.cat(found)[varies.cumsum(0) * varies].T

    weights = once_for_all_targets(probe, scores).softmax(1)
    # A class against itself scores zero under every mask, which the softmax would turn into equal weights.
    return weighted(weights * (probe.score != 0)[:, None], probe.activations)
