"""Text files and the numbers in them, as editors and spreadsheets really save them."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from saliency_cli.errors import UsageError

MB = 1_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCE = re.compile(r"\A\s*```\w*$|^```\s*\Z", re.MULTILINE)  # pasted with the text from a Markdown page
# Western words have their accents among plain letters. Other scripts, read as Western, come out as runs.
_GARBLED = re.compile(r"[^\0-\x7f]{3,20}|(?<![A-Za-z])[^\0-\x7f]{2}(?![A-Za-z])")


@contextlib.contextmanager
def naming(origin: object, notes: list[str]) -> Iterator[list[str]]:
    """Names the origin in the notes made meanwhile, or in an error, which has them as likely causes."""
    made: list[str] = []
    try:
        yield made
    except UsageError as error:
        raise UsageError(" ".join([f"{origin}: {error.message}", *made])) from error.__cause__
    notes += [f"{origin}: {note}" for note in made]


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > most:
        raise UsageError(
            f"{path} is over the limit of {most // MB} MB. Check the path, or keep only what you need."
        )
    return data


def decoded(data: bytes, notes: list[str]) -> str:
    """Text with plain newlines, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UsageError("it is a workbook or an archive of a kind that is not read here. Save it as CSV.")
    encodings = [name for mark, name in _MARKS if data.startswith(mark)][:1]
    if not encodings and data[:64].count(0) * 4 > len(data[:64]):  # UTF-16 without its mark
        encodings = ["utf-16-be" if data[:64:2].count(0) > data[1:64:2].count(0) else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" in text:
            continue
        if encoding == "cp1252" and (garbled := _GARBLED.search(text, 0, MB)):
            notes.append(
                f"The encoding is in doubt. It is not UTF-8, so it was read as Windows-1252, which gives "
                f"{garbled[0]!r}. If that is garbled, save the file as UTF-8."
            )
        for old, new in (("\ufeff", ""), ("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n")):
            text = text.replace(old, new)
        text = text.rstrip("\x1a")
        return _FENCE.sub("", text) if "```" in text else text
    raise UsageError("it holds NUL bytes, or is not text in a known encoding. Save it as UTF-8.")


def whole_number(text: str) -> int | None:
    """7, from "7", "007", a spreadsheet's "7.0" or "7,0", or numpy's "7.000e+00"."""
    match = re.fullmatch(r"'?\+?(\d{1,15}(?:[.,]0{1,2})?|\d(?:[.,]\d+)?[eE]\+0\d)", text.strip())
    if match and (number := float(match[1].replace(",", "."))).is_integer():
        return int(number)
    return None


def is_number(text: str) -> bool:
    return re.fullmatch(r"'?[+\u2212-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?", text) is not None


def decimal_number(text: str, beside_commas: bool = False) -> float:
    """12.5, from "12.5", "12,5" or "1.25E+01". Beside numbers with commas, a point may mark thousands."""
    plain = re.sub(r"^'|(?<=[0-9])[\s'](?=[0-9]{3}\b)", "", text.strip()).replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}", plain) and ("," in plain or beside_commas):
        raise UsageError(f"{quoted(text)} could be thousands or a decimal. Write numbers like 1400 or 12.5.")
    if not re.fullmatch(r"[+-]?([0-9]{1,30}[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", plain):
        raise UsageError(f"{quoted(text)} is not a number. Write it like 12 or 12.5.")
    return float(plain.replace(",", "."))
