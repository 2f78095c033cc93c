"""manifest.jsonl: a line per (image, method, target). Appending the line is what commits a result."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Self

from saliency_cli.errors import UsageError
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder

SCHEMA = 1
Record = dict[str, Any]  # docs/output.md lists the fields
log = logging.getLogger(__name__)


def refuse_newer(schema: object, file: object) -> None:
    if isinstance(schema, int) and schema > SCHEMA:
        raise UsageError(
            f"{file} has format {schema}; this release reads up to {SCHEMA}. Upgrade saliency-cli."
        )


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    identity = ("image", "source", "method", "target", "status")
    if isinstance(record, dict):
        refuse_newer(record.get("schema"), paths.MANIFEST)
        if all(isinstance(record.get(name), str) for name in identity):
            return record
    return None


def _line(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"


class Manifest:
    """Keeps only where each triple's last line starts, so memory does not hold the records."""

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder
        self._path = folder.root / paths.MANIFEST
        self._reader: BinaryIO | None = None
        self._writer: BinaryIO | None = None
        self._index()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for file in (self._reader, self._writer):
            if file:
                with contextlib.suppress(OSError):  # a failed append has been reported already
                    file.close()
        self._reader = self._writer = None

    def _index(self) -> None:
        self._offsets: dict[tuple[str, str], dict[str, int]] = {}  # (method, target) -> image -> offset
        self._end, self._ends_in_newline = 0, True
        if not self._path.exists():
            return
        damaged = 0
        with self._path.open("rb") as file:
            for line in file:
                if record := _parse(line):
                    self._note(record)
                    self._ends_in_newline = line.endswith(b"\n")
                elif not line.endswith(b"\n"):
                    break  # torn by a kill: never committed, and the next append replaces it
                elif line.strip():
                    damaged += 1
                self._end += len(line)
        if damaged:
            log.warning("%d damaged lines of %s are ignored.", damaged, self._path)

    def _note(self, record: Record) -> None:
        images = self._offsets.setdefault((record["method"], record["target"]), {})
        images[sys.intern(record["image"])] = self._end

    def images(self) -> list[str]:
        return sorted({image for images in self._offsets.values() for image in images})

    def distinct_images(self) -> list[str]:
        """Runs on a folder and on its parent give one file two keys. Only the later is listed here."""
        sources: dict[str, str] = {}  # in the order of each image's last line
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for record in filter(None, map(_parse, file)):
                sources.pop(record["image"], None)
                sources[record["image"]] = record["source"]
        return sorted({source: image for image, source in sources.items()}.values())

    def get(self, image: str, method: str, target: str) -> Record | None:
        offset = self._offsets.get((method, target), {}).get(image)
        if offset is None:
            return None
        self._reader = self._reader or self._path.open("rb")
        self._reader.seek(offset)
        return _parse(self._reader.readline())

    def of(self, image: str) -> list[Record]:
        """The image's standing records, oldest first."""
        found = sorted((images[image], pair) for pair, images in self._offsets.items() if image in images)
        return [record for _, pair in found if (record := self.get(image, *pair))]

    def __iter__(self) -> Iterator[Record]:
        for image in self.images():
            yield from self.of(image)

    def append(self, records: Iterable[Record]) -> None:
        with self.folder.writing():
            if self._writer is None:
                self.close()  # the reader may have buffered a torn line
                self._writer = self.folder.inside(paths.MANIFEST).open("ab")
                self._writer.truncate(self._end)
                if not self._ends_in_newline:
                    self._end += self._writer.write(b"\n")
                    self._ends_in_newline = True
            for record in records:
                line = _line(record)
                self._note(record)
                self._end += self._writer.write(line)
            self._writer.flush()

    def revise(self, remainder: Callable[[Record], Record | None]) -> None:
        """Cut each record down to its remainder, if any. Files go first, so a kill only leaves work owed."""
        with self.folder.open(paths.MANIFEST) as file:
            for record in self:
                kept = remainder(record)
                for kind, path in record.get("files", {}).items():
                    if kept is None or kind not in kept["files"]:
                        self.folder.remove_result(path)
                if kept is not None:
                    file.write(_line(kept))
            self.close()
        self._index()
