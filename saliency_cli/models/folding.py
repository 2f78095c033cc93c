"""A faster model with the same layers and values: batch norms folded away, and channels-last memory."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from saliency_cli.models.classifier import private_copy, read_logits
from saliency_cli.models.survey import Layer, Survey, layer_tensor

log = logging.getLogger(__name__)

Pair = tuple[str, str]  # a convolution and the batch norm that alone reads it
_TOLERANCE = 1e-4  # of a tensor's largest value


def optimise(model: nn.Module, survey: Survey, layers: Sequence[Layer]) -> tuple[nn.Module, bool]:
    """A new module, and whether it wants channels-last inputs. `model`, a private copy, stays as it is.

    A step that changes the logits or the values of `layers` is left out. Other layers may change.
    """
    if survey.example.ndim != 4 or not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return private_copy(model), False
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with _Dataflow() as flow:
            expected = _outputs(model, survey.example, survey, layers)
        pairs = flow.pairs(model)
        del flow
        plans: list[tuple[list[Pair], bool]] = [(pairs, True), (pairs, False)] if pairs else []
        plans.append(([], True))
        for folds, channels_last in plans:
            memory = torch.channels_last if channels_last else torch.contiguous_format
            try:
                faster = _rebuilt(model, folds, memory)
                got = _outputs(faster, survey.example.clone(memory_format=memory), survey, layers)
                if all(_close(new, old) for new, old in zip(got, expected, strict=True)):
                    return faster, channels_last
            except Exception as error:  # most often view() on channels-last memory
                log.debug(f"With {len(folds)} folds and {memory} the model fails: {error!r}")
    return private_copy(model), False


def _rebuilt(model: nn.Module, pairs: Sequence[Pair], memory: torch.memory_format) -> nn.Module:
    faster = private_copy(model)
    for convolution_name, norm_name in pairs:
        convolution: Any = faster.get_submodule(convolution_name)
        norm: Any = faster.get_submodule(norm_name)
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        convolution.requires_grad_(False)
        # What stays is timm's activation inside the norm, under its old name; usually nothing.
        rest = nn.Sequential(OrderedDict(norm.named_children())).eval()
        for name, module in list(faster.named_modules(remove_duplicate=False)):
            if module is norm:
                faster.set_submodule(name, rest)
    for module in faster.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.clone(memory_format=memory)
    return faster


def _outputs(model: nn.Module, inputs: Tensor, survey: Survey, layers: Sequence[Layer]) -> list[Tensor]:
    values: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (tensor := layer_tensor(output)) is not None:
            values[name] = tensor.clone()  # a second reader, so a tapped convolution is never folded

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                model.get_submodule(layer.name).register_forward_hook(partial(keep, layer.name))
            )
        logits = read_logits(model, inputs.clone(), survey.head)
    return [logits, *values.values()]


def _close(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape and bool((new - old).abs().max() <= _TOLERANCE * old.abs().max())


class _Dataflow(TorchFunctionMode):
    """Watches one real forward pass, which unlike a trace or a guess from names works on any model."""

    def __init__(self) -> None:
        super().__init__()
        self._reads: Counter[int] = Counter()
        self._convolved: dict[int, tuple[Tensor, Tensor]] = {}  # holding the output keeps its id unique
        self._normalised: list[tuple[Tensor, Tensor, Tensor]] = []  # output, weight, running mean

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(True for _ in _tensors(result)):  # asking for a shape is not a read
            self._reads.update(id(tensor) for tensor in _tensors([args, list((kwargs or {}).values())]))
        if func is torch.conv2d and len(args) > 1:
            self._convolved[id(result)] = result, args[1]
            self._reads[id(result)] = 0
        elif func is nn.functional.batch_norm and len(args) > 1 and id(args[0]) in self._convolved:
            self._normalised.append((*self._convolved[id(args[0])], args[1]))
        return result

    def pairs(self, model: nn.Module) -> list[Pair]:
        convolutions, norms = {}, {}
        for name, module in model.named_modules():
            # A pruned or standardised weight is computed anew in each pass, and so matches no parameter.
            if isinstance(module, nn.Conv2d) and "weight" in module._parameters:
                convolutions[id(module.weight)] = name
            elif isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is not None:
                norms[id(module.running_mean)] = name
        return [
            (convolutions[id(weight)], norms[id(mean)])
            for output, weight, mean in self._normalised
            if id(weight) in convolutions
            and id(mean) in norms
            and all(self._reads[id(tensor)] == 1 for tensor in (output, weight, mean))
        ]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
