"""Published files as they are shipped. The counts are those of their publishers."""

import numpy as np
import pytest
from data.samples import load, train

import fedkeel

HEART = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak", "slope", "ca", "thal"]


def test_heart_from_files_to_predictions(shared, tmp_path):
    keys = {"columns": [*HEART, "num"], "target": "num", "labels": {"none": [0], "disease": [1, 2, 3, 4]}}
    experiment = fedkeel.init(shared / "data" / "heart", tmp_path / "heart.toml", **keys)
    found = fedkeel.describe(experiment)
    assert [client["rows"] for client in found["clients"]] == [303, 294, 123, 200]
    assert [client["labels"]["none"] for client in found["clients"]] == [164, 188, 8, 51]
    warned = {(warning["kind"], warning["client"], warning["column"]) for warning in found["warnings"]}
    assert ("constant", "processed.switzerland", "chol") in warned
    result = fedkeel.run(experiment)
    assert result.final["test_accuracy"] >= 0.75
    assert result.predict(shared / "data" / "heart").num_rows == 920


def test_the_heart_set(shared):
    result = train({"name": "heart", "path": str(shared / "data" / "heart")}, rounds=30)
    assert result.final["test_accuracy"] >= 0.75
    assert result.final["test_worst_client"] in ("cleveland", "hungarian", "switzerland", "va")


def test_adult_as_shipped(shared, tmp_path):
    result = fedkeel.run(fedkeel.init(shared / "data" / "adult", tmp_path / "adult.toml", target="15"))
    test = shared / "data" / "adult" / "adult.test"
    true = [line.split(", ")[-1].rstrip(".") for line in test.read_text().splitlines()[1:] if line]
    assert len(true) == 16_281
    accuracy = np.mean(np.array(result.predict(test)["prediction"]) == true)
    assert accuracy == pytest.approx(result.final["test_accuracy"], abs=1e-4) and accuracy >= 0.84


@pytest.mark.parametrize(
    ("folder", "clients", "shape", "classes"),
    [("leaf-json/femnist", 5, [1, 28, 28], 62), ("leaf-json", 30, [60], 10), ("axon-sem", 8, [1, 64, 64], 3)],
)
def test_init_reads_the_other_samples(shared, tmp_path, folder, clients, shape, classes):
    found = fedkeel.describe(fedkeel.init(shared / "data" / folder, tmp_path / "a.toml"))
    assert (len(found["clients"]), found["input_shape"], len(found["labels"])) == (clients, shape, classes)


def test_speakers_and_writers(shared):
    assert len(load({"name": "text", "path": str(shared / "data" / "shakespeare")}).federation.ids) == 299
    assert (
        len(load({"name": "mnist", "path": str(shared / "data" / "mnist"), "client": "writer"}).federation.ids) == 539
    )
