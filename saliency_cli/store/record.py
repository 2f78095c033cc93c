"""A line of the manifest. docs/output.md describes the fields."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, TypeAdapter, ValidationError

from saliency_cli.store.card import Stored

SCHEMA = 1
# Readers find every field on every line, so a failure has these too.
_NO_RESULT: dict[str, Any] = {
    **dict.fromkeys(("class_index", "label", "probability", "prediction", "truth", "against")),
    **dict.fromkeys(("image_size", "box", "boxes", "sketch")),
    **{"metrics": {}, "curves": {}, "flags": [], "top": [], "measured": []},
}


class NamedClass(Stored):
    class_index: int
    label: str
    probability: float


class Sketch(Stored):
    width: int
    levels: str  # a byte per cell, in base64


class Error(Stored):
    code: str
    message: str


class Line(NamedTuple):
    """A record as text, with what the manifest indexes it by. It travels between processes at little cost."""

    image: str
    method: str
    target: str
    source: str
    text: bytes


class _Record(Stored):
    schema_: int = Field(default=SCHEMA, alias="schema")
    image: str
    source: str
    method: str
    revision: int = 1
    target: str
    source_sha256: str | None = None
    source_size: int | None = None
    source_mtime_ns: int | None = None
    files: dict[str, str] = Field(default_factory=dict)

    def replace(self, **changes: Any) -> Self:
        return self.model_validate(self.model_dump() | changes)

    def line(self) -> "Line":
        fields = self.model_dump()
        fields = fields | _NO_RESULT if isinstance(self, Failure) else fields
        text = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        return Line(self.image, self.method, self.target, self.source, text)


class Result(_Record):
    status: Literal["ok"] = "ok"
    error: None = None
    source_sha256: str
    class_index: int
    label: str
    probability: float
    against: int | None = None
    prediction: NamedClass
    truth: NamedClass | None = None
    top: list[tuple[int, float]]
    image_size: list[int]
    box: list[float]
    boxes: list[list[float]] | None = None
    flags: list[str]
    measured: list[str] = Field(default_factory=list)
    metrics: dict[str, float]
    curves: dict[str, list[float]] = Field(default_factory=dict)
    sketch: Sketch

    @property
    def is_empty(self) -> bool:
        """There was nothing to explain, so the map is blank by definition and has no scores."""
        return "no_contrast" in self.flags


class Failure(_Record):
    status: Literal["error"] = "error"
    error: Error


Record = Result | Failure
_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="status")])


def parse(text: bytes) -> Record:
    try:
        return _RECORD.validate_json(text)
    except ValidationError:  # its quicker parser also refuses the escapes of a name that is not UTF-8
        return _RECORD.validate_python(json.loads(text))


def split(records: Sequence[Record]) -> tuple[list[Result], list[Failure]]:
    return [r for r in records if isinstance(r, Result)], [r for r in records if isinstance(r, Failure)]
