"""Which task a model does."""

from torch import Tensor, nn

from saliency_cli.settings import Settings
from saliency_cli.tasks.base import Task
from saliency_cli.tasks.classify import Classify


def choose_task(model: nn.Module, example: Tensor, settings: Settings) -> Task:
    return Classify.of(model, example, settings.head)
