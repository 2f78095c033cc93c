"""Any classifier, seen one way: a frozen private copy that gives a row of logits per image."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from saliency_cli.errors import SaliencyError, UsageError, gist

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

_LOGIT_KEYS = ("logits", "logit", "out", "output", "pred", "preds", "predictions", "scores", "probs")
_FINAL_OPS = {
    "softmax": "softmax",
    "special_softmax": "softmax",
    "log_softmax": "log_softmax",
    "special_log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
}


def private_copy(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """A frozen copy in eval mode on the CPU, in at least float32, without parallel or compile wrappers.

    `share_weights` saves their memory, for a model that nobody will train.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    try:
        with torch.inference_mode(False):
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
    except Exception as error:
        raise SaliencyError(
            f"The model cannot be copied ({gist(error)}). Pass the network without what holds it back, "
            "such as a trainer, a lock or an open file."
        ) from error
    private.eval()  # overrides of train() often return nothing
    return private


def twin(module: Module) -> Module:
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


@dataclass(frozen=True)
class Head:
    """How a model's outputs stand for classes. `final_op` is what the model itself applies to its logits."""

    kind: Literal["softmax", "sigmoid"]
    outputs: int
    final_op: str | None = None

    @property
    def classes(self) -> int:
        return max(2, self.outputs)

    def class_logits(self, raw: Tensor) -> Tensor:
        """One logit is evidence for class 1, and its negative is evidence for class 0."""
        return torch.cat([-raw, raw], dim=-1) if self.outputs == 1 else raw

    def probabilities(self, class_logits: Tensor) -> Tensor:
        return class_logits.softmax(-1) if self.kind == "softmax" else class_logits.sigmoid()


def read_logits(model: nn.Module, x: Tensor, head: Head) -> Tensor:
    """(N, outputs). Probabilities have vanishing gradients, so the logits beneath them are taken."""
    if head.final_op is None:
        return _scores(model(x), len(x), head.outputs)[0]
    with _Squashings(len(x) * head.outputs) as seen:
        scores = _scores(model(x), len(x), head.outputs)[0]
    # Comparing values would make a GPU wait, so it is done only when there is a choice.
    _, logits, _ = seen.calls[0] if len(seen.calls) == 1 else seen.giving(scores)[-1]
    return logits.reshape(scores.shape)


def find_head(model: nn.Module, x: Tensor, kind: str = "auto", warn: bool = True) -> tuple[Head, Tensor]:
    """The head and the logits, from one forward pass."""
    if kind not in ("auto", "softmax", "sigmoid"):
        raise UsageError(f"The head must be auto, softmax or sigmoid, not {kind!r}.")
    try:
        with _Squashings() as seen:
            output = model(x)
    except Exception as error:
        raise UsageError(
            f"The model fails on an input of {'x'.join(map(str, x.shape[1:]))} ({gist(error)}). "
            "Check the input's size and channels: --input-size and one --mean value for each channel, "
            "or from Python a batch of (N, C, ...)."
        ) from error
    logits, *others = _scores(output, len(x))
    outputs, final_op = logits.shape[1], None
    if warn and any(other.shape != logits.shape for other in others):
        log.warning(
            f"The model has several outputs; the first, with {outputs} values per image, is explained. "
            "To choose another, return it alone or under the key 'logits'."
        )
    if beneath := seen.giving(logits):
        final_op, logits = beneath[-1][0], beneath[-1][1].reshape(logits.shape)
    elif warn and outputs > 1 and (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-5).all():
        log.warning(
            "The model seems to return probabilities, and no final softmax was found to look beneath. "
            "Gradients and probabilities will be off: make it return logits."
        )
    if outputs == 1 and kind == "softmax":
        raise UsageError("The model has one output, and a softmax over it is always 1. Use --head sigmoid.")
    sigmoid = kind == "sigmoid" or (kind == "auto" and (outputs == 1 or final_op == "sigmoid"))
    return Head("sigmoid" if sigmoid else "softmax", outputs, final_op), logits


def _scores(output: Any, rows: int, width: int | None = None) -> list[Tensor]:
    """The tensors in a model's output that can be class scores, each as (rows, K)."""
    tensors = _tensors(output)
    found = [
        tensor.reshape(rows, -1)
        for tensor in tensors
        if tensor.is_floating_point()
        and (rows == 1 or tensor.shape[:1] == (rows,))  # squeeze() drops a batch of one
        and sum(side > 1 for side in tensor.shape[1:]) <= 1
        and (width is None or tensor.numel() == rows * width)
    ]
    if not found:
        got = ", ".join(str(tuple(tensor.shape)) for tensor in tensors[:4]) or type(output).__name__
        raise UsageError(
            f"For {rows} images the model returned {got}, not a row of class scores for each. "
            "Wrap it in a module that returns (images, classes)."
        )
    return found


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(getattr(output, "logits", None), Tensor):
        return [output.logits]
    if isinstance(output, Mapping):
        output = [output[key] for key in _LOGIT_KEYS if key in output][:1] or list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in _tensors(item)]
    return []


class _Squashings(TorchFunctionMode):
    """Notes each softmax and sigmoid that could be a head's, whether module, function or method."""

    def __init__(self, numel: int | None = None) -> None:
        super().__init__()
        self.numel = numel
        self.calls: list[tuple[str, Tensor, Tensor]] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = _FINAL_OPS.get(getattr(func, "__name__", "")), kwargs or {}
        if op is None:
            return func(*args, **kwargs)
        given = args[0] if args else kwargs["input"]
        if self.numel not in (None, given.numel()) or sum(side > 1 for side in given.shape[1:]) > 1:
            return func(*args, **kwargs)
        before = given.clone()  # the call may work in place
        result = func(*args, **kwargs)
        self.calls.append((op, before, result))
        return result

    def giving(self, scores: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        return [
            (op, before, result)
            for op, before, result in self.calls
            if result.numel() == scores.numel()
            and torch.allclose(result.reshape(scores.shape).to(scores), scores, 0, 0, equal_nan=True)
        ]
