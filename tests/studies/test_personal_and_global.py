"""Comparing methods with personal models, a global one, or both."""

import pytest

import fedkeel
from support import experiment_in


def test_a_method_with_one_model_has_the_global_score_too(tmp_path):
    variants = {"fedavg": {}, "tuned": {"fine_tuning.steps": 5}, "fedper": {}}
    experiment = experiment_in(tmp_path, rounds=2)
    found = fedkeel.compare(experiment, variants, seeds=1, metric="loss,global_test_loss", workers=1)
    fedavg, tuned, fedper = (found.runs[label][0].final for label in variants)
    assert fedavg["global_test_loss"] == fedavg["test_loss"] == tuned["global_test_loss"] > tuned["test_loss"]
    assert "global_test_loss" not in fedper


def test_diloco_does_not_take_over_a_rate_that_was_set_for_sgd(tmp_path):
    experiment = experiment_in(tmp_path, rounds=1, local={"lr": 0.1})
    found = fedkeel.compare(experiment, ["diloco"], seeds=1, workers=1)
    assert found.summary["variants"]["diloco"]["mark"] == "without local.lr"
    with pytest.warns(fedkeel.RunWarning, match="If that rate was meant for SGD"):
        fedkeel.run(experiment | {"algorithm": {"name": "diloco"}})
