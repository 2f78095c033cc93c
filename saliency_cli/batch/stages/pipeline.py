"""Load, explain and save on one machine, all three at once, with three batches in flight."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from saliency_cli.batch.items import Item, Outcome, RunSetup
from saliency_cli.batch.stages.load import FailedImage, Stamp
from saliency_cli.batch.stages.processes import Call, Crash, Process
from saliency_cli.batch.stages.save import failed
from saliency_cli.batch.stages.shared_memory import SharedMemory
from saliency_cli.batch.stages.worker import Ready, Worker
from saliency_cli.engine.request import Batch
from saliency_cli.errors import ImageError, blaming_the_model
from saliency_cli.host import usable_cores
from saliency_cli.imaging.render import SIGNED_COLORMAP, palette
from saliency_cli.settings import Settings
from saliency_cli.tasks.base import Query

if TYPE_CHECKING:
    from saliency_cli.engine.engine import Engine, Running

_MOST_WORKERS = 32
_IMAGES_PER_WORKER = 16  # fewer take less time than a worker takes to start


class Workers:
    """The processes that load and save. They start at once, and are told of the run later."""

    def __init__(self, settings: Settings, images: int) -> None:
        automatic = min(usable_cores(), _MOST_WORKERS, math.ceil(images / _IMAGES_PER_WORKER))
        count = automatic if settings.workers == "auto" else min(settings.workers, images)
        self.memory = SharedMemory.create()
        self.processes = [
            Process(f"{Worker.__module__}:Worker", self.memory.descriptors) for _ in range(count)
        ]

    def close(self) -> None:
        for process in self.processes:
            process.close()
        self.memory.close()

    def submit(self, calls: Sequence[Call | None]) -> Iterator[Any]:
        """The answers, in order; reading them waits. A batch's row always goes to the same worker."""
        count = len(self.processes)
        shares = [list(filter(None, calls[first::count])) for first in range(count)]
        tickets = [
            process.submit(share) if share else None
            for process, share in zip(self.processes, shares, strict=True)
        ]

        def in_order() -> Iterator[Any]:
            each = [
                iter(p.answers(ticket) if ticket else ())
                for p, ticket in zip(self.processes, tickets, strict=True)
            ]
            for row, call in enumerate(calls):
                answer = next(each[row % count]) if call else None
                if isinstance(answer, Exception):
                    raise answer
                yield _crashed(call[1], answer) if call and isinstance(answer, Crash) else answer

        return in_order()


def _crashed(item: Item, crash: Crash) -> Outcome:
    message = f"It ended the process that worked on it ({crash.how}). Convert it, or make a smaller copy."
    return failed(FailedImage(item, Stamp(), ImageError("crashed", message)))


@dataclass
class _InEngine:
    items: Sequence[Item]
    loaded: Sequence[Ready | Outcome]
    running: "Running"


@dataclass(frozen=True)
class Pipeline:
    engine: "Engine"
    workers: Workers

    @property
    def devices(self) -> str:
        return self.engine.devices

    def process(self, items: Sequence[Item], setup: RunSetup) -> Generator[Outcome, None, None]:
        """Each image's outcome, in order, once its files are written."""
        saving: deque[Iterator[Outcome]] = deque()
        try:
            for current, following in pairwise(chain(self._started(items, setup), [None])):
                assert current
                saving.append(self._save(current))
                # While the model is at work there is time to wait for the workers; otherwise keep them busy.
                while len(saving) > (following is not None and following.running.done()):
                    yield from saving.popleft()
        except BaseException:
            self.engine.cancel()
            raise

    def _started(self, items: Sequence[Item], setup: RunSetup) -> Iterator[_InEngine]:
        """Hands each batch to the engine, once the workers have been asked for the next."""
        slot = 4 * math.prod(setup.card.preprocessing.shape)  # room for float32
        size = slot * min(
            len(items), max((self.engine.step(r) for r in {item.request for item in items}), default=0)
        )
        if not size:
            return
        memory = self.workers.memory.map(size)
        palettes = {name: palette(name) for name in (setup.settings.colormap, SIGNED_COLORMAP)}
        for process in self.workers.processes:
            process.configure("configure", setup, self.workers.memory, size, palettes)

        def load(batch: Sequence[Item]) -> Iterator[Ready | Outcome]:
            return self.workers.submit([("load", item, row * slot) for row, item in enumerate(batch)])

        batches = self._batches(items)
        loading = load(batch := next(batches))
        while batch:
            loaded = list(loading)
            ready = {row: each for row, each in enumerate(loaded) if isinstance(each, Ready)}
            inputs = np.array(
                [np.ndarray(each.shape, each.dtype, memory, row * slot) for row, each in ready.items()]
            )
            loading = load(following := next(batches, []))  # the slots are free, since that was a copy
            masks = [each.boxes for each in ready.values() if each.boxes is not None]
            queries = [_query(batch[row], setup) for row in ready]
            with blaming_the_model():
                running = self.engine.start(
                    Batch(inputs, queries, np.array(masks) if masks else None), batch[0].request
                )
            yield _InEngine(batch, loaded, running)
            batch = following

    def _batches(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        for request, group in groupby(items, lambda item: item.request):
            while batch := list(islice(group, self.engine.step(request))):  # which falls if memory runs out
                yield batch

    def _save(self, batch: _InEngine) -> Iterator[Outcome]:
        with blaming_the_model():
            results = iter(self.engine.finish(batch.running))
        outcomes, calls = list[Outcome | None](), list[Call | None]()
        for item, loaded in zip(batch.items, batch.loaded, strict=True):
            if isinstance(loaded, Outcome) or not item.pending:
                outcomes.append(
                    loaded if isinstance(loaded, Outcome) else Outcome(item.key, [], result=next(results))
                )
                calls.append(None)
            else:
                outcomes.append(None)
                calls.append(("save", item, loaded.sha256, next(results)))
        return (known or saved for known, saved in zip(outcomes, self.workers.submit(calls), strict=True))


def _query(item: Item, setup: RunSetup) -> Query:
    return Query(
        tuple(setup.targets_for(item.truth).values()), item.truth, item.key.encode(errors="surrogatepass")
    )
