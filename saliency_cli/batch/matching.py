"""Which image a table's row means. A row that could mean two images is given to neither."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from saliency_cli.batch.discover import Found


@dataclass(frozen=True)
class Matches:
    keys: dict[str, str]  # by the row's file cell
    ambiguous: set[str]  # file cells


def _tidy(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _loose(path: str) -> str:
    """Without case, and without the leading zeros that a spreadsheet drops from a numeric id."""
    return re.sub(r"^0+(?=[0-9]+$)", "", _tidy(path).casefold())


def _stem(key: str) -> str:
    return posixpath.splitext(key)[0]


def _tails(path: str) -> Iterator[str]:
    """a/b/c, b/c, c"""
    while path:
        yield path
        path = path.partition("/")[2]


def match_rows(cells: Collection[str], found: Found) -> Matches:
    """By key, path suffix or name; then the same without the extension; then both without regard to case."""
    keys: dict[str, str] = {}
    ambiguous: set[str] = set()
    for spell in (_tidy, _loose):
        for name_of in (str, _stem):
            if left := [cell for cell in cells if cell not in keys and cell not in ambiguous]:
                meanings = _meanings(left, found, spell, name_of)
                ambiguous |= {cell for cell, meant in meanings.items() if len(meant) != 1}
                keys |= {cell: meant[0] for cell, meant in meanings.items() if len(meant) == 1}
    return Matches(keys, ambiguous)


def _meanings(
    cells: list[str], found: Found, spell: Callable[[str], str], name_of: Callable[[str], str]
) -> dict[str, list[str]]:
    """The images that each cell could mean; none where another cell has as good a claim."""
    whole, ends = defaultdict(list), defaultdict(list)
    for key in found.keys:
        for number, tail in enumerate(_tails(name_of(key))):
            (ends if number else whole)[spell(tail)].append(key)
    meanings, longer = {}, {}
    for cell in cells:
        path = spell(cell)
        if meant := whole.get(path) or ends.get(path):
            meanings[cell] = meant
        elif ending := next((tail for tail in _tails(path) if tail in whole), None):
            longer[cell] = (path.removesuffix(ending), ending)

    # One table may list train/cat/1.jpg and val/cat/1.jpg: trust the folders that agree best with the root.
    root = spell(found.root)
    agreement = {folder: _shared_ending(folder, root) for folder in {folder for folder, _ in longer.values()}}
    best = max(agreement.values(), default=0)
    if best or not any("/" in spell(cell) for cell in meanings):
        taken = {meant[0] for meant in meanings.values() if len(meant) == 1}
        claims = defaultdict(set)
        trusted = {cell: parts for cell, parts in longer.items() if agreement[parts[0]] >= min(best, 1)}
        for folder, ending in trusted.values():
            claims[ending].add(folder)
        for cell, (folder, ending) in trusted.items():
            rivals = [other for other in claims[ending] - {folder} if agreement[other] >= agreement[folder]]
            if best or whole[ending][0] not in taken:
                meanings[cell] = [] if rivals else whole[ending]
    return meanings


def _shared_ending(folder: str, root: str) -> int:
    pairs = zip(reversed(folder.rstrip("/").split("/")), reversed(root.split("/")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
