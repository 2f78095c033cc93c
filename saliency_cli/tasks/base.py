"""All that the engine and the methods know of a task. It can be imported without torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from saliency_cli.targets import Target

if TYPE_CHECKING:
    from torch import Tensor


class Query(NamedTuple):
    """What is asked about one image."""

    targets: tuple[Target, ...]
    truth: int | None = None
    key: bytes = b""  # with the seed and the method, it fixes the image's noise


class Answer(NamedTuple):
    class_index: int
    probability: float


class Prediction(NamedTuple):
    top: list[Answer]  # the best few, best first
    truth: Answer | None


class Subject(NamedTuple):
    """What a target turned out to mean in one image."""

    target: Target
    answer: Answer
    against: Answer | None = None

    @property
    def is_empty(self) -> bool:
        """A right prediction, contrasted with the truth, leaves nothing to explain."""
        return self.against is not None and self.against.class_index == self.answer.class_index


class Objective(Protocol):
    """A target for each image of a batch. It is fixed on the clean pass, and then applies to any other."""

    @property
    def subjects(self) -> Sequence[Subject | None]:
        """None for an image with fewer targets than its neighbours. Its row is computed, then dropped."""

    def score(self, outputs: "Tensor") -> "Tensor":
        """What is differentiated: a value for each row of the outputs."""

    def confidence(self, outputs: "Tensor") -> "Tensor":
        """The same as a probability."""

    def of(self, row: int) -> "Objective":
        """One image's objective, which scores any number of perturbed copies of that image."""


class Task(Protocol):
    @property
    def head(self) -> str:
        """How outputs become probabilities, for the model's card."""

    @property
    def output(self) -> str | None:
        """Which of the model's outputs is read, if there was a choice."""

    @property
    def notes(self) -> Sequence[str]:
        """What had to be assumed."""

    @property
    def objection(self) -> str | None:
        """Why the model seems not to do this task after all."""

    @property
    def outputs(self) -> int: ...

    @property
    def classes(self) -> int: ...

    def run(self, forward: Callable[["Tensor"], Any], inputs: "Tensor") -> "Tensor":
        """The model's outputs, as one tensor with a row per input."""

    def interpret(
        self, outputs: "Tensor", queries: Sequence[Query]
    ) -> tuple[list[Prediction], Sequence[Objective]]:
        """Each image's prediction; and the objective of everyone's first target, of their second..."""
