"""`saliency stats`: statistics of each channel of a layer, over all the inputs."""

import csv
import io
import logging
import time
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from saliency_cli.batch.discover import discover
from saliency_cli.batch.job import Recipe, Task
from saliency_cli.batch.labels import read_labels
from saliency_cli.batch.load import Failed, Loaded
from saliency_cli.batch.model import open_model
from saliency_cli.batch.pipeline import loaded_batches, threads, worker_count
from saliency_cli.batch.progress import Progress, collected_warnings
from saliency_cli.batch.summary import Summary
from saliency_cli.classes import ClassIndex
from saliency_cli.errors import SaliencyError, UsageError
from saliency_cli.imaging.figures import channel_plot
from saliency_cli.report.spreadsheet import text_cell
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder

log = logging.getLogger(__name__)


def stats(settings: Settings, progress: Progress | None = None) -> Summary:
    """Write channels.csv and channels.png. Gradients are those of the one target."""
    if len(settings.target) > 1 or settings.target == ("contrast",):
        raise UsageError(
            "Statistics take the gradient of one class. Give one --target: topK, a class or truth."
        )
    start, progress = time.monotonic(), progress or Progress()
    folder = OutputFolder(settings.output)
    found = discover(settings)
    with collected_warnings() as warnings, folder.locked(), threads(worker_count(settings)) as pool:
        # A config file may be shared with `run`; what it says of maps and clusters does not apply here.
        settings = settings.model_copy(update={"method": (), "metric": (), "views": 1, "ray": None})
        model = open_model(settings, progress)
        recipe = Recipe.of(settings, model.card)
        labels = read_labels(settings, found, ClassIndex(recipe.class_names))
        for warning in labels.warnings:
            log.warning("%s", warning)
        keys = [key for key in found.keys if recipe.targets_for(labels.truth.get(key))]
        summary = Summary(str(folder.root), len(found.keys), len(keys), warnings=warnings)
        summary.skipped, summary.used_samples = dict(found.skipped), found.samples
        progress.started(model.card, model.stage.devices, len(keys))
        tasks = (Task(key, found.source(key), truth=labels.truth.get(key)) for key in keys)
        batches = loaded_batches(tasks, recipe, pool, model.stage.step((), ()))
        layers = model.stage.channel_stats(_arrays(batches, recipe, summary, progress))
        folder.write(paths.CHANNELS, _table(layers))
        folder.write(paths.CHANNEL_PLOT, channel_plot(layers))
    summary.files = [str(folder.root / name) for name in (paths.CHANNELS, paths.CHANNEL_PLOT)]
    summary.seconds = round(time.monotonic() - start, 3)
    return summary


def _arrays(
    batches: Iterable[list[Loaded | Failed]], recipe: Recipe, summary: Summary, progress: Progress
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for batch in batches:
        for image in batch:
            if isinstance(image, Failed):
                summary.note_failure(image.task.key, image.code, image.message)
        if images := [image for image in batch if isinstance(image, Loaded)]:
            wanted = [recipe.targets[0].aim(image.task.truth)[0] for image in images]
            yield np.stack([image.model_input for image in images]), np.array(wanted)
            summary.done += len(images)
        progress.finished(len(batch))
    if not summary.done:
        reasons = "".join(f" {failure['image']}: {failure['message']}" for failure in summary.failures[:1])
        raise SaliencyError(f"No image could be used, so there are no statistics.{reasons}")


def _table(layers: Mapping[str, Mapping[str, np.ndarray]]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["layer", "channel", *next(iter(layers.values()))])
    for layer, columns in layers.items():
        for channel, values in enumerate(zip(*columns.values(), strict=True)):
            writer.writerow([text_cell(layer), channel, *(f"{value:.8g}" for value in values)])
    return file.getvalue().encode()
