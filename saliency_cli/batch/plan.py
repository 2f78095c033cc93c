"""What a run still owes, given the manifest; and how a new record takes the place of an old one."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from saliency_cli.batch.discover import Found
from saliency_cli.batch.job import Owed, Recipe, Target, Task, Work
from saliency_cli.batch.labels import Labels
from saliency_cli.catalog import METHODS, METRICS
from saliency_cli.errors import UsageError
from saliency_cli.settings import Settings
from saliency_cli.store.manifest import Manifest, Record

T = TypeVar("T")


def file_sha256(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@cache
def _shared(value: T) -> T:
    """One object for equal values: most of a million tasks owe the same things."""
    return value


@dataclass
class Planner:
    recipe: Recipe
    manifest: Manifest
    labels: Labels

    def tasks(self, found: Found) -> list[Task]:
        tasks = (self._task(key, found.source(key)) for key in found.keys)
        return sorted((task for task in tasks if task.owed), key=lambda task: task.work)

    def _task(self, key: str, source: str) -> Task:
        settings = self.recipe.settings
        task = Task(key, source, truth=self.labels.truth.get(key), boxes=self.labels.boxes.get(key))
        standing = {} if settings.overwrite else {(r["method"], r["target"]): r for r in self._standing(task)}
        owed, metrics = [], set[str]()
        for method in settings.methods:
            for target in self.recipe.targets_for(task.truth):
                debt = self._debt(task, target, standing.get((method, target.name)))
                if debt is not None:
                    owed.append(Owed(method, target.name, debt[0]))
                    metrics.update(debt[1])
        kinds = {kind for debt in owed for kind in debt.kinds}
        methods = {debt.method for debt in owed}
        work = Work(
            tuple(name for name in settings.methods if name in methods or "panel" in kinds),
            tuple(name for name in settings.metric if name in metrics),
            "tensors" in kinds,
        )
        return task._replace(work=_shared(work), owed=_shared(tuple(owed)))

    def _debt(self, task: Task, target: Target, record: Record | None) -> tuple[tuple, tuple] | None:
        """The kinds of file and the metrics that one triple lacks, or None if it is complete."""
        settings = self.recipe.settings
        if record is None or record["revision"] != METHODS[record["method"]].revision:
            return settings.save, settings.metric
        relabelled = bool(settings.truth) and (record["truth"] or {}).get("class_index") != task.truth
        if relabelled and target.needs_truth:
            return settings.save, settings.metric
        files, has = record["files"], self.manifest.folder.has
        kinds = tuple(kind for kind in settings.save if kind not in files or not has(files[kind]))
        measured = _still_measured(record, task.boxes if settings.boxes else record["boxes"])
        metrics = tuple(name for name in settings.metric if name not in measured)
        return (kinds, metrics) if kinds or metrics or relabelled else None

    def _standing(self, task: Task) -> Iterator[Record]:
        """The image's good records that were made from the file as it is now."""
        records = [record for record in self.manifest.of(task.key) if record["status"] == "ok"]
        try:
            status = os.stat(task.source)
        except OSError:
            return
        stamp = {"source": task.source, "source_size": status.st_size, "source_mtime_ns": status.st_mtime_ns}
        sha256 = None
        for record in records:
            if stamp.items() <= record.items():
                yield record
                continue
            if os.path.exists(record["source"]) and not os.path.samefile(record["source"], task.source):
                raise UsageError(
                    f"In {self.manifest.folder.root}, the key {task.key!r} belongs to {record['source']}, "
                    f"not {task.source}. Choose another -o, or add --overwrite to replace its results."
                )
            sha256 = sha256 or file_sha256(task.source)
            if sha256 == record["source_sha256"]:  # only moved or touched
                if not self.recipe.settings.dry_run:
                    self.manifest.append([record | stamp])
                yield record


def _still_measured(record: Record, boxes: object) -> list[str]:
    about_boxes = {name for name, metric in METRICS.items() if metric.needs_boxes}
    return [name for name in record["measured"] if boxes == record["boxes"] or name not in about_boxes]


def commit(records: list[Record], manifest: Manifest, settings: Settings) -> None:
    """Append one image's records. Each keeps what still holds of the one before; stale files are deleted."""
    stale: set[str] = set()
    for new in records:
        if old := manifest.get(new["image"], new["method"], new["target"]):
            _inherit(new, old, settings)
            stale.update(old["files"].values())
    for path in stale.difference(*(new["files"].values() for new in records)):
        manifest.folder.remove_result(path)
    manifest.append(records)


def _inherit(new: Record, old: Record, settings: Settings) -> None:
    if new["status"] != "ok":
        if new["source_sha256"] in (None, old["source_sha256"]):  # a passing fault deletes nothing
            new["files"] = old["files"]
        return
    if any(new[name] != old[name] for name in ("status", "source_sha256", "revision")):
        return
    if not settings.truth:
        new["truth"] = old["truth"]
    if not settings.boxes:
        new["boxes"] = old["boxes"]
    if (new["class_index"], new["against"]) == (old["class_index"], old["against"]):
        kept = [name for name in _still_measured(old, new["boxes"]) if name not in new["measured"]]
        new["files"] = old["files"] | new["files"]
        new["measured"] = kept + new["measured"]
        for field in ("metrics", "curves"):
            new[field] = {name: old[field][name] for name in kept if name in old[field]} | new[field]
