"""Telling whether a live model has changed."""

from collections.abc import Hashable, Iterator

import torch
from isal import isal_zlib
from torch import Tensor, nn

_SAMPLES = 64


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    for tensor in (*model.parameters(), *model.buffers()):
        if not nn.parameter.is_lazy(tensor) and tensor.numel() and not tensor.is_meta:
            yield tensor


def _checksum(tensor: Tensor) -> int:
    plain = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).detach().cpu()
    return isal_zlib.crc32(plain.flatten().contiguous().view(torch.uint8).numpy())


def weights_of(model: nn.Module) -> Hashable:
    """Changes with any value."""
    return tuple((tensor.shape, _checksum(tensor)) for tensor in _tensors(model))


def glimpse_of(model: nn.Module) -> Hashable:
    """Quick, and changes if the weights may have. A write through `.data` shows in the samples."""
    return tuple(
        (
            id(tensor),
            0 if tensor.is_inference() else tensor._version,
            _checksum(tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLES].clone())
            if tensor.layout == torch.strided
            else 0,
        )
        for tensor in _tensors(model)
    )


def structure_of(model: nn.Module) -> Hashable:
    """The modules, with their hooks and their plain settings."""
    return tuple(
        (
            name,
            id(type(module)),
            id(getattr(type(module), "forward", None)),
            id(vars(module).get("forward")),
            *module._forward_hooks,
            *module._forward_pre_hooks,
            *(
                item
                for item in vars(module).items()
                if isinstance(item[1], int | float | str) and item[0] != "training"
            ),
        )
        for name, module in model.named_modules()
    )
