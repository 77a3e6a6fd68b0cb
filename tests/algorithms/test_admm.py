import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, LogisticRegression
from torch import nn

import fedkeel
from fedkeel.algorithms import lbfgs
from fedkeel.data.source import Reading
from fedkeel.data.sources.convex import TwoGaussians
from support import QUADRATICS, REFERENCE, affine, blobs, mlp, quadratics, relative_error, seeded


def textbook(rounds, rho, solve, cohorts=None, balance=False):
    """Consensus ADMM with every client's x and u in hand. Yields z, the residuals and rho."""
    _, b, p = quadratics()
    z = np.load(QUADRATICS)["x0"]
    x, u, seen, before = np.tile(z, (len(b), 1)), np.zeros_like(b), set(), rho
    for t in range(rounds):
        cohort = cohorts[t] if cohorts else list(range(len(b)))
        for i in cohort:
            x[i] = x[i] if i in seen else z
            u[i] = (u[i] + x[i] - z) * before / rho
            x[i] = solve(i, x[i], z - u[i], rho)
        seen |= {*cohort}
        old, z, before = z, p @ (x + u), rho
        scale = 1 + np.linalg.norm(z)
        primal = np.sqrt(np.average(((x[cohort] - z) ** 2).sum(1), weights=p[cohort])) / scale
        dual = rho * np.linalg.norm(z - old) / scale
        yield z, primal, dual, rho
        if balance:
            rho *= 2 if primal > 10 * dual else 0.5 if dual > 10 * primal else 1


def five_steps(i, x, target, rho):
    A, b, _ = quadratics()
    for _ in range(5):
        x = x - 0.1 * (A[i] @ x + b[i] + rho * (x - target))
    return x


def exactly(i, x, target, rho):
    A, b, _ = quadratics()
    return np.linalg.solve(A[i] + rho * np.eye(len(x)), rho * target - b[i])


def assert_follows(result, expected, tolerance):
    z, *columns = zip(*expected, strict=True)
    np.testing.assert_allclose(result.model, z[-1], atol=tolerance)
    for key, column in zip(("primal_residual", "dual_residual", "rho"), columns, strict=True):
        np.testing.assert_allclose([line[key] for line in result.history], column, atol=tolerance)


def test_the_absent_count_with_stale_values_and_the_unseen_with_the_initial_model():
    result = affine(QUADRATICS, {"name": "admm", "rho": 0.7}, rounds=12, clients={"per_round": 2})
    cohorts = np.array(result.records["client"].to_pylist(), int).reshape(12, 2).tolist()
    assert_follows(result, textbook(12, 0.7, five_steps, cohorts), 1e-10)


@pytest.mark.parametrize("rho", [0.01, 100.0])
def test_exact_solves_with_balancing_follow_the_textbook(rho):
    algorithm = {"name": "admm", "rho": rho, "balance": True, "solver": "lbfgs"}
    result = affine(QUADRATICS, algorithm, rounds=15, lr=None, steps=None)
    assert len({line["rho"] for line in result.history}) > 3
    assert_follows(result, textbook(15, rho, exactly, balance=True), 1e-8)


def test_a_given_rho_stays_fixed_and_balancing_rescues_a_bad_one():
    fixed, balanced = (
        affine(QUADRATICS, {"name": "admm", "rho": 0.001, **more}, rounds=150) for more in ({}, {"balance": True})
    )
    assert {line["rho"] for line in fixed.history} == {0.001}
    assert relative_error(balanced.model) < 1e-8 < 1e-2 < relative_error(fixed.model)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.slow
def test_untuned_at_any_curvature(tmp_path, scale):
    A, b, p = quadratics()
    np.savez(tmp_path / "scaled.npz", A=A * scale, b=b * scale, weights=p)
    assert relative_error(affine(tmp_path / "scaled.npz", "admm", rounds=400, lr=0.1 / scale).model) < 1e-8


def test_it_stops_at_the_first_round_with_both_residuals_under_the_tolerance():
    result = affine(QUADRATICS, {"name": "admm", "rho": 1.0, "tolerance": 1e-6}, rounds=1000)
    worst = [max(line["primal_residual"], line["dual_residual"]) for line in result.history]
    assert result.status == "converged"
    assert worst[-1] < 1e-6 <= min(worst[:-1])
    assert relative_error(result.model) < 1e-4


