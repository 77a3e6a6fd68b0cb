"""Momentum and look-ahead at the server, against the recursions written out in NumPy."""

import tomllib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transports.sites.in_process import assert_as_simulated, small

import fedkeel
from support import QUADRATICS, affine, assert_same_bits, experiment_in, quadratics, relative_error, scalars

LR, STEPS = 0.1, 5
START = np.load(QUADRATICS)["x0"]


def mean_update(start, pull=0.0):
    matrices, offsets, p = quadratics()
    y = np.tile(start, (len(p), 1))
    for _ in range(STEPS):
        y = y - LR * (np.einsum("kij,kj->ki", matrices, y) + offsets + pull * (y - start))
    return p @ y - start


def by_hand(momentum, lookahead, rounds, lr=1.0, pull=0.0):
    x, m = START, 0
    for _ in range(rounds):
        m = momentum * m + lr * mean_update(x + lookahead * m, pull)
        x = x + m
    return x


@given(st.floats(0, 0.95), st.floats(0, 0.95), st.floats(0.3, 1.5))
def test_the_model_is_x_and_clients_start_ahead_of_it(momentum, lookahead, lr):
    result = affine(QUADRATICS, rounds=4, server={"momentum": momentum, "lookahead": lookahead, "lr": lr})
    np.testing.assert_allclose(result.model, by_hand(momentum, lookahead, 4, lr), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "server", "expected"),
    [
        ("fedavg", {"momentum": 0.6}, {"momentum": 0.6, "lookahead": 0}),
        ("fedavg", {"lookahead": 0.6}, {"momentum": 0.6, "lookahead": 0.6}),
        ("fedavg", {"lookahead": True}, {"momentum": 0.85, "lookahead": 0.85}),
        ("fedavg", {"momentum": 0.6, "lookahead": True}, {"momentum": 0.6, "lookahead": 0.6}),
        ("fedavgm", {"momentum": 0.6, "lookahead": True, "lr": 0.5}, {"momentum": 0.6, "lookahead": 0.6, "lr": 0.5}),
        ("fedacg", {}, {"momentum": 0.85, "lookahead": 0.85, "pull": 0.01}),
        ("fedacg", {"momentum": 0.5}, {"momentum": 0.5, "lookahead": 0.5, "pull": 0.01}),
        ("fedacg", {"momentum": 0}, {"momentum": 0, "lookahead": 0, "pull": 0.01}),
        ("fedacg", {"lookahead": False}, {"momentum": 0.85, "lookahead": 0, "pull": 0.01}),
    ],
    ids=str,
)
def test_what_the_keys_mean(name, server, expected):
    result = affine(QUADRATICS, name, rounds=6, server=server)
    np.testing.assert_allclose(result.model, by_hand(rounds=6, **expected), atol=1e-12)


def test_adagrad_has_no_momentum_of_its_own_so_it_gets_the_usual():
    given, spelt_out = (
        affine(QUADRATICS, "fedadagrad", rounds=4, server=server).model
        for server in ({"lookahead": True}, {"lookahead": 0.85, "momentum": 0.85})
    )
    assert torch.equal(given, spelt_out) and not torch.equal(given, affine(QUADRATICS, "fedadagrad", rounds=4).model)


def test_adam_looks_ahead_along_its_own_last_step():
    x, m, last = START, 0, 0
    v = np.full_like(x, 1e-6)
    for _ in range(5):
        update = mean_update(x + 0.9 * last)
        m, v = 0.9 * m + 0.1 * update, 0.99 * v + 0.01 * update**2
        last = 0.01 * m / (np.sqrt(v) + 1e-3)
        x = x + last
    np.testing.assert_allclose(affine(QUADRATICS, "fedadam", rounds=5, server={"lookahead": True}).model, x, atol=1e-12)


