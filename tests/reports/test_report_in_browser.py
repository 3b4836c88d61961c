"""The HTML report in a real Chromium."""

import io
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from reports.report_runs import START, hostile, in_every_format, long_run, recorded, unpacked

from unstall import rules
from unstall.evidence.run import Evidence

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
FITS = "document.documentElement.scrollWidth <= innerWidth"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, which may fetch nothing and raise no complaint."""
    context, events, path = browser.new_context(offline=True), [], tmp_path / "shown.html"

    def opened(html, width=1000, scheme="light"):
        path.write_text(html)
        page = context.new_page()
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert set(events) == {path.as_uri()}


def luminance(colour):
    parts = (int(part) / 255 for part in re.findall(r"\d+", str(colour))[:3])
    return sum(weight * part**2.2 for weight, part in zip((0.2126, 0.7152, 0.0722), parts, strict=True))


def test_findings_come_first_and_lead_to_their_place_on_the_timeline(bench, show):
    path = unpacked(bench.folder, "input-bound/slow_storage")
    bench.unstall("report", path, "--format", "html", "-o", "report.html")

    page = show((bench.folder / "report.html").read_text())

    assert page.locator("h2").first.inner_text() == "Training is waiting for data"
    assert page.locator("h3").all_inner_texts() == ["Phases", "Time per step", "Memory"]
    training, mark, curve = (
        page.locator(selector).first.evaluate("e => (r => [r.left, r.right])(e.getBoundingClientRect())")
        for selector in ('.phases [data-part="training"]', ".mark", "path.line")
    )
    assert mark == pytest.approx(training, abs=3)
    assert curve == pytest.approx(training, abs=3)
    page.locator(".mark").first.click()
    assert "input-bound" in page.locator("article:target").inner_text()


def test_a_curve_stands_at_the_height_of_its_label(show):
    page = show(in_every_format(Evidence(START, long_run(0, 50)))["html"])

    label = page.locator(".plot > span", has_text="400 ms").bounding_box()["y"]
    floor = page.locator(".plot > span").first.bounding_box()["y"]
    curve = page.locator("path.line").first.evaluate("e => e.getBoundingClientRect().top")
    assert 400 * (floor - curve) / (floor - label) == pytest.approx(500, rel=0.02)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 1000), ("dark", 320)])
def test_it_can_be_read_in_light_in_dark_and_on_a_phone(tmp_path, show, scheme, width):
    page = show(in_every_format(recorded(tmp_path, "copy-on-write/path_list"))["html"], width, scheme)

    background = luminance(Image.open(io.BytesIO(page.screenshot())).getpixel((2, 2)))
    styles = page.locator("h1, h2, p, b, dt, dd, pre, span").evaluate_all(
        "all => all.map(getComputedStyle).map(style => [style.color, parseFloat(style.fontSize)])"
    )
    assert (background > 0.5) == (scheme == "light")
    for colour, size in styles:
        darker, lighter = sorted((luminance(colour), background))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5
        assert size >= 11
    assert page.evaluate(FITS)


def test_markup_from_the_job_is_shown_as_text(tmp_path, show):
    evidence = recorded(tmp_path, "fork-deadlock/held_lock")

    page = show(in_every_format(evidence, hostile(rules.report(evidence)))["html"], width=320)

    assert page.locator("script, img").count() == 0
    assert page.title().startswith("unstall: </pre></title><script>")
    assert "{{ 7*7 }} | \\x1b[2J\\x9b\\r\\u202e" in page.locator(".lines dd").first.inner_text()
    assert page.evaluate(FITS)
