"""Means over images: each class's map, and each method's deletion and insertion curves."""

import base64
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from saliency_cli.catalog import METHODS, Kind
from saliency_cli.imaging.render import is_signed, sketch
from saliency_cli.store.record import Result

_FRAME = 40  # cells a side on which the outer tenth is whole cells


def kind_of(method: str) -> Kind:
    return METHODS[method].kind if method in METHODS else "relative"  # a later release may have added it


@dataclass
class _Sum:
    total: Any = 0.0
    count: int = 0

    def add(self, values: np.ndarray) -> None:
        self.total = self.total + values.astype(np.float64)
        self.count += 1


def _resized(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(
        Image.fromarray(values.astype(np.float32)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    )


def _border_share(values: np.ndarray) -> float:
    mass = _resized(np.abs(values), (_FRAME, _FRAME))
    inner = slice(_FRAME // 10, -_FRAME // 10)
    return float(1 - mass[inner, inner].sum() / mass.sum()) if mass.any() else 0.0


class MeanMaps:
    """By the class that a map explains. Each map is scaled to its own peak, so every image counts alike."""

    def __init__(self) -> None:
        # (method, target) -> class -> shape -> sum
        self._sums: dict[tuple[str, str], dict[int, dict[tuple[int, ...], _Sum]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(_Sum))
        )

    def add(self, record: Result) -> None:
        if "blank" not in record.flags and record.class_index is not None:
            levels = np.frombuffer(base64.b64decode(record.sketch.levels), np.uint8).reshape(
                -1, record.sketch.width
            )
            self._sums[record.method, record.target][record.class_index][levels.shape].add(levels)

    def of(self, method: str, target: str) -> list[dict[str, Any]]:
        kind, means = kind_of(method), []
        for index, sums in sorted(self._sums[method, target].items()):
            count, shape = sum(part.count for part in sums.values()), max(sums)
            total = np.sum([_resized(part.total, shape) for part in sums.values()], 0)
            mean = total / count - (127.5 if is_signed(kind) else 0)
            border = round(_border_share(mean), 3)
            means.append({"index": index, "count": count, "border": border, "sketch": sketch(mean, kind)})
        return means


class MeanCurves:
    def __init__(self) -> None:
        # (metric, target) -> method -> number of points -> sum
        self._sums: dict[tuple[str, str], dict[str, dict[int, _Sum]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(_Sum))
        )

    def add(self, record: Result) -> None:
        for metric, curve in record.curves.items():
            if curve and not record.is_empty:
                self._sums[metric, record.target][record.method][len(curve)].add(np.array(curve))

    def of(self, metric: str, target: str) -> dict[str, list[float]]:
        """Each method's mean curve. Curves of fewer steps are interpolated to those of the most."""
        curves = {}
        for method, sums in self._sums[metric, target].items():
            shares = np.linspace(0, 1, max(sums))
            parts = [np.interp(shares, np.linspace(0, 1, size), part.total) for size, part in sums.items()]
            curves[method] = (np.sum(parts, 0) / sum(part.count for part in sums.values())).tolist()
        return curves