@pytest.mark.parametrize(
    "algorithm",
    ["scaffold", "feddyn", {"name": "fedsub", "ratio": 1.0}, {"name": "extragradient", "correct_drift": True}],
    ids=str,
)
def test_momentum_leaves_the_exact_solution_where_it_is(algorithm):
    result = affine(QUADRATICS, algorithm, rounds=250, lr=0.05, server={"momentum": 0.3, "lookahead": True})
    assert relative_error(result.model) < 1e-8


def test_an_averaged_result_takes_no_momentum_of_its_own(tmp_path):
    algorithm = {"name": "extragradient", "iterate": "average"}
    result = affine(scalars(tmp_path, [1.0], [-1.0]), algorithm, rounds=4, steps=1, server={"lookahead": 0.5})
    z, velocity, points = 0.0, 0.0, []
    for _ in range(4):
        start = z + 0.5 * velocity
        points.append(start - LR * (start - 1))
        velocity = start - LR * (points[-1] - 1) - z
        z += velocity
    assert result.model.item() == pytest.approx(np.mean(points))


@dataclass(frozen=True)
class Own(fedkeel.Algorithm):
    def client(self, local, mine, message):
        assert list(message) == ["x"]
        return fedkeel.Reply(updates={"dx": local.descend(message.x)})

    def round(self, server, cohort):
        return fedkeel.State(x=server.x + cohort.aggregate(server).dx)


def test_an_algorithm_of_the_users_own_gets_them_unchanged():
    module, clients = torch.nn.Linear(2, 1), [(torch.eye(2), torch.ones(2, 1) / 2)] * 2
    own, plain = (fedkeel.fit(module, clients, algorithm=a, rounds=4, server_lookahead=0.7) for a in (Own(), "fedavg"))
    assert_same_bits(own.weights, plain.weights)


def test_the_point_that_is_sent_meets_the_constraints(tmp_path):
    # From 0.1 and 0.19, look-ahead would start at 0.271, and momentum would end beyond that.
    box = {"name": "box", "lower": 0.0, "upper": 0.2}
    result = affine(scalars(tmp_path, [1.0], [-1.0]), rounds=5, steps=1, server={"lookahead": 0.9}, constraints=[box])
    assert result.model.item() == 0.2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("local", "server.momentum would be ignored: local has no server step"),
        ("gossip", "server.momentum would be ignored: gossip has no server step"),
        ("admm", 'server.momentum cannot be used with admm: .* algorithm.start = "consensus"'),
        ("dual_averaging", "server.momentum cannot be used with dual_averaging: its dual point"),
    ],
)
def test_refusals(name, message):
    with pytest.raises(fedkeel.Error, match=message):
        affine(QUADRATICS, name, rounds=1, server={"momentum": 0.5})


def test_looking_ahead_along_no_momentum_is_refused():
    with pytest.raises(fedkeel.Error, match=r"server\.lookahead would be ignored"):
        affine(QUADRATICS, rounds=1, server={"momentum": 0, "lookahead": True})


def test_a_resumed_run_keeps_its_velocity(tmp_path):
    experiment = experiment_in(tmp_path, algorithm={"name": "fedacg"}, clients={"per_round": 2})
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    saved = tomllib.loads((tmp_path / "run" / "experiment.toml").read_text())
    resumed = fedkeel.run(saved | {"rounds": 6}, tmp_path / "run", resume=True)
    assert_same_bits(resumed.weights, fedkeel.run(experiment).weights)


def test_sites_give_the_simulations_result(tmp_path):
    assert_as_simulated(small(tmp_path, server={"momentum": 0.8, "lookahead": 0.5}), tmp_path)


def test_fedavgms_momentum_does_not_pass_to_the_other_variants(tmp_path):
    experiment = experiment_in(tmp_path, rounds=3, algorithm={"name": "fedavgm"}, server={"momentum": 0.5})
    (plain,) = fedkeel.compare(experiment, ["fedavg"], seeds=1, workers=1).runs["fedavg"]
    assert plain.final == fedkeel.run(experiment_in(tmp_path, rounds=3)).final
