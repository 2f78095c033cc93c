"""A run's work as plain, picklable data: what the stages need, here or on a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from saliency_cli.catalog import AUTO, FILE_KINDS
from saliency_cli.engine.request import ImageResult, Request
from saliency_cli.errors import ImageError
from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.settings import Settings
from saliency_cli.store.card import ModelCard
from saliency_cli.store.record import Group, Line
from saliency_cli.targets import Function, Target, parse_target
from saliency_cli.tasks.base import Query


class Pending(NamedTuple):
    """A record still to write, with the kinds of file and the metrics that it lacks."""

    method: str
    target_name: str
    kinds: tuple[str, ...]
    metrics: tuple[str, ...]


class Item(NamedTuple):
    """One image, and what is to be done for it."""

    key: str
    source: str
    request: Request = Request()
    pending: tuple[Pending, ...] = ()
    truth: int | None = None
    boxes: list[list[float]] | None = None
    group: Group | None = None


class Outcome(NamedTuple):
    """What became of an item."""

    key: str
    lines: list[Line]
    error: ImageError | None = None  # if it could not be loaded
    result: ImageResult | None = None  # if it had nothing to save, the caller gets the engine's own answer


@dataclass(frozen=True)
class RunSetup:
    """What is the same for every image of a run."""

    settings: Settings
    card: ModelCard
    targets: dict[str, Target]  # by the name that the user gave

    @classmethod
    def of(cls, settings: Settings, card: ModelCard) -> Self:
        def find(name: str) -> int:
            return ClassIndex.of(card.classes, settings.classes).find(name)

        return cls(
            settings, card, {name: parse_target(name, len(card.classes), find) for name in settings.target}
        )

    def targets_for(self, truth: int | None) -> dict[str, Target]:
        return {
            name: target
            for name, target in self.targets.items()
            if truth is not None or not target.needs_truth
        }

    def query(self, item: Item) -> Query:
        """Functions come first, so that each has the same place among every image's targets."""
        targets = sorted(self.targets_for(item.truth).values(), key=lambda it: not isinstance(it, Function))
        return Query(tuple(targets), item.truth, item.key.encode(errors="surrogatepass"))


def request_for(settings: Settings, pending: Sequence[Pending]) -> Request:
    kinds = [FILE_KINDS[kind] for each in pending for kind in each.kinds]
    every_method = any(kind.shows_all_methods for kind in kinds)
    known = (name for name in settings.methods if name != AUTO)  # until the model has been seen
    methods = tuple(m for m in known if every_method or any(m == each.method for each in pending))
    metrics = tuple(name for name in settings.metric if any(name in each.metrics for each in pending))
    collectors = tuple(sorted({kind.collector for kind in kinds if kind.collector}))
    return Request(methods, metrics, collectors, settings.option, settings.views, settings.seed)
