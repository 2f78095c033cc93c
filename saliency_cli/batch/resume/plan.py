"""What a run still has to do, given the manifest. Planning writes nothing."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from saliency_cli.batch.items import Item, Pending, RunSetup, request_for
from saliency_cli.catalog import FILE_KINDS, METHODS, METRICS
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


class _Missing(NamedTuple):
    kinds: tuple[str, ...]
    metrics: tuple[str, ...]


def plan(setup: RunSetup, found: Found, labels: Labels, manifest: Manifest) -> Plan:
    settings, moved = setup.settings, list[Result]()
    groups: dict[Any, list[Item]] = {}
    for key in found.keys:
        item = Item(key, found.source(key), truth=labels.truth.get(key), boxes=labels.boxes.get(key))
        standing = (
            {} if settings.overwrite else {(r.method, r.target): r for r in _standing(item, manifest, moved)}
        )
        missing = tuple(
            (method, name, lack)
            for method in settings.methods
            for name, target in setup.targets_for(item.truth).items()
            if (lack := _missing(standing.get((method, name)), item, target, settings, manifest.folder))
        )
        if missing:
            groups.setdefault(missing, []).append(item)
    items = []
    for (
        missing,
        group,
    ) in groups.items():  # a group shares its objects: most of a million images lack the same
        pending = tuple(Pending(method, name, lack.kinds) for method, name, lack in missing)
        kinds = {kind for each in pending for kind in each.kinds}
        every_method = any(FILE_KINDS[kind].shows_all_methods for kind in kinds)
        methods = (
            name for name in settings.methods if every_method or any(name == each.method for each in pending)
        )
        metrics = (name for name in settings.metric if any(name in lack.metrics for *_, lack in missing))
        request = request_for(settings, methods, metrics, kinds)
        items += [item._replace(request=request, pending=pending) for item in group]
    return Plan(
        sorted(items, key=lambda item: (item.request.methods, item.request.metrics, item.request.collectors)),
        moved,
    )


def _missing(
    record: Result | None, item: Item, target: Target, settings: Settings, folder: OutputFolder
) -> _Missing | None:
    """What one record lacks, or None if it is complete. One that lacks only its new label lacks no file."""
    if record is None or record.revision != METHODS[record.method].revision:
        return _Missing(settings.save, settings.metric)
    relabelled = bool(settings.truth) and (record.truth.class_index if record.truth else None) != item.truth
    if relabelled and target.needs_truth:
        return _Missing(settings.save, settings.metric)
    kinds = tuple(
        kind for kind in settings.save if kind not in record.files or not folder.has(record.files[kind])
    )
    measured = still_measured(record, item.boxes if settings.boxes else record.boxes)
    metrics = tuple(name for name in settings.metric if name not in measured)
    return _Missing(kinds, metrics) if kinds or metrics or relabelled else None


def _standing(item: Item, manifest: Manifest, moved: list[Result]) -> Iterator[Result]:
    """The image's results that were made from the file as it is now. Those found by content go in `moved`."""
    results = [record for record in manifest.of(item.key) if isinstance(record, Result)]
    if not results or not os.path.exists(item.source):
        return
    status, sha256 = os.stat(item.source), None
    for record in results:
        if (record.source, record.source_size, record.source_mtime_ns) == (
            item.source,
            status.st_size,
            status.st_mtime_ns,
        ):
            yield record
            continue
        if os.path.exists(record.source) and not os.path.samefile(record.source, item.source):
            raise UsageError(
                f"In {manifest.folder.root}, the key {item.key!r} belongs to {record.source}, "
                f"not {item.source}. Choose another -o, or add --overwrite to replace its results."
            )
        if (sha256 := sha256 or file_sha256(item.source)) == record.source_sha256:
            moved.append(
                record.replace(
                    source=item.source, source_size=status.st_size, source_mtime_ns=status.st_mtime_ns
                )
            )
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
