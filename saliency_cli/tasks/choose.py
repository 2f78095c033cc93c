"""Which task a model does."""

from torch import Tensor

from saliency_cli.models.calling import Forward
from saliency_cli.settings import Settings
from saliency_cli.tasks.base import Task
from saliency_cli.tasks.classify import Classify


def choose_task(forward: Forward, example: Tensor, settings: Settings) -> Task:
    return Classify.of(forward, example, settings.head, settings.model_output)
