"""The engine fits requests to a model, and runs them on its replicas. Arrays go in and come out."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import nn

from saliency_cli import catalog
from saliency_cli.engine import auto, devices, taps
from saliency_cli.engine.agreement import require_agreement
from saliency_cli.engine.blocks import block_inputs
from saliency_cli.engine.collectors import COLLECTORS
from saliency_cli.engine.job import Job, Normalisation
from saliency_cli.engine.metrics import randomise_upper_layers
from saliency_cli.engine.precision import plain_autograd
from saliency_cli.engine.replica import Replica
from saliency_cli.engine.replicas import CpuReplicas, GpuReplicas, OutOfMemory, Results, gpu_device
from saliency_cli.engine.request import Batch, ImageResult, Request
from saliency_cli.engine.suitability import require_suitable, warn_if_rows_mix
from saliency_cli.engine.views import plan_views
from saliency_cli.errors import SaliencyError, UsageError, gist, warn
from saliency_cli.models import winograd
from saliency_cli.models.copies import copy_to, device_of, weight_sharing_copy
from saliency_cli.models.layers import choose_layers
from saliency_cli.models.optimise import optimise
from saliency_cli.models.survey import Layer, Survey, example_input, survey
from saliency_cli.settings import Settings
from saliency_cli.tasks.base import Task
from saliency_cli.tasks.choose import choose_task

Shape = tuple[int, ...]
Replicas = Callable[[Batch, Job], list[Future[Results | Exception]]]

_GPU_BATCH = 64
_CPU_BATCH, _MOST_CPU_BATCH = (
    4,
    16,
)  # of 224x224 inputs, which stay in the cache; smaller ones go more at a time
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C cannot end a wait
_MOST_CPU_REPLICAS = 8  # each holds a batch's graph and takes turns at the GIL; further cores become threads


class Cancelled(SaliencyError):
    """The replicas were told to stop."""


class Running(NamedTuple):
    """A batch that the replicas have been given."""

    batch: Batch
    request: Request
    rows: int  # that a replica takes at once
    shards: list[Future[Results | Exception]]

    def done(self) -> bool:
        return all(shard.done() for shard in self.shards)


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
        cpu_batch = min(max(_CPU_BATCH * 224**2 // math.prod(shape[1:]), _CPU_BATCH), _MOST_CPU_BATCH)
        self._rows = _chosen(settings.batch_size, _GPU_BATCH if self._gpus else cpu_batch)
        self._survey_at, self._job = lru_cache(32)(self._take_survey), lru_cache(32)(self._make_job)
        self._replicas: Replicas | None = None
        self._randomised_by: int | None = None
        self._lock, self._cancelled = threading.RLock(), threading.Event()
        self.devices = devices.describe(self._gpus, self._count)
        self.task = self._choose_task()
        self.survey = self._survey_at(shape)
        self.layers = choose_layers(self.survey, self._model, settings.layer)
        if self._rows > 1:
            warn_if_rows_mix(model)

    @cached_property
    def choice(self) -> catalog.Choice:
        """What `-m auto` stands for."""
        return auto.choose(self._model, self.survey)

    def check(self, request: Request) -> None:
        """Raises UsageError if the model does not suit the request."""
        self._job(request, self._shape)

    def step(self, request: Request) -> int:
        """Images per call of the replicas. Multi-pass work fills a batch with copies of one image."""
        return self._count * (1 if request.multi_pass else self._rows)

    def cancel(self) -> None:
        """From any thread: the batches started so far raise Cancelled at their next pass."""
        cancelled, self._cancelled = self._cancelled, threading.Event()
        cancelled.set()

    def run(self, batch: Batch, request: Request) -> list[ImageResult]:
        """Any number of rows, in order."""
        results: list[ImageResult] = []
        running: deque[Running] = deque()
        started = 0
        with self._lock:
            try:
                while len(results) < len(batch):
                    while len(running) < 2 and (rows := batch[started : started + self.step(request)]):
                        running.append(self.start(rows, request))  # uploaded while the one before is computed
                        started += len(rows)
                    results += self.finish(running.popleft())
            except BaseException:
                self.cancel()  # after Ctrl-C the replicas' threads would otherwise finish their work
                raise
        return results

    def start(self, batch: Batch, request: Request) -> Running:
        """Queue one step's rows on the replicas."""
        if not batch:
            return Running(batch, request, 0, [])
        job = self._job(request, self._shape if batch.inputs.dtype == "uint8" else batch.inputs.shape[1:])
        cancelled, rows = self._cancelled, self._rows

        def on_passes(passes: int) -> None:
            if cancelled.is_set():
                raise Cancelled("The run was cancelled.")
            if passes:
                self._on_passes(passes)

        running = Running(
            batch, request, rows if request.multi_pass else math.ceil(len(batch) / self._count), []
        )
        with plain_autograd():
            replicas = self._replicas_for(request)
            try:
                running.shards.extend(replicas(batch, replace(job, chunk=rows, on_passes=on_passes)))
            except torch.OutOfMemoryError as error:  # in the upload
                running.shards.append(Future())
                running.shards[0].set_result(OutOfMemory(gist(error)))
        return running

    def finish(self, running: Running) -> list[ImageResult]:
        """Wait for the results. When memory runs out the batch size is halved, also for later batches."""
        while not running.done():
            wait(running.shards, _POLL_SECONDS)
        results: list[ImageResult] = []
        for outcome in (shard.result() for shard in running.shards):
            if isinstance(outcome, OutOfMemory):
                self._halve(running.rows, outcome)
                return self.run(running.batch, running.request)
            if isinstance(outcome, Exception):
                raise outcome
            results += outcome
        return results

    def _halve(self, tried: int, shortage: OutOfMemory) -> None:
        if tried == 1:
            raise SaliencyError(
                f"Out of memory with one image per replica ({shortage}). Try a smaller model or "
                f"input, or {'`--precision bf16`' if self._gpus else '`--cpu-replicas 1`'}."
            )
        if tried <= self._rows:  # otherwise the batch was started before the last halving
            self._rows = tried // 2
            warn(f"Out of memory at a batch of {tried} per replica. Going on with {self._rows}.")

    def _choose_task(self) -> Task:
        """A model that fails on the CPU may be written for CUDA alone, and is then surveyed on a GPU."""

        def choose() -> Task:
            with self._dry_run() as model:
                example = example_input(self._model, self._shape)
                return choose_task(model, example, self._settings)

        try:
            return choose()
        except UsageError as error:
            if not devices.is_about_devices(error.__cause__):
                raise
            if not self._gpus:
                raise UsageError(
                    f"The model runs only on a GPU ({gist(error.__cause__ or error)}). "
                    "Give one with --gpus, or make its forward use the input's device."
                ) from error
        self._model = copy_to(self._model, gpu_device(self._gpus[0]))
        return choose()

    @contextmanager
    def _dry_run(self) -> Iterator[nn.Module]:
        """A copy of the model, so that nothing that it keeps in its forward reaches the replicas."""
        with plain_autograd(), devices.in_use(device_of(self._model)):
            yield weight_sharing_copy(self._model)

    def _take_survey(self, shape: Shape) -> Survey:
        with self._dry_run() as model:
            return survey(model, example_input(self._model, shape), self.task.run)

    def _layers_at(self, shape: Shape) -> tuple[Layer, ...]:
        """The same modules for every size of input, though their grids differ."""
        return choose_layers(self._survey_at(shape), self._model, [layer.name for layer in self.layers])

    def _blocks_at(self, shape: Shape) -> tuple[Layer, ...]:
        return block_inputs(self._model, self._survey_at(shape))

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
        with self._dry_run() as dry:
            for method in request.methods:
                require_suitable(method, dry, found, layers)
        for name in request.collectors:
            COLLECTORS[name].check(layers)
            needs |= COLLECTORS[name].needs
        count = max(map(request.views_of, request.methods), default=1)
        planned = plan_views(count, shape, self._accepts, layers[-1]) if count > 1 else ()
        views = tuple((view, self._layers_at(view.shape), self._blocks_at(view.shape)) for view in planned)
        inputs = self._normalisation, self._settings.precision, self._blocks_at(shape)
        return Job(request, self.task, needs, layers, views, found.readout_tokens, *inputs)

    def _replicas_for(self, request: Request) -> Replicas:
        randomises = any(catalog.METRICS[name].needs_randomised_model for name in request.metrics)
        seed = request.seed if randomises else self._randomised_by
        if self._replicas is None or seed != self._randomised_by:
            randomised = None
            if seed is not None:
                randomised = self._tapped(randomise_upper_layers(self._model, self.survey.call_order, seed))
            replica = Replica(self._tapped(self._fastest_form()), randomised, self.survey.example.dtype)
            check = partial(require_agreement, self._model, self.survey)
            self._replicas = (
                GpuReplicas(replica, self._gpus, check) if self._gpus else CpuReplicas(replica, self._count)
            )
            self._randomised_by = seed
        return self._replicas

    def _fastest_form(self) -> nn.Module:
        if not self._settings.optimize:
            return self._model
        with_winograd = not self._gpus and self._settings.precision == "fp32" and winograd.pays_here()
        with self._dry_run() as model:
            return optimise(model, self.survey, self.layers, with_winograd)

    def _tapped(self, model: nn.Module) -> nn.Module:
        copy = weight_sharing_copy(model)
        taps.install(copy, {layer.name for layer in (*self.layers, *self._blocks_at(self._shape))})
        return copy


def _chosen(setting: str | int, automatic: int) -> int:
    return setting if isinstance(setting, int) else automatic
