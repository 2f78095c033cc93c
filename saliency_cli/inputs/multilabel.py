"""The classes that each image shows, where it may show any number of them."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from itertools import chain

from saliency_cli.errors import UsageError, counted, first_few
from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.folders import truth_from_folders
from saliency_cli.inputs.groundtruth import GroundTruth, Present
from saliency_cli.inputs.rows import ImageTable, TableTruth
from saliency_cli.inputs.table import Column
from saliency_cli.inputs.textfiles import quoted
from saliency_cli.inputs.truth import (
    LABEL_TITLES,
    are_flags,
    label_columns,
    means_nothing,
    one_hot_labels,
    read_truth,
    row_labels,
)
from saliency_cli.inputs.vocabulary import class_indices


def present_from_folders(found: Found, classes: ClassIndex, notes: list[str]) -> dict[str, GroundTruth]:
    empty = {key for key in found.keys if means_nothing(f"{found.root}/{key}".split("/")[-2], classes)}
    rest = replace(found, keys=[key for key in found.keys if key not in empty])
    single = truth_from_folders(rest, classes, notes)
    return {**dict.fromkeys(empty, Present(())), **{key: Present((index,)) for key, index in single.items()}}


def read_present(
    about: ImageTable, given: Column | None, classes: ClassIndex, notes: list[str]
) -> TableTruth:
    return _read(about, given, classes, notes)[0]


def read_class_or_classes(
    about: ImageTable, given: Column | None, classes: ClassIndex, notes: list[str]
) -> TableTruth:
    """A class for each image, unless the table gives some image several."""
    with contextlib.suppress(UsageError):  # the other reader then says what is wrong
        trial: list[str] = []
        truth, is_multi_label = _read(about, given, classes, trial)
        if is_multi_label:
            notes += trial
            return truth
    return read_truth(about, given, classes, notes)


def _read(
    about: ImageTable, given: Column | None, classes: ClassIndex, notes: list[str]
) -> tuple[TableTruth, bool]:
    """Also whether any image, selected or not, has several classes."""
    columns = [given] if given else _lone_flag(about, classes) or label_columns(about, classes, notes, True)
    first, has_one_output = columns[0], len(classes.names) == 1
    if len(columns) > 1 or (
        are_flags(columns) and (has_one_output or classes.lookup(first.title) is not None)
    ):
        rows, titles = one_hot_labels(about, columns), {column.title for column in columns}
        is_lone = has_one_output and len(columns) == 1
        indices = {first.title: 0} if is_lone else class_indices(titles, titles, classes, notes)
        if lacking := sorted(set(range(len(classes.names))) - set(indices.values())):
            names = first_few(quoted(classes.names[index]) for index in lacking)
            notes.append(f"There is no column for {names}, so no image is taken to show that.")
    else:
        rows = row_labels(first, classes)
        if not first.sample:
            raise UsageError("the label column is empty. Fill it in.")
        labels = {label for label in chain.from_iterable(set(rows)) if not means_nothing(label, classes)}
        indices = class_indices(labels, labels, classes, notes)
    if blank := sum(not any(cells) for _, _, cells in about.rows(*columns)):
        notes.append(
            f"An empty label, as in {counted(blank, 'row')}, is taken to mean none of the classes. "
            "Delete the rows of images that are not labelled."
        )

    shown: dict[str, set[int]] = defaultdict(set)
    for key, name, row in zip(about.keys, about.file, rows, strict=True):
        shown[key or f"\0{name}"].update(indices[label] for label in row if label in indices)
    is_multi_label = any(len(each) > 1 for name, each in shown.items() if name != "\0") or any(
        len({indices.get(label, label) for label in row}) > 1 for row in set(rows)
    )
    truth: dict[str, GroundTruth] = {key: Present(tuple(sorted(shown[key]))) for key in about.keys if key}
    return TableTruth({"label": columns}, truth), is_multi_label


def _lone_flag(about: ImageTable, classes: ClassIndex) -> list[Column]:
    """For a model with one output, the one column of 1s and 0s is about that, whatever its title."""
    flags = [column for column in about.others if are_flags([column])] if len(classes.names) == 1 else []
    named = [column for column in flags if classes.has_name(column.title)]
    best = named or [column for column in about.table.titled(LABEL_TITLES) if column in flags] or flags
    return best if len(best) == 1 else []