def test_l2_gives_the_ridge_solution():
    result = affine(QUADRATICS, {"name": "admm", "l2": 0.5}, rounds=400, clients={"per_round": 3})
    assert relative_error(result.model, l2=0.5) < 1e-8


def test_l1_gives_the_lasso_with_its_exact_zeros():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((90, 8)) + np.repeat(rng.standard_normal((3, 8)), 30, axis=0)
    y = x[:, 0] * 2 - x[:, 3] + 0.1 * rng.standard_normal(90)
    # scikit-learn's squared error has a factor of a half.
    expected = Lasso(alpha=0.1, fit_intercept=False, tol=1e-14).fit(x, y).coef_
    clients = list(zip(np.split(x, [20, 60]), np.split(y, [20, 60]), strict=True))
    algorithm = fedkeel.ADMM(l1=0.2, tolerance=1e-9)
    found = fedkeel.fit(
        seeded(nn.Linear, 8, 1, False),
        clients,
        algorithm,
        rounds=900,
        dtype="float64",
        local_steps=5,
        local_batch_size=90,
    ).model.weight[0]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-6)
    assert (found == 0).tolist() == (expected == 0).tolist() != [False] * 8


@pytest.mark.slow
def test_the_logistic_example_reaches_scikit_learns_solution():
    rows = TwoGaussians().read(Reading(0, None, None)).examples
    expected = LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cholesky").fit(rows.x, rows.y)
    result = fedkeel.run("admm-logistic")
    np.testing.assert_allclose(result.weights["1.weight"], expected.coef_, atol=1e-7)
    assert result.final["distance"] < 1e-8


@pytest.mark.parametrize("chunks", [4, 0], ids=["in one step", "chunk by chunk"])
def test_exact_solves_reach_the_ridge_solution_on_rows(monkeypatch, chunks):
    monkeypatch.setattr("fedkeel.problems.row_trainer._CHUNKS_IN_ONE_STEP", chunks)
    clients = [(x, x[:, 0] + y) for x, y in blobs([9, 30], (3,))]
    x, y = (np.concatenate(part).astype(float) for part in zip(*clients, strict=True))
    algorithm = fedkeel.ADMM(solver="lbfgs", tolerance=1e-7)
    result = fedkeel.fit(
        seeded(nn.Linear, 3, 1, False).double(), clients, algorithm, rounds=200, local_weight_decay=0.5
    )
    expected = np.linalg.solve(2 * x.T @ x / 39 + 0.5 * np.eye(3), 2 * x.T @ y / 39)
    np.testing.assert_allclose(result.weights["weight"][0], expected, atol=1e-5)


def test_a_shrinking_tolerance_saves_local_steps():
    result = affine(QUADRATICS, {"name": "admm", "rho": 1.0, "local_tolerance": 1.0}, rounds=60, steps=50)
    steps = result.records["steps"].to_numpy()
    assert 1 <= steps.min() < steps.max() < 50
    assert relative_error(result.model) < 1e-3


def test_clipped_gradients_keep_an_unscaled_network_finite():
    clients = [(100 * x, y) for x, y in blobs([40] * 4)]
    result = fedkeel.fit(mlp(), clients, fedkeel.ADMM(), rounds=30, local_clip=1.0, test=clients)
    assert result.final["test_accuracy"] > 0.9


def test_an_operator_without_a_loss_is_refused_by_the_exact_solver():
    with pytest.raises(fedkeel.Error, match="symmetric"):
        affine(REFERENCE / "game.npz", {"name": "admm", "solver": "lbfgs"}, rounds=1, lr=None, steps=None)


def test_lbfgs_finds_the_bottom_of_rosenbrocks_valley_for_each_row():
    def evaluate(points):
        a, b = points.T
        value = (1 - a) ** 2 + 100 * (b - a**2) ** 2
        return value[:, None], torch.stack([2 * (a - 1) - 400 * a * (b - a**2), 200 * (b - a**2)], 1)

    starts = torch.tensor([[-1.2, 1], [1, 1], [3, -2]], dtype=torch.float64)
    found = lbfgs.minimise(evaluate, starts, torch.full((3, 1), 1e-10), 1000)
    torch.testing.assert_close(found, torch.ones_like(starts))
