"""A table as people really save it gives the clean file's rows, or a message that names the place."""

import csv
import datetime
import unicodedata

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from data.samples import HEADER, as_text, load, patients, table, tensors, write
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import fedkeel
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables import features, sheet
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.parsing import parse
from fedkeel.data.tables.readers import read_sheet

ROWS = patients()
CLEAN = as_text(ROWS)


def by_type(kind, spell):
    return lambda value: spell(value) if type(value) is kind else str(value)


def dated(pattern):
    return as_text(ROWS, cell=by_type(datetime.date, lambda day: day.strftime(pattern)))


def european(thousands):
    return as_text(
        ROWS, separator=";", cell=by_type(float, lambda x: f"{x:_.2f}".replace(".", ",").replace("_", thousands))
    )


def changed(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][HEADER.index(column)] = value
    return as_text(rows)


VARIANTS = {
    "tabs": as_text(ROWS, separator="\t"),
    "bars": as_text(ROWS, separator="|"),
    "decimal commas": european(""),
    "points between thousands": european("."),
    "spaces between thousands": european("\u00a0"),
    "commas between thousands": as_text(ROWS, cell=by_type(float, lambda x: f'"{x:,.2f}"')),
    "exponents": as_text(ROWS, cell=by_type(float, lambda x: f"{x:.8e}")),
    "whole numbers with a point": as_text(ROWS, cell=by_type(int, lambda x: f"{x}.0")),
    "padded and quoted": as_text(ROWS, separator=", ", cell=lambda value: f'"{value} "'),
    "windows line ends": as_text(ROWS, end="\r\n"),
    "old mac line ends": as_text(ROWS, end="\r"),
    "a title": "Patients of 2021\n\nExported,today\n" + CLEAN,
    "a title in a saved sheet": "Patients,,,,,,\n,,,,,,\n" + CLEAN + ",,,,,,\n",
    "group names above the header": "body,,money,place,,,\n" + CLEAN,
    "a line that names the separator": "sep=;\n" + as_text(ROWS, separator=";"),
    "empty rows": as_text(ROWS, end="\n  \n"),
    "a separator after each row": as_text(ROWS, end=",\n"),
    "a separator after the header alone": CLEAN.replace("sick\n", "sick,\n"),
    "question marks": as_text(ROWS, gap="?"),
    "NA": as_text(ROWS, gap="NA"),
    "names in capitals and padded": as_text(ROWS, [f" {name.upper()} " for name in HEADER]),
    "columns reversed": as_text([row[::-1] for row in ROWS], HEADER[::-1]),
    "row numbers from pandas": as_text([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "labels in another case": CLEAN.replace(",yes", ",YES", 5).replace(",no", ",No.", 3).replace("Zürich", "ZÜRICH", 4),
    "accents as macOS stores them": CLEAN.replace("Genève", unicodedata.normalize("NFD", "Genève"), 3),
    "yes and no": as_text(ROWS, cell=by_type(bool, lambda x: "Yes" if x else "no")),
    "ones and zeros": as_text(ROWS, cell=by_type(bool, lambda x: str(int(x)))),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "dots": dated("%d.%m.%Y"),
    "month names": dated("%d %b %Y"),
    "midnight in another zone": dated("%Y-%m-%dT02:00:00+02:00"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tensors(load(table(write(tmp_path_factory.mktemp("clean") / "a.csv", CLEAN))))


def assert_same(path, clean, **keys):
    loaded = load(table(path, **keys))
    x, y = tensors(loaded)
    np.testing.assert_allclose(x, clean[0], atol=1e-6)
    np.testing.assert_array_equal(y, clean[1])
    assert loaded.federation.preprocessing.labels == ["no", "yes"]
    assert not loaded.remarks.warnings


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_rows(name, clean, tmp_path):
    assert_same(write(tmp_path / "a.csv", VARIANTS[name]), clean)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_an_encoding_gives_the_same_letters(encoding, clean, tmp_path):
    path = write(tmp_path / "a.CSV", CLEAN, encoding)
    assert_same(path, clean)
    (town,) = (f for f in load(table(path)).federation.preprocessing.features if f.name == "town")
    assert set(town.levels) == {"zürich", "genève", "new york"}


def test_another_code_page_is_noted_and_can_be_named(tmp_path):
    path = write(tmp_path / "a.csv", "x,sick\n" + "1,да\n2,нет\n" * 5, "cp1251")
    assert "data.encoding" in load(table(path)).remarks.notes[0]
    assert load(table(path, encoding="cp1251")).federation.preprocessing.labels == ["да", "нет"]


def test_a_file_without_a_header_takes_the_given_names(clean, tmp_path):
    assert_same(write(tmp_path / "a.data", "|junk\n" + as_text(ROWS, None)), clean, columns=HEADER)
    assert_same(write(tmp_path / "a.csv", CLEAN), clean, columns=HEADER[::-1])
    with pytest.raises(fedkeel.Error, match=r"no header: list the names in data\.columns"):
        load(table(tmp_path / "a.data"))
    with pytest.raises(fedkeel.Error, match=r"7 columns, but data\.columns names 5"):
        load(table(tmp_path / "a.data", columns=HEADER[2:]))


def test_a_sparse_first_row_is_data_and_not_a_title(tmp_path):
    path = write(tmp_path / "a.csv", "7,,,,no\n" + "1,2,3,4,yes\n" * 5)
    assert len(tensors(load(table(path, columns=["a", "b", "c", "d", "sick"])))[1]) == 6


def test_parquet_and_workbooks_give_the_clean_rows(clean, tmp_path):
    columns = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
    columns["town"] = pa.array(columns["town"]).dictionary_encode()
    columns["seen"] = pa.array(columns["seen"]).cast(pa.timestamp("ns"))
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert_same(tmp_path / "a.parquet", clean)
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    data = book.create_sheet("2021")
    for row in [["Patients"], [], HEADER, *ROWS]:
        data.append(row)
    book.save(tmp_path / "a.xlsx")
    assert_same(tmp_path / "a.xlsx", clean)
    book.copy_worksheet(data)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(fedkeel.Error, match=r"several sheets.*data\.sheet"):
        load(table(tmp_path / "a.xlsx"))
    assert_same(tmp_path / "a.xlsx", clean, sheet="2021")


FAULTS = {
    "a stray word": (changed(10, "weight", "heavy"), r'a\.csv, row 12: column "weight" holds numbers, but has "heavy"'),
    "below a title and empty rows": ("Title\n\n" + changed(10, "weight", "<5").replace("\n", "\n\n", 1), "row 15:"),
    "infinity": (changed(0, "cost", "inf"), r'row 2: column "cost".*"inf"'),
    "too large": (changed(0, "cost", "1e300"), r'row 2: column "cost"'),
    "no such day": (changed(4, "seen", "2021-02-30"), r'row 6: column "seen" holds dates, but has "2021-02-30"'),
    "a number among dates": (changed(4, "seen", "44000"), r'row 6: column "seen" holds dates'),
    "units": (as_text(ROWS, cell=by_type(float, lambda x: f"{x} kg")), r"row 2.*Take the units out"),
    "an unquoted comma": (changed(20, "town", "Paris, Texas"), r"row 22 has 8 cells.*needs quotes"),
    "a row cut short": (CLEAN + "50,70", "row 62 has 2 cells"),
    "an open quote": (changed(57, "sick", '"yes'), "row 59: a quote"),
    "a repeated header": (CLEAN + CLEAN, 'row 62: column "age"'),
    "one name twice": (CLEAN.replace("cost", "Age"), 'two columns called "Age"'),
    "no target": (CLEAN.replace("sick", "sicck"), 'no column "sick".*Did you mean sicck'),
    "one label": (CLEAN.replace("yes", "no"), "1 different value"),
    "only a header": (as_text([]), "a header but no rows"),
    "nothing": ("", "is empty"),
    "not text": ("\0\1\2\3" * 100, "does not look like text"),
    "thousands or decimals": ("x;sick\n1,234;no\n2,500;yes\n", r"row 2.*may be 1234 or 1\.234.*data\.decimal"),
    "points in a semicolon file": ("x;sick\n1.234;no\n2;yes\n", r"row 2.*may be 1\.234 or 1234"),
    "day or month": ("x,sick\n01/02/2024,no\n03/04/2024,yes\n", r"row 2.*data\.day_first"),
    "both orders": ("x,sick\n01/02/2024,no\n30/04/2024,yes\n04/30/2024,no\n", "both orders"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name, tmp_path):
    content, message = FAULTS[name]
    with pytest.raises(fedkeel.Error, match=message):
        load(table(write(tmp_path / "a.csv", content)))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "xls"])
def test_a_damaged_or_foreign_file_is_named(suffix, tmp_path):
    with pytest.raises(fedkeel.Error, match=rf"a\.{suffix} (is not a whole|cannot be read)"):
        load(table(write(tmp_path / f"a.{suffix}", "age,sick")))


@pytest.mark.parametrize(
    ("cells", "keys", "mean"),
    [
        (("1,234", "2,500"), {"decimal": ","}, 1.867),
        (("1,234", "2,500"), {"decimal": "."}, 1867),
        (("1,234", "2,5"), {}, 1.867),
        (("02/01/1970", "04/01/1970"), {"day_first": True}, 2),
        (("02/01/1970", "04/01/1970"), {"day_first": False}, (31 + 90) / 2),
        (("2 Jan 1970 6:00 pm", "1970-01-03 06:00:00"), {}, 2),
        (("-9.0", "4"), {"missing": [-9]}, 4),
        (("0", "4"), {"missing_in": {"X": [0]}}, 4),
    ],
)
def test_keys_settle_what_a_file_leaves_open(cells, keys, mean, tmp_path):
    path = write(tmp_path / "a.csv", "x;sick\n{};no\n{};yes\n".format(*cells))
    (feature,) = load(table(path, test_fraction=0.0, **keys)).federation.preprocessing.features
    assert feature.mean == pytest.approx(mean)


def test_sites_must_have_the_same_columns(tmp_path):
    write(tmp_path / "a.csv", CLEAN)
    write(tmp_path / "b.csv", as_text([row[1:] for row in ROWS], HEADER[1:]))
    with pytest.raises(fedkeel.Error, match=r'b\.csv has no column "age", which .*a\.csv has'):
        load(table(tmp_path))
    assert load(table(tmp_path, drop=["AGE"])).federation.ids == ["a", "b"]
    with pytest.raises(fedkeel.Error, match=r'data\.drop names the column "agee".*Did you mean age'):
        load(table(tmp_path, drop=["age", "agee"]))


def test_rows_without_a_target_and_retyped_columns_are_reported(tmp_path):
    (left_out,) = load(table(write(tmp_path / "a.csv", changed(3, "sick", "?")))).remarks.warnings
    assert left_out.endswith('left out 1 row without a value for the target, "sick": 5.')
    mixed = write(tmp_path / "a.csv", "x,sick\n" + "none,no\nsome,no\n3,yes\n" * 5)
    assert "is read as categories" in load(table(mixed)).remarks.warnings[0]
    assert not load(table(mixed, categorical=["x"])).remarks.warnings


def test_limits_are_enforced(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", CLEAN)
    monkeypatch.setattr(features, "MOST_CATEGORIES", 2)
    with pytest.raises(fedkeel.Error, match=r'"town" of .*a\.csv has 3 different values.*data\.drop'):
        load(table(path))
    monkeypatch.setattr(sheet, "MOST_COLUMNS", 6)
    with pytest.raises(fedkeel.Error, match="7 columns; the limit is 6"):
        load(table(path))
    with path.open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(fedkeel.Error, match="limit of 4 GiB"):
        load(table(path))


def test_long_files_keep_their_rows_together(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "_CELLS_IN_A_CHUNK", 10)
    monkeypatch.setattr(sheet, "_CHUNKS_IN_A_BLOCK", 3)
    path = write(tmp_path / "a.csv", as_text([[i, -i, "x"] for i in range(257)], ["a", "b", "c"]))
    found = read_sheet(path, Format(), ["a"], Remarks())
    assert found.cells["b"].to_pylist() == [str(-i) for i in range(257)]
    assert found.rows.tolist() == list(range(2, 259))


@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), st.text("ab,;\"' \n\té", min_size=1)), min_size=1, max_size=30),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("written") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        written = [("x", "note"), *((f"{x:.17e}", f"<{note}>") for x, note in rows)]
        csv.writer(file, delimiter=separator).writerows(written)
    part = parse(read_sheet(path, Format(separator=separator), ["x"], Remarks()), ["x", "note"], Format())
    assert part.columns["x"].numbers().tolist() == [x for x, _ in rows]
    assert [part.columns["note"].text(i) for i in range(len(rows))] == [f"<{note}>" for _, note in rows]


@given(st.text('ab1,;.\n"\t ?-/', max_size=80))
def test_any_text_is_read_or_refused_with_our_own_error(tmp_path_factory, body):
    path = write(tmp_path_factory.mktemp("any") / "a.csv", "x,sick\n1,a\n2,b\n" + body)
    try:
        x, y = tensors(load(table(path)))
    except fedkeel.Error as refusal:
        assert "a.csv" in str(refusal) or "olumn" in str(refusal)
    else:
        assert np.isfinite(x).all() and len(x) == len(y) >= 2
