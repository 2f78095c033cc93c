"""`saliency run`: work out what the output folder still lacks, and make it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from saliency_cli.batch.auto import resolved
from saliency_cli.batch.items import Item, Pending, RunSetup, request_for
from saliency_cli.batch.progress import Progress
from saliency_cli.batch.resume import conflicts
from saliency_cli.batch.resume.commit import commit
from saliency_cli.batch.resume.plan import plan
from saliency_cli.batch.session import Session, open_session
from saliency_cli.batch.summary import Summary
from saliency_cli.errors import UsageError, warn
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.card import ModelCard
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.runfile import RunFile


def run(settings: Settings, progress: Progress | None = None) -> Summary:
    """Explain the inputs, resuming whatever is in the output folder.

    Images that fail are counted in the summary. Anything else raises SaliencyError.
    """
    with open_session(settings, progress) as session, Manifest(session.folder) as manifest:
        summary, recorded = session.summary, _read_run_file(session)
        if recorded and conflicts.same_model_without_loading(settings, recorded):
            card = recorded.card
        else:
            card = _open_model(session, recorded, summary.images)
        settings, summary.auto = resolved(settings, card, recorded)
        if found := conflicts.check(settings, card, recorded, manifest):
            lost = conflicts.loss(found, manifest)
            warn(
                f"--overwrite deletes {lost} made with other settings, and redoes only what is asked for now."
            )
        setup, labels = RunSetup.of(settings, card), session.read_labels(card)
        items, moved = plan(setup, session.found, labels, manifest)
        with_targets = [key for key in session.found.keys if setup.targets_for(labels.truth.get(key))]
        summary.note_plan(card, labels, len(with_targets), len(items))
        if settings.dry_run:
            return summary

        if moved:
            manifest.append(record.line() for record in moved)
        if items:
            card = card if session.stages else _open_model(session, recorded, len(items))
            _process(session, items, RunSetup.of(settings, card), recorded, manifest)
        report = _start_report(session, changed=bool(items))
        asked = (
            manifest.select(key, settings.methods, setup.targets_for(labels.truth.get(key)))
            for key in with_targets
        )
        summary.tally(asked, len(card.classes))
        summary.files = list(map(str, report()))
    return summary


def _read_run_file(session: Session) -> RunFile | None:
    recorded = RunFile.read(session.folder)
    if recorded is None and session.folder.has(paths.MANIFEST):
        raise UsageError(
            f"{session.folder.root} has a {paths.MANIFEST} but no {paths.RUN_FILE} to say what made it. "
            "Restore that file, or choose another -o."
        )
    return recorded


def _open_model(session: Session, recorded: RunFile | None, images: int) -> ModelCard:
    settings = session.settings
    everything = [Pending(method, "", settings.save, settings.metric) for method in settings.methods]
    return session.open_model(request_for(settings, everything), images, recorded)


def _process(
    session: Session, items: Sequence[Item], setup: RunSetup, recorded: RunFile | None, manifest: Manifest
) -> None:
    settings = setup.settings
    if found := conflicts.check(settings, setup.card, recorded, manifest):
        manifest.revise(lambda record: conflicts.remainder(record, found))
    options = (recorded.options if recorded else {}) | conflicts.options_in_use(settings)
    run_file = RunFile(settings.as_json(), setup.card, options, session.summary.warnings)
    run_file.write(session.folder)
    session.process(items, setup, lambda outcome: commit(outcome.lines, manifest, settings))
    run_file.write(session.folder)  # again, with the warnings that came up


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
