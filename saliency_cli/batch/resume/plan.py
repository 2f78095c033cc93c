"""What a run still has to do, given the manifest. Planning writes nothing."""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain, product
from typing import NamedTuple

from saliency_cli.batch.items import Item, Pending, RunSetup, request_for
from saliency_cli.catalog import METHODS, METRICS
from saliency_cli.engine.request import Request
from saliency_cli.errors import UsageError
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.labels import Labels
from saliency_cli.settings import Settings
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Result
from saliency_cli.targets import Target


class Plan(NamedTuple):
    items: list[Item]  # those with the same request are neighbours
    moved: list[Result]  # of files that were only moved or touched, brought up to date


def plan(setup: RunSetup, found: Found, labels: Labels, manifest: Manifest) -> Plan:
    settings, moved = setup.settings, list[Result]()
    groups: dict[tuple[Pending, ...], list[Item]] = {}
    for key in found.keys:
        item = Item(key, found.source(key), truth=labels.truth.get(key), boxes=labels.boxes.get(key))
        results = () if settings.overwrite else _standing(item, manifest, moved)
        standing, pending = {(result.method, result.target): result for result in results}, []
        for method, (name, target) in product(settings.methods, setup.targets_for(item.truth).items()):
            if missing := _missing(standing.get((method, name)), item, target, settings, manifest.folder):
                pending.append(Pending(method, name, *missing))
        if pending:
            groups.setdefault(tuple(pending), []).append(item)
    by_request: dict[Request, list[Item]] = {}
    for shared, group in groups.items():  # most of a million images lack the same, and share these objects
        request = request_for(settings, shared)
        by_request.setdefault(request, []).extend(
            item._replace(request=request, pending=shared) for item in group
        )
    return Plan(list(chain(*by_request.values())), moved)


def _missing(
    record: Result | None, item: Item, target: Target, settings: Settings, folder: OutputFolder
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The kinds of file and the metrics that a record lacks, or None if it is up to date."""
    if record is None or record.revision != METHODS[record.method].revision:
        return settings.save, settings.metric
    relabelled = bool(settings.truth) and (record.truth.class_index if record.truth else None) != item.truth
    if relabelled and target.needs_truth:
        return settings.save, settings.metric
    present = {kind for kind, path in record.files.items() if folder.has(path)}
    kinds = tuple(kind for kind in settings.save if kind not in present)
    measured = still_measured(record, item.boxes if settings.boxes else record.boxes)
    metrics = tuple(name for name in settings.metric if name not in measured)
    return (kinds, metrics) if kinds or metrics or relabelled else None


def _standing(item: Item, manifest: Manifest, moved: list[Result]) -> Iterator[Result]:
    """The image's results that were made from the file as it is now. Those found by content go in `moved`."""
    results = [record for record in manifest.of(item.key) if isinstance(record, Result)]
    if not results or not os.path.exists(item.source):
        return
    status, sha256 = os.stat(item.source), None
    now = {"source": item.source, "source_size": status.st_size, "source_mtime_ns": status.st_mtime_ns}
    for record in results:
        if now.items() <= vars(record).items():
            yield record
            continue
        if os.path.exists(record.source) and not os.path.samefile(record.source, item.source):
            raise UsageError(
                f"In {manifest.folder.root}, the key {item.key!r} belongs to {record.source}, "
                f"not {item.source}. Choose another -o, or add --overwrite to replace its results."
            )
        if (sha256 := sha256 or file_sha256(item.source)) == record.source_sha256:
            moved.append(record.replace(**now))
            yield record


def still_measured(record: Result, boxes: list[list[float]] | None) -> list[str]:
    """The record's metrics that hold for these boxes."""
    about_boxes = {name for name, metric in METRICS.items() if metric.needs_boxes}
    return [name for name in record.measured if boxes == record.boxes or name not in about_boxes]


def file_sha256(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
