"""Output folders written by hand, so that the report is tested against known records and without a model."""

import hashlib
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.imaging.render import sketch
from saliency_cli.report.averages import kind_of
from saliency_cli.report.build import build_report
from saliency_cli.settings import Settings
from saliency_cli.store.card import ModelCard, Weights
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Manifest
from saliency_cli.store.record import Failure, Result
from saliency_cli.store.runfile import RunFile


def spot(row, column, side=7):
    raw = np.zeros((side, side), np.float32)
    raw[row, column] = 1
    return raw


class HandMadeRun:
    """Its photos are plain 120x80 pictures, of which the model saw the middle 80x80."""

    def __init__(self, root: Path, classes=("ants", "bees", "wasps"), warnings=(), **settings):
        self.classes, self.inputs, self.out = list(classes), root / "photos", root / "out"
        self.folder = OutputFolder(self.out)
        self.inputs.mkdir(parents=True)
        card = ModelCard(
            name="tiny",
            weights=Weights(source="best.pt", fallback=False, digest="", file_sha256=None),
            preprocessing=Preprocessing((80, 80), (80,), (0,) * 3, (1,) * 3),
            preprocessing_text="centre crop 80x80",
            head="softmax",
            outputs=len(classes),
            classes=self.classes,
            layers=[{"name": "features", "grid": [7, 7], "channels": 8}],
            fingerprint=[],
            notes=[],
            libraries={},
        )
        with self.folder.locked():
            RunFile(Settings(**settings).as_json(), card, {}, list(warnings)).write(self.folder)

    def photo(self, key, colour=(100, 100, 100)):
        file = io.BytesIO()
        Image.new("RGB", (120, 80), colour).save(file, "PNG")
        path = self.inputs / hashlib.sha256(os.fsencode(key)).hexdigest()
        path.write_bytes(file.getvalue())
        return {"source": str(path), "source_sha256": hashlib.sha256(file.getvalue()).hexdigest()}

    def _class(self, index, probability):
        return {"class_index": index, "label": self.classes[index], "probability": probability}

    def record(self, key, truth=None, predicted=0, confidence=0.9, raw=None, method="gradcam", **fields):
        rest = (1 - confidence) / (len(self.classes) - 1)
        others = [[index, rest] for index in range(min(len(self.classes), 5)) if index != predicted]
        explained = truth if fields.get("target") == "truth" else predicted
        usual = {
            "schema": 1,
            "image": key,
            **({} if "source" in fields else self.photo(key)),
            "method": method,
            "target": "top1",
            "status": "ok",
            "error": None,
            **self._class(explained, confidence if explained == predicted else rest),
            "prediction": self._class(predicted, confidence),
            "truth": None
            if truth is None
            else self._class(truth, confidence if truth == predicted else rest),
            "top": [[predicted, confidence], *others[:4]],
            "against": truth if fields.get("target") == "contrast" else None,
            "image_size": [120, 80],
            "box": [20, 0, 100, 80],
            "sketch": sketch(spot(3, 3) if raw is None else raw, kind_of(method)),
            "files": {},
            "flags": [],
            "metrics": {},
            "curves": {},
        }
        return Result(**usual | fields)

    def failure(self, key, message="The file is empty."):
        error = {"code": "empty", "message": message}
        return Failure(
            image=key, source=str(self.inputs / "gone"), method="gradcam", target="top1", error=error
        )

    def build(self, records=()):
        with self.folder.locked():
            with Manifest(self.folder) as manifest:
                manifest.append(record.line() for record in records)
            return build_report(self.folder)[0]
