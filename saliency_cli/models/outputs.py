"""Where the logits are in whatever a model returns."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from saliency_cli.errors import UsageError, reported_as, warn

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


@dataclass(frozen=True)
class Readout:
    width: int
    final_op: str | None = None  # a softmax or sigmoid that the model itself applies to its logits

    def logits(self, model: nn.Module, x: Tensor) -> Tensor:
        """(N, width). Probabilities have vanishing gradients, so the logits beneath them are taken."""
        if self.final_op is None:
            return _scores(model(x), len(x), self.width)[0]
        with _FinalOps(len(x) * self.width) as seen:
            scores = _scores(model(x), len(x), self.width)[0]
        # Comparing values would make a GPU wait, so it is done only when there is a choice.
        _, logits, _ = seen.calls[0] if len(seen.calls) == 1 else seen.giving(scores)[-1]
        return logits.reshape(scores.shape)


def trying_input(x: Tensor) -> contextlib.AbstractContextManager[None]:
    """A model that fails on its first input of a size most likely takes another."""
    problem = f"The model fails on an input of {'x'.join(map(str, x.shape[1:]))}"
    return reported_as(problem, "Check the size and the number of channels that it takes.", UsageError)


def find_readout(model: nn.Module, x: Tensor, quiet: bool = False) -> Readout:
    with trying_input(x), _FinalOps() as seen:
        output = model(x.clone().requires_grad_().clone())
    logits, *others = _scores(output, len(x))
    width, beneath = logits.shape[1], seen.giving(logits)
    if not quiet and any(other.shape != logits.shape for other in others):
        warn(
            f"The model has several outputs; the first, with {width} values per image, is explained. "
            "To choose another, return it alone or under the key 'logits'."
        )
    sums_to_one = width > 1 and (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-5).all()
    if not quiet and sums_to_one and not beneath:
        warn(
            "The model seems to return probabilities, and no final softmax was found to look beneath. "
            "Gradients and probabilities will be off: make it return logits."
        )
    return Readout(width, beneath[-1][0] if beneath else None)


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


class _FinalOps(TorchFunctionMode):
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
