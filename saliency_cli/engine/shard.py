"""The whole job for one replica's rows. This, not the classifier, is the module that is replicated."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from saliency_cli import catalog
from saliency_cli.catalog import Need
from saliency_cli.engine import channel_stats
from saliency_cli.engine.job import Batch, Job, Results
from saliency_cli.engine.methods import FUNCTIONS
from saliency_cli.engine.metrics import measure
from saliency_cli.engine.network import Network, plain_autograd
from saliency_cli.engine.probe import Probe, normalised
from saliency_cli.engine.shared_pass import SharedPass
from saliency_cli.engine.views import fuse, merge_views

Notes = dict[str, dict[str, list[Tensor]]]  # method, name, target


class Shard(nn.Module):
    """Rows in, CPU tensors out, and nothing kept: results leave only through the return value."""

    def __init__(self, network: Network, randomised: Network | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.randomised = randomised
        self.input_dtype = dtype

    def forward(self, batch: Batch, job: Job) -> Results:
        with plain_autograd(batch.inputs.device.type):
            shared = SharedPass(self.network, batch._replace(inputs=self._model_input(batch, job)), job)
            notes: Notes = {method: {} for method in job.methods}
            maps = _maps(shared, notes)
            curves = self._measure(shared, maps, notes)
            return _on_cpu(
                {
                    "logits": shared.raw_logits,
                    "probabilities": self.network.head.probabilities(shared.logits),
                    "classes": shared.batch.wanted,
                    "maps": maps,
                    "metrics": {method: _stacked(named) for method, named in notes.items()},
                    "curves": {method: _stacked(named) for method, named in curves.items()},
                    "tensors": _tensors(shared) if job.tensors else {},
                    "statistics": channel_stats.partials(shared) if job.statistics else {},
                }
            )

    def _model_input(self, batch: Batch, job: Job) -> Tensor:
        if batch.inputs.dtype != torch.uint8:
            # A tensor made under inference_mode can never join a graph, but its copy can.
            return batch.inputs.to(self.input_dtype, copy=batch.inputs.is_inference())
        assert job.normalisation is not None
        images = batch.inputs.movedim(-1, 1).contiguous().to(self.input_dtype) / 255
        return normalised(images, job.normalisation)

    def _measure(self, shared: SharedPass, maps: dict[str, Tensor], notes: Notes) -> Notes:
        """Add the job's metrics to `notes`, and return their curves."""
        job = shared.job
        curves: Notes = {method: {} for method in maps}
        controls = {}
        if "randomisation" in job.metrics:
            assert self.randomised is not None
            controls = _maps(SharedPass(self.randomised, shared.batch, job))
        for method in maps:
            for name in job.metrics:
                for target in _targets(shared):
                    values, curve = measure(
                        name,
                        Probe(shared, method, target, None),
                        maps[method][:, target],
                        kind=catalog.METHODS[method].kind,
                        boxes=shared.batch.boxes,
                        randomised=controls[method][:, target] if controls else None,
                        **catalog.options_of(name, job.options),
                    )
                    notes[method].setdefault(name, []).append(values)
                    if curve is not None:
                        curves[method].setdefault(name, []).append(curve)
        return curves


def _maps(shared: SharedPass, notes: Notes | None = None) -> dict[str, Tensor]:
    """Every method's (N, T, *spatial) maps, the CAMs averaged over the job's views."""
    job, batch = shared.job, shared.batch
    maps = _maps_of_pass(shared, notes)
    cams = tuple(method for method in job.methods if catalog.METHODS[method].is_cam)
    if not cams or len(job.views) < 2:
        return maps
    seen = [maps]
    for view, layers in job.views[1:]:
        of_view = replace(job, layers=layers, methods=cams, tensors=False, statistics=False)
        changed = batch._replace(inputs=view.apply(batch.inputs))
        seen.append(_maps_of_pass(SharedPass(shared.network, changed, of_view)))
    views = tuple(view for view, _ in job.views)
    return maps | {
        method: _by_target(
            merge_views(views, [each[method][:, target] for each in seen]) for target in _targets(shared)
        )
        for method in cams
    }


def _maps_of_pass(shared: SharedPass, notes: Notes | None = None) -> dict[str, Tensor]:
    job = shared.job

    def one_map(method: str, target: int) -> Tensor:
        per_layer = Need.ACTIVATIONS in catalog.METHODS[method].needs
        layers = job.layers if per_layer else job.layers[-1:] or (None,)
        probes = [Probe(shared, method, target, layer) for layer in layers]
        fused = fuse(
            [FUNCTIONS[method](probe, **catalog.options_of(method, job.options)) for probe in probes]
        )
        if notes is not None:
            for name, values in probes[-1].notes.items():
                notes[method].setdefault(name, []).append(values)
        return fused

    return {
        method: _by_target(one_map(method, target) for target in _targets(shared)) for method in job.methods
    }


def _tensors(shared: SharedPass) -> dict[str, Tensor]:
    found: dict[str, list[Tensor]] = {}
    for target in _targets(shared):
        layers, inputs = shared.gradients(target)
        assert inputs is not None
        found.setdefault("input_gradients", []).append(inputs)
        for name, activations in shared.activations.items():
            found.setdefault(f"activations.{name}", []).append(activations)
            found.setdefault(f"gradients.{name}", []).append(layers[name])
    return _stacked(found)


def _targets(shared: SharedPass) -> range:
    return range(shared.batch.wanted.shape[1])


def _by_target(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(tensors), dim=1)


def _stacked(named: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {name: _by_target(tensors) for name, tensors in named.items()}


def _on_cpu(results: Results) -> Results:
    """Each replica makes its own copy to the CPU, so no GPU ever holds another's rows."""
    return {
        name: _on_cpu(value) if isinstance(value, dict) else value.detach().cpu().contiguous()
        for name, value in results.items()
    }
