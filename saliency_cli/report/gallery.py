"""The gallery's data: a small index to filter and sort by, and the rest in files that load on demand."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from saliency_cli.analysis.totals import truth_of
from saliency_cli.report.assets import Assets, url
from saliency_cli.report.spreadsheet import printable
from saliency_cli.store.record import Result

CHUNK = 32  # images a file: a page of the gallery may need a different file for each card
NO_CLASS = -1


def _details(records: Sequence[Result], photo: str | None) -> dict[str, Any]:
    latest, truth = records[-1], truth_of(records)
    on_photo = [record for record in records if "drawn_on_input" not in record.flags]
    maps = [
        {
            **record.model_dump(include={"method", "target", "against", "sketch", "flags"}),
            "index": record.class_index,
            "metrics": {name: float(f"{value:.4g}") for name, value in record.metrics.items()},
            "files": {kind: url(path) for kind, path in record.files.items()},
        }
        for record in records
    ]
    return {
        "photo": photo,
        "size": latest.image_size,
        "box": latest.box,
        "boxes": next((record.boxes for record in reversed(on_photo) if record.boxes), []),
        "top": latest.top,
        "truthProbability": truth and truth.probability,
        "maps": maps,
    }


class Gallery:
    def __init__(self, assets: Assets) -> None:
        self._assets = assets
        self._columns: dict[str, list[Any]] = {
            name: [] for name in ("names", "truth", "predicted", "confidence", "chunks")
        }
        self._waiting: list[dict[str, Any]] = []
        # (method, target) -> flag -> rows, and (method, target) -> metric -> a value for each row
        self._flags: dict[tuple[str, str], dict[str, array[int]]] = {}
        self._metrics: dict[tuple[str, str], dict[str, array[float]]] = defaultdict(
            lambda: defaultdict(lambda: array("f"))
        )

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each (method, target) that some image has."""
        return list(self._flags)

    def add(self, records: Sequence[Result], photo: str | None) -> None:
        """One image's successful records."""
        row, truth, prediction = len(self._columns["names"]), truth_of(records), records[-1].prediction
        self._columns["names"].append(printable(records[-1].image))
        self._columns["truth"].append(truth.class_index if truth else NO_CLASS)
        self._columns["predicted"].append(prediction.class_index if prediction else NO_CLASS)
        self._columns["confidence"].append(round((prediction and prediction.probability) or 0, 6))
        for record in records:
            pair = record.method, record.target
            flagged = self._flags.setdefault(pair, {})
            for flag in ["no_contrast"] if record.is_empty else record.flags:
                flagged.setdefault(flag, array("i")).append(row)
            for metric, value in record.metrics.items():
                values = self._metrics[pair][metric]
                values.extend([math.nan] * (row - len(values)) + [value])
        self._waiting.append(_details(records, photo and self._assets.keep(photo)))
        if len(self._waiting) == CHUNK:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._columns["chunks"].append(self._assets.publish(self._waiting))
            self._waiting = []

    def index(self) -> dict[str, Any]:
        self._flush()
        return {**self._columns, "chunkSize": CHUNK}

    def columns_of(self, method: str, target: str) -> dict[str, dict[str, str]]:
        """The files that hold each flag's rows and each metric's values."""
        publish = self._assets.publish
        return {
            "flags": {flag: publish(rows.tolist()) for flag, rows in self._flags[method, target].items()},
            "metrics": {
                metric: publish([None if math.isnan(value) else float(f"{value:.4g}") for value in values])
                for metric, values in self._metrics[method, target].items()
            },
        }
