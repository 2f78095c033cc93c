"""report.html in headless Chromium, opened from disk."""

import io
import os
import shutil

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

from report_folders import HandMadeRun, spot

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a report, and fails the test on a script error or a request that leaves the disk."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    run = HandMadeRun(tmp_path_factory.mktemp("report"), warnings=["2 rows match no image."])
    images = {"a": (0, 0, 0.9), "b": (0, 1, 0.6), "c": (1, 2, 0.99), "d": (1, 1, 0.7), "e": (None, 2, 0.5)}
    borders = {"a": {"border": 0.3}, "c": {"border": 0.1}, "d": {"border": 0.8}}
    records = [run.failure("broken.jpg")]
    for key, facts in images.items():
        records += [
            run.record(key, *facts, metrics=borders.get(key, {})),
            run.record(key, *facts, method="random", flags=["class_insensitive"] * (key == "d")),
        ]
        for target in ("truth", "contrast") if facts[0] is not None else ():
            flags = ["blank", "no_contrast"] * (target == "contrast" and facts[0] == facts[1])
            scores = {"metrics": {"deletion": 0.5}, "curves": {"deletion": [1, 0.25, 0]}}
            records.append(run.record(key, *facts, target=target, flags=flags, **scores))
    return run.build(records)


def expect_cards(page, names):
    expect(page.locator("#cards .name")).to_have_text(list(names))


def colours(canvas, *places):
    """What is on the screen at these fractions of a canvas, once it has been drawn."""
    canvas.scroll_into_view_if_needed()
    canvas.page.wait_for_function("canvas => canvas.paint", arg=canvas.element_handle())
    canvas.evaluate("canvas => canvas.style.objectFit = 'fill'")
    shot = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")
    return np.array([shot.getpixel((x * shot.width, y * shot.height)) for x, y in places])


def test_the_top_of_the_page_sums_up_the_run(visit, report):
    page = visit(report)
    expect(page.locator(".stats b")).to_have_text(["6", "50.0%", "2", "1"])
    expect(page.locator("#matrix button")).to_have_text(list("110011"))
    expect(page.locator(".warning:visible")).to_have_text(["2 rows match no image."])
    expect(page.locator("#failures")).to_contain_text("broken.jpg")
    expect(page.locator(".note")).to_contain_text(["1 map flagged class_insensitive"])
    expect(page.locator(".note")).to_have_count(1)
    expect(page.locator("#mean-maps .card")).to_contain_text(["bees2 maps", "wasps2 maps", "ants1 map"])
    expect(page.locator(".ranking:visible b")).to_have_text(["0.400"])
    page.select_option("#target", "truth")
    points = page.locator(".ranking:visible polyline").get_attribute("points")
    assert points.split() == ["0.0,0.0", "200.0,112.5", "400.0,150.0"]


def test_filters_and_sorting(visit, report):
    page = visit(report)
    expect_cards(page, "cbdae")
    for order, names in {
        "-confidence": "cadbe",
        "-border": "dacbe",
        "+border": "cadbe",
        "name": "abcde",
    }.items():
        page.select_option("[name=order]", order)
        expect_cards(page, names)
    for name, value, names in (("outcome", "wrong", "bc"), ("truth", "0", "b"), ("predicted", "2", "")):
        page.select_option(f"[name={name}]", value)
        expect_cards(page, names)
    page.click("#clear")
    page.fill("[name=text]", "E")
    expect_cards(page, "e")
    page.click("#matrix [data-truth='1'][data-predicted='2']")
    expect_cards(page, "c")
    page.click("#mean-maps .card")
    expect_cards(page, "bd")
    page.click("[data-flag]")
    expect_cards(page, "d")
    expect(page.locator("#method")).to_have_value("random")


