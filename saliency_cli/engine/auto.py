"""What `-m auto` means for a model. docs/metrics.md has the measurements behind it."""

import contextlib
from collections.abc import Sequence

from torch import nn

from saliency_cli.catalog import Choice
from saliency_cli.engine.balanced import first_imbalance
from saliency_cli.engine.blocks import block_inputs, keeps_its_tokens
from saliency_cli.engine.precision import plain_autograd
from saliency_cli.models.choice import automatic_layer
from saliency_cli.models.survey import Layer, Survey
from saliency_cli.tasks.kinds import TaskKind

_VIEWS = 4


def choose(model: nn.Module, survey: Survey, layers: Sequence[Layer], kind: TaskKind) -> Choice:
    """The best method that suits the model, and its number of views."""
    if kind.is_dense:
        if any(layer.has_gradient and layer.layout and layer.layout.kind == "tokens" for layer in layers):
            return Choice(kind.transformer_method)
    elif keeps_its_tokens(blocks := block_inputs(model, survey)):
        # Every run asks, so a model that the rules break must still get its other methods.
        with plain_autograd(), contextlib.suppress(Exception):
            if first_imbalance(model, survey, blocks) is None:
                return Choice(kind.transformer_method)
    if automatic_layer(survey) is None:
        return Choice("saliency" if survey.input_has_gradient else "occlusion")
    if kind.method:
        return Choice(kind.method)
    is_picture = survey.example.ndim == 4  # a mirrored signal is another signal
    return Choice("gradcam", _VIEWS if is_picture else 1)
