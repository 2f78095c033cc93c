"""The save stage: write one image's files, and return the records that commit them."""

import io
from functools import cached_property

import numpy as np
import safetensors.numpy

from saliency_cli.batch.job import Owed
from saliency_cli.batch.load import Failed
from saliency_cli.batch.records import Explained, failure
from saliency_cli.catalog import METHODS
from saliency_cli.errors import ImageError
from saliency_cli.imaging.png import encode_png
from saliency_cli.imaging.render import Canvas
from saliency_cli.report.thumbnails import thumbnail
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Record


def save(item: Explained | Failed, folder: OutputFolder) -> list[Record]:
    if isinstance(item, Failed):
        return [failure(item, owed, item.code, item.message) for owed in item.task.owed]
    files = _Files(item, folder)
    records = []
    for owed in item.image.task.owed:
        try:
            _require_finite(item, owed)
            records.append(item.record(owed, {kind: files.write(kind, owed) for kind in owed.kinds}))
        except ImageError as error:
            records.append(failure(item.image, owed, error.code, error.message))
    if item.recipe.settings.report:
        folder.write(
            paths.thumbnail_path(str(item.image.stamp["source_sha256"])), thumbnail(item.image.picture)
        )
    return records


def _require_finite(item: Explained, owed: Owed) -> None:
    full_precision = item.recipe.settings.precision == "fp32"
    remedy = "Check the weights, --mean and --std." if full_precision else "Try --precision fp32."
    if not np.isfinite(item.arrays["logits"]).all():
        raise ImageError("non_finite", f"The model's output is NaN or infinite for this image. {remedy}")
    if not np.isfinite(item.raw(owed.method, item.column(owed.target))).all():
        raise ImageError("non_finite", f"The {owed.method} map is NaN or infinite for this image. {remedy}")


class _Files:
    def __init__(self, item: Explained, folder: OutputFolder) -> None:
        self._item = item
        self._folder = folder
        self._written: set[str] = set()  # all methods share a panel and a file of tensors

    def write(self, kind: str, owed: Owed) -> str:
        column = self._item.column(owed.target)
        suffix = self._item.recipe.targets[column].suffix
        path = paths.result_path(kind, owed.method, self._item.image.task.key, suffix)
        if path not in self._written:
            self._folder.write_result(path, self._encode(kind, owed.method, column))
            self._written.add(path)
        return path

    @cached_property
    def _canvas(self) -> Canvas:
        picture, placement = self._item.image.picture, self._item.image.placement
        settings = self._item.recipe.settings
        box = placement.box.scaled(picture.width / placement.photo[0], picture.height / placement.photo[1])
        return Canvas(picture, box, settings.colormap, settings.alpha)

    def _encode(self, kind: str, method: str, column: int) -> bytes:
        if kind == "panel":
            return self._panel(column)
        if kind == "tensors":
            arrays = {name: array[column] for name, array in self._item.arrays["tensors"].items()}
            arrays["logits"] = self._item.arrays["logits"]
            return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})
        raw = self._item.raw(method, column)
        if kind == "raw":
            np.save(file := io.BytesIO(), raw)
            return file.getvalue()
        draw = self._canvas.overlay if kind == "overlay" else self._canvas.heatmap
        return encode_png(draw(raw, METHODS[method].kind))

    def _panel(self, column: int) -> bytes:
        from saliency_cli.imaging.figures import Tile, panel  # matplotlib's figures are slow to import

        item = self._item
        classes = [index for index in (item.class_of(column), item.against(column)) if index is not None]
        heading = " against ".join("{label} ({probability:.1%})".format(**item.named(i)) for i in classes)
        maps = {method: item.raw(method, column) for method in item.recipe.settings.methods}
        tiles = [
            Tile(METHODS[m].title, raw, METHODS[m].kind) for m, raw in maps.items() if np.isfinite(raw).all()
        ]
        return panel(self._canvas, item.image.task.key, heading, tiles)
