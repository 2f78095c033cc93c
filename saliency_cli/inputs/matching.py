"""Which image a table's row means. A row that could mean two images is given to neither."""

import posixpath
import re
import sys
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, product, repeat, takewhile
from operator import contains, itemgetter

from saliency_cli.inputs.discover import Found

AMBIGUOUS = ""  # in place of a key


def _tidy(path: str) -> str:
    if path.isascii() and "\\" not in path and "./" not in path and "//" not in path and path[-1:] != "/":
        return path  # as nearly all are, and there may be millions
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _loose(path: str) -> str:
    """Without case, and without the leading zeros that a spreadsheet drops from a numeric id."""
    path = _tidy(path).casefold()
    return re.sub(r"^0+(?=[0-9]+$)", "", path) if path[:1] == "0" else path


def _stem(key: str) -> str:
    stem, _, extension = key.rpartition(".")
    return stem if stem and stem[-1] != "/" and "/" not in extension else key


def _family(path: str) -> str:
    """What all the spellings of an image have in common."""
    return _tidy(path).rpartition("/")[2].partition(".")[0].casefold().lstrip("0")


def match_rows(cells: Collection[str], found: Found) -> list[str | None]:
    """Each cell's key, AMBIGUOUS or None. A cell means the same whichever images are selected.

    By key, path suffix or name; then the same without the extension; then both without regard to case.
    """
    keys = [*found.keys, *found.unselected]
    meant: list[str | None] = [None] * len(cells)
    left = bytearray(map(bool, cells))  # the rows still to place

    def rows() -> Iterator[tuple[int, str]]:
        return compress(enumerate(cells), left)

    # A table of bare ids is spared the passes that compare whole names.
    are_ids = not any(map(contains, cells, repeat("."))) and all(
        "." in key[-6:].rpartition("/")[2] for key in keys
    )
    for spell, stems in product((_tidy, _loose), (True,) if are_ids else (False, True)):
        count = left.count(1)
        if not count:
            break
        if count * 4 < len(keys):  # a pass costs more than this sifting of whichever side is much larger
            families = {_family(cell) for _, cell in rows()}
            keys = [key for key in keys if _family(key) in families]
        if count > len(keys) * 4:
            families = set(map(_family, keys))
            for row, cell in rows():
                left[row] = _family(cell) in families
        fitting = zip(compress(range(len(left)), left), map(spell, compress(cells, left)), strict=True)
        _place(fitting, _Ends(keys, spell, stems), spell(found.root), meant, left)
    return meant


class _Ends(dict[int, dict[str, str]]):
    """For each number of slashes, the images by the end of their key that has so many. Made on demand."""

    def __init__(self, keys: Sequence[str], spell: Callable[[str], str], stems: bool) -> None:
        self._keys, self._spell, self._stems = keys, spell, stems
        self._depths = array("H", map(str.count, keys, repeat("/")))
        self.depths = sorted(set(self._depths), reverse=True)
        self._whole: dict[int, dict[str, str]] = {}

    def whole(self, depth: int) -> dict[str, str]:
        if depth not in self._whole:
            self._whole[depth] = self._index(depth, [depth])
        return self._whole[depth]

    def __missing__(self, depth: int) -> dict[str, str]:
        ends = self._index(depth, [deeper for deeper in self.depths if deeper > depth])
        ends.update(self.whole(depth) if ends else ())  # a whole key comes before the end of another
        return self.setdefault(depth, ends or self.whole(depth))

    def _index(self, depth: int, among: list[int]) -> dict[str, str]:
        index: dict[str, str] = {}
        for own in among:
            keys = list(compress(self._keys, map(own.__eq__, self._depths)))
            ends: Iterable[str] = map(_stem, keys) if self._stems else keys
            if own > depth:
                ends = map(itemgetter(-1), map(str.split, ends, repeat("/"), repeat(own - depth)))
            if (
                self._spell is not _tidy
                or not all(map(str.isascii, keys))
                or any(map(contains, keys, repeat("\\")))
            ):
                ends = map(self._spell, ends)
            for end, key in zip(ends, keys, strict=True):
                if index.setdefault(end, key) is not key:
                    index[end] = AMBIGUOUS
        return index


def _place(
    rows: Iterable[tuple[int, str]], ends: _Ends, root: str, meant: list[str | None], left: bytearray
) -> None:
    """Gives the rows that fit in this spelling their images, unless rows that spell them better have them."""
    taken = set(filter(None, meant))
    longer, folders, keys = array("I"), list[str](), list[str]()  # a folder, then a whole key
    for row, path in rows:
        if (key := ends[slashes := path.count("/")].get(path)) is not None:
            meant[row], left[row] = None if taken and key in taken else key, False
            continue
        for depth in ends.depths:
            if (
                depth < slashes
                and (key := ends.whole(depth).get(end := path.split("/", slashes - depth)[-1])) is not None
            ):
                longer.append(row)
                folders.append(sys.intern(path[: -len(end)]))
                keys.append(key)
                break
    if not longer:
        return

    # One table may list train/cat/1.jpg and val/cat/1.jpg: trust the folders that agree best with the root.
    agreement = {folder: _shared_ending(folder, root) for folder in set(folders)}
    any_agrees = any(agreement.values())
    named = set() if any_agrees else set(filter(None, meant))
    best: dict[str, str] = {}
    tied: set[str] = set()
    for folder, key in zip(folders, keys, strict=True) if len(agreement) > 1 else ():
        if agreement[folder] > agreement[best.setdefault(key, folder)]:
            best[key] = folder
            tied.discard(key)
        elif folder != best[key] and agreement[folder] == agreement[best[key]]:
            tied.add(key)
    for row, folder, key in zip(longer, folders, keys, strict=True):
        left[row] = False
        is_namesake = not agreement[folder] and (any_agrees or key in named)
        if not (is_namesake or key in taken or agreement[folder] < agreement[best.get(key, folder)]):
            meant[row] = AMBIGUOUS if key in tied else key


def _shared_ending(folder: str, root: str) -> int:
    pairs = zip(reversed(folder.rstrip("/").split("/")), reversed(root.split("/")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
