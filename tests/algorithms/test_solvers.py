"""Solvers for games, against closed forms and plain NumPy."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedkeel
from support import REFERENCE, affine, blobs, flat, mlp, scalars

GAME = REFERENCE / "game.npz"
SOLVERS = ["extragradient", "ogda", "lippax", "lippax_adaptive", "dual_averaging"]


def rotation(folder, strength=1.0):
    """min over a, max over b of `strength a b`, from (1, 0). As a complex number, F(z) = -i strength z."""
    np.savez(folder / "rotation.npz", A=[[[0, strength], [-strength, 0]]] * 2, b=np.zeros((2, 2)), x0=[1.0, 0])
    return folder / "rotation.npz"


def as_complex(result):
    return complex(*result.model.tolist())


def error(result):
    with np.load(GAME) as game:
        p = game.get("weights", np.ones(len(game["b"])))
        solution = np.linalg.solve(np.tensordot(p, game["A"], 1), -p @ game["b"])
    return np.linalg.norm(result.model.numpy() - solution) / np.linalg.norm(solution)


def test_on_a_bilinear_game_fedavg_spirals_out_and_lippax_converges(tmp_path):
    outwards = affine(rotation(tmp_path), rounds=20, lr=0.3)
    assert as_complex(outwards) == pytest.approx((1 + 0.3j) ** 100)
    assert abs(as_complex(outwards)) > 70
    assert abs(as_complex(affine(rotation(tmp_path), "lippax", rounds=60, lr=0.5))) < 1e-10


@given(st.floats(0.05, 0.9), st.floats(0.2, 5))
def test_the_inner_step_chosen_for_the_user_is_the_formulas(tmp_path_factory, eta_l, strength):
    eta, folder = eta_l / strength, tmp_path_factory.mktemp("game")
    inner, u = eta / (1 + eta_l) ** 2, 1
    for _ in range(5):
        u -= inner * (-1j * strength * u + (u - 1) / eta)
    result = affine(rotation(folder, strength), "lippax", rounds=1, lr=eta, steps=2)
    assert as_complex(result) == pytest.approx((1 + 1j * eta_l * u) ** 2, abs=1e-9)
    assert result.history[0]["operator_calls"] == 2 * (2 * 6 + 2)


def test_one_inner_step_at_the_full_rate_is_extragradient():
    lippax = affine(GAME, {"name": "lippax", "inner_steps": 1, "inner_lr": 0.1}, rounds=3)
    torch.testing.assert_close(lippax.model, affine(GAME, "extragradient", rounds=3).model, rtol=0, atol=1e-14)


@pytest.mark.parametrize("clients", [{}, {"per_round": 3, "failure_rate": 0.1}], ids=["all", "half and lossy"])
def test_corrected_lippax_falls_linearly_where_the_plain_one_stalls(clients):
    plain = {"name": "lippax", "inner_steps": 2}
    corrected = affine(GAME, plain | {"correct_drift": True}, rounds=400, steps=3, clients=clients, evaluate_every=50)
    assert error(corrected) < 1e-10
    distances = [line["distance"] for line in corrected.history if line.get("distance", 0) > 1e-13]
    assert all(later < earlier / 5 for earlier, later in pairwise(distances))
    assert error(affine(GAME, plain, rounds=100, steps=3, clients=clients)) > 0.03


def test_the_average_is_over_every_point_looked_ahead_to(tmp_path):
    z, ahead = 1, []
    for _ in range(4 * 3):
        ahead.append(z + 0.2j * z)
        z += 0.2j * ahead[-1]
    result = affine(rotation(tmp_path), {"name": "extragradient", "iterate": "average"}, rounds=4, steps=3, lr=0.2)
    assert as_complex(result) == pytest.approx(np.mean(ahead))


def test_ogda_with_one_step_warns_or_remembers(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="algorithm.remember"):
        assert as_complex(affine(rotation(tmp_path), "ogda", rounds=9, steps=1)) == pytest.approx((1 + 0.1j) ** 9)
    z, previous = 1, -1j
    for _ in range(9):
        z, previous = z - 0.1 * (-2j * z - previous), -1j * z
    result = affine(rotation(tmp_path), {"name": "ogda", "remember": True}, rounds=9, steps=1)
    assert as_complex(result) == pytest.approx(z)


def test_smoothing_has_the_stated_scale(tmp_path):
    # With F(x) = x from 0, one inner step gives u = -inner_lr smoothing s, and the extra step -eta u.
    np.savez(tmp_path / "one.npz", A=np.eye(900)[None], b=np.zeros((1, 900)))
    algorithm = {"name": "lippax", "inner_steps": 1, "inner_lr": 0.5, "smoothing": 3.0}
    moved = affine(tmp_path / "one.npz", algorithm, rounds=1, steps=1).model
    assert float(moved.std()) == pytest.approx(0.1 * 0.5 * 3, rel=0.08)


def test_dual_averaging_follows_its_rule_and_is_sparse(tmp_path):
    offsets = np.array([[-2.0, 0.9, 1.5], [-1.0, -1.1, 0.5]])
    np.savez(tmp_path / "lasso.npz", A=[np.eye(3)] * 2, b=offsets)

    def prox(s, t):
        return np.sign(s) * np.maximum(abs(s) - 0.4 * t, 0) / (1 + 0.5 * t)

    mean = np.zeros(3)
    for round in range(3):
        s = np.tile(mean, (2, 1))
        for n in range(2 * round, 2 * round + 2):
            s = s - 0.3 * (prox(s - 0.3 * (prox(s, 0.3 * n) + offsets), 0.3 * (n + 1)) + offsets)
        mean = s.mean(0)
    algorithm = {"name": "dual_averaging", "l1": 0.4, "l2": 0.5}
    result = affine(tmp_path / "lasso.npz", algorithm, rounds=3, steps=2, lr=0.3)
    np.testing.assert_allclose(result.model, prox(mean, 0.3 * 6), atol=1e-14)
    assert result.model[1] == 0
    assert result.history[-1]["nonzeros"] == 2


def test_device_classes_set_the_prior_the_pull_and_the_weight(tmp_path):
    groups = [{"ids": [0], "noise_prior": 0.19, "lam": 1.0}, {"ids": [1], "precision": "float16"}]
    path = scalars(tmp_path, [0.0, 0.0, 0.0], [1.0, 2.0, 4.0])
    result = affine(path, "lippax_adaptive", rounds=1, steps=2, clients={"groups": groups})
    moves = [-0.1 * offset * (2 - 0.2 * lam) for offset, lam in ((1, 1.0), (2, 0.1), (4, 0.1))]
    expected = 0.1 * np.average(moves, weights=[1 / 0.2, 0.5 / 0.06, 1 / 0.06])
    # The float16 client's operator is a constant that float16 holds exactly.
    assert result.model.item() == pytest.approx(expected)


def test_ramp_drops_the_largest_tenth_and_the_radius_bounds_the_rest(tmp_path):
    path = scalars(tmp_path, [0.0] * 10, [1.0] * 9 + [500.0])
    result = affine(path, "lippax_adaptive", rounds=1, steps=1)
    assert result.model.item() == pytest.approx(-0.01)
    assert result.records["reason"].to_pylist() == [None] * 9 + ["distrusted"]
    bounded = affine(path, {"name": "lippax_adaptive", "radius": 0.02}, rounds=1, steps=1)
    assert bounded.model.item() == pytest.approx(-0.002)


@pytest.mark.parametrize("name", ["fedavg", "extragradient"])
def test_a_devices_gradient_noise_and_precision_reach_any_algorithm(tmp_path, name):
    np.savez(tmp_path / "flat.npz", A=np.zeros((1, 900, 900)), b=np.full((1, 900), 0.1))

    def moved(**device):
        return affine(tmp_path / "flat.npz", name, rounds=1, steps=4, clients={"groups": [{"ids": [0]} | device]}).model

    assert float(moved(gradient_noise=2.0).std()) == pytest.approx(0.1 * 2.0 * 4**0.5, rel=0.08)
    np.testing.assert_allclose(moved(precision="float16"), -0.4 * float(np.float16(0.1)), rtol=1e-12)


def test_steps_through_the_oracle_are_the_kernels_own():
    clients, settings = blobs([23, 7, 40]), {"local_momentum": 0.5, "local_weight_decay": 0.01, "local_epochs": 2}
    model, algorithm = mlp(torch.nn.BatchNorm1d(16)).double(), fedkeel.FedProx(mu=0.3)
    direct = fedkeel.fit(model, clients, algorithm, rounds=2, **settings)
    groups = [{"ids": [0], "gradient_noise": 0.0}]
    stepped = fedkeel.fit(model, clients, algorithm, rounds=2, clients_groups=groups, **settings)
    torch.testing.assert_close(stepped.model.state_dict(), direct.model.state_dict())
    assert stepped.history[-1]["train_loss"] == pytest.approx(direct.history[-1]["train_loss"])


@pytest.mark.parametrize("name", SOLVERS)
def test_supervised_training_runs_under_every_solver_on_every_kernel(name):
    clients, test = blobs([30, 9, 41]), blobs([30, 9, 41, 60])[-1]
    runs = [
        fedkeel.fit(mlp(), clients, name, rounds=4, test=test, local_lr=0.15, server_lr=1.0, engine_kernel=kernel)
        for kernel in ("auto", "loop")
    ]
    assert runs[0].final["test_accuracy"] > 0.85
    torch.testing.assert_close(flat(runs[0].model), flat(runs[1].model), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "tables", "complaint"),
    [
        ("lippax", {"local": {"momentum": 0.9}}, "local.momentum cannot be used with lippax"),
        ("ogda", {"clients": {"groups": [{"ids": [0], "lam": 1.0}]}}, r"groups\[1\].lam cannot be used"),
        ({"name": "dual_averaging", "l1": 0.1, "penalised": ["w*"]}, {}, "penalised has w"),
        ("ssf", {"constraints": [{"name": "nonnegative"}]}, "out of the subspace"),
    ],
)
def test_what_a_solver_cannot_honour_is_refused(algorithm, tables, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        affine(GAME, algorithm, rounds=1, **tables)


def test_a_players_rate_does_not_move_a_regularised_solution(tmp_path):
    np.savez(tmp_path / "two.npz", A=[np.eye(2)], b=[[-1.0, -1.0]])
    for name in ("admm", "dual_averaging"):
        result = affine(tmp_path / "two.npz", {"name": name, "l1": 0.2, "l2": 1.0}, rounds=80, rates={"x[0:1]": 3.0})
        np.testing.assert_allclose(result.model, [0.4, 0.4], atol=0.01)


def test_damping_part_of_a_ball_is_refused():
    algorithm, ball = fedkeel.DualAveraging(l2=1.0, penalised=["*.weight"]), [{"name": "ball", "radius": 1.0}]
    with pytest.raises(fedkeel.Error, match="all of a ball"):
        fedkeel.fit(mlp(), blobs([9]), algorithm, rounds=1, constraints=ball)
