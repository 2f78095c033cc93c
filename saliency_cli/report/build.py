"""From an output folder to report.html and results.csv, in one pass over the manifest."""

import base64
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from saliency_cli import __version__
from saliency_cli.analysis.totals import Totals, current, wilson
from saliency_cli.catalog import CONTROLS, METHODS
from saliency_cli.errors import warn
from saliency_cli.host import usable_cores
from saliency_cli.imaging.decode import Decoder
from saliency_cli.imaging.render import SIGNED_COLORMAP, SKETCH_SIDE, is_signed, palette
from saliency_cli.report import overview, thumbnails
from saliency_cli.report.assets import Assets
from saliency_cli.report.averages import MeanCurves, MeanMaps, kind_of
from saliency_cli.report.gallery import Gallery
from saliency_cli.report.spreadsheet import ResultsTable, printable
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Record, split
from saliency_cli.store.runfile import RunFile
from saliency_cli.targets import reading_order

_IMAGES_AT_ONCE = 64
_FAILURES_LISTED = 200


@dataclass
class _Contents:
    totals: Totals
    gallery: Gallery
    means: MeanMaps = field(default_factory=MeanMaps)
    curves: MeanCurves = field(default_factory=MeanCurves)
    failures: list[tuple[str, str]] = field(default_factory=list)
    without_photo: int = 0

    def add(self, records: list[Record], photo: str | None) -> None:
        self.totals.add(records)
        done, failed = split(records)
        if done:
            self.gallery.add(done, photo)
            self.without_photo += photo is None
        for record in done:
            self.means.add(record)
            self.curves.add(record)
        if failed and len(self.failures) < _FAILURES_LISTED:
            self.failures.append((failed[-1].image, failed[-1].error.message))


def build_report(folder: OutputFolder) -> list[Path]:
    """Write the page and the table of whatever the manifest holds. The caller holds the folder's lock."""
    run = RunFile.require(folder)
    assets = Assets(folder)
    found = _Contents(Totals(len(run.card.classes), run.card.task), Gallery(assets))
    with folder.writing(), tempfile.TemporaryFile("w+", encoding="ascii", dir=folder.root) as spool:
        results = ResultsTable(spool)
        for records, photo in _images(folder, run):
            found.add(records, photo)
            results.add(records)
        table = results.write(folder)
    warnings = [*run.warnings, *filter(None, [found.totals.near_chance])]
    if found.without_photo:
        warnings.append(
            f"Photos that have moved or changed since the run: {found.without_photo:,}. "
            "The report shows their saved overlays, or the maps alone."
        )
        warn(warnings[-1])
    folder.write(paths.REPORT, printable(_page(run, found, assets, warnings)).encode())
    assets.remove_unused()
    return [folder.root / paths.REPORT, table]


def _images(folder: OutputFolder, run: RunFile) -> Iterator[tuple[list[Record], str | None]]:
    """Each image's records and thumbnail, in the order of their keys."""
    decoder = Decoder(run.settings["max_pixels"], run.settings["icc"], keep_longer=thumbnails.SIDE)

    def photo(records: list[Record]) -> str | None:
        done, _ = split(records)
        return thumbnails.ensure_thumbnail(folder, done[0], decoder) if done else None

    with Manifest(folder, strict=True) as manifest, ThreadPoolExecutor(usable_cores()) as pool:
        waiting = map(current, manifest.distinct_images())
        while images := list(islice(waiting, _IMAGES_AT_ONCE)):
            # Threads pay only where there is something to decode.
            saved = all(
                folder.has(paths.thumbnail_path(records[-1].source_sha256 or "")) for records in images
            )
            yield from zip(images, (map if saved else pool.map)(photo, images), strict=True)


def _methods(run: RunFile, pairs: list[tuple[str, str]]) -> dict[str, dict[str, Any]]:
    """In the order asked for, with the controls last."""
    present = {method for method, _ in pairs}
    ordered = [name for name in dict.fromkeys([*run.settings["method"], *sorted(present)]) if name in present]
    fine_layer = any(max(layer.grid or [0]) > SKETCH_SIDE for layer in run.card.layers)
    return {
        name: {
            "title": METHODS[name].title if name in METHODS else name,
            "signed": is_signed(kind_of(name)),
            # Too fine for a sketch, so the detail view prefers the saved picture.
            "fine": kind_of(name).endswith("pixels") or (kind_of(name) == "cam" and fine_layer),
        }
        for name in sorted(ordered, key=lambda name: name in CONTROLS)
    }


def _page(run: RunFile, found: _Contents, assets: Assets, warnings: list[str]) -> str:
    totals, gallery, classes = found.totals, found.gallery, run.card.classes
    methods = _methods(run, gallery.pairs)
    data = {
        **gallery.index(),
        "classes": [printable(name) for name in classes],
        "methods": methods,
        "targets": sorted(dict.fromkeys(target for _, target in gallery.pairs), key=reading_order),
        "series": [
            {
                "method": method,
                "target": target,
                "means": assets.publish(found.means.of(method, target)),
                **gallery.columns_of(method, target),
            }
            for method, target in gallery.pairs
        ],
        "palettes": [
            base64.b64encode(palette(n)).decode() for n in (run.settings["colormap"], SIGNED_COLORMAP)
        ],
        "alpha": run.settings["alpha"],
        "folder": paths.REPORT_ASSETS,
    }
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters["thousands"] = "{:,}".format
    pages.filters["percent"] = "{:.1%}".format
    pages.globals["inline"] = lambda name: (files(__package__) / "page" / name).read_text("utf-8")
    return pages.get_template("report.html").render(
        version=__version__,
        card=run.card,
        settings=overview.settings_table(run),
        classes=classes,
        methods=methods,
        totals=totals,
        interval=wilson(totals.correct, totals.labelled) if totals.labelled else None,
        warnings=list(dict.fromkeys(warnings)),
        flags=totals.unexpected_flags.most_common(),
        meanings=overview.FLAG_MEANINGS,
        failures=found.failures,
        pairs=overview.confused_pairs(totals),
        matrix=overview.confusion_matrix(totals),
        rankings=overview.rankings(totals, found.curves),
        data=data,
    )
