"""`saliency run`: work out what the output folder still lacks, and make it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from saliency_cli.batch.auto import resolved
from saliency_cli.batch.findings import FindingsStep, require_classifier
from saliency_cli.batch.items import Pending, request_for
from saliency_cli.batch.progress import Progress
from saliency_cli.batch.resume import conflicts
from saliency_cli.batch.resume.commit import commit
from saliency_cli.batch.resume.plan import plan
from saliency_cli.batch.resume.standing import Standing
from saliency_cli.batch.session import Session, open_session
from saliency_cli.batch.setup import RunSetup
from saliency_cli.batch.summary import Summary, as_asked
from saliency_cli.errors import warn
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.card import ModelCard
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.revision import Unfinished, conclude, revise
from saliency_cli.store.runfile import RunFile


def run(settings: Settings, progress: Progress | None = None) -> Summary:
    """Explain the inputs, resuming whatever is in the output folder.

    Images that fail are counted in the summary. Anything else raises SaliencyError.
    """
    with open_session(settings, progress) as session, Manifest(session.folder) as manifest:
        summary, recorded = session.summary, RunFile.read(session.folder)
        if recorded and conflicts.same_model_without_loading(settings, recorded):
            card = recorded.card
        else:
            card = _open_model(session, recorded, summary.images)
        settings, summary.auto = resolved(settings, card, recorded)
        outdating = conflicts.check(settings, card, recorded, manifest)
        if outdating and (lost := conflicts.loss(outdating, manifest)):
            warn(f"--overwrite sets aside {lost} made with other settings, unless it redoes them all.")
        setup = RunSetup.of(settings, card)
        labels = setup.read_labels(session.found)
        if settings.findings:
            require_classifier(card, labels)
        standing = Standing(setup, session.found, labels, manifest, outdating)
        unfinished = _unfinished(manifest, settings, starts_anew=bool(outdating))
        items = plan(setup, session.found, labels, standing, manifest, unfinished.redo_before)
        with_targets = [key for key in session.found.keys if setup.targets_for(labels.truth.get(key))]
        summary.note_plan(card, labels, len(with_targets), len(items))
        if settings.dry_run:
            return summary

        def open_model(images: int) -> RunSetup:
            opened = _open_model(session, recorded, images)
            conflicts.check(settings, opened, recorded, manifest)
            return RunSetup.of(settings, opened)

        if items and not session.stages:
            setup = open_model(len(items))
        changed, findings = standing.changed_images(), FindingsStep(session, setup, manifest, open_model)
        if items or changed:
            findings.withdraw(starts_anew=bool(outdating))
            options = (recorded.options if recorded else {}) | conflicts.options_in_use(settings)
            run_file = RunFile(settings.as_json(), setup.card, options, summary.warnings)
            run_file = run_file if session.stages or not recorded else recorded
            unfinished = revise(manifest, changed, standing.of, run_file, unfinished)
        if items:
            with _telling_if_stopped(session, unfinished):
                session.process(items, setup, lambda outcome: commit(outcome.lines, manifest))
            run_file.write(session.folder)  # again, with the warnings that came up
        summary.set_aside = _told(conclude(manifest, unfinished))
        found = findings.update(with_targets)
        report = _start_report(session, changed=bool(items or changed or findings.changed))
        summary.tally((as_asked(manifest, key, setup, labels.truth.get(key)) for key in with_targets), card)
        summary.files = list(map(str, report()))
        if found:
            summary.findings, summary.findings_note = found.findings, found.note
            summary.files.append(str(session.folder.root / paths.FINDINGS))
    return summary


def _unfinished(manifest: Manifest, settings: Settings, starts_anew: bool) -> Unfinished:
    """An --overwrite goes on where the same one was stopped."""
    left = Unfinished.read(manifest.folder)
    overwriting = (*settings.save, *settings.metric) if settings.overwrite else None
    if left.overwriting == overwriting and not starts_anew:
        return left
    redo_before = manifest.end if settings.overwrite else 0
    return Unfinished(set_aside=left.set_aside, overwriting=overwriting, redo_before=redo_before)


def _told(folders: Sequence[Path]) -> list[str]:
    for folder in folders:
        warn(f"Results that no longer hold are set aside in {folder}")
    return list(map(str, folders))


@contextlib.contextmanager
def _telling_if_stopped(session: Session, unfinished: Unfinished) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for name in unfinished.set_aside:
            folder = (session.folder.root / name).resolve()
            warn(f"Until they are redone, the old results are set aside in {folder}")
        raise


def _open_model(session: Session, recorded: RunFile | None, images: int) -> ModelCard:
    settings = session.settings
    everything = [Pending(method, "", settings.save, settings.metric) for method in settings.methods]
    return session.open_model(request_for(settings, everything, settings.findings), images, recorded)


def _start_report(session: Session, changed: bool) -> Callable[[], list[Path]]:
    """Returns a function that gives the report's files. A worker, if there is one, makes them meanwhile."""
    if not session.settings.report:
        if changed and session.folder.has(paths.REPORT):
            warn(f"{paths.REPORT} is now out of date. Rebuild it: saliency report {session.settings.output}")
        return list
    if changed and session.workers:
        return session.workers.report()
    from saliency_cli.report.build import build_report

    return partial(build_report, session.folder)
