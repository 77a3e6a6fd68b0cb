"""Which files belong to which client, however their names are encoded, and files that are copies."""

import io
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from data.samples import as_text, load, patients, table, train, write, write_image

from fedkeel.cli.predict import write_predictions
from fedkeel.data.files import natural, site_names

FORMS = [("NFD", "NFC"), ("NFC", "NFD")]


@pytest.mark.parametrize("endings", [("", ""), ("_train", "_test")])
@pytest.mark.parametrize("forms", FORMS)
def test_a_test_file_finds_its_client_however_the_accents_are_written(forms, endings, tmp_path):
    for folder, form, ending in zip("ab", forms, endings, strict=True):
        for name, count in (("Bern", 20), (unicodedata.normalize(form, "Zürich"), 30)):
            write(tmp_path / folder / f"{name}{ending}.csv", as_text(patients(count)))
    federation = load(table(tmp_path / "a", test_path=str(tmp_path / "b"))).federation
    assert federation.ids[1] == unicodedata.normalize(forms[0], f"Zürich{endings[0]}")
    assert federation.test.counts.tolist() == [20, 30]


@pytest.mark.parametrize("forms", FORMS)
def test_so_does_a_folder_of_test_images(forms, tmp_path):
    for split, form in zip(("train", "test"), forms, strict=True):
        for site in ("Bern", unicodedata.normalize(form, "Zürich")):
            for label in (0, 1):
                write_image(tmp_path / split / site / f"{label}" / "x.png", np.full((8, 8), label, np.uint8))
    assert load({"name": "images", "path": str(tmp_path)}).federation.test.counts.tolist() == [2, 2]


def test_files_with_the_same_rows_are_named(tmp_path):
    write(tmp_path / "north.csv", as_text(patients()))
    write(tmp_path / "south.csv", as_text(patients()).replace("Genève", "Geneva"))
    assert not load(table(tmp_path)).remarks.warnings
    write(tmp_path / "north - Copy.csv", as_text(patients(), end="\r\n"))
    (warning,) = load(table(tmp_path)).remarks.warnings
    assert f"north - Copy.csv has the same rows as {tmp_path / 'north.csv'}," in warning


@pytest.mark.skipif(sys.platform == "win32", reason="its file names do not depend on the locale")
def test_clients_have_the_same_ids_and_order_under_an_ascii_locale():
    escaped = "Évry".encode().decode("ascii", "surrogateescape")
    assert site_names([Path(f"{escaped}.csv")]) == ["Évry"]
    assert natural(escaped) == natural("Évry")


def test_predictions_on_stdout_are_utf_8(tmp_path, monkeypatch):
    rows = write(tmp_path / "a.csv", as_text([[*row[:-1], "болен" if row[0] > 55 else "здоров"] for row in patients()]))
    train(table(rows), tmp_path / "run", rounds=1, partition={"name": "iid", "clients": 2})
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    write_predictions(tmp_path / "run", rows, None, None)
    assert "здоров" in stdout.buffer.getvalue().decode()
