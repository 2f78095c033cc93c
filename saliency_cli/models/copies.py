"""Copies of a model, so that the caller's own is never changed or run."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from saliency_cli.errors import reported_as

Module = TypeVar("Module", bound=nn.Module)


def private_copy(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """A frozen copy in eval mode on the CPU, in at least float32, without parallel or compile wrappers.

    `share_weights` saves their memory, for a model that nobody will train.
    """
    remedy = "Pass the network without what holds it back, such as a trainer, a lock or an open file."
    with reported_as("The model cannot be copied", remedy), torch.inference_mode(False):
        memo: dict[int, Any] = {
            id(p): nn.Parameter(_plain(p, not share_weights), False) for p in model.parameters()
        }
        with _PlainCopies():
            for module in reversed(list(model.modules())):
                if (inner := _wrapped(module)) is not None:
                    memo[id(module)] = copy.deepcopy(inner, memo)
            private = copy.deepcopy(model, memo)
        for parameter in private.parameters():  # TorchScript makes its own copies
            parameter.detach_()
    private.eval()  # overrides of train() often return nothing
    return private


def weight_sharing_copy(module: Module) -> Module:
    """A copy with its own attributes, buffers and hooks, which shares the frozen weights."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    return module._modules.get("_orig_mod")


def _plain(tensor: Tensor, copy: bool = True) -> Tensor:
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=copy)


class _PlainCopies(TorchFunctionMode):
    """deepcopy refuses the computed weights that pruning leaves, and would copy GPU tensors on the GPU."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _plain(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
