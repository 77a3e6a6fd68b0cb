"""The page in headless Chromium, with no network."""

import shutil

import pytest
from reports.pages import AWKWARD_NAMES, Page

import fedkeel

pytestmark = pytest.mark.slow

_DRAWN = "plots => plots.filter(plot => plot.querySelector('.trace, .hm image')).map(plot => plot.id)"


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
    tab, troubles = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    tab.on("console", lambda message: troubles.append(message.text))
    tab.on("pageerror", troubles.append)
    tab.expose_function("hit", lambda: troubles.append("a name was run as code"))

    def opened(path):
        address = path.as_uri()
        local = address, "data:", "blob:"
        tab.on("request", lambda request: request.url.startswith(local) or troubles.append(request.url))
        tab.goto(address, timeout=120_000)
        tab.wait_for_selector("body.drawn", timeout=120_000)
        assert sorted(tab.eval_on_selector_all(".plot", _DRAWN)) == sorted(f"chart-{n}" for n in Page(path).figures)
        return tab

    yield opened
    tab.close()
    assert troubles == []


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
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
