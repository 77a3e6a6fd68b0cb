"""Figures and numbers as files."""

import csv
import sys
from xml.etree import ElementTree

import pytest
from reports.pages import AWKWARD_NAMES, Page, made_up_run

import fedkeel


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_numbers_are_those_of_the_run(copy):
    page, files = Page(fedkeel.report(copy, export="csv")), copy / "report-files"
    assert {path.stem for path in files.iterdir()} == {*page.figures, "metrics", "clients"}
    for row, line in zip(rows_of(files / "metrics.csv"), fedkeel.load(copy).history, strict=True):
        numbers = {key: value for key, value in line.items() if not isinstance(value, str)}
        assert {key: float(row[key]) for key in numbers} == pytest.approx(numbers, 1e-8)
    assert [(row["client"], row["rows"]) for row in rows_of(files / "clients.csv")] == list(
        zip(["ash", "elm", "fir", "oak"], ["32", "20", "24", "12"], strict=True)
    )
    cells = {(row["client"], row["other client"]): row["cosine"] for row in rows_of(files / "cosines_late.csv")}
    assert float(cells["ash", "oak"]) == pytest.approx(page.grid("cosines_late")["ash", "oak"], abs=1e-3)


def test_the_numbers_are_not_thinned_and_counts_stay_whole(tmp_path):
    lines = [{"residual": 1 / number, "bytes_up": 123_456_789_012} for number in range(1, 1001)]
    fedkeel.report(made_up_run(tmp_path / "run", [*lines, {"residual": None}]), export=["csv"])
    curve, metrics = (rows_of(tmp_path / f"run/report-files/{name}.csv") for name in ("residual", "metrics"))
    assert [float(row["residual"]) for row in curve] == pytest.approx([line["residual"] for line in lines])
    assert (metrics[0]["bytes_up"], metrics[-1]["residual"]) == ("123456789012", "")


def test_no_cell_is_a_formula(awkward, tmp_path):
    fedkeel.report(awkward, out=tmp_path / "page.html", export="csv")
    cells = set()
    for path in (tmp_path / "page-files").iterdir():
        cells |= {cell for row in rows_of(path) for pair in row.items() for cell in pair}
    assert {"'=1+1", *AWKWARD_NAMES} - cells == {"=1+1"}


@pytest.mark.slow
def test_figures_show_names_as_they_are(awkward, tmp_path):
    page, files = Page(fedkeel.report(awkward, out=tmp_path / "page.html", export="svg")), tmp_path / "page-files"
    for name, figure in page.figures.items():
        texts = {text.text for text in ElementTree.parse(files / f"{name}.svg").iterfind(".//{*}text")}
        assert {figure["layout"][axis]["title"]["text"] for axis in ("xaxis", "yaxis")} <= texts
        assert name != "label_mix" or set(AWKWARD_NAMES) <= texts


@pytest.mark.slow
def test_a_pdf_embeds_its_font_and_says_when_that_lacks_a_letter(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="lack letters"):
        fedkeel.report(made_up_run(tmp_path / "run", [{"温度": 1.0}]), export="pdf")
    figure = (tmp_path / "run/report-files/metric_1.pdf").read_bytes()
    assert figure.startswith(b"%PDF")
    assert b"/FontFile2" in figure


def test_figures_without_matplotlib_say_what_to_install(copy, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(
        fedkeel.Error, match=r"^To export pdf, install an extra: pip install 'PATH/TO/fedkeel\[figures\]'$"
    ):
        fedkeel.report(copy, export="csv,pdf")
    assert not list(copy.glob("report*"))
