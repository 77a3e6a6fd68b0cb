"""The page in headless Chromium, with no network."""

import re
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from reports.pages import AWKWARD_NAMES, Page, made_up_run, write_part

import fedkeel
from fedkeel.diagnosis.findings import Diagnosis, Finding, save

pytestmark = pytest.mark.slow

TOWNS = ["Aachen", "Bonn", "Cologne", "Dresden", "Essen", "Freiburg", "Giessen", "Halle", "Jena", "Kiel"]
HOSPITALS = [f"University Hospital of {town}, Department of <Cardiology> & Angiology" for town in TOWNS]
LOSSES = [3 * 0.9**round for round in range(1, 201)]

_DRAWN = "plots => plots.filter(plot => plot.querySelector('.trace, .hm image')).map(plot => plot.id)"
_FITTED = "() => [...document.querySelectorAll('.plot')].every(plot => plot.layout.width === plot.clientWidth)"
_OVERPRINTED = """plots => plots.flatMap(plot => ['.xtick text, .xtitle', '.ytick text, .ytitle'].flatMap(side => {
    const labels = [...plot.querySelectorAll(side)].map(label => [label.textContent, label.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    return labels.filter(([text, box], i) => labels.slice(0, i).some(other => other[0] === text || meet(box, other[1])))
        .map(([text]) => `${plot.id}: ${text}`);
}))"""


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A page with a curve over nine decades, bars and a matrix of long names, and a remedy."""
    run = made_up_run(tmp_path_factory.mktemp("known") / "run", [{"test_loss": loss} for loss in LOSSES])
    clients = {"client": HOSPITALS, "rows": [9] * 10, "test_accuracy": np.arange(1, 11) / 10}
    parquet.write_table(pa.table(clients), run / "clients.parquet")
    links = {"client": np.repeat(HOSPITALS, 10), "peer": HOSPITALS * 10, "agreement": [np.nan] * 100}
    write_part(run / "records/links", round=[1] * 100, weight=np.arange(100) / 100, **links)
    save(Diagnosis([Finding("local_lr_too_high", [], "", {"local.lr": 0.01})], 200), run)
    return fedkeel.report(run)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright to drive a browser")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page once every chart is drawn. A message in the console, or any request, fails the test."""
    tabs, troubles = [], []

    def opened(path, width=1280, **device):
        tabs.append(tab := browser.new_page(offline=True, viewport={"width": width, "height": 800}, **device))
        tab.on("console", lambda message: troubles.append(message.text))
        tab.on("pageerror", lambda error: troubles.append(error))
        tab.expose_function("hit", lambda: troubles.append("a name was run as code"))
        address = path.as_uri()
        local = address, "data:", "blob:"
        tab.on("request", lambda request: request.url.startswith(local) or troubles.append(request.url))
        tab.goto(address, timeout=120_000)
        tab.wait_for_selector("body.drawn", timeout=120_000)
        assert sorted(tab.eval_on_selector_all(".plot", _DRAWN)) == sorted(f"chart-{n}" for n in Page(path).figures)
        assert overprinted(tab) == []
        return tab

    yield opened
    for tab in tabs:
        tab.close()
    assert troubles == []


def overprinted(tab):
    """Labels of an axis that repeat, or that lie on one another."""
    return tab.eval_on_selector_all(".plot", _OVERPRINTED)


def ticks(tab, chart, side):
    return tab.locator(f"#chart-{chart} .{side}tick").all_text_contents()


def zoom(tab, chart, side, low, high):
    change = {f"{side}axis.range[0]": low, f"{side}axis.range[1]": high}
    tab.evaluate("async ([id, change]) => { await Plotly.relayout(id, change) }", [f"chart-{chart}", change])
    assert overprinted(tab) == []
    return ticks(tab, chart, side)


def table(tab, chart):
    rows = tab.locator(f"figure:has(#chart-{chart})").get_by_role("row")
    rows.first.wait_for()
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def test_names_stay_text_in_ticks_legends_and_tooltips(visit, awkward):
    tab = visit(awkward / "report.html")
    assert tab.inner_text("h1") == awkward.name
    assert set(tab.locator("#chart-label_mix .legendtext").all_text_contents()) == set(AWKWARD_NAMES)
    ticks = tab.locator("#chart-cosines_early .ytick").all_text_contents()
    assert {name for name in AWKWARD_NAMES if len(name) <= 18} <= set(ticks)
    tips = set()
    for bar in range(len(AWKWARD_NAMES)):
        tab.evaluate("n => Plotly.Fx.hover('chart-mean_cosine_by_client', [{curveNumber: 0, pointNumber: n}])", bar)
        tab.wait_for_timeout(80)
        tips.add(tab.text_content("#chart-mean_cosine_by_client .hovertext").rpartition(": ")[0])
    assert tips == set(AWKWARD_NAMES)
    tab.locator("figure:has(#chart-label_mix) summary").click()
    header, *rows = table(tab, "label_mix")
    assert set(header[1:]) == {row[0] for row in rows} == set(AWKWARD_NAMES)
    assert tab.locator("main a[href], main img, main b, main i, header i").count() == 0


