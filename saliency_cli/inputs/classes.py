"""Class names: reading them from a file or a list, and finding a class by what a user calls it."""

import ast
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from saliency_cli.errors import UsageError, first_few, nearest
from saliency_cli.inputs.textfiles import find_table, read_text, split_rows, whole_number

_INDEX_TITLES = ("index", "idx", "classindex", "classid", "labelid", "id", "label", "class", "")
_NAME_TITLES = ("name", "classname", "labelname", "displayname", "label", "class", "category", "classes")
_SYNSET = re.compile(r"n\d{8}")
_NUMBERED = re.compile(r"\{?\s*(\d+)(?:\s*[:,;\t]\s*|\s+)(\S.*)")
_NUMBER_LAST = re.compile(r"(.*\S)\s*[:,;\t]\s*(\d+)")


def names_a_file(text: str) -> bool:
    suffix = Path(text).suffix.lower()
    return suffix in {".txt", ".json", ".csv", ".tsv", ".names"} or ("," not in text and "/" in text)


def read_classes(given: Sequence[str]) -> list[str]:
    """The names that --classes stands for: the list itself, or the file that it names."""
    if len(given) > 1 or not (names_a_file(given[0]) or Path(given[0]).is_file()):
        return list(given)
    path = Path(given[0])
    text = read_text(path).strip()
    try:
        suffix = path.suffix.lower()
        is_data = text and (suffix == ".json" or re.match(r"""[\[{(]\s*["']""", text))
        names = names_from_data(_parsed(text)) if is_data else _from_text(text, suffix)
    except UsageError as error:
        raise UsageError(f"{path}: {error.message}") from error
    if not names:
        raise UsageError(f"{path} holds no class names. Write one name per line.")
    return names


def _parsed(text: str) -> Any:
    """JSON, or a list or dict as Python prints it."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            line = text.split("\n")[error.lineno - 1].strip()
            raise UsageError(f"line {error.lineno} is not valid JSON: {line[:60]!r} ({error.msg}).") from None


def names_from_data(data: Any) -> list[str]:
    """From a list, an index-to-name or name-to-index mapping, or a config that holds one."""
    if isinstance(data, dict):
        for key in ("id2label", "label2id", "class_to_idx", "classes", "class_names", "labels", "names"):
            if isinstance(data.get(key), list | dict):
                return names_from_data(data[key])
        if all(isinstance(index, int) for index in data.values()):
            return _in_order((index, str(name)) for name, index in data.items())
        if all(whole_number(str(index)) is not None for index in data):
            return _in_order((whole_number(str(index)), _name(name)) for index, name in data.items())
        if all(whole_number(str(index)) is not None for index in data.values()):
            return _in_order((whole_number(str(index)), name) for name, index in data.items())
    if isinstance(data, list | tuple):
        return [_name(name) for name in data]
    raise UsageError("expected a list of names, or a mapping between names and whole-number indices.")


def _name(entry: Any) -> str:
    if isinstance(entry, list) and entry:  # Keras: ["n01440764", "tench"]
        entry = entry[-1]
    if not isinstance(entry, str | int):
        raise UsageError(f"{entry!r} is not a class name. Give a list of strings.")
    return str(entry).strip()


def _from_text(text: str, suffix: str) -> list[str]:
    if (table := find_table(text, {"name": _NAME_TITLES, "index": _INDEX_TITLES})) is not None:
        return _in_order((whole_number(row.cells["index"]), row.cells["name"]) for row in table)
    is_table = suffix in {".csv", ".tsv"}
    if is_table and (table := find_table(text, {"name": _NAME_TITLES})) is not None:
        return [row.cells["name"] for row in table]
    if is_table and find_table(text, {"index": _INDEX_TITLES[:6]}) is not None:
        raise UsageError("the header has no column of names. Call that column 'name'.")
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line.strip(",;") and not line.startswith("# ")]
    if len(lines) == 1:
        delimiter = max(",;\t", key=lines[0].count)
        return [cell for _, cells in split_rows(lines[0], delimiter) for cell in cells if cell]
    for pattern, index, name in ((_NUMBERED, 1, 2), (_NUMBER_LAST, 2, 1)):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        # "10 cents", "20 cents" are names; numbers are indices only when they count from 0 or 1.
        if lines and len(matches) == len(lines) and min(int(match[index]) for match in matches) <= 1:
            return _in_order((int(match[index]), _unquoted(match[name])) for match in matches)
    return [_unquoted(re.sub(rf"^{_SYNSET.pattern}[\s,;]+", "", line)) for line in lines]


def _unquoted(name: str) -> str:
    name = name.rstrip(",;}").strip()
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "'\""
    return name[1:-1].replace('""', '"') if quoted else name


def _in_order(pairs: Iterable[tuple[int | None, str]]) -> list[str]:
    listed = list(pairs)
    names = dict(listed)
    if missing := [str(index) for index in range(len(listed)) if not names.get(index)]:
        raise UsageError(
            f"class indices must run from 0 to {len(listed) - 1}, each once and with a name; "
            f"missing: {first_few(missing)}."
        )
    return [names[index] for index in range(len(listed))]


@cache
def imagenet_synsets() -> list[str]:
    """ImageNet-1k's WordNet ids, in class order."""
    return files(__package__).joinpath("imagenet_synsets.txt").read_text().split()


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


class ClassIndex:
    """Finds a class by name, synonym, index or ImageNet synset id."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._synonyms: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._whole[_folded(name)].append(index)
            for synonym in {_folded(part) for part in name.split(",")}:
                self._synonyms[synonym].append(index)
        if len(names) == len(imagenet_synsets()) and _folded(names[0]).startswith("tench"):
            self._whole.update({synset: [index] for index, synset in enumerate(imagenet_synsets())})
            # torchvision renames one of each pair of namesakes, but the bare word still means either.
            self._whole.update({"crane": [134, 517], "maillot": [638, 639]})

    @property
    def unnamed(self) -> bool:
        """Whether the names are mere stand-ins, such as "3", "class 3" or "LABEL_3"."""
        return all(re.fullmatch(rf"(class|label)? ?{i}", _folded(name)) for i, name in enumerate(self.names))

    def lookup(self, text: str) -> int | None:
        """Names come before indices, since a data set's folders may be called 1, 10 and 2."""
        found = self._whole.get(_folded(text)) or self._synonyms.get(_folded(text))
        if found and len(found) > 1:
            if self.names.count(text) == 1 and len({self.names[i].casefold() for i in found}) == 1:
                return self.names.index(text)  # "A" beside "a"
            choices = ", ".join(f"{index} ({self.names[index]})" for index in found)
            raise UsageError(f"The class {text!r} is ambiguous: {choices}. Give the index instead.")
        if found:
            return found[0]
        if synset := _SYNSET.match(text):
            return self._whole.get(synset[0], [None])[0]
        number = whole_number(text)
        if number is not None and str(number) in self._whole:
            return self._whole[str(number)][0]
        return number if number is not None and number < len(self.names) else None

    def find(self, text: str) -> int:
        index = self.lookup(text)
        if index is None:
            raise UsageError(
                f"The model has no class {text!r}.{nearest(text, self._synonyms)} Its classes are 0 to "
                f"{len(self.names) - 1} ({first_few(self.names, 3)}); --classes names them."
            )
        return index
