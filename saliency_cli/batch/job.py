"""A run's work as plain, picklable data: what the stages need, here or on a cluster."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from saliency_cli.classes import ClassIndex
from saliency_cli.errors import UsageError
from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.settings import Settings
from saliency_cli.store.runfile import Card

TOP1 = -1


class Target(NamedTuple):
    name: str  # as asked
    suffix: str  # of its files
    wanted: int = TOP1  # a class, or minus its rank

    @property
    def needs_truth(self) -> bool:
        return self.name in ("truth", "contrast")

    def aim(self, truth: int | None) -> tuple[int, int]:
        """For one image: the class wanted, and the class whose logit is subtracted or -1."""
        if truth is None or not self.needs_truth:
            return self.wanted, -1
        return (truth, -1) if self.name == "truth" else (TOP1, truth)


def resolve_target(name: str, classes: ClassIndex) -> Target:
    count = len(classes.names)
    if name in ("truth", "contrast"):
        return Target(name, f".{name}")
    if ranked := re.fullmatch(r"top([0-9]+)", name):
        rank = int(ranked[1])
        if not 1 <= rank <= count:
            raise UsageError(f"There is no {name}: the model has {count} classes. Use top1 to top{count}.")
        return Target(name, "" if rank == 1 else f".top{rank}", -rank)
    index = int(name) if name.isdecimal() and int(name) < count else classes.find(name)
    return Target(name, f".class{index}", index)


class Work(NamedTuple):
    """What the replicas compute. Images with the same work can share a batch."""

    methods: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    tensors: bool = False


class Owed(NamedTuple):
    """A record to write, and the files that go with it."""

    method: str
    target: str
    kinds: tuple[str, ...]


class Task(NamedTuple):
    key: str
    source: str
    work: Work = Work()
    owed: tuple[Owed, ...] = ()
    truth: int | None = None
    boxes: list[list[float]] | None = None


@dataclass(frozen=True)
class Recipe:
    """What is the same for every image of a run."""

    settings: Settings
    preprocessing: Preprocessing
    class_names: list[str]
    targets: tuple[Target, ...]

    @classmethod
    def of(cls, settings: Settings, card: Card) -> "Recipe":
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in card["preprocessing"].items()}
        classes = ClassIndex(card["classes"])
        targets = tuple(resolve_target(name, classes) for name in settings.target)
        return cls(settings, Preprocessing(**fields), card["classes"], targets)  # type: ignore[arg-type]

    def targets_for(self, truth: int | None) -> list[Target]:
        return [target for target in self.targets if truth is not None or not target.needs_truth]
