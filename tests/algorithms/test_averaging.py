"""FedAvg, its server optimisers, FedProx, FedNova and the baselines, against values worked by hand."""

import math

import numpy as np
import pytest
import torch

import fedkeel
from support import QUADRATICS, affine, blobs, flat, mlp, quadratics, relative_error, scalars


@pytest.fixture
def unit_updates(tmp_path):
    """With one step at rate 1, every round's update is exactly 1."""
    return lambda algorithm, rounds, **server: affine(
        scalars(tmp_path, [0], [-1]), algorithm, rounds=rounds, lr=1, steps=1, server=server
    )


def test_fedadam_has_no_bias_correction(unit_updates):
    assert unit_updates("fedadam", 1, lr=0.1).model.item() == pytest.approx(0.0990050, abs=1e-7)


def test_server_momentum_is_not_damped(unit_updates):
    assert [unit_updates("fedavgm", rounds).model.item() for rounds in (1, 2)] == pytest.approx([1, 2.9])


def test_moments_and_effective_step_are_recorded(unit_updates):
    (line,) = unit_updates("fedadam", 1, lr=0.1).history
    v = 0.99e-6 + 0.01
    assert line["first_moment_norm"] == pytest.approx(0.1)
    for statistic in ("min", "median", "max"):
        assert line[f"second_moment_{statistic}"] == pytest.approx(v)
        assert line[f"effective_lr_{statistic}"] == pytest.approx(0.1 / (math.sqrt(v) + 1e-3))


def test_warm_up_then_cosine(unit_updates):
    result = unit_updates("fedavg", 6, lr=2.0, warmup=2, schedule="cosine")
    rates = [1, 2, 2, 1 + math.sqrt(0.5), 1, 1 - math.sqrt(0.5)]
    assert [line["server_lr"] for line in result.history] == pytest.approx(rates)
    assert result.model.item() == pytest.approx(sum(rates))


def test_fedavg_stalls_at_its_known_bias():
    matrices, offsets, p = quadratics()
    identity = np.eye(offsets.shape[1])
    reach = identity - np.linalg.matrix_power(identity - 0.1 * matrices, 5)
    optima = np.linalg.solve(matrices, -offsets[..., None])
    limit = np.linalg.solve(np.tensordot(p, reach, 1), np.tensordot(p, reach @ optima, 1))[:, 0]
    result = affine(QUADRATICS, rounds=150)
    np.testing.assert_allclose(result.model, limit, atol=1e-9)
    assert result.final["distance"] == pytest.approx(relative_error(result.model))
    assert result.final["distance"] > 0.05


def test_fedprox_pulls_towards_a_fixed_anchor(tmp_path):
    result = affine(scalars(tmp_path, [1], [-1]), {"name": "fedprox", "mu": 1}, rounds=1, steps=2)
    assert result.model.item() == pytest.approx(0.18)


def test_fednova_divides_each_move_by_its_steps(tmp_path):
    # Moves of 0.1 in one step and 1.5 in five, with weights 1/4 and 3/4.
    path = scalars(tmp_path, [0, 0], [-1, -3], weights=[1, 3])
    result = affine(path, "fednova", rounds=1, clients={"groups": [{"ids": ["0"], "steps": 1}]})
    assert result.model.item() == pytest.approx((1 / 4 + 15 / 4) * (0.1 / 4 + 0.3 * 3 / 4))


def test_local_gives_each_client_its_own_minimum_and_sends_nothing(tmp_path):
    result = affine(scalars(tmp_path, [1, 4], [0, -4], x0=[3]), "local", rounds=50, out=tmp_path / "run")
    for models in (result.models, fedkeel.load(tmp_path / "run").models):
        assert {name: x.item() for name, x in models.items()} == pytest.approx({"0": 0, "1": 1}, abs=1e-9)
    assert result.summary["bytes_up"] == result.summary["bytes_down"] == 0
    assert not (tmp_path / "run" / "model.safetensors").exists()
    with pytest.raises(fedkeel.Error, match=r"result\.models"):
        _ = result.model


def test_local_scores_each_row_by_its_own_clients_model():
    (x, y), (x_test, y_test) = (
        part for rows in blobs([80]) for part in zip(*(np.split(a, 2) for a in rows), strict=True)
    )
    # The two clients disagree on every label, so no one model could serve both.
    result = fedkeel.fit(
        mlp(), [(x, y), (x, (y + 1) % 3)], "local", rounds=20, test=[(x_test, y_test), (x_test, (y_test + 1) % 3)]
    )
    assert result.final["test_accuracy_worst"] > 0.9


def test_centralized_is_gradient_descent_on_the_pooled_rows():
    clients, model = blobs([5, 9, 20]), mlp()
    result = fedkeel.fit(model, clients, "centralized", rounds=3, local_batch_size=100, local_lr=0.1)
    x, y = (torch.from_numpy(np.concatenate(part)) for part in zip(*clients, strict=True))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    torch.testing.assert_close(flat(result.model), flat(model))
    assert result.summary["bytes_up"] == 0
