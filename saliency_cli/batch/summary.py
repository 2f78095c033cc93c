"""What a run came to, over all its images: those done now and those done before."""

import dataclasses
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from saliency_cli.report.totals import Score, Totals
from saliency_cli.store.manifest import Record

log = logging.getLogger(__name__)

FEW = 12  # predictions are listed up to this many images, and so many failures
SOME_FAILED = 3
_DOUBTS = {
    "blank": "blank: nothing speaks for that class at this layer, as is common for a class not predicted",
    "class_insensitive": "nearly the same for different classes: they show what stands out, not why",
    "unconverged": "more than 5% off in completeness: raise --option integratedgradients.steps",
}


@dataclass
class Summary:
    output: str
    images: int = 0
    owed: int = 0  # at the start
    done: int = 0  # in this run
    already_done: int = 0
    failed: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # files, by reason
    used_samples: bool = False
    dry_run: bool = False
    labelled: int = 0
    unlabelled: int = 0
    unmatched_rows: int = 0
    accuracy: float | None = None
    flags: dict[str, int] = field(default_factory=dict)  # maps, by flag
    ranking: list[Score] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # written besides the maps
    model: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def exit_code(self) -> int:
        return SOME_FAILED if self.failed else 0

    def as_json(self) -> dict[str, Any]:
        ranking = [score._asdict() for score in self.ranking]
        return dataclasses.asdict(self) | {"ranking": ranking, "exit_code": self.exit_code}

    def note_failure(self, image: str, code: str, message: str) -> None:
        self.failed += 1
        if len(self.failures) < FEW:
            self.failures.append({"image": image, "code": code, "message": message})

    def tally(self, images: Iterable[list[Record]], class_count: int) -> None:
        totals = Totals(class_count)
        for records in filter(None, images):
            totals.add(records)
            image = records[0]["image"]
            if errors := [record["error"] for record in records if record["error"]]:
                self.note_failure(image, **errors[0])
            elif self.images <= FEW:
                self.predictions.append(
                    {"image": image, **records[0]["prediction"], "truth": records[0]["truth"]}
                )
        self.done = self.owed - self.failed
        self.labelled, self.accuracy, self.ranking = totals.labelled, totals.accuracy, totals.ranking()
        self.flags = dict(totals.flags)
        if totals.near_chance:
            log.warning("%s", totals.near_chance)
        for flag, doubt in _DOUBTS.items():
            expected = totals.flags["no_contrast"] if flag == "blank" else 0
            if (count := totals.flags[flag] - expected) > 0:
                log.warning("%s %s.", "1 map is" if count == 1 else f"{count:,} maps are", doubt)
