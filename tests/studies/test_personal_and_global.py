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


def test_the_tau_of_a_fedlc_object_is_not_taken_for_the_servers(tmp_path):
    variants = {"object": fedkeel.FedLC(tau=3.0), "keys": {"algorithm.name": "fedlc", "algorithm.tau": 3.0}}
    found = fedkeel.compare(experiment_in(tmp_path, rounds=1), variants | {"fedlc": {}}, seeds=1, workers=1)
    as_object, as_keys, default = (runs[0].final["test_loss"] for runs in found.runs.values())
    assert as_object == as_keys != default
