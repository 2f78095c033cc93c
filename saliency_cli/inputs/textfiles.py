"""Text files and tables, as editors and spreadsheets really save them."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from saliency_cli.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCE = re.compile(r"\A\s*```\w*$|^```\s*\Z", re.MULTILINE)  # pasted with the text from a Markdown page
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


def read_text(path: Path) -> str:
    """The file's text with plain newlines, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    encodings = [name for mark, name in _MARKS if data.startswith(mark)][:1]
    if not encodings and data[:64].count(0) * 4 > len(data[:64]):  # UTF-16 without its mark
        encodings = ["utf-16-be" if data[:64:2].count(0) > data[1:64:2].count(0) else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
            return _FENCE.sub("", text)
    raise UsageError(f"{path} holds NUL bytes, or is not text in a known encoding. Save it as UTF-8.")


def split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(
            f"Line {reader.line_num} of the table is broken ({error}). Check its quotes."
        ) from error


def find_table(text: str, columns: Mapping[str, Collection[str]]) -> Iterator[Row] | None:
    """The rows below the first header that has every column, under one of that column's spellings."""
    top = "\n".join(text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER])
    for delimiter in _DELIMITERS:
        for line, header in split_rows(top, delimiter):
            while not header[-1]:  # a separator at the end of each line
                header = header[:-1]
            titles = [re.sub(r"[\W_]", "", title.casefold()) for title in header]
            places: dict[str, int] = {}
            for column, spellings in columns.items():
                found = [titles.index(title) for title in spellings if title in titles]
                if free := [place for place in found if place not in places.values()]:
                    places[column] = free[0]
            if len(places) == len(columns):
                return _rows_below(text, delimiter, line, header, places)
    return None


def _rows_below(
    text: str, delimiter: str, header_line: int, header: list[str], places: dict[str, int]
) -> Iterator[Row]:
    for line, cells in split_rows(text, delimiter):
        if line <= header_line or cells[: len(header)] == header:  # joined exports repeat the header
            continue
        if len(header) == 1:  # nothing separates one column, so a comma needs no quotes
            cells = [f"{delimiter} ".join(filter(None, cells))]
        if any(cells[len(header) :]) and not cells[0].startswith("#"):
            raise UsageError(
                f"Line {line} of the table has more cells than its header. "
                f"Put quotes around values that contain {delimiter!r}."
            )
        yield Row(line, {name: cells[at] if at < len(cells) else "" for name, at in places.items()})


def read_table(path: Path, columns: Mapping[str, Collection[str]]) -> Iterator[Row]:
    rows = find_table(read_text(path), columns)
    if rows is None:
        raise UsageError(f"{path} has no header with the columns {','.join(columns)}. Add that line on top.")
    return rows


def whole_number(text: str) -> int | None:
    """7, from "7", "007", a spreadsheet's "7.0" or "7,0", or numpy's "7.000e+00"."""
    match = re.fullmatch(r"'?\+?(\d{1,15}(?:[.,]0{1,2})?|\d(?:[.,]\d+)?[eE]\+0\d)", text.strip())
    if match and (number := float(match[1].replace(",", "."))).is_integer():
        return int(number)
    return None


def decimal_number(text: str, beside_commas: bool = False) -> float:
    """12.5, from "12.5", "12,5" or "1.25E+01". Beside numbers with commas, a point may mark thousands."""
    plain = re.sub(r"^'|(?<=[0-9])[\s'](?=[0-9]{3}\b)", "", text.strip()).replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}", plain) and ("," in plain or beside_commas):
        raise UsageError(f"{text!r} could be thousands or a decimal. Write numbers like 1400 or 12.5.")
    if not re.fullmatch(r"[+-]?([0-9]{1,30}[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", plain):
        raise UsageError(f"{text!r} is not a number. Write it like 12 or 12.5.")
    return float(plain.replace(",", "."))
