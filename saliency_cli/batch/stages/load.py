"""The load stage: from a file to the model's input and the picture to draw on."""

import hashlib
import os
from typing import NamedTuple

import numpy as np
from PIL import Image

from saliency_cli.batch.items import Item, RunSetup
from saliency_cli.errors import ImageError
from saliency_cli.imaging.decode import Decoder
from saliency_cli.imaging.geometry import Placement, model_input, place, within

# A 12-megapixel photo halves to 2016, and JPEG decodes at half scale for a fraction of the cost.
_KEEP_LONGER = 2000
_DEFAULT_MAX_SIZE = 2048


class Stamp(NamedTuple):
    """What tells whether the source has changed since it was read."""

    source_sha256: str | None = None
    source_size: int | None = None
    source_mtime_ns: int | None = None


class LoadedImage(NamedTuple):
    item: Item
    stamp: Stamp
    model_input: np.ndarray
    picture: Image.Image
    placement: Placement
    flags: tuple[str, ...]


class FailedImage(NamedTuple):
    item: Item
    stamp: Stamp
    error: ImageError


def load(item: Item, setup: RunSetup) -> LoadedImage | FailedImage:
    settings, how = setup.settings, setup.card.preprocessing
    # Up to the default, --max-size has no say in the reduction, and so none in the maps.
    keep = _KEEP_LONGER if 0 < settings.max_size <= _DEFAULT_MAX_SIZE else settings.max_size
    decoder = Decoder(settings.max_pixels, settings.icc, keep, 2 * max(*how.resize, *how.input_size))
    stamp = Stamp()
    try:
        with open(item.source, "rb") as file:
            status = os.fstat(file.fileno())
            stamp = Stamp(hashlib.file_digest(file, "sha256").hexdigest(), status.st_size, status.st_mtime_ns)
            file.seek(0)
            photo = decoder.decode(file)
    except OSError as error:
        return FailedImage(item, stamp, ImageError("unreadable", f"Cannot read it: {error.strerror}."))
    except ImageError as error:
        return FailedImage(item, stamp, ImageError(error.code, error.message))  # without its frames' pixels
    placement = place(photo.size, how)
    picture, size = photo.image, within(photo.size, settings.max_size)
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    return LoadedImage(item, stamp, model_input(photo.image, placement, how), picture, placement, photo.flags)
