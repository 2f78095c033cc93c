"""Whether new settings, or a newly loaded model, may add to the results in an output folder."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from saliency_cli import catalog
from saliency_cli.batch.resume.plan import file_sha256
from saliency_cli.errors import UsageError, counted
from saliency_cli.inputs.classes import read_classes
from saliency_cli.settings import Scope, Settings, about
from saliency_cli.store.card import ModelCard
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Record, Result
from saliency_cli.store.runfile import RunFile

_PICTURES = {name for name, kind in catalog.FILE_KINDS.items() if kind.is_picture}


class Conflict(NamedTuple):
    difference: str
    outdates: Callable[[Record], bool] = lambda _: True
    pictures_only: bool = False


def remainder(record: Record, found: Sequence[Conflict]) -> Record | None:
    """What still holds of a record under the new settings."""
    bearing = [conflict for conflict in found if conflict.outdates(record)]
    if not all(conflict.pictures_only for conflict in bearing):
        return None
    gone = _PICTURES if bearing else ()
    return record.replace(files={kind: path for kind, path in record.files.items() if kind not in gone})


def loss(found: Sequence[Conflict], manifest: Manifest) -> str:
    """What --overwrite deletes, in words."""
    records = (record for record in manifest if isinstance(record, Result))
    maps = counted(sum(any(conflict.outdates(record) for conflict in found) for record in records), "map")
    return f"the pictures of {maps}" if all(conflict.pictures_only for conflict in found) else maps


def same_model_without_loading(settings: Settings, recorded: RunFile) -> bool:
    """True when the folder's card can stand for the model, so a rerun with nothing to do needs no torch."""
    local_folder = settings.model.startswith("hf:") and os.path.isdir(settings.model[3:])
    if settings.overwrite or settings.model.startswith("py:") or local_folder:  # these can change unseen
        return False
    if settings.transform or os.path.isfile(os.path.expanduser(settings.model)):  # and so can these
        return False
    if catalog.AUTO in settings.method and recorded.card.auto is None:
        return False
    if any(_changed_settings(settings, recorded, Scope.MODEL)):
        return False
    if settings.classes and read_classes(settings.classes) != recorded.card.classes:
        return False
    weights = recorded.card.weights
    is_published = weights.source.startswith("hf:") or not weights.file_sha256
    return is_published or weights.file_sha256 == file_sha256(os.path.expanduser(settings.weights))


def check(
    settings: Settings, card: ModelCard, recorded: RunFile | None, manifest: Manifest
) -> list[Conflict]:
    """The differences that bear on a result in the folder. Unless it may be overwritten, any is an error."""
    differences = [*_in_model(card, recorded.card), *_in_settings(settings, recorded)] if recorded else []
    found = [
        conflict
        for conflict in differences
        if any(isinstance(record, Result) and conflict.outdates(record) for record in manifest)
    ]
    if found and not settings.overwrite:
        raise UsageError(
            f"{manifest.folder.root} holds results made with other settings: "
            f"{'; '.join(conflict.difference for conflict in found)}. "
            "Use the same settings, choose another -o, or add --overwrite, "
            f"which deletes {loss(found, manifest)}."
        )
    return found


def options_in_use(settings: Settings) -> dict[str, dict[str, Any]]:
    return {name: catalog.options_of(name, settings.option) for name in (*settings.methods, *settings.metric)}


def _was(name: str, before: object, now: object) -> str:
    return f"{name} was {before}, now {now}"


def _changed_settings(settings: Settings, recorded: RunFile, scope: Scope) -> Iterator[tuple[str, Any, Any]]:
    now = settings.as_json()
    before = Settings().as_json() | recorded.settings  # a field added since then had its default
    for name in Settings.model_fields:
        if about(name).scope is scope and before[name] != now[name]:
            yield name, before[name], now[name]


def _in_settings(settings: Settings, recorded: RunFile) -> Iterator[Conflict]:
    reach = {Scope.RESULT: lambda _: True, Scope.CAMS: _is_cam, Scope.PICTURES: _has_pictures}
    for scope, outdates in reach.items():
        for name, before, now in _changed_settings(settings, recorded, scope):
            yield Conflict(
                _was(f"--{name.replace('_', '-')}", before, now), outdates, scope is Scope.PICTURES
            )
    for owner, options in options_in_use(settings).items():
        earlier = catalog.options_of(owner, recorded.options)
        for key, now in options.items():
            if earlier[key] != now:
                yield Conflict(_was(f"{owner}.{key}", earlier[key], now), _made_by(owner))


def _in_model(card: ModelCard, before: ModelCard) -> Iterator[Conflict]:
    if card.weights.digest != before.weights.digest:
        old, new = (f"{c.name} with {c.weights.source}" for c in (before, card))
        yield Conflict(_was("the model", old, new) if old != new else f"the weights of {new} changed")
        return
    preprocessing = vars(card.preprocessing)
    changed = {key: old for key, old in vars(before.preprocessing).items() if preprocessing[key] != old}
    for key, old in changed.items():
        yield Conflict(_was(key.replace("_", "-"), old, preprocessing[key]))
    if card.output != before.output and not _close(card.fingerprint, before.fingerprint):
        yield Conflict(_was("--model-output", before.output or "the first", card.output))
    elif not changed and not _close(card.fingerprint, before.fingerprint):
        yield Conflict(f"the model {card.name} computes something else from the same weights")
    if card.head != before.head:
        yield Conflict(_was("--head", before.head, card.head))
    renamed = [pair for pair in zip(before.classes, card.classes, strict=False) if pair[0] != pair[1]]
    if renamed:
        yield Conflict(_was("a name in --classes", *map(repr, renamed[0])))
    old, new = (
        ("+" if c.has_branches else ",").join(sorted(it.name for it in c.layers)) for c in (before, card)
    )
    if old != new:
        yield Conflict(_was("--layer", old, new), _uses_layer)


def _close(logits: list[float], recorded: list[float]) -> bool:
    tolerance = 1e-3 * max(map(abs, recorded), default=0)  # other CPUs round differently
    return all(math.isclose(a, b, abs_tol=tolerance) for a, b in zip(logits, recorded, strict=False))


def _made_by(owner: str) -> Callable[[Record], bool]:
    return lambda record: owner == record.method or (isinstance(record, Result) and owner in record.measured)


def _is_cam(record: Record) -> bool:
    return record.method not in catalog.METHODS or catalog.METHODS[record.method].is_cam


def _uses_layer(record: Record) -> bool:
    return (
        record.method not in catalog.METHODS
        or catalog.Need.ACTIVATIONS in catalog.METHODS[record.method].needs
        or any(kind.collector and name in record.files for name, kind in catalog.FILE_KINDS.items())
    )


def _has_pictures(record: Record) -> bool:
    return not record.files.keys().isdisjoint(_PICTURES)
