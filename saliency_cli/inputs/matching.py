"""Which image a table's row means. A row that could mean two images is given to neither."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, product, takewhile

from saliency_cli.inputs.discover import Found


@dataclass
class Matches:
    keys: dict[str, str] = field(default_factory=dict)  # by the row's file cell
    ambiguous: set[str] = field(default_factory=set)  # file cells


def _tidy(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _loose(path: str) -> str:
    """Without case, and without the leading zeros that a spreadsheet drops from a numeric id."""
    return re.sub(r"^0+(?=[0-9]+$)", "", _tidy(path).casefold())


def _tails(path: str) -> Iterator[str]:
    """a/b/c, b/c, c"""
    while path:
        yield path
        path = path.partition("/")[2]


def match_rows(cells: Collection[str], found: Found) -> Matches:
    """By key, path suffix or name; then the same without the extension; then both without regard to case."""
    matches, left = Matches(), set(cells)
    for spell, stems in product((_tidy, _loose), (False, True)):
        if not left:
            break
        taken = set(matches.keys.values())  # by rows that spell them better
        for cell, meant in _meanings(left, found, spell, stems).items():
            left.remove(cell)
            if meant is None or len(meant) > 1:
                matches.ambiguous.add(cell)
            elif meant and meant[0] not in taken:
                matches.keys[cell] = meant[0]
    return matches


def _meanings(
    cells: set[str], found: Found, spell: Callable[[str], str], stems: bool
) -> dict[str, list[str] | None]:
    """The images that a cell fits: none if it is a namesake elsewhere, None if another cell fits as well."""
    whole: dict[str, list[str]] = defaultdict(list)
    ends: dict[str, list[str]] = defaultdict(list)
    for key in chain(found.keys, found.unselected):  # a row means the same image, whichever are selected
        for number, tail in enumerate(_tails(posixpath.splitext(key)[0] if stems else key)):
            (ends if number else whole)[spell(tail)].append(key)
    direct: dict[str, list[str]] = {}
    longer: dict[str, tuple[str, str]] = {}  # a folder, then a whole key
    for cell in cells:
        path = spell(cell)
        if meant := whole.get(path) or ends.get(path):
            direct[cell] = meant
        elif ending := next((tail for tail in _tails(path) if tail in whole), None):
            longer[cell] = (path.removesuffix(ending), ending)

    # One table may list train/cat/1.jpg and val/cat/1.jpg: trust the folders that agree best with the root.
    root = spell(found.root)
    agreement = {folder: _shared_ending(folder, root) for folder in {folder for folder, _ in longer.values()}}
    any_agrees = any(agreement.values())
    claims = defaultdict(set)
    for folder, ending in longer.values():
        claims[ending].add(folder)
    taken = {meant[0] for meant in direct.values() if len(meant) == 1}
    meanings: dict[str, list[str] | None] = dict(direct)
    for cell, (folder, ending) in longer.items():
        rival = max((agreement[other] for other in claims[ending] - {folder}), default=-1)
        if rival > agreement[folder] or (not agreement[folder] and (any_agrees or whole[ending][0] in taken)):
            meanings[cell] = []
        else:
            meanings[cell] = None if rival == agreement[folder] else whole[ending]
    return meanings


def _shared_ending(folder: str, root: str) -> int:
    pairs = zip(reversed(folder.rstrip("/").split("/")), reversed(root.split("/")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
