"""How far a map can be trusted: one number per image, NaN where there is nothing to measure."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from saliency_cli.catalog import Kind
from saliency_cli.engine.methods.sweeps import per_image
from saliency_cli.engine.probe import Probe
from saliency_cli.engine.spatial import blurred, peaks, resized, spread
from saliency_cli.models.classifier import private_copy

_BORDER = 0.1  # of each side


def measure(
    name: str,
    probe: Probe,
    maps: Tensor,
    *,
    kind: Kind = "cam",
    boxes: Tensor | None = None,
    randomised: Tensor | None = None,
    steps: int = 16,
) -> tuple[Tensor, Tensor | None]:
    """The metric for each image, and the curves behind deletion and insertion."""
    full = resized(maps, probe.inputs.shape[2:])
    mass = (full - spread(full.flatten(1).amin(1), full) if kind == "relative" else full).relu()
    curves = None
    match name:
        case "deletion" | "insertion":
            curves = per_image(probe, lambda row: _curve(probe, row, full[row], name == "insertion", steps))
            values = (curves[:, 1:] + curves[:, :-1]).mean(1) / 2
        case "drop":
            values = _drop(probe, mass / peaks(mass))
        case "pointing" | "energy" if boxes is not None:
            values = (
                _pointing(probe, mass, boxes) if name == "pointing" else _share(mass, boxes).nan_to_num(0)
            )
            values = values.masked_fill(~boxes.flatten(1).any(1), math.nan)
        case "randomisation" if randomised is not None:
            values = _rank_correlation(maps.flatten(1), randomised.flatten(1))
        case "border":
            values = 1 - _share(mass, _interior(mass.shape[1:]).to(mass))
        case _:
            values = maps.new_full((len(maps),), math.nan)
    no_target = probe.score == 0  # a class contrasted with itself
    return values.masked_fill(no_target | ~maps.flatten(1).isfinite().all(1), math.nan), curves


def _shuffle(probe: Probe, row: int, values: Tensor) -> Tensor:
    """Ties are broken in this order. By position, a map's zeros would be taken from the top row down."""
    return torch.from_numpy(probe.rng(row).permutation(values.numel())).to(values.device)


def _curve(probe: Probe, row: int, values: Tensor, inserting: bool, steps: int) -> Tensor:
    image, shuffle = probe.inputs[row], _shuffle(probe, row, values)
    order = shuffle[values.flatten()[shuffle].argsort(descending=True, stable=True)]
    ranks = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)).to(order.device))
    start, end = (blurred(image), image) if inserting else (image, torch.zeros_like(image))
    counts = (torch.arange(steps + 1) * len(order) // steps).to(order.device)
    points = []
    for part in (counts[:-1] if inserting else counts[1:]).split(probe.chunk):
        changed = (ranks < part[:, None]).reshape(len(part), 1, *values.shape)
        points.append(_probability(probe, row, probe.evaluate(torch.where(changed, end, start))))
    whole = _probability(probe, row, probe.logits[row : row + 1])  # the shared pass has this end already
    return torch.cat([*points, whole] if inserting else [whole, *points])


def _probability(probe: Probe, row: int, logits: Tensor) -> Tensor:
    return probe.aim(probe.probabilities_of(logits), row)


def _drop(probe: Probe, masks: Tensor) -> Tensor:
    kept = torch.cat([probe.evaluate(part) for part in (probe.inputs * masks[:, None]).split(probe.chunk)])
    before, after = per_image(
        probe, lambda row: _probability(probe, row, torch.stack([probe.logits[row], kept[row]]))
    ).T
    return (1 - after / before).clamp(0, 1).masked_fill(before <= 0, math.nan)


def _pointing(probe: Probe, mass: Tensor, boxes: Tensor) -> Tensor:
    def hit(row: int) -> Tensor:
        shuffle = _shuffle(probe, row, mass[row])
        top, place = mass[row].flatten()[shuffle].max(0, keepdim=True)
        return (boxes[row].flatten()[shuffle[place]] & (top > 0))[0]  # a blank map points at nothing

    return per_image(probe, hit).to(mass)


def _share(mass: Tensor, region: Tensor) -> Tensor:
    return ((mass * region).flatten(1).sum(1) / mass.flatten(1).sum(1)).clamp_max(1)


def _interior(size: Sequence[int]) -> Tensor:
    inside = torch.zeros(*size)
    inside[*(slice(round(side * _BORDER), side - round(side * _BORDER)) for side in size)] = 1
    return inside


def _centred_ranks(values: Tensor) -> Tensor:
    """Equal values share their mean rank."""
    values = values.contiguous()
    ordered = values.sort(1).values
    below, up_to = (torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (below + up_to - values.shape[1]).to(values) / values.shape[1]


def _rank_correlation(ours: Tensor, theirs: Tensor) -> Tensor:
    """Spearman's. A map that turns blank did follow the model, and scores 0. A blank one has no score."""
    a, b = _centred_ranks(ours), _centred_ranks(theirs)
    correlation = (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1).clamp_min(1e-12))
    return correlation.clamp(-1, 1).masked_fill(~theirs.isfinite().all(1), math.nan)


def randomise_upper_layers(model: nn.Module, call_order: Sequence[str], seed: int) -> nn.Module:
    """A copy in which the later half of the matrices and kernels are Gaussian noise of the same size."""
    copy = private_copy(model)
    modules = dict(copy.named_modules())
    weights = [
        parameter
        for module in call_order
        for name, parameter in modules[module].named_parameters(recurse=False)
        if "weight" in name and parameter.ndim > 1
    ] or list(copy.parameters())
    generator = torch.Generator().manual_seed(seed)
    for weight in weights[len(weights) // 2 :]:
        weight.data = (
            torch.randn(weight.shape, generator=generator).to(weight) * weight.square().mean().sqrt()
        )
    return copy
