"""Runs each contender as a process of its own, and measures it from outside."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

HERE = Path(__file__).resolve().parent
OURS = "saliency"
TRIVIAL = f"py:{HERE / 'networks.py'}:trivial"
_COMPARED_PHOTOS = 8
_PREPROCESSING = "--resize 256 --input-size 224 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"


@dataclass(frozen=True)
class Trial:
    tool: str
    photos: int
    method: str = "gradcam"
    model: str = "resnet18"
    flags: str = ""
    longest_side: int = 0  # shrink the photos to this first

    @property
    def start_up(self) -> "Trial":
        """The same program with next to nothing to do."""
        return replace(self, photos=1, method="gradcam")

    def __str__(self) -> str:
        return f"{self.tool} {self.flags}".strip()


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def execute(*arguments: object) -> Usage:
    """Run Python. This process never imports torch: a child's peak memory starts from its parent's."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"Failed: {' '.join(command)}\n{log.read().decode(errors='replace')[-2000:]}")
    return Usage(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


@dataclass
class Bench:
    sources: list[Path]
    scratch: Path
    weights: str
    repeats: int
    _usages: dict[Trial, list[Usage]] = field(default_factory=dict)
    _outputs: dict[Trial, Path] = field(default_factory=dict)

    def measure(self, *trials: Trial) -> None:
        """Contenders take turns, so that a slow spell of the machine falls on all of them."""
        for repeat in range(self.repeats):
            for trial in (*(trial.start_up for trial in trials), *trials):
                if len(self._usages.get(trial, ())) <= repeat:
                    self.run(trial)

    def run(self, trial: Trial) -> None:
        shutil.rmtree(self._output(trial), ignore_errors=True)
        usage = execute(*self.command(trial))
        self._usages.setdefault(trial, []).append(usage)
        print(f"{usage.seconds:6.1f} s  {trial}, {trial.method}, {trial.photos} photos", file=sys.stderr)

    def usage(self, trial: Trial) -> Usage:
        """The fastest run, since other load on the machine only ever adds time, and the highest peak."""
        seconds, megabytes = zip(*self._usages[trial], strict=True)
        return Usage(min(seconds), max(megabytes))

    def per_photo(self, trial: Trial) -> float:
        """Milliseconds net of start-up, or NaN when the photos are too few to tell."""
        net = self.usage(trial).seconds - self.usage(trial.start_up).seconds
        photos = trial.photos - (trial.method == trial.start_up.method)
        return 1000 * net / photos if net > 0 else float("nan")

    def difference(self, ours: Trial, other: Trial) -> float:
        """The largest gap between two trials' maps of the first few photos, each scaled from 0 to 1."""
        folders = [self._raw_maps(trial) for trial in (ours, other)]
        gaps = []
        for name in set(os.listdir(folders[0])) & set(os.listdir(folders[1])):
            with Image.open(self._photos(other) / name.removesuffix(".npy")) as photo:
                if photo.getexif().get(ExifTags.Base.Orientation, 1) > 1:  # the peers see it on its side
                    continue
            mine, theirs = (np.load(folder / name) for folder in folders)
            # pytorch-grad-cam hands out only the enlarged map.
            mine = np.asarray(Image.fromarray(mine).resize(theirs.shape[::-1], Image.Resampling.BILINEAR))
            mine, theirs = ((values - values.min()) / (np.ptp(values) or 1) for values in (mine, theirs))
            gaps.append(np.abs(mine - theirs).max())
        return float(max(gaps, default=0))

    def _raw_maps(self, trial: Trial) -> Path:
        if trial.tool == OURS:  # again, reading the photos as the peers do
            flags = f"{trial.flags} --save raw --no-icc --max-size 0"
            trial = replace(trial, photos=min(trial.photos, _COMPARED_PHOTOS), flags=flags)
        if trial not in self._usages:
            self.run(trial)
        return self._output(trial) / trial.method / "raw"

    def command(self, trial: Trial) -> list[object]:
        weights, photos, output = self._weights(trial.model), self._photos(trial), self._output(trial)
        if trial.tool != OURS:
            return [HERE / "peers.py", trial.tool, trial.method, trial.model, weights, photos, output]
        flags = f"-q -m {trial.method} {_PREPROCESSING} {trial.flags}".split()
        model = ["--model", trial.model, "--weights", weights]
        return ["-m", "saliency_cli", "run", photos, "-o", output, *model, *flags]

    def _output(self, trial: Trial) -> Path:
        return self._outputs.setdefault(trial, self.scratch / f"output{len(self._outputs)}")

    def _weights(self, model: str) -> object:
        if model == TRIVIAL:
            return "random"
        file = self.scratch / f"{model}.pt"
        if not file.exists():
            execute(HERE / "networks.py", model, self.weights, file)
        return file

    def _photos(self, trial: Trial) -> Path:
        """A folder of that many photos, going round the sources again if they are fewer."""
        folder = self.scratch / f"photos{trial.photos}-{trial.longest_side}"
        if not folder.exists():
            folder.mkdir()
            for number, source in zip(range(trial.photos), itertools.cycle(self.sources)):
                _copy(source, folder / f"{number:07}{source.suffix}", trial.longest_side)
        return folder


def _copy(source: Path, target: Path, longest_side: int) -> None:
    if not longest_side:
        shutil.copyfile(source, target)
        return
    with Image.open(source) as photo:
        photo.thumbnail((longest_side, longest_side))
        photo.save(target, photo.format)
