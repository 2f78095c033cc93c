"""Running replicas on several devices at once. The only file that knows DataParallel."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from saliency_cli.engine.devices import compute_cores
from saliency_cli.engine.job import Job, Shard
from saliency_cli.engine.request import Batch, ImageResult
from saliency_cli.models.copies import weight_sharing_copy


def _outcome(replica: nn.Module, shard: Shard, job: Job) -> list[ImageResult] | Exception:
    """An exception travels as a value: DataParallel would rebuild it, with a traceback for its message."""
    try:
        return replica(shard, job)
    except Exception as error:
        return error


def _gather(outcomes: Iterable[list[ImageResult] | Exception]) -> list[ImageResult]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results += outcome
    return results


class GpuReplicas(nn.DataParallel):
    """DataParallel with no traffic between GPUs: weights go out once, and results go to the CPU."""

    def __init__(self, replica: nn.Module, gpus: Sequence[int]) -> None:
        super().__init__(copy.deepcopy(replica), list(gpus))
        first = self.module.to(self.src_device_obj)
        kind = self.src_device_obj.type
        on_gpu = {gpu: copy.deepcopy(replica).to(torch.device(kind, gpu)) for gpu in set(gpus) - {gpus[0]}}
        self._replicas = [
            weight_sharing_copy(on_gpu.get(gpu, first)) for gpu in gpus
        ]  # a list, so not submodules

    def forward(self, batch: Batch, job: Job) -> list[ImageResult]:
        with _without_tf32():
            outcomes = self.parallel_apply(self._replicas, *self.scatter((batch, job), None, self.device_ids))
        return self.gather(outcomes, self.output_device)

    def scatter(self, inputs: tuple[Any, ...], kwargs: Any, device_ids: Sequence[int | torch.device]) -> Any:
        """torch splits the tensors. A list would reach each replica whole, so the queries are split here."""
        whole, job = Shard.of(inputs[0]), inputs[1]
        pixels = whole.inputs.pin_memory() if self.src_device_obj.type == "cuda" else whole.inputs
        parts, kwargs = super().scatter((pixels, whole.boxes), kwargs, device_ids)
        queries = iter(whole.queries)
        return [(Shard(rows, list(islice(queries, len(rows))), boxes), job) for rows, boxes in parts], kwargs

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return super().parallel_apply(
            [partial(_outcome, replica) for replica in replicas[: len(inputs)]], inputs, kwargs
        )

    def gather(self, outputs: Any, output_device: int | torch.device) -> list[ImageResult]:
        return _gather(outputs)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to ten bits, and maps would then depend on the device."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


class CpuReplicas:
    """The same replicas in threads. A core per shard beats all cores on one batch."""

    def __init__(self, replica: nn.Module, count: int) -> None:
        self._replicas = [weight_sharing_copy(replica) for _ in range(count)]
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="replica")

    def __call__(self, batch: Batch, job: Job) -> list[ImageResult]:
        rows = len(batch.inputs)
        count = min(rows, len(self._replicas))
        shards = [Shard.of(batch[rows * i // count : rows * (i + 1) // count]) for i in range(count)]
        callers_threads, threads = torch.get_num_threads(), max(1, compute_cores() // count)

        def work(replica: nn.Module, shard: Shard) -> list[ImageResult] | Exception:
            if torch.get_num_threads() != threads:  # setting it also empties the kernel cache
                torch.set_num_threads(threads)
            return _outcome(replica, shard, job)

        try:
            return _gather(list(self._pool.map(work, self._replicas, shards)))
        finally:
            torch.set_num_threads(callers_threads)  # a worker's setting is also new threads' default
