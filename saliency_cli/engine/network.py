"""One copy of the classifier, and the one way in which it is run forwards and backwards."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from saliency_cli.engine import taps
from saliency_cli.models.classifier import Head, read_logits

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP16_GRADIENT_SCALE = 256.0  # lifts small gradients out of fp16's subnormals, and leaves room above

Module = TypeVar("Module", bound=nn.Module)


def twin(module: Module) -> Module:
    """A copy with its own attributes, buffers and hooks, which shares the frozen weights."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _autocast(device: str, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    if dtype is None and not torch.amp.is_autocast_available(device):
        return nullcontext()
    return torch.autocast(device, dtype, enabled=dtype is not None)


@contextmanager
def plain_autograd(device: str = "cpu") -> Iterator[None]:
    """Undo a caller's no_grad, inference_mode and autocast, which reach some replicas and not others."""
    with torch.inference_mode(False), torch.enable_grad(), _autocast(device, None):
        yield


class Network(nn.Module):
    def __init__(
        self, model: nn.Module, head: Head, layers: Iterable[str], precision: str, channels_last: bool = False
    ) -> None:
        super().__init__()
        self.model = twin(model)
        self.head = head
        self.low_precision = PRECISIONS[precision]
        self.channels_last = channels_last
        taps.install(self.model, layers)

    def forward(self, inputs: Tensor) -> Tensor:
        """The head's raw logits, in at least float32."""
        layout = torch.channels_last if self.channels_last and inputs.dim() == 4 else torch.contiguous_format
        inputs = inputs.clone(memory_format=layout)  # some models normalise their input in place
        with _autocast(inputs.device.type, self.low_precision):
            return widened(read_logits(self.model, inputs, self.head))

    def gradients(self, scores: Tensor, tensors: Sequence[Tensor], *, keep_graph: bool) -> list[Tensor]:
        """Each row's gradient of its own score; zeros for a tensor that the score does not depend on."""
        if not scores.requires_grad:
            return [widened(torch.zeros_like(tensor)) for tensor in tensors]
        scale = _FP16_GRADIENT_SCALE if self.low_precision is torch.float16 else 1.0
        # A sum: a mean would make the gradients depend on the size of the shard.
        found = torch.autograd.grad(
            scores.sum() * scale, tensors, retain_graph=keep_graph, materialize_grads=True
        )
        gradients = [widened(gradient.detach()) for gradient in found]
        return gradients if scale == 1 else [gradient / scale for gradient in gradients]
