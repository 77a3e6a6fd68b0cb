"""No test file is trained on, and no site or class is left out without a word."""

import json

import numpy as np
import pytest
from data.samples import command, load, table, train, write, write_image

import fedkeel


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda *words: command(capsys, monkeypatch, *words)


def sheets(root, names, rows=30, labels=("no", "yes")):
    for site, name in enumerate(names.split()):
        write(root / name, "x,label\n" + "".join(f"{i + site},{labels[i % 2]}\n" for i in range(rows)))


def pictures(root, folders, count=2, value=1):
    for folder in folders.split():
        for i in range(count):
            write_image(root / folder / f"{i}.png", np.eye(8, dtype=np.uint8) * value)


def images(path):
    return {"name": "images", "path": str(path)}


def sizes(cli):
    """The training rows of each client, and all test rows."""
    found = json.loads(cli("data", "s.toml", "--json")[1])
    tested = found["shared_test_rows"] + sum(client["test_rows"] for client in found["clients"])
    return [client["train_rows"] for client in found["clients"]], tested


@pytest.mark.parametrize(
    ("given", "own", "tests"),
    [
        ("s", "a/train.csv b/train.csv", "a/test.csv b/test.csv"),
        ("s/*/*.csv", "a/train.csv b/train.csv", "a/test.csv b/Test.csv"),
        ("s/*.csv", "a_train.csv b_train.csv", "a_test.csv b_test.csv"),
        ("s", "blood_test_a_train.csv blood_test_b_train.csv", "blood_test_a_test.csv blood_test_b_test.csv"),
        ("s", "a_train.csv b_train.csv", "a_val.csv b_val.csv"),
        ("s", "a.csv val.csv", "test/a.csv test/val.csv"),
        ("s", "a/d.csv b/d.tsv", "test/a.csv test/b.csv"),
    ],
)
def test_init_keeps_test_tables_out_of_training(given, own, tests, cli, tmp_path):
    sheets(tmp_path / "s", own)
    sheets(tmp_path / "s", tests, rows=8)
    status, _, said = cli("init", given)
    assert status == 0 and "left out" not in said
    assert sizes(cli) == ([30, 30], 16)


@pytest.mark.parametrize(
    ("names", "clients", "unread"),
    [
        ("a.csv b.csv README.txt east.txt mid.ods west.xls", 2, "east.txt, mid.ods, west.xls."),
        ("a.csv b.tsv west.xls", 2, "west.xls."),
        ("a/d.csv b/d.csv c/d.tsv z/D.CSV", 4, None),
        ("a/d.csv a/README.md b/d.csv c/e.tab", 2, "c/e.tab."),
        ("train/a.csv train/b.csv val/a.csv test/a.csv", 2, "val/a.csv."),
        ("a/train.csv a/val.csv a/test.csv b/train.csv b/val.csv b/test.csv", 2, "a/val.csv, b/val.csv."),
    ],
)
def test_init_reads_each_table_or_names_it(names, clients, unread, cli, tmp_path):
    sheets(tmp_path / "s", names)
    said = cli("init", "s")[2]
    assert said.count("left out") == bool(unread) and (not unread or f": {unread}" in said)
    assert len(sizes(cli)[0]) == clients


def test_a_run_and_its_predictions_name_the_tables_that_a_folder_hides(tmp_path):
    sheets(tmp_path, "a.csv b.csv")
    result = train(table(tmp_path, "label"), rounds=1)
    sheets(tmp_path, "c.test")
    assert "c.test" in load(table(tmp_path, "label")).remarks.warnings[0]
    with pytest.warns(fedkeel.RunWarning, match=r"left out .*c\.test"):
        assert result.predict(tmp_path).num_rows == 60


def test_init_warns_of_sites_whose_labels_differ(cli, tmp_path):
    sheets(tmp_path / "s", "a.csv", labels=("ill", "well"))
    sheets(tmp_path / "s", "b.csv", labels=("1", "0"))
    assert 'a: no other site has the label "ill", "well"' in cli("init", "s")[2]


def test_a_few_masks_show_that_sites_use_other_values(tmp_path):
    pictures(tmp_path, "a/images a/masks b/images", 6)
    pictures(tmp_path, "b/masks", 6, value=255)
    found = fedkeel.describe({"rounds": 1, "data": images(tmp_path)})["warnings"]
    assert 'b: no other site has the label "255".' in [warning["message"] for warning in found]


@pytest.mark.parametrize("kinds", [("cat", "dog"), ("images", "masks")])
@pytest.mark.parametrize("tested", ["test", "test/west", "north/test"])
def test_a_test_folder_of_images_needs_no_train_folder(tested, kinds, tmp_path):
    pictures(tmp_path, " ".join(f"{site}/{kind}" for site in ("north", "south", tested) for kind in kinds))
    federation, each = load(images(tmp_path)).federation, 4 if "cat" in kinds else 2
    assert federation.ids == ["north", "south"]
    assert (federation.train.counts.tolist(), len(federation.test.rows)) == ([each, each], each)


@pytest.mark.parametrize("site", ["", "north/", "train/"])
def test_a_class_may_be_called_train(site, tmp_path):
    pictures(tmp_path, f"{site}bus {site}car {site}train")
    assert load(images(tmp_path)).federation.preprocessing.labels == ["bus", "car", "train"]


def test_predict_skips_its_own_masks_and_names_images_that_it_cannot_read(tmp_path):
    pictures(tmp_path, "images masks")
    result = train(images(tmp_path), rounds=1, model={"width": 2, "depth": 1})
    for _ in range(2):
        assert list(result.predict(tmp_path / "images", out=tmp_path / "images" / "found")) == ["0.png", "1.png"]
    write(tmp_path / "images" / "2.HEIC", "")
    with pytest.warns(fedkeel.RunWarning, match=r"left out 1 image .*2\.HEIC"):
        result.predict(tmp_path / "images")


@pytest.mark.parametrize(("rows", "model"), [([[0.0], [1.0]], "linear"), (["ab", "ba"], "lstm")])
def test_predict_takes_the_leaf_folder_that_was_trained_on(rows, model, tmp_path):
    for part in ("train", "test"):
        write(tmp_path / part / "a.json", json.dumps({"user_data": {u: {"x": rows, "y": [0, 1]} for u in "uv"}}))
    found = train({"name": "leaf", "path": str(tmp_path)}, rounds=1, model={"name": model}).predict(tmp_path)
    assert found["client"].to_pylist() == list("uuvvuuvv") and found["row"].to_pylist() == [1, 2] * 4
    assert found["file"][4].as_py() == str(tmp_path / "test" / "a.json")
