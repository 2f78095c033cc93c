"""The load stage: from a task to the model's input and the picture to draw on."""

import hashlib
import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from saliency_cli.batch.job import Recipe, Task
from saliency_cli.errors import ImageError
from saliency_cli.imaging.decode import Decoder
from saliency_cli.imaging.geometry import Placement, model_input, place, within

# A 12-megapixel photo halves to 2016, and JPEG decodes at half scale for a fraction of the cost.
_KEEP_LONGER = 2000
_DEFAULT_MAX_SIZE = 2048


Stamp = dict[str, object]  # what tells whether the source has changed since


@dataclass(frozen=True)
class Loaded:
    task: Task
    stamp: Stamp
    model_input: np.ndarray
    picture: Image.Image
    placement: Placement
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Failed:
    task: Task
    stamp: Stamp
    code: str
    message: str


def load(task: Task, recipe: Recipe) -> Loaded | Failed:
    settings, how = recipe.settings, recipe.preprocessing
    # Up to the default, --max-size has no say in the reduction, and so none in the maps.
    keep = _KEEP_LONGER if 0 < settings.max_size <= _DEFAULT_MAX_SIZE else settings.max_size
    decoder = Decoder(settings.max_pixels, settings.icc, keep, 2 * max(*how.resize, *how.input_size))
    stamp: Stamp = dict.fromkeys(("source_sha256", "source_size", "source_mtime_ns"))
    try:
        with open(task.source, "rb") as file:
            status = os.fstat(file.fileno())
            stamp["source_size"], stamp["source_mtime_ns"] = status.st_size, status.st_mtime_ns
            stamp["source_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            photo = decoder.decode(file)
    except OSError as error:
        return Failed(task, stamp, "unreadable", f"Cannot read it: {error.strerror}.")
    except ImageError as error:
        return Failed(task, stamp, error.code, error.message)
    placement = place(photo.size, how)
    picture, size = photo.image, within(photo.size, settings.max_size)
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    return Loaded(task, stamp, model_input(photo.image, placement, how), picture, placement, photo.flags)
