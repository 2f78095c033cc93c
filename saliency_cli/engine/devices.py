"""Which devices there are, which to use, and what running out of their memory looks like."""

import gc

import torch
from torch import cuda

from saliency_cli import host
from saliency_cli.errors import UsageError, counted
from saliency_cli.settings import values


def visible_gpus() -> list[str]:
    """The GPUs' names, by id."""
    return [cuda.get_device_name(gpu) for gpu in range(_gpu_count())]


def _gpu_count() -> int:
    return cuda.device_count() if cuda.is_available() else 0


def resolve_gpus(choice: object) -> tuple[int, ...]:
    """The ids to use; none means the CPU. Only "auto" ever falls back to the CPU."""
    asked = values.gpus(choice)
    if asked == "none":
        return ()
    present = tuple(range(_gpu_count()))
    if asked == "auto":
        return present[:1]
    ids = present if isinstance(asked, str) else asked
    if ids and set(ids) <= set(present):
        return ids
    missing = ", ".join(str(gpu) for gpu in sorted(set(ids) - set(present)))
    problem = f"There is no GPU {missing}" if missing else "There is no GPU"
    visible = ", ".join(f"{gpu} ({name})" for gpu, name in enumerate(visible_gpus()))
    build = "" if visible or torch.backends.cuda.is_built() else " (this torch was built without CUDA)"
    raise UsageError(
        f"{problem}. Visible GPUs: {visible or 'none'}{build}. To use the CPU, give `--gpus none`."
    )


def compute_cores() -> int:
    """Cores for the model: those that the machine leaves us, unless torch was told to use fewer."""
    return min(host.usable_cores(), torch.get_num_threads())


def describe(gpus: tuple[int, ...], replicas: int) -> str:
    if not gpus:
        return f"CPU, {counted(replicas, 'replica')}"
    names = ", ".join(dict.fromkeys(cuda.get_device_name(gpu) for gpu in gpus))
    return f"GPU{'s' if len(gpus) > 1 else ''} {','.join(map(str, gpus))} ({names})"


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, cuDNN and cuBLAS raise plain RuntimeErrors.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def release_memory() -> None:
    gc.collect()  # a failed pass's tensors hang on its traceback, which is a cycle
    cuda.empty_cache()
