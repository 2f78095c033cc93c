"""`saliency figure`: the maps of output folders, each from the best that its run saved."""

import base64
import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from saliency_cli.analysis.totals import current
from saliency_cli.analysis.verdicts import verdict_of
from saliency_cli.catalog import CONTROLS
from saliency_cli.errors import UsageError, counted, first_few, nearest, warn
from saliency_cli.imaging.decode import Decoder
from saliency_cli.imaging.geometry import within
from saliency_cli.imaging.render import SKETCH_SIDE, is_signed
from saliency_cli.inputs.discover import matcher
from saliency_cli.report import thumbnails
from saliency_cli.report.averages import kind_of
from saliency_cli.report.heatmap import Heatmap
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Result, split
from saliency_cli.store.runfile import RunFile
from saliency_cli.targets import reading_order

_USUAL_ROWS, _MOST_ROWS = 6, 100
_SIDE = 1600  # pixels, of a picture in a grid


@dataclass(frozen=True)
class Choice:
    images: Sequence[str] = ()  # names or globs, in the order of the rows
    mistakes: int | None = None
    methods: Sequence[str] = ()
    targets: Sequence[str] = ()


@dataclass(frozen=True)
class _Run:
    file: RunFile
    manifest: Manifest

    def results(self, image: str) -> list[Result]:
        return split(current(self.manifest.of(image)))[0]


def saved_maps(folders: Sequence[Path], choice: Choice) -> list[Heatmap]:
    """The first folder decides the rows."""
    with ExitStack() as stack:
        runs = [_open(OutputFolder(folder), stack) for folder in folders]
        images, maps = _rows(runs[0], choice), list[Heatmap]()
        known = {image: runs[0].results(image)[0].source_sha256 for image in images}
        found = [[it for image in images for it in run.results(image)] for run in runs]
        methods = _chosen("--method", choice.methods, _methods(runs, found))
        targets = _chosen(
            "--target", choice.targets, sorted({it.target for of in found for it in of}, key=reading_order)
        )
        methods = methods if choice.methods else [it for it in methods if it not in CONTROLS] or methods
        for run, name, records in zip(runs, _names(runs), found, strict=True):
            if others := {it.image for it in records if it.source_sha256 != known[it.image]}:
                warn(f"In {name}, these are other photos, and are left out: {first_few(sorted(others))}.")
            records = [
                it
                for it in records
                if it.method in methods and it.target in targets and it.image not in others
            ]
            if not records:
                raise UsageError(
                    f"{run.manifest.folder.root} has none of these maps. Run it on the same images."
                )
            photos = {it.image: it for it in records}
            pictures = {image: _photo(run, record) for image, record in photos.items()}
            records.sort(key=lambda it: (methods.index(it.method), targets.index(it.target)))
            maps += [_heatmap(run, name, record, pictures[record.image]) for record in records]
    if coarse := sum("coarse" in each.flags for each in maps):
        warn(f"For {counted(coarse, 'map')} only a coarse sketch was saved. Run again with `--save raw`.")
    if lost := {each.image for each in maps if "no_photo" in each.flags}:
        warn(f"The photo of {first_few(sorted(lost))} is not at hand, so the figure shows what was saved.")
    columns = list(dict.fromkeys((each.run, each.method, each.target) for each in maps))
    return sorted(
        maps, key=lambda it: (images.index(it.image), columns.index((it.run, it.method, it.target)))
    )


def _open(folder: OutputFolder, stack: ExitStack) -> _Run:
    return _Run(RunFile.require(folder), stack.enter_context(Manifest(folder, strict=True)))


def _rows(run: _Run, choice: Choice) -> list[str]:
    everything = run.manifest.images()
    keys = (
        list(dict.fromkeys(key for name in choice.images for key in _named(name, everything))) or everything
    )
    done = (results for results in map(run.results, keys) if results)
    if choice.mistakes:
        verdicts = ((verdict_of(it), it[-1].image) for it in done)
        wrong = ((-it.severity, image) for it, image in verdicts if it.severity and it.is_wrong is not False)
        rows = [image for _, image in heapq.nsmallest(choice.mistakes, wrong)]
    else:
        most = _MOST_ROWS + 1 if choice.images else _USUAL_ROWS
        rows = [results[0].image for results, _ in zip(done, range(most), strict=False)]
        if not choice.images and len(keys) > len(rows) == most:
            warn(f"The figure has the first {most} of {len(keys):,} images. --images or --mistakes chooses.")
    if not rows:
        lacks = "mistakes. They need a run with --truth" if choice.mistakes else "maps of these images"
        raise UsageError(f"{run.manifest.folder.root} has no {lacks}.")
    if len(rows) > _MOST_ROWS:
        raise UsageError(f"A figure holds up to {_MOST_ROWS} images. Choose fewer, or see the report.")
    return rows


