"""The small copies of the photos that let a report travel without its inputs."""

import hashlib
import io
import os

from PIL import Image

from saliency_cli.errors import ImageError
from saliency_cli.imaging.decode import Decoder
from saliency_cli.imaging.geometry import within
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.record import Result

SIDE = 384


def thumbnail(picture: Image.Image) -> bytes:
    small = picture.resize(within(picture.size, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    file = io.BytesIO()
    small.save(file, "JPEG", quality=75, comment=b"")  # a source's comment would be passed on
    return file.getvalue()


def ensure_thumbnail(folder: OutputFolder, record: Result, decoder: Decoder) -> str | None:
    """The thumbnail's path, or None if it is not there and the source has gone or changed."""
    path = paths.thumbnail_path(record.source_sha256)
    if folder.has(path):
        return path
    if (photo := source_photo(record, decoder)) is None:
        return None
    folder.write(path, thumbnail(photo))
    return path


def source_photo(record: Result, decoder: Decoder) -> Image.Image | None:
    """What the record's map lies on, unless the file has gone or changed."""
    if not os.path.isfile(record.source) or "drawn_on_input" in record.flags:
        return None
    try:
        with open(record.source, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != record.source_sha256:
                return None
            file.seek(0)
            return decoder.decode(file).image
    except (OSError, ImageError):
        return None
