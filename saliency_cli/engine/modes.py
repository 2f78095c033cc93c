"""Watching a forward pass function by function, which changes no module and also sees functional calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_RELUS = {functional.relu, functional.relu_, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_SOFTMAXES = {functional.softmax, torch.softmax, Tensor.softmax}
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


class GuidedRelus(TorchFunctionMode):
    """Hooks every ReLU's output so that, while `guiding`, only positive gradients pass.

    The hooks reach the switch through this object, as CUDA runs backward on threads of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.guiding = False
        self.count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _RELUS:
            self.count += 1
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient.clamp(min=0) if self.guiding else None)
        return output


class AttentionRollout(TorchFunctionMode):
    """Multiplies up each block's attention as the pass goes, so only one (N, T, T) matrix is held."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.product: Tensor | None = None
        self.uniform = True  # every block attends from all of an image's tokens to all of them

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            call = _MULTI_HEAD.bind(*args, **kwargs).arguments
            output, weights = func(**call | {"need_weights": True})
            self._follow(weights if weights.dim() == 4 else weights.unsqueeze(1))
            return output, weights if call.get("need_weights", True) else None
        output = func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            self._follow(_fused_weights(*args, **kwargs))
        elif func in _SOFTMAXES and output.dim() == 4:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            if axis in (-1, 3):
                self._follow(output)
        return output

    def _follow(self, weights: Tensor) -> None:
        tokens = weights.shape[-1] if self.product is None else self.product.shape[-1]
        if weights.dim() != 4 or (len(weights), *weights.shape[2:]) != (self._rows, tokens, tokens):
            self.uniform = False
            return
        # Autocast leaves float64 alone, and half precision would lose the product's small entries.
        step = 0.5 * weights.detach().mean(1, dtype=torch.float64)
        step.diagonal(dim1=1, dim2=2).add_(0.5)
        self.product = step if self.product is None else step @ self.product


@torch.no_grad()
def _fused_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernel never shows its weights, but attending to an identity matrix returns them."""
    tokens = key.shape[-2]
    identity = value.new_ones(tokens).diag().expand(*value.shape[:-1], tokens).contiguous()
    return functional.scaled_dot_product_attention(
        query, key, identity, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )
