"""How a new record takes the place of an old one."""

from collections.abc import Sequence

from saliency_cli.batch.resume.plan import still_measured
from saliency_cli.settings import Settings
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Failure, Record


def commit(records: Sequence[Record], manifest: Manifest, settings: Settings) -> None:
    """Append one image's records. Each keeps what still holds of the one before; stale files are deleted."""
    merged, old_files = [], set[str]()
    for new in records:
        old = manifest.get(new.image, new.method, new.target)
        merged.append(_with_what_holds(new, old, settings) if old else new)
        old_files.update(old.files.values() if old else ())
    for path in old_files.difference(*(record.files.values() for record in merged)):
        manifest.folder.remove_result(path)
    manifest.append(merged)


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
