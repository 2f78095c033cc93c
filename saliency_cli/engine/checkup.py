"""Whether some devices give the CPU's answers, and how fast, on a ResNet-18 that needs no download."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torchvision.models import resnet18

from saliency_cli.engine.engine import Engine
from saliency_cli.engine.request import Batch, Request
from saliency_cli.errors import SaliencyError, gist
from saliency_cli.models.copies import private_copy
from saliency_cli.settings import Settings
from saliency_cli.targets import Class
from saliency_cli.tasks.base import Query

TIMING_SECONDS = 2.0
_CHECKED_SIDE, _TIMED_SIDE = 96, 224
_EVERYTHING = Request(("gradcam", "saliency"), collectors=("tensors",))
_GRADCAM = Request(("gradcam",))
# Any other rounding flips a few ReLUs, which moves the gradients that reach the input.
_TOLERANCE, _INPUT_TOLERANCE = 1e-3, 0.1


class Check(NamedTuple):
    devices: str
    fault: str | None
    gaps: dict[str, float]  # by map or tensor: the worst row's distance from the CPU's, relative to its size


class Timing(NamedTuple):
    devices: str
    photos_per_second: float


def trivial_model() -> nn.Module:
    """Costs next to nothing, so a run with it times the host."""
    return nn.Sequential(nn.AvgPool2d(32), nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Checkup:
    def __init__(self, settings: Settings, replicas: int) -> None:
        self._settings = settings
        self._checked = _batch(2 * replicas + 1, _CHECKED_SIDE)  # so that the shards are unequal
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._model = private_copy(resnet18())

    def check(self, name: str, gpus: Sequence[int]) -> Check:
        try:
            got = self._arrays(self._engine(_CHECKED_SIDE, gpus=gpus or "none"))
        except Exception as error:  # the other devices are still to be checked
            return Check(name, error.message if isinstance(error, SaliencyError) else gist(error), {})
        gaps = {key: _gap(got[key], expected) for key, expected in self._expected.items()}
        bounds = dict.fromkeys(("saliency", "input_gradients"), _INPUT_TOLERANCE)
        wrong = [key for key, gap in gaps.items() if not gap <= bounds.get(key, _TOLERANCE)]
        fault = f"Unlike the CPU's: {', '.join(wrong)}." if wrong else None
        return Check(name, fault, {key: gap for key, gap in gaps.items() if np.isfinite(gap)})

    def time(self, name: str, gpus: Sequence[int]) -> Timing:
        """Batches grow to the usual size, unless the device is too slow for that to be worth the wait."""
        engine, rows = self._engine(_TIMED_SIDE, gpus=gpus or "none"), max(len(gpus), 1)

        def seconds_for(rows: int) -> float:
            batch, start = _batch(rows, _TIMED_SIDE), time.perf_counter()
            engine.run(batch, _GRADCAM)
            return time.perf_counter() - start

        seconds_for(rows)  # sends the weights
        while seconds_for(rows) < TIMING_SECONDS / 4 and rows < 8 * engine.step(_GRADCAM):
            rows *= 2
        return Timing(name, rows / float(np.median([seconds_for(rows) for _ in range(3)])))

    @cached_property
    def _expected(self) -> dict[str, np.ndarray]:
        return self._arrays(self._engine(_CHECKED_SIDE, gpus="none", cpu_replicas=1, optimize=False))

    def _engine(self, side: int, **changes: object) -> Engine:
        return Engine(
            self._model, (3, side, side), self._settings.replace(**changes), ((0.5,) * 3, (0.25,) * 3)
        )

    def _arrays(self, engine: Engine) -> dict[str, np.ndarray]:
        rows = [
            {name: found.raw for name, found in each.maps.items()} | each.collected["tensors"]
            for result in engine.run(self._checked, _EVERYTHING)
            for each in result.explanations.values()
        ]
        return {name: np.stack([row[name].ravel() for row in rows]) for name in rows[0]}


def _batch(rows: int, side: int) -> Batch:
    pixels = np.random.default_rng(0).integers(256, size=(rows, side, side, 3), dtype=np.uint8)
    return Batch(pixels, [Query((Class(row % 1000),)) for row in range(rows)])


def _gap(got: np.ndarray, expected: np.ndarray) -> float:
    sizes = np.linalg.norm(expected, axis=1)
    return float((np.linalg.norm(got - expected, axis=1) / np.maximum(sizes, 0.1 * sizes.max())).max())
