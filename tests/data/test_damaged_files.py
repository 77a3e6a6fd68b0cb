"""Small files that once crashed a reader, hung it, or made it ask for gigabytes."""

import gzip
import io
import json
import os
import re
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from capped import capped
from data.damage import members, zipped
from data.samples import load, table, tensors, train, write, write_image
from PIL import Image
from pyarrow import parquet

import fedkeel
from fedkeel.data import contents, npz
from fedkeel.data.contents import Unpacking
from fedkeel.data.images import pixels
from fedkeel.data.tables import parquet as parquet_reader
from fedkeel.data.tables import workbook

TIGHT = Unpacking(free=50_000, ratio=2, most=1 << 30)
GREY = np.zeros((8, 8), np.uint8)


def refused(data, message):
    with pytest.raises(fedkeel.Error, match=message):
        load(data | {"path": str(data["path"])})


def npy(shape, descr="<f4", content=b""):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"shape": shape, "descr": descr, "fortran_order": False})
    return file.getvalue() + content


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (npy((10**6, 10**4)), "x is cut short"),
        (npy((10**12, 0)), "x has no values"),
        (npy((10**12,), "|S0"), "x has no values"),
        (npy((1,) * 40, content=bytes(4)), "x has 40 dimensions"),
        (npy((1,), [("a", "<i4")], bytes(4)), "x should hold real numbers"),
        (npy((1,), "<U1", b"\xff" * 4), "x is damaged: its text is not Unicode"),
        (npy((1,)).replace(b"(1,)", b"((1,"), "is not a whole .npz"),
    ],
    ids=range(7),
)
def test_an_arrays_header_is_not_believed(x, message, tmp_path):
    (path := tmp_path / "a.npz").write_bytes(zipped({"x.npy": x, "y.npy": npy((1,), content=bytes(4))}))
    refused({"name": "arrays", "path": path}, rf"a\.npz.*{message}")


def test_a_zip_file_is_not_believed(tmp_path, monkeypatch):
    files = dict.fromkeys(("x.npy", "y.npy"), npy((10**5,), content=bytes(400_000)))
    data = {"name": "arrays", "path": (path := tmp_path / "a.npz")}
    path.write_bytes(zipped(files, zipfile.ZIP_BZIP2))
    refused(data, "another method than Deflate")
    path.write_bytes(zipped(files).replace(struct.pack("<I", len(files["x.npy"])), struct.pack("<I", 1 << 31)))
    refused(data, "cannot hold the 4,294,967,296 that it declares")
    monkeypatch.setattr(npz, "LIMITS", TIGHT)
    path.write_bytes(zipped(files))
    refused(data, r"a\.npz unpacks to over 2 times its size")
    # As the message advises.
    path.write_bytes(zipped(files, zipfile.ZIP_STORED))
    assert len(npz.read_npz(path, ["x"], [])["x"]) == 10**5


def test_published_formats_are_not_believed(tmp_path, monkeypatch):
    (path := tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\3" + b"\0\0\4\0" * 3))
    refused({"name": "mnist", "path": tmp_path}, r"does not hold the numbers of shape \[1024, 1024, 1024\]")
    member = tarfile.TarInfo("train.bin")
    member.size = -512
    (tmp_path / "cifar-100-binary.tar.gz").write_bytes(gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)))
    refused({"name": "cifar100", "path": tmp_path}, r"binary\.tar\.gz is (damaged|not a whole)")
    for name in ("train.bin", "test.bin"):
        (tmp_path / name).write_bytes(bytes([0, 100]) + bytes(3072))
    refused({"name": "cifar100", "path": tmp_path}, r"train\.bin has the label 100")
    monkeypatch.setattr(contents, "_GZIP", TIGHT)
    path.write_bytes(gzip.compress(bytes(10**6)))
    refused({"name": "mnist", "path": tmp_path}, r"ubyte\.gz unpacks to over")


@pytest.mark.parametrize("encoding", [None, "DELTA_BYTE_ARRAY"])
def test_parquet_cannot_repeat_a_cell_without_end(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "LIMITS", TIGHT)
    options = {"use_dictionary": False, "column_encoding": {"x": encoding}} if encoding else {}
    for x in (pa.nulls(10**4, pa.string()), pa.repeat("x" * 1000, 100)):
        parquet.write_table(pa.table({"x": x, "sick": pa.repeat(1, len(x))}), tmp_path / "a.parquet", **options)
        refused(table(tmp_path / "a.parquet"), r"a\.parquet unpacks to over")


