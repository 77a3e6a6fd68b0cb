"""Trajectories from an independent float64 implementation."""

import json

import numpy as np
import pytest

import fedkeel
from fedkeel.config import catalogue
from support import REFERENCE

CASES = {
    name: case
    for name, case in json.loads((REFERENCE / "trajectories.json").read_text()).items()
    if case["experiment"]["algorithm"]["name"] in catalogue.algorithms()
}


def test_the_averaging_and_drift_rules_all_have_a_trajectory():
    assert {"fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "fedprox", "scaffold", "admm", "feddyn"} <= {
        *CASES
    }


@pytest.mark.parametrize("kernel", ["auto", "loop"])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name, kernel):
    experiment = CASES[name]["experiment"]
    data = experiment["data"] | {"path": str(REFERENCE / experiment["data"]["path"])}
    for rounds, expected in CASES[name]["x_after_round"].items():
        result = fedkeel.run(experiment | {"rounds": int(rounds), "data": data, "engine": {"kernel": kernel}})
        np.testing.assert_allclose(result.model, expected, rtol=0, atol=1e-10)
