"""One image's results as manifest records, with the flags that say when a map should not be trusted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from saliency_cli.batch.job import Owed, Recipe
from saliency_cli.batch.load import Failed, Loaded
from saliency_cli.catalog import CONTROL, METHODS
from saliency_cli.imaging.render import is_blank, sketch
from saliency_cli.store.manifest import SCHEMA, Record

_SAME_MAP_CORRELATION = 0.95
_CONVERGED_ERROR = 0.05


def _identity(image: Loaded | Failed, owed: Owed) -> Record:
    return {
        "schema": SCHEMA,
        "image": image.task.key,
        "source": image.task.source,
        "method": owed.method,
        "revision": METHODS[owed.method].revision,
        "target": owed.target,
        **image.stamp,
    }


def failure(image: Loaded | Failed, owed: Owed, code: str, message: str) -> Record:
    unknown = ("class_index", "label", "probability", "prediction", "truth", "against", "image_size", "box")
    return {
        **_identity(image, owed),
        "status": "error",
        "error": {"code": code, "message": message},
        **dict.fromkeys((*unknown, "boxes", "sketch")),
        **{name: {} for name in ("files", "metrics", "curves")},
        **{name: [] for name in ("flags", "top", "measured")},
    }


@dataclass
class Explained:
    """An image and its row of the explain stage's arrays, in which targets are columns."""

    image: Loaded
    arrays: dict[str, Any]
    recipe: Recipe

    def column(self, target: str) -> int:
        return self.recipe.settings.target.index(target)

    def class_of(self, column: int) -> int:
        return int(self.arrays["classes"][column])

    def against(self, column: int) -> int | None:
        subtracted = self.recipe.targets[column].aim(self.image.task.truth)[1]
        return subtracted if subtracted >= 0 else None

    def lacks_contrast(self, column: int) -> bool:
        return self.class_of(column) == self.against(column)

    def raw(self, method: str, column: int) -> np.ndarray:
        values = self.arrays["maps"][method][column]
        return np.zeros_like(values) if self.lacks_contrast(column) else np.ascontiguousarray(values)

    def named(self, index: int) -> dict[str, Any]:
        probability = float(f"{self.arrays['probabilities'][index]:.7g}")
        return {"class_index": index, "label": self.recipe.class_names[index], "probability": probability}

    @cached_property
    def _top_five(self) -> list[int]:
        order = np.argsort(-self.arrays["logits"], kind="stable")[:5].tolist()
        one_logit = len(order) == 1  # probabilities tie once they round to 1, so logits rank otherwise
        return ([1, 0] if self.arrays["logits"][0] > 0 else [0, 1]) if one_logit else order

    def record(self, owed: Owed, files: dict[str, str]) -> Record:
        task, column = self.image.task, self.column(owed.target)
        raw, kind = self.raw(owed.method, column), METHODS[owed.method].kind
        metrics, curves = (self._numbers(field, owed.method, column) for field in ("metrics", "curves"))
        flags = {
            "blank": is_blank(raw, kind),
            "no_contrast": self.lacks_contrast(column),
            "class_insensitive": self._same_for_another_class(owed.method, column),
            "unconverged": metrics.get("completeness_error", 0) > _CONVERGED_ERROR,
        }
        return {
            **_identity(self.image, owed),
            "status": "ok",
            "error": None,
            **self.named(self.class_of(column)),
            "against": self.against(column),
            "prediction": self.named(self._top_five[0]),
            "truth": None if task.truth is None else self.named(task.truth),
            "top": [[index, self.named(index)["probability"]] for index in self._top_five],
            "image_size": list(self.image.placement.photo),
            "box": [round(edge, 3) for edge in self.image.placement.box],
            "boxes": task.boxes,
            "files": files,
            "flags": [*self.image.flags, *(flag for flag, raised in flags.items() if raised)],
            "measured": list(task.work.metrics),
            "metrics": metrics,
            "curves": curves,
            "sketch": sketch(raw, kind),
        }

    def _numbers(self, field: str, method: str, column: int) -> dict[str, Any]:
        if self.lacks_contrast(column):
            return {}
        by_name = self.arrays.get(field, {}).get(method, {})
        values = {name: np.asarray(array[column], np.float64) for name, array in by_name.items()}
        return {name: value.round(6).tolist() for name, value in values.items() if np.isfinite(value).all()}

    def _same_for_another_class(self, method: str, column: int) -> bool:
        if method == CONTROL or self.against(column) is not None:
            return False
        columns = (self.column(target.name) for target in self.recipe.targets_for(self.image.task.truth))
        return any(
            _correlation(self.raw(method, column), self.raw(method, other)) > _SAME_MAP_CORRELATION
            for other in columns
            if self.class_of(other) != self.class_of(column) and self.against(other) is None
        )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    a, b = (values - values.mean(dtype=np.float64) for values in (first, second))
    spread = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / spread) if spread > 0 else 0.0
