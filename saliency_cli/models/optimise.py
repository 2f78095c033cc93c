"""A faster model with the same layers and values."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from saliency_cli.models import folding, winograd
from saliency_cli.models.classifier import private_copy, read_logits
from saliency_cli.models.survey import Layer, Survey, layer_tensor

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # of a tensor's largest value


class _Plan(NamedTuple):
    folds: bool
    channels_last: bool
    winograd: bool = False

    @property
    def memory(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


def optimise(
    model: nn.Module, survey: Survey, layers: Sequence[Layer], with_winograd: bool = False
) -> tuple[nn.Module, bool]:
    """A module, and whether it wants channels-last inputs. `model`, a private copy, stays as it is.

    A step that changes the logits or the values of `layers` is left out. Other layers may change.
    """
    if survey.example.ndim != 4 or not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return model, False
    plans = [_Plan(True, True), _Plan(True, False), _Plan(False, True)]
    if with_winograd:
        plans.insert(0, _Plan(True, True, winograd=True))
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with folding.Dataflow() as flow:
            expected = _outputs(model, survey.example, survey, layers)
        pairs = flow.pairs(model)
        del flow
        for plan in plans:
            try:
                faster = _rebuilt(model, plan, pairs, survey)
                got = _outputs(faster, survey.example.clone(memory_format=plan.memory), survey, layers)
                if all(_close(new, old) for new, old in zip(got, expected, strict=True)):
                    return faster, plan.channels_last
            except Exception as error:  # most often view() on channels-last memory
                log.debug(f"With {plan} the model fails: {error!r}")
    return model, False


def _rebuilt(model: nn.Module, plan: _Plan, pairs: Sequence[folding.Pair], survey: Survey) -> nn.Module:
    faster = private_copy(model, share_weights=True)  # each step replaces tensors, and writes to none
    if plan.folds:
        folding.fold(faster, pairs)
    for module in faster.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.clone(memory_format=plan.memory)
    if plan.winograd:
        winograd.convert(faster, survey)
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
