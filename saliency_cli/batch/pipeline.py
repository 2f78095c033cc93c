"""Load, explain and save on one machine, all three at once. Every queue is bounded."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import groupby, islice
from typing import Any

import numpy as np

from saliency_cli.batch.job import Recipe, Task, Work
from saliency_cli.batch.load import Failed, Loaded, load
from saliency_cli.batch.records import Explained
from saliency_cli.batch.save import save
from saliency_cli.catalog import METRICS
from saliency_cli.engine.stage import ExplainStage
from saliency_cli.host import usable_cores
from saliency_cli.imaging.geometry import box_mask
from saliency_cli.settings import Settings
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Record

Commit = Callable[[list[Record]], None]

_BATCH_PIXELS = 50_000_000  # of pictures held for drawing: large photos go in smaller batches
_GRACE_SECONDS = 2  # after an interrupt, for maps that are computed but not yet written
_MOST_WORKERS = 32


def worker_count(settings: Settings) -> int:
    return min(usable_cores(), _MOST_WORKERS) if settings.workers == "auto" else settings.workers


@contextlib.contextmanager
def threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its backlog on the way out."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def loaded_batches(
    tasks: Iterable[Task], recipe: Recipe, pool: ThreadPoolExecutor, size: int
) -> Iterator[list[Loaded | Failed]]:
    """Batches in order. While the caller works on one, the pool loads the next."""
    waiting, workers = iter(tasks), worker_count(recipe.settings)
    ahead: deque[Future[Loaded | Failed]] = deque()

    def keep_ahead(count: int) -> None:
        ahead.extend(pool.submit(load, task, recipe) for task in islice(waiting, max(count - len(ahead), 0)))

    keep_ahead(workers)
    while ahead:
        batch: list[Loaded | Failed] = []
        pixels = 0
        while ahead and len(batch) < size and pixels < _BATCH_PIXELS:
            batch.append(image := ahead.popleft().result())
            pixels += image.picture.width * image.picture.height if isinstance(image, Loaded) else 0
            keep_ahead(workers)
        keep_ahead(len(batch))
        yield batch


def process(tasks: Iterable[Task], recipe: Recipe, stage: ExplainStage, commit: Commit) -> None:
    """`commit` gets each image's records, in order, from one thread, as soon as its files are written."""
    folder = OutputFolder(recipe.settings.output)
    commits: deque[Future[None]] = deque()

    def commit_when_saved(saving: Future[list[Record]]) -> None:
        commit(saving.result())

    with threads(1) as committer, threads(worker_count(recipe.settings)) as pool:
        try:
            for work, group in groupby(tasks, lambda task: task.work):
                for batch in loaded_batches(group, recipe, pool, stage.step(work.methods, work.metrics)):
                    for item in _explained(batch, work, recipe, stage):
                        commits.append(committer.submit(commit_when_saved, pool.submit(save, item, folder)))
                    while commits and (commits[0].done() or len(commits) > len(batch)):
                        commits.popleft().result()
            while commits:
                commits.popleft().result()
        except BaseException:
            stage.cancel()
            wait(commits, _GRACE_SECONDS)
            raise


def _explained(
    batch: list[Loaded | Failed], work: Work, recipe: Recipe, stage: ExplainStage
) -> list[Explained | Failed]:
    images = [image for image in batch if isinstance(image, Loaded)]
    arrays = _explain(images, work, recipe, stage) if images else {}
    rows = (_row(arrays, row) for row in range(len(images)))
    return [Explained(image, next(rows), recipe) if isinstance(image, Loaded) else image for image in batch]


def _explain(images: list[Loaded], work: Work, recipe: Recipe, stage: ExplainStage) -> dict[str, Any]:
    aims = np.array([[target.aim(image.task.truth) for target in recipe.targets] for image in images])
    boxes = None
    if any(METRICS[name].needs_boxes for name in work.metrics):
        boxes = np.stack([box_mask(image.task.boxes or [], image.placement) for image in images])
    return stage.explain(
        np.stack([image.model_input for image in images]),
        [image.task.key for image in images],
        aims[..., 0],
        aims[..., 1],
        methods=work.methods,
        metrics=work.metrics,
        boxes=boxes,
        tensors=work.tensors,
    )


def _row(arrays: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: _row(item, row) if isinstance(item, dict) else item[row] for name, item in arrays.items()}
