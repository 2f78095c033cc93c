"""What runs on a cluster's nodes, and the form in which work travels there and back."""

import contextlib
import inspect
import logging
import os
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saliency_cli.batch.job import Recipe, Task
from saliency_cli.errors import SaliencyError, gist
from saliency_cli.host import keep_freed_memory
from saliency_cli.imaging.decode import silence_decoders
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Record

if TYPE_CHECKING:  # the driver should learn of an absent cluster without waiting for torch
    from saliency_cli.engine.stage import ExplainStage
    from saliency_cli.models.load import LoadedModel

_ATTEMPTS = 3


@dataclass
class Outcome:
    """All that a parcel sends back to the driver."""

    images: list[list[Record]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    passes: int = 0
    error: SaliencyError | None = None


def pack(tasks: Sequence[Task]) -> dict[str, bytes]:
    return {"tasks": zlib.compress(pickle.dumps((uuid.uuid4().hex, tasks)), 1)}


def pickle_model(loaded: "LoadedModel", cloudpickle: ModuleType) -> bytes:
    """A py: model's own files go by value where they can, so that all nodes run the same code."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as registered:
        for module in set(filter(inspect.ismodule, list(sys.modules.values()))):
            if os.path.dirname(vars(module).get("__file__") or "") in loaded.import_paths:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(loaded)
    try:
        return cloudpickle.dumps(loaded)
    except Exception as error:
        raise SaliencyError(
            f"The model cannot be sent to the nodes ({gist(error)}). Make it picklable, or run without --ray."
        ) from error


class Worker(logging.Handler):
    """One actor. It is also the handler that collects the library's warnings for the driver."""

    def __init__(self, recipe: Recipe, import_paths: Sequence[str], fetch_model: Callable[[], bytes]) -> None:
        super().__init__(logging.WARNING)
        self._recipe, self._fetch_model = recipe, fetch_model
        self._outcome = Outcome()
        sys.path[:0] = import_paths
        keep_freed_memory()
        silence_decoders()
        logging.getLogger("saliency_cli").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._outcome.warnings.append(record.getMessage())

    def _pulse(self, passes: int) -> None:
        self._outcome.passes += passes

    @cached_property
    def _stage(self) -> "ExplainStage":
        """Built on first use: an error in the constructor would reach the user as a dead actor."""
        from saliency_cli.engine.stage import ExplainStage

        pickled = self._fetch_model()
        try:
            loaded = pickle.loads(pickled)
        except Exception as error:
            raise SaliencyError(
                f"Node {os.uname().nodename} cannot rebuild the model ({gist(error)}). "
                "Every node needs the packages and files that the model imports."
            ) from error
        return ExplainStage(loaded, self._recipe.settings, self._pulse)

    @contextlib.contextmanager
    def _attempt(self, name: str, tasks: Sequence[Task]) -> Iterator[None]:
        """Count a parcel's attempts on disk: Ray would retry for ever one that kills every worker."""
        folder = OutputFolder(self._recipe.settings.output)
        tally = folder.root / paths.SCRATCH / name
        with folder.writing(), tally.open("ab") as file:
            file.write(b".")
            if file.tell() > _ATTEMPTS:
                raise SaliencyError(
                    f"Workers died {_ATTEMPTS} times on the images from {tasks[0].key} to {tasks[-1].key}. "
                    "If they ran out of memory, lower --batch-size or --max-pixels. The same command resumes."
                )
        yield
        tally.unlink(missing_ok=True)

    def __call__(self, parcels: Any) -> dict[str, list[bytes]]:
        from saliency_cli.batch import pipeline

        outcome = self._outcome = Outcome()
        try:
            for parcel in parcels["tasks"].to_pylist():
                name, tasks = pickle.loads(zlib.decompress(parcel))
                with self._attempt(name, tasks):
                    pipeline.process(tasks, self._recipe, self._stage, outcome.images.append)
        except SaliencyError as error:  # as a value it keeps its exit code, and the finished images count
            outcome.error = error
        return {"outcome": [pickle.dumps(outcome)]}


def node_check(output: Path, token: str, sources: Sequence[str], version: str) -> Callable[[], str | None]:
    """A function that says what a node lacks. Being a closure, it can run where we are not installed."""

    def check() -> str | None:
        shared = "Put it on a file system that every node mounts at the same path."
        if not os.access(output / token, os.R_OK):
            return f"does not see the output folder {output}. {shared}"
        if not os.access((output / token).parent, os.W_OK):
            return f"cannot write to the output folder {output}. Run Ray there as a user who can."
        for source in sources:
            if not os.access(source, os.R_OK):
                return f"does not see the input {source}. {shared}"
        try:
            from saliency_cli import __version__ as installed
        except ImportError:
            return f"does not have saliency-cli. Install {version} there."
        return None if installed == version else f"has saliency-cli {installed}. Install {version} there."

    return check
