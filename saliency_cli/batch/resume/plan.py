"""What a run still has to do, given what stands. Planning writes nothing."""

from collections.abc import Collection, Sequence
from itertools import chain, product

from saliency_cli.batch.items import Item, Pending, RunSetup, request_for
from saliency_cli.batch.resume.standing import Standing
from saliency_cli.engine.request import Request
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.labels import Labels
from saliency_cli.settings import Settings
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Result, split


def plan(
    setup: RunSetup, found: Found, labels: Labels, standing: Standing, manifest: Manifest, redo_before: int
) -> list[Item]:
    """Items with the same request are neighbours. Lines before `redo_before` in the manifest do not count."""
    settings = setup.settings
    groups: dict[tuple[Pending, ...], list[Item]] = {}
    for key in found.keys:
        item = Item(key, found.source(key), truth=labels.truth.get(key), boxes=labels.boxes.get(key))
        item = item._replace(group=labels.groups[key]) if key in labels.groups else item
        results = [result for result in split(standing.of(key))[0] if manifest.offset(result) >= redo_before]
        targets = setup.targets_for(item.truth)
        pending = tuple(
            Pending(method, name, *missing)
            for method, name in product(settings.methods, targets)
            if (missing := _missing(results, method, name, targets, item, settings, manifest.folder))
        )
        if pending:
            groups.setdefault(pending, []).append(item)
    by_request: dict[Request, list[Item]] = {}
    for shared, group in groups.items():  # most of a million images lack the same, and share these objects
        request = request_for(settings, shared)
        by_request.setdefault(request, []).extend(
            item._replace(request=request, pending=shared) for item in group
        )
    return list(chain(*by_request.values()))


def _missing(
    results: Sequence[Result],
    method: str,
    target: str,
    targets: Collection[str],
    item: Item,
    settings: Settings,
    folder: OutputFolder,
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The kinds of file and the metrics that a record lacks, or None if it is up to date."""
    by_target = {result.target: result for result in results if result.method == method}
    if (record := by_target.get(target)) is None:
        return settings.save, settings.metric
    present = {kind for kind, path in record.files.items() if folder.has(path)}
    kinds = tuple(kind for kind in settings.save if kind not in present)
    metrics = tuple(name for name in settings.metric if name not in record.measured)
    compared = {target, *(by_target if record.alike is None else record.alike)}
    lacks_truth = item.truth is not None and record.truth is None
    return (kinds, metrics) if kinds or metrics or lacks_truth or not compared.issuperset(targets) else None
