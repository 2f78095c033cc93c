"""The engine as a stage of the batch pipeline: numpy in and out, and errors that a user can read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from saliency_cli.engine import channel_stats
from saliency_cli.engine.core import Cancelled, Engine, hashed
from saliency_cli.engine.devices import resolve_gpus, visible_gpus
from saliency_cli.engine.job import Batch, Job, Results
from saliency_cli.engine.network import plain_autograd
from saliency_cli.errors import SaliencyError, gist
from saliency_cli.models.classifier import private_copy
from saliency_cli.models.load import LoadedModel
from saliency_cli.settings import Settings

__all__ = ["Cancelled", "ExplainStage", "resolve_gpus", "visible_gpus"]


class ExplainStage:
    """Refuses unsuitable layers and methods at once, and puts the model on its devices at first use.

    `pulse` is told how many passes were just made. It is called from the replicas' threads.
    """

    def __init__(
        self, loaded: LoadedModel, settings: Settings, pulse: Callable[[int], None] | None = None
    ) -> None:
        preprocessing = loaded.preprocessing
        self._shape = preprocessing.shape
        self._settings = settings.model_copy(update={"head": loaded.head} if settings.head == "auto" else {})
        self._jobs: dict[tuple[Any, ...], Job] = {}
        with _readable_errors(), plain_autograd():
            normalisation = (preprocessing.mean, preprocessing.std)
            model = private_copy(loaded.module, share_weights=True)
            self._engine = Engine(model, self._shape, self._settings, normalisation, pulse)
            self._job(settings.methods, settings.metric, "tensors" in settings.save)
        self.survey = self._engine.survey
        self.head = self.survey.head
        self.layers = self._engine.layers
        self.devices = self._engine.devices

    def step(self, methods: Sequence[str], metrics: Sequence[str]) -> int:
        """How many images to hand over at a time. It falls if memory runs out."""
        return self._engine.step(Job(self.layers, tuple(methods), tuple(metrics)))

    def cancel(self) -> None:
        """From any thread: the replicas raise Cancelled at their next pass."""
        self._engine.cancel()

    def explain(
        self,
        pixels: np.ndarray,
        keys: Sequence[str],
        wanted: np.ndarray,
        against: np.ndarray,
        *,
        methods: Sequence[str],
        metrics: Sequence[str] = (),
        boxes: np.ndarray | None = None,
        tensors: bool = False,
    ) -> dict[str, Any]:
        """From uint8 (N, H, W, C) pixels and (N, T) targets, as in Batch, to arrays with N rows:

        logits, probabilities, classes (N, T), maps by method (N, T, h, w), metrics and curves by method and
        name, and tensors by name (N, T, ...).
        """
        batch = Batch(
            _tensor(pixels, np.uint8),
            _tensor(wanted, np.int64),
            _tensor(against, np.int64),
            hashed(key.encode(errors="surrogatepass") for key in keys),
            None if boxes is None else _tensor(boxes, np.bool_),
        )
        with _readable_errors():
            results = self._engine.run(batch, self._job(methods, metrics, tensors))
        del results["statistics"]
        return _arrays(results)

    def channel_stats(
        self, batches: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> dict[str, channel_stats.Table]:
        """Statistics by layer and column, from batches of pixels with one target per image."""
        job = self._engine.plan(self._shape, statistics=True)

        def run(pixels: np.ndarray, wanted: np.ndarray) -> Results:
            targets = _tensor(wanted, np.int64).reshape(-1, 1)
            none = torch.full_like(targets, -1)
            with _readable_errors():
                return self._engine.run(Batch(_tensor(pixels, np.uint8), targets, none, none[:, 0]), job)

        return channel_stats.merge((run(*batch) for batch in batches), self._settings.ema_decay)

    def _job(self, methods: Sequence[str], metrics: Sequence[str], tensors: bool = False) -> Job:
        settings, key = self._settings, (tuple(methods), tuple(metrics), tensors)
        if key not in self._jobs:
            self._jobs[key] = self._engine.plan(
                self._shape,
                methods,
                settings.views,
                metrics=tuple(metrics),
                tensors=tensors,
                options=settings.option,
                seed=settings.seed,
            )
        return self._jobs[key]


@contextmanager
def _readable_errors() -> Iterator[None]:
    try:
        yield
    except SaliencyError:
        raise
    except Exception as error:
        raise SaliencyError(f"The model failed ({gist(error)}). Add -v for the traceback.") from error


def _tensor(array: np.ndarray, dtype: type) -> Tensor:
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _arrays(results: Results) -> dict[str, Any]:
    def array(tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    return {
        name: _arrays(value) if isinstance(value, dict) else array(value) for name, value in results.items()
    }