def test_several_runs_and_the_controls(visit, finished, awkward, tmp_path):
    tab = visit(fedkeel.report(finished, awkward, out=tmp_path / "both.html"))
    tab.locator("figure:has(#chart-score) input").check()
    assert tab.evaluate("document.getElementById('chart-score').layout.yaxis.type") == "log"
    tab.hover("#chart-score")
    assert tab.locator("#chart-score .modebar-btn").count() == 2
    with tab.expect_download() as download:
        tab.locator("#chart-score .modebar-btn").first.click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.wait_for_function(_FITTED)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_print_has_every_round_and_the_details_and_leaves_the_page_as_it_was(visit, known, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext, from Poppler, to read a PDF")
    tab = visit(known)
    tab.pdf(path=tmp_path / "page.pdf", format="A4")
    text = subprocess.run(["pdftotext", "-layout", tmp_path / "page.pdf", "-"], capture_output=True, check=True).stdout
    # What is clipped is left out of a PDF's text.
    assert re.search(rb"160 +180 +200\s+round", text)
    assert re.search(rb"Settings\s+rounds +200", text)
    assert text.count(b"Freiburg") == 3 and b"Copy" not in text
    tab.wait_for_function(_FITTED)
    assert tab.locator("details[open]").count() == 1


def test_on_a_phone_names_are_legible_and_a_swipe_scrolls(visit, known):
    tab = visit(known, 390, has_touch=True, is_mobile=True)
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    towns = [f"{town}…" for town in TOWNS]
    assert ticks(tab, "test_accuracy_by_client", "y") == ticks(tab, "trust", "x") == ticks(tab, "trust", "y") == towns
    assert tab.locator("#chart-trust .hm image").bounding_box()["width"] > 200
    tab.locator("#chart-test_accuracy_by_client .nsewdrag").tap(position={"x": 5, "y": 5})
    assert re.search(r"Aachen.*: 0\.1$", tab.text_content("#chart-test_accuracy_by_client .hovertext"))

    (plot := tab.locator("#chart-loss .nsewdrag")).scroll_into_view_if_needed()
    box, rounds, top = plot.bounding_box(), ticks(tab, "loss", "x"), tab.evaluate("scrollY")
    finger = tab.context.new_cdp_session(tab)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
        point = {"x": box["x"] + 40 + 8 * step, "y": box["y"] + 150 - 25 * step}
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.wait_for_function("top => scrollY > top + 50", arg=top)
    assert ticks(tab, "loss", "x") == rounds


def test_the_keyboard_alone_copies_the_remedy_and_reads_every_value(visit, known):
    tab = visit(known, permissions=["clipboard-read"])
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert tab.evaluate("navigator.clipboard.readText()") == "fedkeel run ./run --set local.lr=0.01"
    while not tab.evaluate("document.activeElement.closest('#details') !== null"):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.matches('.values summary')"):
            tab.keyboard.press("Enter")
    # A table is made on the toggle event, which comes after the key press has returned.
    tab.get_by_role("figure").get_by_role("table").nth(tab.locator(".plot").count() - 1).wait_for()
    assert tab.get_by_role("figure").get_by_role("table").count() == tab.locator(".plot").count()
    header, *rows = table(tab, "loss")
    assert header == ["round", "test"]
    np.testing.assert_allclose(np.array(rows, float), list(enumerate(LOSSES, 1)), 1e-5)
    assert table(tab, "test_accuracy_by_client")[1:3] == [[HOSPITALS[0], "0.1"], [HOSPITALS[1], "0.2"]]
    header, *rows = table(tab, "trust")
    assert (header[4], rows[2][0], rows[2][4]) == (HOSPITALS[3], HOSPITALS[2], "0.23")


def test_ticks_suit_the_zoom_and_positions_never_stand_for_names(visit, tmp_path):
    run = made_up_run(tmp_path / "run", [{"test_loss": loss} for loss in LOSSES])
    clients = {"client": [str(i) for i in range(60)], "rows": [9] * 60, "test_accuracy": np.arange(60, 0, -1) / 60}
    parquet.write_table(pa.table(clients), run / "clients.parquet")
    tab = visit(fedkeel.report(run), 960)
    assert zoom(tab, "loss", "x", 99.6, 102.3) == ["100", "101", "102"]
    for low, high in [(-300, 300), (-8, 0), (-3, 0), (-1, 0.2), (0.31, 0.69), (-7.2, -7.1), (0.3, 0.3000001)]:
        assert len(zoom(tab, "loss", "y", low, high)) > 1
    assert zoom(tab, "loss", "y", -1.05, 0.05) == ["0.1", "0.2", "0.5", "1"]
    tab.locator("figure:has(#chart-loss) input").uncheck()
    assert len(zoom(tab, "loss", "y", 2, 2.000001)) > 1

    chart = "test_accuracy_by_client"
    tab.set_viewport_size({"width": 600, "height": 800})
    tab.get_by_text("client (60, too many to name)").wait_for()
    assert ticks(tab, chart, "x") == []
    assert zoom(tab, chart, "x", 0.5, 3.5) == ["59", "58", "57"]
    tab.locator(f"#chart-{chart} .nsewdrag").dblclick(force=True)
    tab.get_by_text("client (60, too many to name)").wait_for()


def test_names_that_barely_fit_settle_at_every_width(visit, tmp_path):
    run, ids = made_up_run(tmp_path / "run", [{}]), [f"{number:x}" * 15 for number in range(16, 52)]
    links = {"client": np.repeat(ids, 36), "peer": ids * 36, "agreement": [np.nan] * 36**2}
    write_part(run / "records/links", round=[1] * 36**2, weight=np.ones(36**2), **links)
    tab = visit(fedkeel.report(run))
    for width in (320, 640, 700, 760, 900):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.wait_for_function(_FITTED)
        assert overprinted(tab) == [] and len(ticks(tab, "trust", "y")) == 36
    assert len(ticks(tab, "trust", "x")) == 36
