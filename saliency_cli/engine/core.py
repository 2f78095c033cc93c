"""The engine behind Explainer and the batch stage: plans jobs for a model, and runs them on its replicas."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from saliency_cli import catalog
from saliency_cli.engine import channel_stats, devices
from saliency_cli.engine.job import Batch, Job, Normalisation, Results
from saliency_cli.engine.metrics import randomise_upper_layers
from saliency_cli.engine.network import Network, plain_autograd
from saliency_cli.engine.replicas import CpuReplicas, GpuReplicas, concatenate
from saliency_cli.engine.shard import Shard
from saliency_cli.engine.suitability import require_suitable, warn_if_rows_mix
from saliency_cli.engine.views import plan_views
from saliency_cli.errors import SaliencyError, UsageError, gist
from saliency_cli.models import winograd
from saliency_cli.models.layers import choose_layers, convolutions_follow
from saliency_cli.models.optimise import Optimised, optimise
from saliency_cli.models.survey import Layer, survey
from saliency_cli.settings import Settings

Shape = tuple[int, ...]

log = logging.getLogger(__name__)

_GPU_BATCH, _CPU_BATCH = 64, 4
_MOST_CPU_REPLICAS = 8  # each holds a batch's graph and takes turns at the GIL; further cores become threads


class Cancelled(SaliencyError):
    """The replicas were told to stop."""


class Engine:
    """`model` is a private copy. Of the settings, only the layer, the head and the devices are read."""

    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        settings: Settings,
        normalisation: Normalisation | None,
        pulse: Callable[[int], None] | None = None,
    ) -> None:
        self._model, self._settings, self._normalisation, self._pulse = model, settings, normalisation, pulse
        self._gpus = devices.resolve_gpus(settings.gpus)
        cpu_replicas = _chosen(settings.cpu_replicas, min(devices.compute_cores(), _MOST_CPU_REPLICAS))
        self._count = len(self._gpus) or cpu_replicas
        self._rows = _chosen(settings.batch_size, _GPU_BATCH if self._gpus else _CPU_BATCH)
        self._survey_at = lru_cache(32)(partial(survey, model, head=settings.head))
        self._suitable: set[tuple[str, Shape]] = set()
        self._replicas: Callable[[Batch, Job], Results] | None = None
        self._randomised_by: int | None = None
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self.devices = devices.describe(self._gpus, self._count)
        self.survey = self._survey_at(shape)
        self.layers = choose_layers(self.survey, model, settings.layer)
        if self._rows > 1:
            warn_if_rows_mix(model)

    def _layers_at(self, shape: Shape) -> tuple[Layer, ...]:
        """The same modules for every size of input, though their grids differ."""
        names = [layer.name for layer in self.layers]
        return choose_layers(self._survey_at(shape), self._model, names) if names else ()

    def _accepts(self, shape: Shape) -> bool:
        try:
            return all(layer.layout for layer in self._layers_at(shape))
        except SaliencyError:  # a ViT, say, takes one size only
            return False

    def plan(self, shape: Shape, methods: Sequence[str] = (), views: int = 1, **work: Any) -> Job:
        """A job for inputs of one shape, or a UsageError if the model does not suit it."""
        found, layers = self._survey_at(shape), self._layers_at(shape)
        for method in methods:
            if (method, shape) not in self._suitable:
                with plain_autograd():
                    require_suitable(method, self._model, found, layers)
                self._suitable.add((method, shape))
        job = Job(
            layers,
            tuple(methods),
            early_layers=convolutions_follow(layers, found, self._model),
            readout_tokens=found.readout_tokens,
            normalisation=self._normalisation,
            **work,
        )
        for layer in layers if job.tensors or job.statistics else ():
            if not layer.shape:
                raise UsageError(f"The layer {layer.name!r} gives no tensor per image. Choose another.")
        if job.statistics:
            channel_stats.require_channels(layers)
        if views > 1 and any(catalog.METHODS[method].is_cam for method in methods):
            planned = plan_views(views, shape, self._accepts, layers[-1])
            job = replace(job, views=tuple((view, self._layers_at(view.shape)) for view in planned))
        return job

    def step(self, job: Job) -> int:
        """Images per call of the replicas. Multi-pass work fills a batch with copies of one image."""
        return self._count * (1 if job.multi_pass else self._rows)

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self, batch: Batch, job: Job) -> Results:
        """All rows, in order. When memory runs out the batch is halved, for this call and later ones."""
        self._require_known_classes(batch)
        parts: list[Results] = []
        done = 0
        with self._lock, plain_autograd():
            replicas = self._replicas_for(job)
            while done < len(batch.inputs):
                rows = batch.rows(done, done + self.step(job))
                if (results := self._attempt(replicas, rows, job)) is None:
                    devices.release_memory()
                else:
                    parts.append(results)
                    done += len(rows.inputs)
        return concatenate(parts)

    def _attempt(self, replicas: Callable[[Batch, Job], Results], batch: Batch, job: Job) -> Results | None:
        """The results, or None when they are worth another try with the now smaller batch."""
        abandoned = threading.Event()

        def pulse(passes: int) -> None:
            if self._cancelled.is_set() or abandoned.is_set():
                raise Cancelled("The run was cancelled.")
            if self._pulse:
                self._pulse(passes)

        try:
            return replicas(batch, replace(job, chunk=self._rows, pulse=pulse))
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            tried = self._rows if job.multi_pass else math.ceil(len(batch.inputs) / self._count)
            if tried == 1:
                raise SaliencyError(
                    f"Out of memory with one image per replica ({gist(error)}). Try a smaller model or "
                    f"--input-size, or {'--precision bf16' if self._gpus else '--cpu-replicas 1'}."
                ) from error
            self._rows = tried // 2
            log.warning("Out of memory at a batch of %d per replica. Going on with %d.", tried, self._rows)
            return None
        finally:
            abandoned.set()  # after Ctrl-C the replicas' threads would otherwise finish their work

    def _require_known_classes(self, batch: Batch) -> None:
        """On a GPU a bad index is an assertion that takes the whole process with it."""
        classes = self.survey.head.classes
        if (highest := int(torch.maximum(batch.wanted, batch.against).max())) >= classes:
            raise UsageError(f"There is no class {highest}: the model's classes are 0 to {classes - 1}.")
        if (rank := -int(batch.wanted.min())) > classes:
            raise UsageError(f"There is no top{rank}: the model has {classes} classes.")

    def _replicas_for(self, job: Job) -> Callable[[Batch, Job], Results]:
        seed = job.seed if "randomisation" in job.metrics else self._randomised_by
        if self._replicas is None or seed != self._randomised_by:
            shard = self._shard(seed)
            self._replicas = GpuReplicas(shard, self._gpus) if self._gpus else CpuReplicas(shard, self._count)
            self._randomised_by = seed
        return self._replicas

    def _shard(self, randomising_seed: int | None) -> Shard:
        def network(model: nn.Module, optimised: Optimised | None = None) -> Network:
            names = [layer.name for layer in self.layers]
            return Network(model, self.survey.head, names, self._settings.precision, optimised)

        model, optimised, randomised = self._model, None, None
        if randomising_seed is not None:
            randomised = network(randomise_upper_layers(model, self.survey.call_order, randomising_seed))
        if self._settings.optimize:
            with_winograd = not self._gpus and self._settings.precision == "fp32" and winograd.pays_here()
            optimised = optimise(model, self.survey, self.layers, with_winograd)
        return Shard(network(model, optimised), randomised, self.survey.example.dtype)


def _chosen(setting: str | int, automatic: int) -> int:
    return setting if isinstance(setting, int) else automatic


def hashed(keys: Iterable[bytes]) -> Tensor:
    """Image keys as a tensor, which scatter splits with the images. A list would reach each replica whole."""
    return torch.tensor([int.from_bytes(hashlib.sha256(key).digest()[:7]) for key in keys], dtype=torch.int64)
