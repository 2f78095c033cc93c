"""What a checkpoint records of its training: timm's `args`, and mmpretrain's `meta`."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from saliency_cli.errors import gist, warn
from saliency_cli.imaging.geometry import INTERPOLATIONS, Preprocessing
from saliency_cli.models.preprocessing import resized

_NO_EFFECT = ("LoadImageFromFile", "PackInputs", "PackClsInputs", "ImageToTensor", "ToTensor", "Collect")


@dataclass(frozen=True)
class Training:
    """Whatever is None or empty was not recorded."""

    input_size: tuple[int, int] | None = None
    resize: tuple[int, ...] | None = None
    crop_share: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    interpolation: str | None = None
    bgr: bool = False
    timm_model: str | None = None  # whose defaults hold for the rest
    timm_options: dict[str, Any] = field(default_factory=dict)
    # Further arguments could name files and repositories to load, so they are the user's to give.
    arguments: dict[str, Any] = field(default_factory=dict)
    steps: tuple[str, ...] = ()  # of the preprocessing, which we cannot repeat

    def is_complete_for(self, model: str) -> bool:
        sizes = self.input_size and (self.resize or self.crop_share)
        is_stated = bool(sizes and self.mean and self.std and self.interpolation)
        return model == f"timm:{self.timm_model}" or is_stated

    def applied_to(self, how: Preprocessing) -> Preprocessing:
        how = resized(how, self.input_size or how.input_size)
        resize = self.resize or how.resize
        if self.crop_share:
            resize = tuple(int(side / self.crop_share) for side in how.input_size)[: len(resize)]
        mean, std = self.mean or how.mean, self.std or how.std
        channels = max(len(how.mean), len(mean), len(std))
        mean, std = (each if len(each) == channels else each[:1] * channels for each in (mean, std))
        interpolation = self.interpolation or how.interpolation
        return replace(how, resize=resize, mean=mean, std=std, interpolation=interpolation, bgr=self.bgr)


def read_training(data: Mapping[str, Any]) -> Training:
    args, meta = getattr(data.get("args"), "__dict__", {}), data.get("meta")
    config = meta.get("cfg") or meta.get("config") if isinstance(meta, Mapping) else None
    try:
        if "crop_pct" in args:
            return _from_timm(args)
        if isinstance(config, str):
            return _from_mmpretrain(_assignments(config))
    except (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        warn(
            f"The checkpoint's record of its preprocessing cannot be read ({gist(error)}), so it is not used."
        )
    return Training()


def _from_timm(args: Mapping[str, Any]) -> Training:
    size = args.get("input_size") or args.get("img_size")
    return Training(
        input_size=_pair(size) if size else None,
        crop_share=float(args["crop_pct"] or 0) or None,
        mean=tuple(map(float, args.get("mean") or ())),
        std=tuple(map(float, args.get("std") or ())),
        interpolation=args.get("interpolation") if args.get("interpolation") in INTERPOLATIONS else None,
        timm_model=args.get("model"),
        timm_options={"global_pool": str(args["gp"])} if args.get("gp") else {},
        arguments=dict(args.get("model_kwargs") or {}),
    )


def _from_mmpretrain(config: Mapping[str, Any]) -> Training:
    dataset = config.get("test_dataloader", {}).get("dataset") or config.get("data", {}).get("test") or {}
    colours = config.get("data_preprocessor") or config.get("model", {}).get("data_preprocessor") or {}
    found = Training()
    for step in dataset.get("pipeline") or config.get("test_pipeline") or ():
        kind, size = step["type"].rpartition(".")[2], step.get("scale") or step.get("size")
        if kind == "ResizeEdge" and step.get("edge", "short") == "short":
            found = replace(found, resize=(int(size),))
        elif kind == "Resize" and not step.get("keep_ratio") and step.get("adaptive_side") != "long":
            sides = _pair(size)[:: -1 if "scale" in step else 1]  # mmcv's `scale` is width by height
            shorter = -1 in sides
            found = replace(found, resize=(max(sides),) if shorter else sides)
            found = found if shorter else replace(found, input_size=_pair(sides))
        elif kind == "CenterCrop" and found.resize and not step.get("efficientnet_style"):
            found = replace(found, input_size=_pair(step["crop_size"]))
        elif kind == "Normalize":
            colours = {"to_rgb": True, **step}
        elif kind not in _NO_EFFECT:
            found = replace(found, steps=(*found.steps, kind))
        if kind.startswith("Resize") and step.get("interpolation", "bilinear") in INTERPOLATIONS:
            found = replace(found, interpolation=step.get("interpolation", "bilinear"))
    if not colours.get("mean"):
        return found
    mean, std = (tuple(round(value / 255, 8) for value in colours[key]) for key in ("mean", "std"))
    is_rgb = colours.get("to_rgb") or colours.get("bgr_to_rgb")
    return replace(found, mean=mean, std=std, bgr=len(mean) == 3 and not is_rgb)


def _pair(size: Any) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return int(height), int(width)


def _assignments(source: str) -> dict[str, Any]:
    """The values that a config assigns. It is Python, which is parsed and never run."""
    return {
        target.id: _literal(statement.value)
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name)
    }


def _literal(node: ast.expr) -> Any:
    """None for anything but a literal or dict(...)."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
