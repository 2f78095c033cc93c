"""One copy of the classifier, and the one way in which it is run forwards and backwards."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from saliency_cli.engine import taps
from saliency_cli.models.classifier import Head, read_logits, twin
from saliency_cli.models.optimise import Optimised

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP16_GRADIENT_SCALE = 256.0  # lifts small gradients out of fp16's subnormals, and leaves room above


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
        self,
        model: nn.Module,
        head: Head,
        layers: Sequence[str],
        precision: str,
        optimised: Optimised | None = None,
    ) -> None:
        super().__init__()
        self.model = twin(model)
        self.faster = twin(optimised.module) if optimised else self.model
        self.memory = optimised.memory if optimised else torch.contiguous_format
        self.head = head
        self.low_precision = PRECISIONS[precision]
        for module in {self.model, self.faster}:
            taps.install(module, layers)

    def forward(self, inputs: Tensor, deep_gradients: bool = False) -> Tensor:
        """The head's raw logits, in at least float32.

        `deep_gradients` will pass back through convolutions. The faster model's rounding would flip a few of
        their ReLUs, and each flip moves a gradient by up to some percent, so they get the model as it is.
        """
        exact = deep_gradients and self.low_precision is None
        model, memory = (self.model, torch.contiguous_format) if exact else (self.faster, self.memory)
        inputs = inputs.clone(memory_format=memory)  # some models normalise their input in place
        with _autocast(inputs.device.type, self.low_precision):
            return widened(read_logits(model, inputs, self.head))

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
