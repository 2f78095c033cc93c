"""Load, explain and save on one machine, all three at once. Every queue is bounded."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from saliency_cli.batch.items import Item, Outcome, RunSetup
from saliency_cli.batch.model import blaming_the_model
from saliency_cli.batch.stages.load import FailedImage, LoadedImage, load
from saliency_cli.batch.stages.save import failed, save
from saliency_cli.catalog import METRICS
from saliency_cli.engine.engine import Engine
from saliency_cli.engine.request import Batch, ImageResult, Request
from saliency_cli.host import usable_cores
from saliency_cli.imaging.geometry import box_mask
from saliency_cli.store.folder import OutputFolder
from saliency_cli.tasks.base import Query

_BATCH_PIXELS = 50_000_000  # of pictures held for drawing: large photos go in smaller batches
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Pipeline:
    engine: Engine

    @property
    def devices(self) -> str:
        return self.engine.devices

    def process(self, items: Sequence[Item], setup: RunSetup) -> Generator[Outcome, None, None]:
        """Each image's outcome, in order, once its files are written."""
        folder, asked = OutputFolder(setup.settings.output), setup.settings.workers
        workers = min(usable_cores(), _MOST_WORKERS) if asked == "auto" else asked
        pool, saving = ThreadPoolExecutor(workers), deque[Future[Outcome]]()
        try:
            for request, group in groupby(items, lambda item: item.request):
                for batch in _loaded_batches(group, setup, pool, workers, self.engine.step(request)):
                    results = iter(
                        self._explain(
                            [each for each in batch if isinstance(each, LoadedImage)], request, setup
                        )
                    )
                    saving += [
                        pool.submit(save, each, next(results), setup, folder)
                        if isinstance(each, LoadedImage)
                        else pool.submit(failed, each)
                        for each in batch
                    ]
                    while saving and (saving[0].done() or len(saving) > len(batch) or request.multi_pass):
                        yield saving.popleft().result()
            while saving:
                yield saving.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _explain(self, images: list[LoadedImage], request: Request, setup: RunSetup) -> list[ImageResult]:
        if not images:
            return []
        queries = [
            Query(
                tuple(setup.targets_for(item.truth).values()),
                item.truth,
                item.key.encode(errors="surrogatepass"),
            )
            for item in (image.item for image in images)
        ]
        boxes = None
        if any(METRICS[name].needs_boxes for name in request.metrics):
            boxes = np.stack([box_mask(image.item.boxes or [], image.placement) for image in images])
        with blaming_the_model():
            return self.engine.run(
                Batch(np.stack([image.model_input for image in images]), queries, boxes), request
            )


def _loaded_batches(
    items: Iterable[Item], setup: RunSetup, pool: ThreadPoolExecutor, workers: int, size: int
) -> Iterator[list[LoadedImage | FailedImage]]:
    """Batches in order. While the caller works on one, the pool loads the next."""
    waiting, ahead = iter(items), deque[Future[LoadedImage | FailedImage]]()

    def keep_ahead(count: int) -> None:
        ahead.extend(pool.submit(load, item, setup) for item in islice(waiting, max(count - len(ahead), 0)))

    keep_ahead(workers)
    while ahead:
        batch: list[LoadedImage | FailedImage] = []
        pixels = 0
        while ahead and len(batch) < size and pixels < _BATCH_PIXELS:
            batch.append(image := ahead.popleft().result())
            pixels += image.picture.width * image.picture.height if isinstance(image, LoadedImage) else 0
            keep_ahead(workers)
        keep_ahead(len(batch))
        yield batch
