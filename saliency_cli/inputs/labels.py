"""What is known about the images: their true classes, and the boxes around their objects."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from saliency_cli.errors import UsageError, first_few
from saliency_cli.inputs.boxes import CORNERS, EXTENTS, Boxes, holds_objects, read_boxes
from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.folders import truth_from_folders
from saliency_cli.inputs.groups import beside_group, group_column, read_groups
from saliency_cli.inputs.rows import FILE_TITLES, ImageTable, match_table
from saliency_cli.inputs.table import Column, Table, Titles, plain_title
from saliency_cli.inputs.tablefiles import Expected, read_table
from saliency_cli.inputs.textfiles import naming
from saliency_cli.inputs.truth import LABEL_TITLES, is_label, read_truth
from saliency_cli.settings import Settings
from saliency_cli.store.record import Group

_USUAL: Titles = {"file": FILE_TITLES, "label": LABEL_TITLES, **CORNERS}


@dataclass
class Labels:
    truth: dict[str, int] = field(default_factory=dict)  # by key
    # A multi-label table's other images: those with several classes or, if it is one-hot, with none.
    multi_label: dict[str, tuple[int, ...]] = field(default_factory=dict)
    boxes: Boxes = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unmatched_rows: int = 0  # of the truth table
    unlabelled: int = 0  # images without a single true class


def read_labels(settings: Settings, found: Found, classes: ClassIndex) -> Labels:
    labels, truth_path = Labels(), _truth_path(settings.truth)
    paths = list(dict.fromkeys(filter(None, (truth_path, settings.boxes))))  # one table may serve both flags
    doubts: dict[Path, list[str]] = {path: [] for path in paths}
    tables = {path: read_table(path, _expected(settings.columns, classes), doubts[path]) for path in paths}
    _check_columns(settings.columns, tables)
    if settings.truth == "folders":
        with naming("--truth folders", labels.warnings) as notes:
            labels.truth = truth_from_folders(found, classes, notes)
    for path, table in tables.items():
        given = {role: column for role, name in settings.columns.items() if (column := table.find(name))}
        with naming(path, labels.warnings) as notes:
            notes += doubts[path]
            about = match_table(table, found, given)
            taken = {"file": [about.file]}
            if path == truth_path:
                if settings.group:
                    group = group_column(table, settings.group)
                    labels.groups = read_groups(about, group, notes)
                    about = about if "label" in given else beside_group(about, group, classes)
                truth = read_truth(about, given.get("label"), classes, notes)
                labels.truth, labels.multi_label, taken["label"] = truth.single, truth.several, truth.columns
                labels.unmatched_rows = about.unmatched
            if path == settings.boxes:
                columns, labels.boxes = read_boxes(about, given, found, notes)
                taken |= {role: [column] for role, column in columns.items()}
            notes[:0] = [*_what_was_taken(about, taken, given), *about.problems]
    if settings.truth:
        labels.unlabelled = len(found.keys) - len(labels.truth)
        missing = (key for key in found.keys if key not in labels.truth and key not in labels.multi_label)
        labels.warnings += _lacking("true class", missing, found)
    if settings.boxes:
        labels.warnings += _lacking("box", (key for key in found.keys if key not in labels.boxes), found)
    return labels


def _truth_path(truth: str | None) -> Path | None:
    if not truth or truth == "folders":
        return None
    path = Path(os.path.expanduser(truth))
    if os.path.isdir(path) or not (path.suffix or os.path.exists(path)):
        raise UsageError(f"--truth takes the word 'folders' or a CSV file, not {truth!r}.")
    return path


def _expected(columns: Mapping[str, str], classes: ClassIndex) -> Expected:
    named = {role: [plain_title(name)] for role, name in columns.items() if not name.isdecimal()}
    headers: list[Titles] = [
        {role: named.get(role, spellings) for role, spellings in {"file": FILE_TITLES, **roles}.items()}
        for roles in ({"label": LABEL_TITLES}, CORNERS, EXTENTS)
    ]
    return Expected([*headers, named] if named else headers, partial(is_label, classes=classes))


def _check_columns(columns: Mapping[str, str], tables: Mapping[Path, Table]) -> None:
    """Of two tables, one may lack a column that is named for the other."""
    for name in columns.values():
        if tables and not any(table.find(name) for table in tables.values()):
            raise UsageError(" ".join(f"{path}: {table.lacks(name)}" for path, table in tables.items()))


def _what_was_taken(
    about: ImageTable, taken: Mapping[str, list[Column]], given: Mapping[str, Column]
) -> list[str]:
    """Nothing needs saying where each column was named, or is the first choice by its title."""

    def is_plain(role: str) -> bool:
        [column, *more] = taken[role]
        if role in CORNERS:
            return role in given or "width" not in taken
        usual = about.table.titled(_USUAL.get(role, ()))
        return role in given or (not more and column in usual[: 1 if role == "file" else None])

    def described(role: str) -> str:
        columns = first_few(map(str, taken[role]))
        if len(taken[role]) > 1:
            return f"{columns} as one-hot labels"
        if role == "objects":
            return f"{columns} as the boxes"
        also = (
            " (it has boxes too, for --boxes)"
            if "objects" not in taken and holds_objects(taken[role][0])
            else ""
        )
        return f"{columns} as the {role}{also}"

    if all(map(is_plain, taken)):
        return []
    return [f"Took {', '.join(map(described, taken))}. --columns chooses others."]


def _lacking(what: str, keys: Iterable[str], found: Found) -> list[str]:
    missing = list(keys)
    return [f"No {what} for {len(missing):,} of {len(found.keys):,} images: {first_few(missing)}."] * bool(
        missing
    )