def test_parquet_may_hold_lists_only_in_unused_columns(tmp_path):
    columns = {"x": [1, 3], "x.y": pa.array(["a", "b"]).dictionary_encode(), "tags": [["a"], []], "sick": [0, 1]}
    parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    refused(table(path), 'column "tags" holds lists or records')
    assert tensors(load(table(path, drop=["tags"], test_fraction=0.0)))[0].tolist() == [[-1, 1, 0], [1, 0, 1]]
    parquet.write_table(pa.table({"x": pa.array([b"\xff"]).view(pa.string()), "sick": [1]}), path)
    refused(table(path), r"a\.parquet is not a whole Parquet file")


def test_init_drops_columns_that_have_no_text(tmp_path):
    far = pa.array([0, 2**31 - 1], pa.int32()).view(pa.date32())
    columns = {"x": [1, 2], "tags": [["a"], []], "scan": [b"\xff", b"\xfe"], "": far, "label": [0, 1]}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.warns(fedkeel.RunWarning, match="column 4 has no name"):
        assert 'drop = ["tags", "scan"]' in fedkeel.init(tmp_path / "a.parquet", tmp_path / "a.toml").read_text()


def book_with(path, rows, change=lambda xml: xml):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.active["B2"].number_format = "0.0"
    book.save(content := io.BytesIO())
    files, sheet = members(content.getvalue()), "xl/worksheets/sheet1.xml"
    path.write_bytes(zipped(files | {sheet: change(files[sheet])}))
    return path


@pytest.mark.parametrize(
    "rows",
    [b'<row r="999999999999"/>', b'<row><c r="ZZZ4"/></row>' * 9, b"<row/>" * 10**6],
    ids=["far down", "far right", "many"],
)
def test_a_workbook_cannot_stand_for_endless_cells(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "CELL_LIMITS", TIGHT)
    sound = [["x", "sick"], [1, 0], [2, 1]]
    path = book_with(tmp_path / "a.xlsx", sound, lambda xml: xml.replace(b"</sheetData>", rows + b"</sheetData>"))
    refused(table(path), r"a\.xlsx unpacks to over")


def test_sheets_cannot_share_their_cells(tmp_path):
    files = members(book_with(path := tmp_path / "a.xlsx", [["x", "sick"], [1, 0], [2, 1]]).read_bytes())
    files["xl/workbook.xml"] = re.sub(rb"<sheet .*?/>", rb"\g<0>" * 2, files["xl/workbook.xml"])
    path.write_bytes(zipped(files))
    refused(table(path), "two of its sheets are stored as one")


def test_a_formula_counts_only_by_its_saved_value(tmp_path):
    rows = [["x", "twice", "sick"], [1, None, 0], [2, "=2*A3", 1], [3, 6, 1]]
    path = book_with(tmp_path / "a.xlsx", rows)
    refused(table(path), r'a\.xlsx, row 3: column "twice" has "a formula without a saved value"')
    assert len(load(table(path, drop=["twice"])).federation.preprocessing.features) == 1
    book_with(path, rows, lambda xml: xml.replace(b"</f><v />", b"</f><v>4</v>"))
    twice = load(table(path, test_fraction=0.0)).federation.preprocessing.features[0]
    assert (twice.mean, twice.flagged) == (5, True)


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", "\u200b\n\u200b\n", {}, "has no column"),
        ("a.csv", "x,sick\n1,a\n2,b\n3,a", {"encoding": "utf-16"}, "cannot be read in the encoding"),
        ("a.jsonl", '{"x": 1, "sick": 0}\n', {}, "cannot be read as a table"),
    ],
)
def test_text_that_is_no_table(name, content, keys, message, tmp_path):
    refused(table(write(tmp_path / name, content), **keys), f"{name} {message}")


@pytest.mark.parametrize("cell", ["[" * 90_000, "9" * 5000], ids=["brackets", "figures"])
def test_a_long_cell_does_not_hold_up_finding_the_separator(cell, tmp_path):
    path = write(tmp_path / "a.csv", f"title\nx;note;sick\n1,5;{cell};no\n2,5;ok;yes\n")
    assert capped(lambda: tensors(load(table(path, drop=["note"], test_fraction=0.0)))[0].tolist(), seconds=5) == [
        [-1],
        [1],
    ]


def test_an_encoding_is_never_taken_from_the_text(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b'<?xml version="1.0" encoding="latin-1"?>\nx,sick\n\x81,a\n2,b\n')
    refused(table(path), r"a\.csv does not look like text")


def leaf(path, x, y=None, user="ann"):
    content = {"user_data": {user: {"x": x, "y": y or [i % 2 for i in range(len(x))]}}}
    return {"name": "leaf", "path": str(write(path, json.dumps(content))), "test_fraction": 0.0}


