"""`saliency run`: work out what the output folder still lacks, and make it."""

import contextlib
import logging
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from saliency_cli.batch.conflicts import (
    Conflict,
    conflicts,
    loss,
    options_in_use,
    remainder,
    same_model_without_loading,
)
from saliency_cli.batch.discover import Found, discover
from saliency_cli.batch.job import Recipe, Task
from saliency_cli.batch.labels import Labels, read_labels
from saliency_cli.batch.plan import Planner, commit
from saliency_cli.batch.progress import Progress, collected_warnings
from saliency_cli.batch.summary import Summary
from saliency_cli.classes import ClassIndex
from saliency_cli.errors import UsageError
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest, Record
from saliency_cli.store.runfile import Card, RunFile

if TYPE_CHECKING:  # whatever needs torch is imported only once there is work for it
    from saliency_cli.batch.cluster.driver import Cluster
    from saliency_cli.batch.model import Model

log = logging.getLogger(__name__)


def run(settings: Settings, progress: Progress | None = None) -> Summary:
    """Explain the inputs, resuming whatever is in the output folder.

    Images that fail are counted in the summary. Anything else raises SaliencyError.
    """
    start = time.monotonic()
    folder = OutputFolder(settings.output)
    with collected_warnings() as warnings, contextlib.ExitStack() as stack:
        found = discover(settings)
        if not settings.dry_run:
            stack.enter_context(folder.locked())
        manifest = stack.enter_context(Manifest(folder))
        summary = _Run(settings, found, manifest, progress or Progress(), warnings, stack).complete()
    summary.seconds = round(time.monotonic() - start, 3)
    return summary


@dataclass
class _Run:
    settings: Settings
    found: Found
    manifest: Manifest
    progress: Progress
    warnings: list[str]
    resources: contextlib.ExitStack

    def __post_init__(self) -> None:
        self.folder = self.manifest.folder
        self.recorded = RunFile.read(self.folder)
        if self.recorded is None and self.folder.has(paths.MANIFEST):
            raise UsageError(
                f"{self.folder.root} has a {paths.MANIFEST} but no {paths.RUN_FILE} to say what made it. "
                "Restore that file, or choose another -o."
            )

    def complete(self) -> Summary:
        settings = self.settings
        trusted = self.recorded and same_model_without_loading(settings, self.recorded)
        card = self.recorded.card if self.recorded and trusted else self.model.card
        if found := self._check_against_folder(card):
            log.warning(
                "--overwrite deletes %s made with other settings, and redoes only what is asked for now.",
                loss(found, self.manifest),
            )
        recipe = Recipe.of(settings, card)
        labels = read_labels(settings, self.found, ClassIndex(recipe.class_names))
        for warning in labels.warnings:
            log.warning("%s", warning)
        tasks = Planner(recipe, self.manifest, labels).tasks(self.found)
        summary = self._opening_summary(recipe, labels, tasks, card)
        if settings.dry_run:
            return summary
        if tasks:
            self._process(tasks, Recipe.of(settings, self.model.card))
        summary.tally(
            (self._records(key, recipe, labels) for key in self.found.keys), len(recipe.class_names)
        )
        if settings.report:
            from saliency_cli.report.build import build_report

            summary.files = [str(build_report(self.folder)), str(self.folder.root / paths.RESULTS)]
        elif tasks and self.folder.has(paths.REPORT):
            log.warning(
                "%s is now out of date. Rebuild it: saliency report %s", paths.REPORT, settings.output
            )
        return summary

    @cached_property
    def model(self) -> "Model":
        from saliency_cli.imaging.render import palette

        palette(self.settings.colormap)  # a mistyped name, like an absent cluster, should not wait for torch
        _ = self.cluster
        from saliency_cli.batch.model import open_model

        return open_model(self.settings, self.progress, self.recorded)

    @cached_property
    def cluster(self) -> "Cluster | None":
        if not self.settings.ray or self.settings.dry_run:
            return None
        from saliency_cli.batch.cluster.driver import connect

        keys = self.found.keys
        some_sources = [self.found.source(key) for key in keys[:: max(len(keys) // 16, 1)]]
        return self.resources.enter_context(connect(self.settings, self.folder, some_sources))

    def _check_against_folder(self, card: Card) -> list[Conflict]:
        return conflicts(self.settings, card, self.recorded, self.manifest) if self.recorded else []

    def _process(self, tasks: list[Task], recipe: Recipe) -> None:
        model = self.model
        if found := self._check_against_folder(model.card):
            self.manifest.revise(lambda record: remainder(record, found))
        self._write_run_file(model.card)

        def on_saved(records: list[Record]) -> None:
            commit(records, self.manifest, self.settings)
            self.progress.finished(1)

        self.progress.started(model.card, (self.cluster or model.stage).devices, len(tasks))
        if self.cluster:
            self.cluster.process(tasks, recipe, model.loaded, on_saved, self.progress.evaluated)
        else:
            from saliency_cli.batch.pipeline import process

            process(tasks, recipe, model.stage, on_saved)
        self._write_run_file(model.card)  # again, with the warnings that came up

    def _write_run_file(self, card: Card) -> None:
        options = (self.recorded.options if self.recorded else {}) | options_in_use(self.settings)
        RunFile(self.settings.as_json(), card, options, self.warnings).write(self.folder)

    def _records(self, key: str, recipe: Recipe, labels: Labels) -> list[Record]:
        targets = recipe.targets_for(labels.truth.get(key))
        wanted = (self.manifest.get(key, method, t.name) for method in self.settings.methods for t in targets)
        return [record for record in wanted if record]

    def _opening_summary(self, recipe: Recipe, labels: Labels, tasks: list[Task], card: Card) -> Summary:
        aimless = sum(not recipe.targets_for(labels.truth.get(key)) for key in self.found.keys)
        return Summary(
            str(self.folder.root),
            images=len(self.found.keys),
            owed=len(tasks),
            already_done=len(self.found.keys) - len(tasks) - aimless,
            skipped=dict(self.found.skipped) | ({"without a true class": aimless} if aimless else {}),
            used_samples=self.found.samples,
            dry_run=self.settings.dry_run,
            unlabelled=labels.unlabelled,
            unmatched_rows=labels.unmatched_rows,
            warnings=self.warnings,
            model={name: card[name] for name in ("name", "weights", "preprocessing_text", "head", "layers")},
        )
