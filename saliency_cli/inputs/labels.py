"""What is known about the images: their true classes, and the boxes around their objects."""

import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from saliency_cli.errors import UsageError, first_few, nearest
from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.matching import match_rows
from saliency_cli.inputs.textfiles import Row, decimal_number, read_table
from saliency_cli.settings import Settings

_FILE = "file filename filepath path image imagepath imagename imagefile imageid img key name id".split()  # noqa: SIM905
_LABEL = "label truth truelabel groundtruth class classname classindex classid target category labels".split()  # noqa: SIM905
_TRUTH_COLUMNS = {"file": _FILE, "label": _LABEL}
_SIDES = {
    "left": ("left", "xmin", "x0", "x1"),
    "top": ("top", "ymin", "y0", "y1"),
    "right": ("right", "xmax", "x2", "x1"),
    "bottom": ("bottom", "ymax", "y2", "y1"),
}


@dataclass
class Labels:
    truth: dict[str, int] = field(default_factory=dict)  # by key
    boxes: dict[str, list[list[float]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unmatched_rows: int = 0  # of the truth table
    unlabelled: int = 0


def read_labels(settings: Settings, found: Found, classes: ClassIndex) -> Labels:
    labels = Labels()
    if settings.truth == "folders":
        labels.truth = _from_folders(found, classes, labels.warnings)
    elif settings.truth:
        path = Path(os.path.expanduser(settings.truth))
        if path.is_dir() or not (path.suffix or path.exists()):
            raise UsageError(f"--truth takes the word 'folders' or a CSV file, not {settings.truth!r}.")
        rows, labels.unmatched_rows = _matched_rows(path, _TRUTH_COLUMNS, found, labels.warnings)
        labels.truth = _from_rows(path, rows, classes, labels.warnings)
    if settings.truth:
        labels.unlabelled = _count_missing("true class", labels.truth, found, labels.warnings)
    if settings.boxes:
        rows, _ = _matched_rows(settings.boxes, {"file": _FILE, **_SIDES}, found, labels.warnings)
        labels.boxes = _boxes(settings.boxes, rows)
        _count_missing("box", labels.boxes, found, labels.warnings)
    return labels


def _count_missing(what: str, known: Collection[str], found: Found, warnings: list[str]) -> int:
    if missing := [key for key in found.keys if key not in known]:
        warnings.append(
            f"No {what} for {len(missing):,} of {len(found.keys):,} images: {first_few(missing)}."
        )
    return len(missing)


def _from_folders(found: Found, classes: ClassIndex, warnings: list[str]) -> dict[str, int]:
    folders = {key: os.path.basename(os.path.dirname(found.source(key))) for key in found.keys}
    indices = _indices(set(folders.values()), classes, "--truth folders", warnings)
    if classes.unnamed and sorted(indices.values()) != [indices[name] for name in sorted(indices)]:
        warnings.append(
            "Folder names are taken as class indices. If the model was trained with ImageFolder, "
            "which sorts 10 before 2, list the folders in that order with --classes."
        )
    return {key: indices[folder] for key, folder in folders.items() if folder in indices}


def _from_rows(
    path: Path, rows: list[tuple[str, Row]], classes: ClassIndex, warnings: list[str]
) -> dict[str, int]:
    indices = _indices({row.cells["label"] for _, row in rows} - {""}, classes, str(path), warnings)
    first: dict[str, Row] = {}
    for key, row in rows:
        if (label := row.cells["label"]) in indices:
            earlier = first.setdefault(key, row)
            if indices[earlier.cells["label"]] != indices[label]:
                raise UsageError(
                    f"{path}, lines {earlier.line} and {row.line}: {key} is both "
                    f"{earlier.cells['label']!r} and {label!r}. Keep one label for each image."
                )
    return {key: indices[row.cells["label"]] for key, row in first.items()}


def _indices(names: set[str], classes: ClassIndex, origin: str, warnings: list[str]) -> dict[str, int]:
    """The class that each name stands for. Some strays are a warning; a different set is an error."""
    if not names:
        raise UsageError(f"{origin}: the label column is empty for these images. Fill it in.")
    try:
        indices = {name: index for name in sorted(names) if (index := classes.lookup(name)) is not None}
    except UsageError as error:
        raise UsageError(f"{origin}: {error.message}") from None
    if not (unknown := sorted(names - indices.keys())):
        return indices
    problem = f"{origin}: the model has no class {first_few(map(repr, unknown))}."
    if classes.unnamed and len(names) == len(classes.names):  # also catches labels that count from 1
        raise UsageError(
            f"{problem} Its classes have no names. If it was trained on these in sorted order, "
            f"as ImageFolder does, add `--classes {shlex.quote(','.join(sorted(names)))}`"
        )
    problem += nearest(unknown[0], classes.names)
    if not indices:
        raise UsageError(
            f"{problem} It has {len(classes.names):,} classes ({first_few(classes.names, 3)}). "
            "Name them with --classes, or give your own model with --weights."
        )
    warnings.append(problem)
    return indices


def _matched_rows(
    path: Path, columns: Mapping[str, Collection[str]], found: Found, warnings: list[str]
) -> tuple[list[tuple[str, Row]], int]:
    """Each row with its image's key, and the number of rows that have none."""
    rows = list(read_table(path, columns))
    matches = match_rows({row.cells["file"] for row in rows}, found)
    strays = [row for row in rows if row.cells["file"] not in matches.keys]
    unclear = [row for row in strays if row.cells["file"] in matches.ambiguous]
    absent = [row for row in strays if row.cells["file"] not in matches.ambiguous]
    problems = [
        f"{path}: {len(group):,} of {len(rows):,} rows {fault}: {first_few(map(_cited, group), 3)}."
        for group, fault in ((absent, "match no image"), (unclear, "are ambiguous without more of the path"))
        if group
    ]
    selected = set(found.keys)
    matched = [(key, row) for row in rows if (key := matches.keys.get(row.cells["file"], "")) in selected]
    if not matched:
        problem = " ".join(problems) or f"{path} has no rows{' for the selected images' if rows else ''}."
        raise UsageError(
            f"{problem} Write each file as its path below {found.root}, such as {found.keys[0]}."
        )
    warnings += problems
    return matched, len(strays)


def _cited(row: Row) -> str:
    return f"{row.cells['file']!r} (line {row.line})"


def _boxes(path: Path, rows: list[tuple[str, Row]]) -> dict[str, list[list[float]]]:
    boxes: dict[str, list[list[float]]] = {}
    decimal_commas = any("," in row.cells[side] for _, row in rows for side in _SIDES)
    for key, row in rows:
        cells = [row.cells[side] for side in _SIDES]
        if not any(cells):  # an image without an object
            continue
        try:
            left, top, right, bottom = (
                decimal_number(cell.removesuffix("px"), decimal_commas) for cell in cells
            )
        except UsageError as error:
            raise UsageError(f"{path}, line {row.line}: {error.message}") from None
        if right <= left or bottom <= top:
            raise UsageError(
                f"{path}, line {row.line}: the box {', '.join(cells)} is empty. "
                "Give left, top, right and bottom, not a width and a height."
            )
        boxes.setdefault(key, []).append([left, top, right, bottom])
    if boxes and max(max(box) for listed in boxes.values() for box in listed) <= 1:
        raise UsageError(f"{path} gives its boxes as fractions. Give them in the upright photo's pixels.")
    return boxes