def _named(name: str, keys: Sequence[str]) -> list[str]:
    if found := [name] if name in keys else list(filter(matcher([name]), keys)):
        return found
    if "," in name:
        return [key for part in name.split(",") for key in _named(part.strip(), keys)]
    raise UsageError(
        f"No image is called {name!r}.{nearest(name, keys[:10_000])} Take names from the report."
    )


def _methods(runs: Sequence[_Run], found: Sequence[Sequence[Result]]) -> list[str]:
    present = sorted({record.method for records in found for record in records})
    asked = (name for run in runs for name in run.file.settings["method"] if name in present)
    return list(dict.fromkeys([*asked, *present]))


def _chosen(flag: str, asked: Sequence[str], present: list[str]) -> list[str]:
    names = [name for text in asked for name in ([text] if text in present else text.split(","))]
    if absent := [name for name in names if name not in present]:
        raise UsageError(
            f"These images have no map for {flag} {absent[0]}. They have: {first_few(present, 12)}."
        )
    return names or present


def _names(runs: Sequence[_Run]) -> list[str]:
    """What differs between the runs, of model, weights and layers; or else their folders."""
    cards = [run.file.card for run in runs]
    traits = [
        [card.name.rpartition("/")[2] for card in cards],
        [os.path.basename(card.weights.source) for card in cards],
        [", ".join(layer.name for layer in card.layers) for card in cards],
        [run.manifest.folder.root.name for run in runs],
    ]
    whole = [str(run.manifest.folder.root) for run in runs]
    return next((names for names in traits if len(set(names)) == len(runs)), whole)


def _pictures(run: _Run, *relative: str | None) -> Iterator[np.ndarray]:
    for path in filter(run.manifest.folder.is_result, filter(None, relative)):
        with suppress(OSError), Image.open(run.manifest.folder.root / path) as image:
            yield _held(image.convert("RGB"))


def _held(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(within(image.size, _SIDE), Image.Resampling.BILINEAR))


def _photo(run: _Run, record: Result) -> np.ndarray | None:
    settings = run.file.settings
    if image := thumbnails.source_photo(record, Decoder(settings["max_pixels"], settings["icc"], _SIDE)):
        return _held(image)
    return next(_pictures(run, paths.thumbnail_path(record.source_sha256)), None)


def _heatmap(run: _Run, name: str, record: Result, photo: np.ndarray | None) -> Heatmap:
    folder, card, raw, drawn = run.manifest.folder, run.file.card, None, None
    if folder.is_result(path := record.files.get("raw", "")):
        with suppress(OSError, ValueError, EOFError):
            raw = np.load(folder.root / path)
    sketch = np.frombuffer(base64.b64decode(record.sketch.levels), np.uint8).reshape(-1, record.sketch.width)
    is_coarse = raw is None and max(sketch.shape) == SKETCH_SIDE and not record.is_empty
    if kind_of(record.method) == "cam" and all(
        max(layer.grid or [0]) <= SKETCH_SIDE for layer in card.layers
    ):
        is_coarse = False  # the sketch has every cell
    if raw is None or photo is None:
        drawn = next(
            _pictures(run, record.files.get("overlay"), record.files.get("heatmap") if is_coarse else None),
            None,
        )
    if raw is None:
        raw = (sketch - np.float32(128 * is_signed(kind_of(record.method)))) * ("blank" not in record.flags)
    flags = [*record.flags, *["coarse"] * (is_coarse and drawn is None), *["no_photo"] * (photo is None)]
    width, height = within((record.image_size[0], record.image_size[1]), _SIDE)
    photo = np.full((height, width, 3), 200, np.uint8) if photo is None else photo
    if drawn is not None:
        photo = np.asarray(Image.fromarray(photo).resize(drawn.shape[1::-1], Image.Resampling.BILINEAR))
    look = run.file.settings["colormap"], run.file.settings["alpha"]
    return Heatmap.of(record, card, raw, photo, *look, flags=flags, run=name, drawn=drawn)
