"""What part of a photo the model sees, and the way back from a map to the photo's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height, as in Pillow
_RESIZE_WHOLE_UP_TO = 8  # times the input's area


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def scaled(self, x: float, y: float) -> "Box":
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)


@dataclass(frozen=True)
class Preprocessing:
    """From a photo to the model's input. Sizes here are (height, width), as in torch."""

    input_size: tuple[int, int]
    resize: tuple[int, ...]  # before the centre crop: the shorter side, or an exact size
    mean: tuple[float, ...]  # one value per input channel
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    fit: Literal["crop", "stretch", "pad"] = "crop"
    crop_rounds_down: bool = False  # transformers does; torchvision and timm round to even
    bgr: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.mean), *self.input_size)

    def __str__(self) -> str:
        size, resize = ("x".join(map(str, sides)) for sides in (self.input_size, self.resize))
        steps = f"{self.fit} to {size}"
        if self.fit == "crop":
            steps = f"resize to {resize}" + ("" if resize == size else f", centre crop {size}")
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        colours = ", grey" if len(self.mean) == 1 else ", BGR" if self.bgr else ""
        return f"{steps} ({self.interpolation}){colours}, mean {mean}, std {std}"


@dataclass(frozen=True)
class Placement:
    """The photo is resized to `scaled`, and the model's input is the `window` on that."""

    photo: Size
    scaled: Size
    window: tuple[int, int, int, int]

    @property
    def box(self) -> Box:
        """The window in the photo's own pixels. It reaches outside the photo where there is padding."""
        return Box(*self.window).scaled(self.photo[0] / self.scaled[0], self.photo[1] / self.scaled[1])


def place(photo: Size, how: Preprocessing) -> Placement:
    height, width = how.input_size
    if how.fit == "stretch":
        scaled = (width, height)
    elif how.fit == "pad":
        scaled = shrunk(photo, min(width / photo[0], height / photo[1]))
    elif len(how.resize) == 2:
        scaled = (how.resize[1], how.resize[0])
    else:
        scaled = (how.resize[0] * photo[0] // min(photo), how.resize[0] * photo[1] // min(photo))
    left, top = (
        spare // 2 if how.crop_rounds_down else round(spare / 2)
        for spare in (scaled[0] - width, scaled[1] - height)
    )
    return Placement(photo, scaled, (left, top, left + width, top + height))


def shrunk(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def within(size: Size, longest: int) -> Size:
    """The size with its longer side held to `longest`; 0 holds nothing."""
    return shrunk(size, longest / max(size)) if 0 < longest < max(size) else size


def model_input(image: Image.Image, placement: Placement, how: Preprocessing) -> np.ndarray:
    """(height, width, channels) bytes. `image` is the photo, at any scale."""
    if len(how.mean) == 1:
        image = image.convert("L")
    left, top, right, bottom = placement.window
    width, height = placement.scaled
    seen = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
    resample = Image.Resampling[how.interpolation.upper()]
    if width * height <= _RESIZE_WHOLE_UP_TO * (right - left) * (bottom - top):
        part = image.resize(placement.scaled, resample).crop(seen)  # bit for bit what torchvision does
    else:  # a thin strip would grow to gigabytes
        source = Box(*seen).scaled(image.width / width, image.height / height)
        source = source._replace(
            right=min(source.right, image.width), bottom=min(source.bottom, image.height)
        )
        part = image.resize((seen[2] - seen[0], seen[3] - seen[1]), resample, source)
    pixels = np.asarray(part).reshape(part.height, part.width, -1)[..., :: -1 if how.bgr else 1]
    if seen == placement.window:
        return pixels
    padded = np.empty((bottom - top, right - left, len(how.mean)), np.uint8)
    padded[:] = np.clip(np.round(np.multiply(how.mean, 255)), 0, 255)
    padded[seen[1] - top : seen[3] - top, seen[0] - left : seen[2] - left] = pixels
    return padded


def box_mask(boxes: Sequence[Sequence[float]], placement: Placement) -> np.ndarray:
    """The input pixels whose centres lie in any of the photo's boxes."""
    left, top, right, bottom = placement.window
    xs = (np.arange(left, right) + 0.5) * placement.photo[0] / placement.scaled[0]
    ys = (np.arange(top, bottom) + 0.5) * placement.photo[1] / placement.scaled[1]
    mask = np.zeros((len(ys), len(xs)), bool)
    for x0, y0, x1, y1 in boxes:
        mask |= np.outer((ys >= y0) & (ys < y1), (xs >= x0) & (xs < x1))
    return mask
