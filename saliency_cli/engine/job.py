"""What a replica is handed: its shard of a batch, and the job that all shards share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from saliency_cli.catalog import Need
from saliency_cli.engine.request import Batch, Request
from saliency_cli.engine.views import View
from saliency_cli.models.calling import Calling, Further
from saliency_cli.models.survey import Layer
from saliency_cli.tasks.base import Query, Task

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std, per channel


@dataclass(frozen=True)
class Shard:
    """Some rows of a Batch, on one device."""

    inputs: Tensor
    queries: Sequence[Query]
    boxes: Tensor | None = None
    further: Further = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch) -> Self:
        boxes = None if batch.boxes is None else torch.from_numpy(batch.boxes)
        further = {key: torch.from_numpy(values) for key, values in batch.further.items()}
        return cls(torch.from_numpy(batch.inputs), batch.queries, boxes, further)


@dataclass(frozen=True)
class Job:
    """A request, fitted to one model and one size of input."""

    request: Request
    task: Task
    needs: Need = Need.NOTHING
    layers: tuple[Layer, ...] = ()
    # The unchanged input comes first. A rescaled view has other grids, so its own layers and blocks.
    views: tuple[tuple[View, tuple[Layer, ...], tuple[Layer, ...]], ...] = ()
    readout_tokens: tuple[int, ...] = ()
    normalisation: Normalisation | None = None
    precision: str = "fp32"
    blocks: tuple[Layer, ...] = ()  # the layers whose outputs enter the repeated blocks
    calling: Calling = field(default_factory=Calling)
    layers_are_branches: bool = False
    chunk: int = 1  # the most rows of one evaluation
    on_passes: Callable[[int], None] = lambda passes: None  # raises once the run is cancelled
