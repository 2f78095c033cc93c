"""How a new record takes the place of an old one."""

from collections.abc import Sequence

from saliency_cli.batch.resume.plan import still_measured
from saliency_cli.settings import Settings
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Failure, Line, Record, parse


def commit(lines: Sequence[Line], manifest: Manifest, settings: Settings) -> None:
    """Append one image's records. Each keeps what still holds of the one before; stale files are deleted."""
    before = [manifest.get(line.image, line.method, line.target) for line in lines]
    if any(before):
        new = [parse(line.text) for line in lines]
        new = [
            _with_what_holds(each, old, settings) if old else each
            for each, old in zip(new, before, strict=True)
        ]
        stale = {path for old in before if old for path in old.files.values()}
        for path in stale.difference(*(record.files.values() for record in new)):
            manifest.folder.remove_result(path)
        lines = [record.line() for record in new]
    manifest.append(lines)


def _with_what_holds(new: Record, old: Record, settings: Settings) -> Record:
    if isinstance(new, Failure):  # a passing fault deletes nothing
        return new.replace(files=old.files) if new.source_sha256 in (None, old.source_sha256) else new
    if isinstance(old, Failure) or (new.source_sha256, new.revision) != (old.source_sha256, old.revision):
        return new
    new = new.replace(
        truth=new.truth if settings.truth else old.truth, boxes=new.boxes if settings.boxes else old.boxes
    )
    if (new.class_index, new.against) != (old.class_index, old.against):
        return new
    kept = [name for name in still_measured(old, new.boxes) if name not in new.measured]
    return new.replace(
        files=old.files | new.files,
        measured=kept + new.measured,
        metrics={name: old.metrics[name] for name in kept if name in old.metrics} | new.metrics,
        curves={name: old.curves[name] for name in kept if name in old.curves} | new.curves,
    )
