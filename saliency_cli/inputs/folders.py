"""True classes from the names of the images' folders."""

import contextlib
import os
from itertools import chain

from saliency_cli.inputs.classes import ClassIndex
from saliency_cli.inputs.discover import Found
from saliency_cli.inputs.vocabulary import class_indices, numbered


def truth_from_folders(found: Found, classes: ClassIndex, notes: list[str]) -> dict[str, int]:
    folders = {key.rpartition("/")[0] for key in chain(found.keys, found.unselected)}
    paths = {folder: found.source(folder) if folder else found.root for folder in folders}
    names = {folder: os.path.basename(path) for folder, path in paths.items()}
    # How numbered folders count shows only in all of them, also those that were not given as inputs.
    parents = {os.path.dirname(path) for folder, path in paths.items() if names[folder].isdecimal()}
    labels = set(names.values()).union(*map(_numbered_folders, parents))
    used = {names[key.rpartition("/")[0]] for key in found.keys}
    indices = class_indices(used, labels, classes, notes)

    numbers = numbered(labels, classes, [])
    in_text_order = [index for label in sorted(numbers) if (index := numbers[label]) is not None]
    are_names = not classes.unnamed and numbers.keys() <= set(classes.names)
    if in_text_order != sorted(in_text_order) and not are_names and not used.isdisjoint(numbers):
        notes.append(
            "Folder names are taken as class indices. If the model was trained with ImageFolder, "
            "which sorts 10 before 2, list the folders in that order with --classes."
        )
    by_folder = {folder: indices.get(name) for folder, name in names.items()}
    return {key: index for key in found.keys if (index := by_folder[key.rpartition("/")[0]]) is not None}


def _numbered_folders(parent: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        return [entry.name for entry in entries if entry.name.isdecimal() and entry.is_dir()]
    return []
