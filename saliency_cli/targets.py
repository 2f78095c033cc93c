"""What to explain in an image, as the user asks for it. A task turns these into scores."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from saliency_cli.errors import UsageError


@dataclass(frozen=True)
class Target:
    needs_truth = False
    is_difference = False  # of two scores, so its metrics can be negative

    @property
    def suffix(self) -> str:
        """Of the target's files."""
        return f".{type(self).__name__.lower()}"


@dataclass(frozen=True)
class Rank(Target):
    """The model's first, second... answer."""

    rank: int

    @property
    def suffix(self) -> str:
        return "" if self.rank == 1 else f".top{self.rank}"


@dataclass(frozen=True)
class Class(Target):
    index: int

    @property
    def suffix(self) -> str:
        return f".class{self.index}"


@dataclass(frozen=True)
class Truth(Target):
    """The image's true class."""

    needs_truth = True


@dataclass(frozen=True)
class Contrast(Target):
    """The prediction, less the true class."""

    needs_truth = is_difference = True


@dataclass(frozen=True)
class Function(Target):
    """The caller's own score of one image's outputs."""

    name: str
    score: Callable[[Any], Any] = field(compare=False)


TOP1 = Rank(1)
READING_ORDER = (TOP1, Truth(), Contrast())  # what was said, what was right, and why the one beat the other


def keyword_target(text: str) -> Target | None:
    """None if the text is no keyword, and so names a class."""
    if ranked := re.fullmatch(r"top([0-9]+)", text):
        return Rank(int(ranked[1]))
    return {"truth": Truth(), "contrast": Contrast()}.get(text)


def reading_order(name: str) -> tuple[int, str]:
    target = keyword_target(name)
    return (READING_ORDER.index(target), "") if target in READING_ORDER else (len(READING_ORDER), name)


def parse_target(text: str, class_count: int, find_class: Callable[[str], int]) -> Target:
    target = keyword_target(text)
    if isinstance(target, Rank) and not 1 <= target.rank <= class_count:
        raise UsageError(
            f"There is no {text}: the model has {class_count} classes. Use top1 to top{class_count}."
        )
    return target or Class(find_class(text))
