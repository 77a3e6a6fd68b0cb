"""Generated games, and the measures of equilibrium against closed forms."""

import numpy as np
import pytest
from scipy.optimize import nnls

import fedkeel
from fedkeel.data.sources.games import Bilinear, StronglyMonotone
from support import QUADRATICS, affine, quadratics, scalars

CORRECTED = {"name": "lippax", "correct_drift": True}


def generated(data, algorithm, rounds, lr, steps=5, **tables):
    local = {"lr": lr, "steps": steps}
    return fedkeel.run(
        {"rounds": rounds, "dtype": "float64", "data": data, "algorithm": algorithm, "local": local, **tables}
    )


@pytest.mark.parametrize(("source", "curvature"), [(Bilinear, 0), (StronglyMonotone, 0.1)])
def test_heterogeneity_moves_the_clients_apart_and_leaves_the_mean_game(source, curvature):
    alike, apart = (source(heterogeneity=h, size=3).read(7) for h in (0, 2))
    assert np.allclose(alike.matrices, apart.matrices.mean(0)) and np.allclose(alike.offsets, apart.offsets.mean(0))
    assert apart.matrices.std(0).max() > 0.5
    symmetric = (apart.matrices + apart.matrices.mT).numpy() / 2
    assert np.allclose(symmetric.mean(0), curvature * np.eye(6))
    assert np.linalg.eigvalsh(symmetric).min() >= curvature / 10
    assert np.allclose(np.linalg.svd(alike.matrices[0, :3, 3:])[1], [1, 0.75, 0.5])


@pytest.mark.slow
def test_on_the_bilinear_example_lippax_converges_and_fedavg_spirals_out():
    example = fedkeel.run("bilinear")
    assert example.final["distance"] < 1e-3
    plain = generated({"name": "bilinear", "heterogeneity": 0}, {"name": "fedavg"}, 20, 0.2)
    # A step multiplies each plane of rotation by sqrt(1 + (eta sigma)^2), and sigma runs from 0.5 to 1.
    assert 1.01**50 < plain.final["distance"] < 1.04**50


def test_the_gap_is_the_duality_gap_of_a_matrix_game(tmp_path):
    payoffs = np.array([[0.0, 2, -1], [-1, 0, 1], [1, -1, 0]])
    noise = np.random.default_rng(0).standard_normal((3, 3)) / 4
    matrices = [np.block([[0 * b, b], [-b.T, 0 * b]]) for b in (payoffs + noise, payoffs - noise)]
    np.savez(tmp_path / "game.npz", A=matrices, b=np.zeros((2, 6)), x0=[3, 0, 0, 0, 3, 0])
    constraints = [{"name": "simplex", "on": "x[:3]"}, {"name": "simplex", "on": "x[3:]"}]
    early, late = (
        affine(tmp_path / "game.npz", CORRECTED, rounds=rounds, lr=0.25, steps=2, constraints=constraints)
        for rounds in (2, 60)
    )
    u, v = early.model.view(2, 3).numpy()
    assert early.final["gap"] == pytest.approx((u @ payoffs).max() - (payoffs @ v).min()) and early.final["gap"] > 0.1
    # Against these, each of the other player's choices gives 1/12.
    assert np.allclose(late.model * 12, [3, 4, 5, 4, 3, 5], atol=0.02)
    assert "distance" not in late.final


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [{"name": "scaffold"}, {"name": "extragradient", "correct_drift": True}])
def test_constrained_quadratics_reach_nonnegative_least_squares_at_any_rates(algorithm):
    matrices, offsets, p = quadratics()
    matrix = np.tensordot(p, matrices, 1) + 0.1 * np.eye(offsets.shape[1])
    root = np.linalg.cholesky(matrix).T
    solution = nnls(root, np.linalg.solve(root.T, -p @ offsets))[0]
    assert 0 < np.count_nonzero(solution) < len(solution)
    tables = {"constraints": [{"name": "nonnegative"}], "rates": {"x[:2]": 0.5}, "local": {"weight_decay": 0.1}}
    early, late = (affine(QUADRATICS, algorithm, rounds=rounds, steps=3, **tables) for rounds in (2, 100))
    assert np.allclose(late.model, solution, atol=1e-6)
    x = early.model.numpy()
    each = matrices @ x + offsets + 0.1 * x
    assert early.final == pytest.approx(
        {
            "residual": np.linalg.norm(x - np.maximum(x - p @ each, 0)),
            "distance": np.linalg.norm(x - solution) / np.linalg.norm(solution),
            "stability": np.linalg.norm(each, axis=1).std(),
        }
    )


def test_a_rate_scales_one_players_step():
    data = {"name": "bilinear", "size": 2}
    plain, faster = (generated(data, {"name": "fedavg"}, 1, 0.1, 1, **t).model for t in ({}, {"rates": {"x[2:]": 3}}))
    assert np.allclose(faster / plain, [1, 1, 3, 3])


def test_the_solution_is_that_of_the_clients_that_take_part(tmp_path):
    result = affine(scalars(tmp_path, [1, 1, 1], [-1, -3, 50]), rounds=1, lr=0.5, steps=1, clients={"exclude": [2]})
    # Halfway from 0 to 2, where the two clients' operators are 0 and -2.
    assert result.final == pytest.approx({"residual": 1, "distance": 0.5, "stability": 1})
