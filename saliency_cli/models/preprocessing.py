"""Preprocessing: the usual defaults, timm's metadata, and the user's settings on top."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from saliency_cli.errors import UsageError
from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.settings import Settings

IMAGENET = Preprocessing((224, 224), (256,), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR = Preprocessing((32, 32), (32,), (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616))


def from_timm_config(config: Mapping[str, Any]) -> Preprocessing:
    _, height, width = config.get("input_size", IMAGENET.shape)
    resize = tuple(int(side / (config.get("crop_pct") or 0.875)) for side in (height, width))
    return Preprocessing(
        input_size=(height, width),
        resize=resize[:1] if height == width and config.get("crop_mode") != "squash" else resize,
        mean=tuple(config.get("mean", IMAGENET.mean)),
        std=tuple(config.get("std", IMAGENET.std)),
        interpolation=config.get("interpolation", "bicubic"),
    )


def greyed(how: Preprocessing) -> Preprocessing:
    mean, std = (round(sum(values) / len(values), 4) for values in (how.mean, how.std))
    return replace(how, mean=(mean,), std=(std,))


def resized(how: Preprocessing, size: tuple[int, ...]) -> Preprocessing:
    """For another input size, with the same share of the photo cropped away."""
    height, width = size[0], size[-1]
    if (height, width) == how.input_size:
        return how
    margin = how.resize[0] / how.input_size[0]
    resize = (round(height * margin), round(width * margin))
    keeps_aspect = height == width and len(how.resize) == 1
    return replace(how, input_size=(height, width), resize=resize[:1] if keeps_aspect else resize)


def with_settings(how: Preprocessing, settings: Settings) -> Preprocessing:
    if settings.input_size:
        how = resized(how, settings.input_size)
    mean, std = settings.mean or how.mean, settings.std or how.std
    resize = settings.resize if settings.resize and settings.fit == "crop" else how.resize
    if not {len(mean), len(std)} <= {1, 3}:
        raise UsageError("--mean and --std each take three values (R,G,B), or one for all channels.")
    if max(mean) > 1:
        raise UsageError("--mean and --std are on a scale of 0 to 1. Divide them by 255.")
    if resize != how.resize and (resize[0] < how.input_size[0] or resize[-1] < how.input_size[1]):
        raise UsageError(
            f"--resize is smaller than the model's input, {'x'.join(map(str, how.input_size))}. "
            "Raise it, or lower --input-size."
        )
    channels = max(len(how.mean), len(mean), len(std))
    mean, std = (values * (channels // len(values)) for values in (mean, std))
    return replace(how, mean=mean, std=std, resize=resize, fit=settings.fit)
