"""Running a shard module on several devices at once. The only file that knows DataParallel."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from saliency_cli.engine.devices import compute_cores
from saliency_cli.engine.job import Batch, Job, Results
from saliency_cli.models.classifier import twin


def concatenate(parts: Sequence[Any]) -> Any:
    """Join tensors, or nested dicts of them, row-wise and in order."""
    if isinstance(parts[0], dict):
        return {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def _outcome(shard: nn.Module, batch: Batch, job: Job) -> Results | Exception:
    """An exception travels as a value: DataParallel would rebuild it, with a traceback for its message."""
    try:
        return shard(batch, job)
    except Exception as error:
        return error


def _gather(outcomes: Sequence[Results | Exception]) -> Results:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return concatenate(outcomes)


class GpuReplicas(nn.DataParallel):
    """DataParallel with no traffic between GPUs: weights go out once, and results go to the CPU."""

    def __init__(self, shard: nn.Module, gpus: Sequence[int]) -> None:
        super().__init__(copy.deepcopy(shard), list(gpus))
        first = self.module.to(self.src_device_obj)
        kind = self.src_device_obj.type
        on_gpu = {gpu: copy.deepcopy(shard).to(torch.device(kind, gpu)) for gpu in set(gpus) - {gpus[0]}}
        self._replicas = [twin(on_gpu.get(gpu, first)) for gpu in gpus]  # a list, so not submodules

    def forward(self, batch: Batch, job: Job) -> Results:
        if self.src_device_obj.type == "cuda":
            batch = batch._replace(inputs=batch.inputs.contiguous().pin_memory())
        with _without_tf32():
            return super().forward(batch, job)

    def replicate(self, module: nn.Module, device_ids: Sequence[int | torch.device]) -> list[nn.Module]:
        return self._replicas[: len(device_ids)]

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return super().parallel_apply([partial(_outcome, replica) for replica in replicas], inputs, kwargs)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Results:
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
    """The same shard module in threads. A core per shard beats all cores on one batch."""

    def __init__(self, shard: nn.Module, count: int) -> None:
        self._replicas = [twin(shard) for _ in range(count)]
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="replica")

    def __call__(self, batch: Batch, job: Job) -> Results:
        rows = len(batch.inputs)
        count = min(rows, len(self._replicas))
        shards = [batch.rows(rows * i // count, rows * (i + 1) // count) for i in range(count)]
        callers_threads, threads = torch.get_num_threads(), max(1, compute_cores() // count)

        def work(replica: nn.Module, shard: Batch) -> Results | Exception:
            if torch.get_num_threads() != threads:  # setting it also empties the kernel cache
                torch.set_num_threads(threads)
            return _outcome(replica, shard, job)

        try:
            return _gather(list(self._pool.map(work, self._replicas, shards)))
        finally:
            torch.set_num_threads(callers_threads)  # a worker's setting is also new threads' default
