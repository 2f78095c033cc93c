"""The base of all that is kept as JSON."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """Part of a file's format. Fields that a later release has added are kept."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True, serialize_by_alias=True)
