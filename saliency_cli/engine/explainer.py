"""The Python interface for tensors: any classifier, any rank of input, any number of devices."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from saliency_cli.engine import channel_stats
from saliency_cli.engine.core import Engine, hashed
from saliency_cli.engine.devices import resolve_gpus
from saliency_cli.engine.job import Batch, Normalisation, Results
from saliency_cli.engine.network import plain_autograd, widened
from saliency_cli.errors import UsageError, gist
from saliency_cli.models.classifier import private_copy
from saliency_cli.settings import Settings

Targets = int | Sequence[int] | np.ndarray | Tensor | None

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capture:
    """CPU tensors with a row per input, in input order. Gradients are of each row's target logit."""

    logits: Tensor
    targets: Tensor
    input_gradients: Tensor
    activations: dict[str, Tensor]  # by layer, in the module's own layout
    gradients: dict[str, Tensor]


class Explainer:
    """Explains a copy of `model`, taken now: the caller's own is never changed or run.

    A batch is the model's own input, (N, C, ...). `targets` is None for each row's top class, one class
    index, or N of them. `normalisation` is (mean, std), and only tells methods what black is.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str | nn.Module | Sequence[str | nn.Module] = "auto",
        *,
        gpus: str | int | Sequence[int] | None = "auto",
        cpu_replicas: str | int = "auto",
        batch_size: str | int = "auto",
        precision: str = "fp32",
        head: str = "auto",
        normalisation: tuple[Sequence[float], Sequence[float]] | None = None,
        optimize: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self._settings = Settings(
            layer=_layer_names(layer, model),
            gpus=gpus,
            cpu_replicas=cpu_replicas,
            batch_size=batch_size,
            precision=precision,
            head=head,
            optimize=optimize,
        )
        resolve_gpus(self._settings.gpus)
        self._normalisation = None if normalisation is None else _mean_and_std(normalisation)
        with plain_autograd():
            self._model = private_copy(model)
        self._engine: Engine | None = None  # the first batch shows what inputs look like

    def capture(self, batch: Tensor, targets: Targets = None) -> Capture:
        """Logits, input gradients, and the layers' activations and gradients, from one pass."""
        inputs = _inputs(batch)
        results = self._run(inputs, targets, tensors=True)
        tensors = {name: tensor[:, 0] for name, tensor in results["tensors"].items()}
        engine = self._engine_for(inputs)
        cut_off = [repr(layer.name) for layer in engine.layers if not layer.has_gradient]
        if cut_off := cut_off + ["the input"] * (not engine.survey.input_has_gradient):
            log.warning("No gradient reaches %s, so those gradients are zeros.", " or ".join(cut_off))
        return Capture(
            results["logits"],
            results["classes"][:, 0],
            tensors["input_gradients"],
            {layer.name: tensors[f"activations.{layer.name}"] for layer in engine.layers},
            {layer.name: tensors[f"gradients.{layer.name}"] for layer in engine.layers},
        )

    def explain(
        self,
        batch: Tensor,
        method: str | Sequence[str] = "gradcam",
        targets: Targets = None,
        *,
        options: Mapping[str, Any] | None = None,
        views: int = 1,
        seed: int = 0,
        keys: Sequence[str] | None = None,
    ) -> dict[str, Tensor]:
        """Raw maps by method, each (N, *spatial) at its native resolution.

        A row's noise is fixed by `seed`, the method and its key, which by default is the row's content.
        """
        asked = Settings(method=method, option=options or {}, views=views, seed=seed)
        inputs = _inputs(batch)
        if keys is not None and len(keys) != len(inputs):
            raise UsageError(f"There are {len(keys)} keys for {len(inputs)} inputs. Give one each.")
        names = (row.numpy().tobytes() for row in inputs) if keys is None else (str(k).encode() for k in keys)
        work = {"methods": asked.method, "options": asked.option, "views": asked.views, "seed": asked.seed}
        results = self._run(inputs, targets, hashed(names), **work)
        return {name: maps[:, 0] for name, maps in results["maps"].items()}

    def channel_stats(
        self, batches: Iterable[Tensor | Sequence[Tensor]], targets: Targets = None, decay: float = 0.9
    ) -> dict[str, channel_stats.Table]:
        """Per-channel statistics by layer and column, over batches that are read one at a time.

        Batches may be (inputs, labels) pairs, as from a DataLoader: the labels are then the targets, unless
        `targets` is given. That is one index, or one for each image of all the batches.
        """
        decay = Settings(ema_decay=decay).ema_decay
        given = None if targets is None else _indices(targets)

        def results() -> Iterator[Results]:
            done = 0
            for item in [batches] if isinstance(batches, Tensor | np.ndarray) else batches:
                batch, labels, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
                inputs = _inputs(batch)
                if given is not None:
                    labels = given[done : done + len(inputs)] if given.dim() else given
                done += len(inputs)
                yield self._run(inputs, labels, statistics=True)
            if given is not None and given.dim() and len(given) != done:
                raise UsageError(f"There are {len(given)} targets for {done} inputs. Give one each.")

        return channel_stats.merge(results(), decay)

    def _engine_for(self, inputs: Tensor) -> Engine:
        if self._normalisation and len(self._normalisation[0]) not in (1, inputs.shape[1]):
            raise UsageError(
                f"The normalisation needs a mean and std for each of {inputs.shape[1]} channels."
            )
        if self._engine is None:
            self._engine = Engine(self._model, tuple(inputs.shape[1:]), self._settings, self._normalisation)
        return self._engine

    def _run(self, inputs: Tensor, targets: Targets, keys: Tensor | None = None, **work: Any) -> Results:
        none = torch.full((len(inputs), 1), -1)
        wanted = none if targets is None else _per_row(_indices(targets), len(inputs))  # -1 is the top class
        engine = self._engine_for(inputs)
        job = engine.plan(tuple(inputs.shape[1:]), **work)
        return engine.run(Batch(inputs, wanted, none, none[:, 0] if keys is None else keys), job)


