"""The bundled studies, and the orderings that the docs draw from them."""

import sys

import numpy as np
import pytest

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.data.source import Reading
from fedkeel.data.sources.convex import MatrixRegression
from fedkeel.examples import admm_study, subspace_study


@pytest.mark.slow
@pytest.mark.parametrize(("study", "rows"), [(admm_study, 13), (subspace_study, 12)])
def test_a_study_prints_a_full_table(study, rows, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["study", "--rounds", "1"])
    study.main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 + rows
    assert len({line.count("|") for line in lines}) == 1


@pytest.mark.slow
def test_ssf_reaches_least_squares_where_fedavg_and_fedsub_stall():
    rows = MatrixRegression().read(Reading(0, None, None)).examples
    solution = np.linalg.lstsq(rows.x.numpy(), rows.y.numpy())[0].T
    errors, example = {}, read_tables("ssf-regression").values
    for name in ("ssf", "fedavg", "fedsub"):
        result = fedkeel.run(example | {"algorithm": {"name": name}, "rounds": 500 if name == "ssf" else 150})
        errors[name] = np.linalg.norm(result.weights["1.weight"].numpy() - solution) / np.linalg.norm(solution)
        assert result.final["distance"] == pytest.approx(errors[name], rel=1e-4)
    assert errors["ssf"] < 1e-3 < 1e-2 < min(errors["fedavg"], errors["fedsub"])


def test_heterogeneity_sets_how_far_from_the_solution_fedavg_stalls():
    experiment = {"rounds": 100, "local": {"lr": 0.2, "steps": 5, "batch_size": 50}}
    low, medium, high = (
        fedkeel.run(experiment | {"data": {"name": "matrix_regression", "heterogeneity": level}}).final["distance"]
        for level in ("low", "medium", "high")
    )
    assert 0 < 2 * low < medium < high / 2
