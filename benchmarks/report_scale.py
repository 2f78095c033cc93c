"""Time the report on a made-up manifest: PYTHONPATH=tests python benchmarks/report_scale.py [IMAGES]"""

import hashlib
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from report_folders import HandMadeRun
from saliency_cli.store.manifest import Manifest

CLASSES, PHOTOS, ROUNDS = 1000, 500, 5
SAMPLE = Path(__file__).parents[1] / "sample_images" / "cat.jpg"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def records(run, count):
    rng, photos = np.random.default_rng(0), []
    with Image.open(SAMPLE) as sample:
        for number in range(PHOTOS):
            sample.rotate(number / 2).save(path := run.inputs / f"{number}.jpg")
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            photos.append((path, digest))
    for number in range(count):
        photo, digest = photos[number % PHOTOS]
        (source := run.inputs / f"link{number}.jpg").symlink_to(photo)  # the report lists each source once
        truth, confidence = number % CLASSES, rng.random()
        predicted = truth if rng.random() < 0.7 else int(rng.integers(CLASSES))
        for method in ("gradcam", "random"):
            yield run.record(
                *(f"n{truth:08}/val_{number:08}.JPEG", truth, predicted, confidence),
                *(rng.random((7, 7), np.float32), method),
                metrics={name: rng.random() for name in ("deletion", "insertion")},
                curves={name: rng.random(17).round(6).tolist() for name in ("deletion", "insertion")},
                source=str(source),
                source_sha256=digest,
            )


def browse(report):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        steps = {
            "open": lambda: page.goto(f"{report.as_uri()}#gallery"),
            "sort by a metric": lambda: page.select_option("[name=order]", "-deletion"),
            "filter by name": lambda: page.fill("[name=text]", "77"),
            "next page": lambda: page.locator(".card-pager").get_by_text("Next").first.click(),
        }
        seconds = {name: [] for name in steps}
        for _ in range(ROUNDS):
            page.goto("about:blank")
            for name, step in steps.items():
                page.evaluate("document.querySelectorAll('#cards .card').forEach(card => card.remove())")
                start = time.perf_counter()
                step()
                page.wait_for_function(
                    "[...Array(6).keys()].every(n => document.querySelectorAll('#cards canvas')[n]?.paint)"
                )
                seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name}: {np.median(times):.2f} s ({spread}) until the first row is drawn")


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        run = HandMadeRun(Path(folder), classes=[f"class {index}" for index in range(CLASSES)])
        with Manifest(run.folder) as manifest:
            manifest.append(record.line() for record in records(run, count))
        start = time.perf_counter()
        report = run.build()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"build: {time.perf_counter() - start:.1f} s, peak {peak:.0f} MiB")
        for page in (report, report.with_name("summary.html")):
            print(f"{page.name}: {page.stat().st_size / 1e6:.1f} MB")
        browse(report)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