def _layer_names(layer: Any, model: nn.Module) -> Any:
    """A layer may be given as the module itself, as other libraries take it."""
    if isinstance(layer, list | tuple):
        return [_layer_names(each, model) for each in layer]
    if not isinstance(layer, nn.Module):
        return layer
    for name, module in model.named_modules():
        if module is layer:
            return name
    raise UsageError(f"The layer, a {type(layer).__name__}, is not part of the model. Give one that is.")


def _mean_and_std(normalisation: Any) -> Normalisation:
    try:
        mean, std = (tuple(np.asarray(part, dtype=float).ravel().tolist()) for part in normalisation)
        if len(mean) == len(std) and np.isfinite(mean + std).all() and min(std) > 0:
            return mean, std
    except (TypeError, ValueError):
        pass
    raise UsageError("The normalisation must be (mean, std), with a value per channel and std above zero.")


def _tensor(value: Any, noun: str) -> Tensor:
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot read the {noun} as a tensor ({gist(error)}).") from None


def _inputs(batch: Any) -> Tensor:
    inputs = _tensor(batch, "batch")
    if inputs.dim() < 2 or not inputs.numel() or not inputs.is_floating_point():
        raise UsageError(
            "The batch must be the model's own input: floating point, (N, C, ...) and not empty. "
            f"This one is {inputs.dtype}, {tuple(inputs.shape)}."
        )
    return widened(inputs)


def _indices(targets: Any) -> Tensor:
    if isinstance(targets, str):
        raise UsageError(f"A model does not know its classes' names. Give the index of {targets!r}.")
    indices = _tensor(targets, "targets")
    whole = not (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool)
    if not whole or indices.dim() > 1 or bool((indices < 0).any()):
        raise UsageError("Targets are class indices from 0 up: one for all the inputs, or one for each.")
    return indices.long()


def _per_row(indices: Tensor, rows: int) -> Tensor:
    if indices.dim() and len(indices) != rows:
        raise UsageError(f"There are {len(indices)} targets for {rows} inputs. Give one each.")
    return indices.expand(rows)[:, None]