def test_the_detail_view_and_its_keys(visit, report):
    page = visit(report)
    page.click("#cards .card")
    titles = ["Predicted: wasps", "True: bees", "Contrast: wasps rather than bees"]
    expect(page.locator(".target h3")).to_have_text(titles)
    expect(page.locator("figcaption b")).to_have_text(["Grad-CAM", "Random", "Grad-CAM", "Grad-CAM"])
    expect(page.locator(".rank")).to_have_text(["wasps99.0%", "ants0.5%", "bees (true)0.5%"])
    for key, name in (("ArrowLeft", "c"), ("ArrowRight", "b"), ("ArrowRight", "d")):
        page.keyboard.press(key)
        expect(page.locator("#detail-name")).to_have_text(name)
    expect(page.locator(".target h3")).to_have_text(["Predicted: bees", "True: bees"])
    page.keyboard.press("Escape")
    expect(page.locator("#detail")).to_be_hidden()


def test_a_map_lies_in_its_box_after_the_folder_has_moved(visit, tmp_path):
    run = HandMadeRun(tmp_path, colormap="viridis")
    run.build([run.record("a", raw=spot(0, 3, side=4))])
    shutil.rmtree(run.inputs)
    page = visit(run.out.rename(tmp_path / "moved #1 100%") / "report.html")
    canvas, places = page.locator("#cards canvas"), [(0.8, 0.05), (0.3, 0.8), (0.92, 0.05)]
    low, high = colormaps["viridis"]([0.0, 1.0], bytes=True)[:, :3].astype(int)
    for opacity in (0.5, 1):
        expected = [100 + opacity * (high - 100), 100 + opacity * (low - 100), [35] * 3]
        np.testing.assert_allclose(colours(canvas, *places), expected, atol=4)
        page.locator("nav .opacity").fill("1")


def test_names_stay_text_and_reach_their_files(visit, tmp_path):
    markup = ["<img src=x onerror=document.title='run'>", "</script><!--<script>{{7*7}}"]
    names = [*markup, "#?%41 &amp;.jpg", os.fsdecode(b"caf\xe9.jpg")]
    run, records = HandMadeRun(tmp_path, classes=markup, warnings=markup), []
    for name in names:
        path = f"saliency/overlay/{name}.png"
        (run.out / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (120, 80), "lime").save(run.out / path)
        records.append(run.record(name, 0, 1, method="saliency", files={"overlay": path}))
    page = visit(run.build([*records, run.failure(markup[0] + "!", markup[1])]))
    shown = [name.replace("\udce9", "\\xe9") for name in sorted(names)]
    expect_cards(page, shown)
    expect(page.locator("#pairs button")).to_have_text(" → ".join(markup))
    page.click("#cards .card")
    for name in shown:
        expect(page.locator("#detail-name")).to_have_text(name)
        assert colours(page.locator("figure canvas"), (0.5, 0.5)).tolist() == [[0, 255, 0]]
        page.keyboard.press("ArrowRight")
    assert page.locator("img").count() == 0 and page.title() == "tiny: saliency report"


def test_a_large_run_loads_only_what_is_shown(visit, tmp_path):
    run = HandMadeRun(tmp_path)
    page = visit(run.build(run.record(f"{n:04}", metrics={"drop": n / 2000}) for n in range(2000)))
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.reload()
    page.get_by_role("button", name="Last").first.click()
    expect_cards(page, map(str, range(1968, 2000)))
    page.click("#cards .card")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("figcaption")).to_contain_text("drop 0.984")
    expect(page.locator("#cards .name").last).to_have_text("1967")
    assert sum(url.endswith(".js") for url in loaded) <= 7  # of 65


def test_missing_photos_and_files_are_explained(visit, tmp_path):
    run = HandMadeRun(tmp_path)
    record = run.record("a")
    shutil.rmtree(run.inputs)
    page = visit(run.build([record]))
    page.click("#cards .card")
    expect(page.locator("#detail")).to_contain_text("moved or changed")
    shutil.rmtree(run.out / "report_files")
    page.reload()
    expect(page.locator("#lost")).to_be_visible()
