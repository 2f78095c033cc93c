"""One dry run, forward and backward, that shows what each layer of a model puts out."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from saliency_cli.errors import SaliencyError, UsageError
from saliency_cli.models.copies import device_of
from saliency_cli.models.layout import Layout, LayoutReader
from saliency_cli.models.outputs import trying_input

Run = Callable[[nn.Module, Tensor], Tensor]  # from a model and its inputs to a row of outputs for each

_ROWS = 2
_FINGERPRINT_LOGITS = 8
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
_PLUMBING = re.compile(r"pool|drop|identity|permute|rearrange|flatten|depth|sequential", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    name: str
    calls: int  # per forward pass; the last is the one to tap
    shape: tuple[int, ...]  # per image; empty when the output is not a tensor with a row per image
    layout: Layout | None
    has_gradient: bool  # at the grid's positions, if it has a grid
    incidental: bool = False  # a detail that makes a poor default: pooling, dropout, attention's insides


@dataclass(frozen=True)
class Survey:
    layers: dict[str, Layer]  # in the order in which they finish
    input_has_gradient: bool
    fingerprint: list[float]  # a few logits for a fixed input
    call_order: list[str]  # the modules that have parameters of their own
    readout_tokens: tuple[int, ...]  # the tokens that a transformer's head reads
    example: Tensor
    outputs: Tensor  # for the example, on the CPU
    run: Run


def layer_tensor(output: Any) -> Tensor | None:
    """A module's tensor: its output, or the first item of it."""
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def with_tensor(output: Any, tensor: Tensor) -> Any:
    """A module's output with its tensor replaced."""
    if isinstance(output, Tensor):
        return tensor
    items = [tensor, *output[1:]]
    return output._make(items) if hasattr(output, "_make") else type(output)(items)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def example_input(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Noise of one image's `shape`. RandomState's stream is frozen, so fingerprints survive upgrades."""
    double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    noise = np.random.RandomState(0).normal(0.25, 1, (_ROWS, *shape))
    return torch.from_numpy(noise).to(device_of(model), torch.float64 if double else torch.float32)


def survey(model: nn.Module, example: Tensor, run: Run) -> Survey:
    """`model` is a private copy."""
    inputs = example.clone().requires_grad_()
    recorder = _LayerRecorder(model, tuple(example.shape[2:]))
    with recorder.hooks(), trying_input(example):
        logits = run(model, inputs.clone())
    if not logits.isfinite().all():
        raise SaliencyError("The model's outputs are not finite. Check the weights for NaN.")
    gradient = recorder.backward(logits, inputs)
    call_order = [name for name in recorder.started if list(model.get_submodule(name).parameters(False))]
    input_has_gradient = gradient is not None and bool(gradient.any())
    if not input_has_gradient and call_order and has_zero_weight(model.get_submodule(call_order[-1])):
        raise UsageError(
            f"The weights of the model's head ({call_order[-1]}) are all zero, so its output ignores the "
            "image. Load trained weights."
        )
    return Survey(
        layers=_without_unrolled_layouts(recorder.layers, model),
        input_has_gradient=input_has_gradient,
        fingerprint=logits.detach()[:, :_FINGERPRINT_LOGITS].flatten()[:_FINGERPRINT_LOGITS].tolist(),
        call_order=call_order,
        readout_tokens=recorder.readout_tokens,
        example=example,
        outputs=logits.detach().cpu(),
        run=run,
    )


def _without_unrolled_layouts(layers: dict[str, Layer], model: nn.Module) -> dict[str, Layer]:
    """Hiera shuffles its tokens, and they are back in row order only on its last, smallest grid."""
    if not any(type(module).__name__ == "Unroll" for module in model.modules()):
        return layers
    grids = {name: it.layout.grid for name, it in layers.items() if it.layout and it.layout.kind == "tokens"}
    shuffled = {name for name, grid in grids.items() if grid != min(grids.values())}
    return {name: replace(it, layout=None) if name in shuffled else it for name, it in layers.items()}


def has_zero_weight(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and not module.weight.any()


class _LayerRecorder:
    """Reduces each output and gradient to a few facts at once, so a large model's dry run stays small."""

    def __init__(self, model: nn.Module, input_grid: tuple[int, ...]) -> None:
        self.layers: dict[str, Layer] = {}
        self.started: dict[str, None] = {}
        self.readout_tokens: tuple[int, ...] = ()
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if not isinstance(module, torch.jit.ScriptModule)  # it takes no hooks
        }
        self._attentions = tuple(
            f"{name}." for name, module in self._modules.items() if _ATTENTION.search(type(module).__name__)
        )
        self._reader = LayoutReader(input_grid)
        self._roots: list[Tensor] = []

    def hooks(self) -> ExitStack:
        stack = ExitStack()
        for name, module in self._modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(self._start, name)))
            if name:
                stack.enter_context(module.register_forward_hook(partial(self._finish, name)))
        return stack

    def backward(self, logits: Tensor, inputs: Tensor) -> Tensor | None:
        if not logits.requires_grad:
            return None
        # Unequal weights, since the plain sum of normalised logits is constant.
        weights = torch.linspace(1, 2, logits.shape[1]).to(logits).expand_as(logits)
        try:
            return torch.autograd.grad(logits, [inputs, *self._roots], weights, allow_unused=True)[0]
        except RuntimeError:  # an operation without a derivative; the layers above it have been seen
            return None

    def _start(self, name: str, module: nn.Module, args: Any) -> None:
        self.started[name] = None

    def _finish(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        calls = self.layers.pop(name).calls + 1 if name in self.layers else 1
        tensor = layer_tensor(output)
        if tensor is None or tensor.shape[:1] != (_ROWS,):
            self.layers[name] = Layer(name, calls, (), None, False)
            return None
        layout = self._reader.read(module, tensor.detach())
        plumbing = not module._modules and _PLUMBING.search(type(module).__name__) is not None
        incidental = plumbing or isinstance(module, nn.Linear) or name.startswith(self._attentions)
        self.layers[name] = layer = Layer(name, calls, tuple(tensor.shape[1:]), layout, False, incidental)
        if not torch.is_grad_enabled():
            return None
        if not tensor.requires_grad:  # the model detached something below; a graph can start here
            tensor = tensor.detach().requires_grad_()
            self._roots.append(tensor)
        tensor = tensor.clone()  # a view would lose its hook to a later in-place operation
        tensor.register_hook(partial(self._gradient, layer))
        return with_tensor(output, tensor)

    def _gradient(self, layer: Layer, gradient: Tensor | None) -> None:
        if gradient is None or layer is not self.layers[layer.name]:
            return
        layout = layer.layout
        if layout and layout.kind == "tokens" and not self.readout_tokens:  # the last layer comes first
            self.readout_tokens = tuple(gradient.any(2).any(0).nonzero().flatten().tolist())
        at_positions = layout.to_grid(gradient) if layout else gradient
        self.layers[layer.name] = replace(layer, has_gradient=bool(at_positions.any()))
