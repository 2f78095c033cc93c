"""A run's work as plain, picklable data: what the stages need, here or on a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from saliency_cli.catalog import AUTO, FILE_KINDS, FINDINGS
from saliency_cli.engine.request import ImageResult, Request
from saliency_cli.errors import ImageError, UsageError, warn
from saliency_cli.imaging.geometry import Box
from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.groundtruth import GroundTruth
from saliency_cli.inputs.labels import Labels, read_labels
from saliency_cli.settings import Settings
from saliency_cli.store.card import ModelCard
from saliency_cli.store.record import Group, Line, Result
from saliency_cli.targets import (
    SEVERAL,
    Class,
    Function,
    Rank,
    Target,
    answers_for,
    expanded,
    keyword_target,
    name_of,
    parse_target,
)
from saliency_cli.tasks.base import Prediction, Query, SeenTruth
from saliency_cli.tasks.kinds import TASKS

_UNCOUNTED = 1000  # classes, for a detector that does not show how many it has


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
    truth: GroundTruth | None = None
    boxes: list[list[float]] | None = None
    group: Group | None = None
    hidden: Box | None = None  # a part of the photo that the model is not to see

    @property
    def is_saved(self) -> bool:
        return bool(self.pending) or FINDINGS in self.request.collectors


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
        return cls(settings, card, {name: _target(name, settings, card) for name in settings.target})

    def read_labels(self, found: Found, with_truth: bool = True) -> Labels:
        """Says what is doubtful about them."""
        settings, kind = self.settings, TASKS[self.card.task]
        if settings.truth and kind.truth is None:
            raise UsageError(f"For {kind.noun} nothing is right or wrong. Leave out --truth.")
        is_a_guess = kind.truth == "classes" and settings.task == "auto"  # a sigmoid may serve one class too
        form = "class or classes" if is_a_guess else kind.truth or "class"
        settings = settings if with_truth else settings.model_copy(update={"truth": None})
        labels = read_labels(settings, found, class_index(self.card, settings), form)
        for warning in dict.fromkeys(labels.warnings):  # one table may serve both flags
            warn(warning)
        return labels

    def targets_for(self, truth: GroundTruth | None) -> dict[str, Target]:
        def applies(target: Target) -> bool:
            return isinstance(truth, int) if target.is_difference else truth is not None

        return {
            name: target for name, target in self.targets.items() if not target.needs_truth or applies(target)
        }

    def each_target(self, name: str, known: Prediction | Result | None) -> dict[str, Target]:
        """By the names of their records, what a target comes to in an image with these answers."""
        target = self.targets[name]
        count = len(answers_for(target, known.answers, known.judged)) if known else 0
        return {name_of(each, name): each for each in expanded(target, count)}

    def all_targets(self, truth: GroundTruth | None, known: Prediction | Result | None) -> dict[str, Target]:
        return {k: v for name in self.targets_for(truth) for k, v in self.each_target(name, known).items()}

    def query(self, item: Item, truth: SeenTruth | None, size: tuple[int, ...]) -> Query:
        """Functions come first, so that each has the same place among every image's targets."""
        targets = sorted(self.targets_for(item.truth).values(), key=lambda it: not isinstance(it, Function))
        key = item.key.encode(errors="surrogatepass")
        return Query(tuple(targets), truth, key, size if self.card.preprocessing.longest else ())


def class_index(card: ModelCard, settings: Settings) -> ClassIndex:
    return ClassIndex.of(card.classes or list(map(card.label, range(_UNCOUNTED))), settings.classes)


def _target(name: str, settings: Settings, card: ModelCard) -> Target:
    kind, word = TASKS[card.task], name.lower()
    if word in SEVERAL and not class_index(card, settings).has_name(name):
        target = SEVERAL[word]
        if target.needs_truth and not settings.truth and word in kind.keywords:
            raise UsageError(f"The target {name!r} needs labels. Add --truth.")
    elif kind.is_dense and isinstance(ranked := keyword_target(name), Rank) and ranked.rank:
        return ranked
    else:
        target = parse_target(name, len(card.classes), lambda text: class_index(card, settings).find(text))
    if not isinstance(target, Rank | Class) and word not in kind.keywords:
        choices = ", ".join(["topK", "a name", *kind.keywords])
        raise UsageError(
            f"For {kind.noun} there is no target {name!r}. Choose from {choices}, or another --task."
        )
    return target


def request_for(settings: Settings, pending: Sequence[Pending], evidence: bool = False) -> Request:
    kinds = [FILE_KINDS[kind] for each in pending for kind in each.kinds]
    every_method = any(kind.shows_all_methods for kind in kinds)
    known = (name for name in settings.methods if name != AUTO)  # until the model has been seen
    methods = tuple(m for m in known if every_method or any(m == each.method for each in pending))
    metrics = tuple(name for name in settings.metric if any(name in each.metrics for each in pending))
    collectors = tuple(sorted({kind.collector for kind in kinds if kind.collector}))
    collectors += (FINDINGS,) * evidence
    return Request(methods, metrics, collectors, settings.option, settings.views, settings.seed)