def test_leaf_takes_memory_in_step_with_its_size(tmp_path):
    refused(leaf(tmp_path / "a.json", [["x" * 10**6] + [1] * 10**5]), "row 1: x should hold finite numbers")
    refused(leaf(tmp_path / "a.json", [json.loads("[" * 64 + "1" + "]" * 64)]), "row 1: x should hold finite numbers")
    loaded = load(leaf(tmp_path / "a.json", ["x" * 2000] + [""] * 1999, user="\ud800"))
    assert tensors(loaded)[0].shape == (2000, 20 * (1 + 5)) and "last 120 characters" in loaded.remarks.warnings[0]
    assert loaded.federation.ids == ["\\x00"]


def classes(folder):
    for label in ("cat", "dog"):
        write_image(folder / label / "1.png", GREY)
    return {"name": "images", "path": folder}


def test_an_images_size_is_held_against_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "FREE_PIXELS", 10**4)
    write_image(tmp_path / "cat/2.png", Image.new("1", (1000, 1000)))
    refused(classes(tmp_path), r"2\.png has 1,000,000 pixels in \d+ bytes")
    write_image(tmp_path / "cat/2.png", Image.new("1", (1, 100_001)))
    refused(classes(tmp_path), r"2\.png is over the limit .* 100,000 a side")


def test_a_mask_must_fit_an_image_that_is_turned_by_a_late_tag(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    png = write_image(tmp_path / "images/1.png", GREY[:4], exif=exif).read_bytes()
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    (tmp_path / "images/1.png").write_bytes(png[:start] + png[end:-12] + png[start:end] + png[-12:])
    write_image(tmp_path / "masks/1.png", np.eye(4, 8, dtype=np.uint8))
    refused({"name": "images", "path": tmp_path, "tile": 4}, r"1\.png is 4 by 8 pixels, but its image is 8 by 4")


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and links")
def test_pipes_and_links_cannot_hang_a_reader(tmp_path):
    data = classes(tmp_path / "pictures")
    os.mkfifo(pipe := tmp_path / "pictures/cat/2.png")
    refused(data, r"2\.png is not a file")
    refused({"name": "arrays", "path": pipe}, r"2\.png is not a file")
    for level in range(12):
        (tmp_path / str(level)).mkdir()
        for link in range(10):
            (tmp_path / str(level) / str(link)).symlink_to(tmp_path / str(level + 1))
    refused({"name": "images", "path": tmp_path / "0"}, "in over 100 ways")
    for name in ("train", "test"):
        (tmp_path / "11" / name).symlink_to(".")
    with pytest.raises(fedkeel.Error, match="holds nothing that fedkeel reads"):
        fedkeel.init(tmp_path / "11", tmp_path / "out.toml")


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("sound") / "a.csv", "x,sick\n" + "1,no\n2,yes\n" * 5)
    tables = {"data": table(path), "model": {"name": "linear"}, "engine": {"kernel": "loop"}}
    return tables, train(out=path.parent / "run", rounds=1, **tables).folder


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("summary.json", '"inputs": [', '"inputs": [200000000, ', "are not of one model"),
        ("summary.json", '"shapes": {', '"shapes": {"symbols": 0}, "old": {', "summary.json is corrupt.*shapes.inputs"),
        ("summary.json", '"prediction"', '"other"', "summary.json does not say how its model predicts"),
        (
            "experiment.toml",
            'name = "linear"\n',
            'name = "mlp"\nhidden = [40000, 40000]\n[x]\n',
            "do not fit the model",
        ),
        ("experiment.toml", "[model]", "[other]", "experiment.toml names no model"),
        ("preprocessing.json", '"no",', '"no", "maybe",', "are not of one model"),
        ("preprocessing.json", '"separator": null', '"separator": "ab"', "preprocessing.json is corrupt.*separator"),
        ("preprocessing.json", '"encoding": null', '"encoding": "hex"', "preprocessing.json is corrupt.*encoding"),
        ("metrics.jsonl", "{", "7\n{", "metrics.jsonl is corrupt.*line 1 is no JSON object"),
        ("metrics.jsonl", '"seconds"', '"other"', "metrics.jsonl is corrupt.*seconds"),
    ],
)
def test_a_run_folders_files_must_agree(name, old, new, message, sound_run, tmp_path):
    tables, run = sound_run[0], shutil.copytree(sound_run[1], tmp_path / "run")
    write(run / name, (run / name).read_text().replace(old, new, 1))
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.load(run).predict({"x": [1]})
        train(out=run, rounds=2, resume=True, **tables)


def test_a_name_may_start_with_a_tilde(sound_run, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "~old.csv", "x\n1\n").parent)
    assert fedkeel.load(sound_run[1]).predict("~old.csv").num_rows == 1
