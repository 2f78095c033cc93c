"""The engine fits requests to a model, and runs them on its replicas. Arrays go in and come out."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from torch import nn

from saliency_cli import catalog
from saliency_cli.engine import devices, taps
from saliency_cli.engine.collectors import COLLECTORS
from saliency_cli.engine.job import Job, Normalisation
from saliency_cli.engine.metrics import randomise_upper_layers
from saliency_cli.engine.precision import plain_autograd
from saliency_cli.engine.replica import Replica
from saliency_cli.engine.replicas import CpuReplicas, GpuReplicas
from saliency_cli.engine.request import Batch, ImageResult, Request
from saliency_cli.engine.suitability import require_suitable, warn_if_rows_mix
from saliency_cli.engine.views import plan_views
from saliency_cli.errors import SaliencyError, gist, warn
from saliency_cli.models import winograd
from saliency_cli.models.copies import weight_sharing_copy
from saliency_cli.models.layers import choose_layers
from saliency_cli.models.optimise import optimise
from saliency_cli.models.survey import Layer, Survey, example_input, survey
from saliency_cli.settings import Settings
from saliency_cli.tasks.choose import choose_task

Shape = tuple[int, ...]
Replicas = Callable[[Batch, Job], list[ImageResult]]

_GPU_BATCH, _CPU_BATCH = 64, 4
_MOST_CPU_REPLICAS = 8  # each holds a batch's graph and takes turns at the GIL; further cores become threads


class Cancelled(SaliencyError):
    """The replicas were told to stop."""


class Engine:
    """`model` is a private copy, and `shape` that of one input. It goes to its devices at the first batch.

    `on_passes` is told how many passes were just made, from the replicas' threads.
    """

    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        settings: Settings,
        normalisation: Normalisation | None,
        on_passes: Callable[[int], None] = lambda passes: None,
    ) -> None:
        self._model, self._shape, self._settings = model, shape, settings
        self._normalisation, self._on_passes = normalisation, on_passes
        self._gpus = devices.resolve_gpus(settings.gpus)
        cpu_replicas = _chosen(settings.cpu_replicas, min(devices.compute_cores(), _MOST_CPU_REPLICAS))
        self._count = len(self._gpus) or cpu_replicas
        self._rows = _chosen(settings.batch_size, _GPU_BATCH if self._gpus else _CPU_BATCH)
        self._survey_at, self._job = lru_cache(32)(self._take_survey), lru_cache(32)(self._make_job)
        self._replicas: Replicas | None = None
        self._randomised_by: int | None = None
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self.devices = devices.describe(self._gpus, self._count)
        with plain_autograd():
            self.task = choose_task(model, example_input(model, shape), settings)
        self.survey = self._survey_at(shape)
        self.layers = choose_layers(self.survey, model, settings.layer)
        if self._rows > 1:
            warn_if_rows_mix(model)

    def check(self, request: Request) -> None:
        """Raises UsageError if the model does not suit the request."""
        self._job(request, self._shape)

    def step(self, request: Request) -> int:
        """Images per call of the replicas. Multi-pass work fills a batch with copies of one image."""
        return self._count * (1 if request.multi_pass else self._rows)

    def cancel(self) -> None:
        """From any thread: the replicas raise Cancelled at their next pass."""
        self._cancelled.set()

    def run(self, batch: Batch, request: Request) -> list[ImageResult]:
        """All rows, in order. When memory runs out the batch is halved, for this call and later ones."""
        job = self._job(request, self._shape if batch.inputs.dtype == "uint8" else batch.inputs.shape[1:])
        results: list[ImageResult] = []
        with self._lock, plain_autograd():
            replicas = self._replicas_for(request)
            while rows := batch[len(results) : len(results) + self.step(request)]:
                if done := self._attempt(replicas, rows, job):
                    results += done
                else:
                    devices.release_memory()
        return results

    def _take_survey(self, shape: Shape) -> Survey:
        with plain_autograd():
            return survey(self._model, example_input(self._model, shape), self.task.run)

    def _layers_at(self, shape: Shape) -> tuple[Layer, ...]:
        """The same modules for every size of input, though their grids differ."""
        return choose_layers(self._survey_at(shape), self._model, [layer.name for layer in self.layers])

    def _accepts(self, shape: Shape) -> bool:
        try:
            return all(layer.layout for layer in self._layers_at(shape))
        except SaliencyError:  # a ViT, say, takes one size only
            return False

    def _make_job(self, request: Request, shape: Shape) -> Job:
        found, layers, needs = (
            self._survey_at(shape),
            self._layers_at(shape),
            catalog.needs_of(request.methods),
        )
        with plain_autograd():
            for method in request.methods:
                require_suitable(method, self._model, found, layers)
        for name in request.collectors:
            COLLECTORS[name].check(layers)
            needs |= COLLECTORS[name].needs
        has_views = request.views > 1 and any(catalog.METHODS[method].is_cam for method in request.methods)
        planned = plan_views(request.views, shape, self._accepts, layers[-1]) if has_views else ()
        views = tuple((view, self._layers_at(view.shape)) for view in planned)
        inputs = self._normalisation, self._settings.precision
        return Job(request, self.task, needs, layers, views, found.readout_tokens, *inputs)

    def _attempt(self, replicas: Replicas, batch: Batch, job: Job) -> list[ImageResult] | None:
        """The results, or None when they are worth another try with the now smaller batch."""
        abandoned = threading.Event()

        def on_passes(passes: int) -> None:
            if self._cancelled.is_set() or abandoned.is_set():
                raise Cancelled("The run was cancelled.")
            self._on_passes(passes)

        try:
            return replicas(batch, replace(job, chunk=self._rows, on_passes=on_passes))
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            tried = self._rows if job.request.multi_pass else math.ceil(len(batch) / self._count)
            if tried == 1:
                raise SaliencyError(
                    f"Out of memory with one image per replica ({gist(error)}). Try a smaller model or "
                    f"input, or {'`--precision bf16`' if self._gpus else '`--cpu-replicas 1`'}."
                ) from error
            self._rows = tried // 2
            warn(f"Out of memory at a batch of {tried} per replica. Going on with {self._rows}.")
            return None
        finally:
            abandoned.set()  # after Ctrl-C the replicas' threads would otherwise finish their work

    def _replicas_for(self, request: Request) -> Replicas:
        randomises = any(catalog.METRICS[name].needs_randomised_model for name in request.metrics)
        seed = request.seed if randomises else self._randomised_by
        if self._replicas is None or seed != self._randomised_by:
            randomised = None
            if seed is not None:
                randomised = self._tapped(randomise_upper_layers(self._model, self.survey.call_order, seed))
            replica = Replica(self._tapped(self._fastest_form()), randomised, self.survey.example.dtype)
            self._replicas = (
                GpuReplicas(replica, self._gpus) if self._gpus else CpuReplicas(replica, self._count)
            )
            self._randomised_by = seed
        return self._replicas

    def _fastest_form(self) -> nn.Module:
        if not self._settings.optimize:
            return self._model
        with_winograd = not self._gpus and self._settings.precision == "fp32" and winograd.pays_here()
        return optimise(self._model, self.survey, self.layers, with_winograd)

    def _tapped(self, model: nn.Module) -> nn.Module:
        copy = weight_sharing_copy(model)
        taps.install(copy, [layer.name for layer in self.layers])
        return copy


def _chosen(setting: str | int, automatic: int) -> int:
    return setting if isinstance(setting, int) else automatic
