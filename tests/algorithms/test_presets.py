"""The presets for networks, the keys that they stand for, and local momentum under control variates."""

import tomllib

import numpy as np
import pytest
import torch
from transports.sites.in_process import assert_as_simulated, small

import fedkeel
from support import QUADRATICS, affine, assert_same_bits, experiment_in, quadratics, relative_error, scalars

WITH_PRESET = ["scaffold", "ssf", "admm"]
UNRELIABLE = {"per_round": 3, "failure_rate": 0.1}
LR, STEPS = 0.1, 5
START = np.load(QUADRATICS)["x0"]


def network(name, **keys):
    return {"name": name, "preset": "network", **keys}


def moves(start, shift, pull=0.0, momentum=0.0):
    """Each client's, and the mean of its gradients with the weights that they have in that move."""
    matrices, offsets, _ = quadratics()
    y = np.tile(start, (len(offsets), 1))
    velocity, gradients = 0, []
    for _ in range(STEPS):
        gradients.append(np.einsum("kij,kj->ki", matrices, y) + offsets)
        velocity = momentum * velocity + gradients[-1] + shift + pull * (y - start)
        y = y - LR * velocity
    weights = [sum(momentum**later for later in range(STEPS - step)) for step in range(STEPS)]
    return y - start, np.average(gradients, 0, weights)


@pytest.mark.parametrize("name", ["scaffold", "ssf"])
@pytest.mark.parametrize("single_upload", [False, True])
@pytest.mark.parametrize(("damping", "momentum"), [(0.3, 0.0), (1.0, 0.9)])
def test_a_control_variate_moves_towards_the_clients_mean_gradient(name, single_upload, damping, momentum):
    _, offsets, p = quadratics()
    x, controls = START, np.zeros_like(offsets)
    for _ in range(4):
        moved, gradients = moves(x, p @ controls - controls, momentum=momentum)
        controls += damping * (gradients - controls)
        x = x + p @ moved
    keys = {"damping": damping, "single_upload": single_upload} | ({"ratio": 1.0} if name == "ssf" else {})
    result = affine(QUADRATICS, {"name": name, **keys}, rounds=4, local={"momentum": momentum})
    np.testing.assert_allclose(result.model, x, atol=1e-12)


@pytest.mark.parametrize("name", WITH_PRESET)
def test_automatic_damping_is_a_fiftieth_when_all_take_part(name):
    automatic, fixed = (affine(QUADRATICS, network(name, damping=damping), rounds=5) for damping in ("auto", 0.02))
    np.testing.assert_array_equal(automatic.model, fixed.model)


def test_automatic_damping_follows_the_rounds_between_visits():
    # ADMM shows its damping as rho eta K.
    result = affine(QUADRATICS, network("admm"), rounds=40, clients={"per_round": 2})
    records, last, expected = result.records.to_pylist(), {}, []
    for round in range(1, 41):
        asked = [row["client"] for row in records if row["round"] == round]
        expected.append(min(0.1, 0.02 * np.mean([round - last.get(client, 0) for client in asked])))
        last |= dict.fromkeys(asked, round)
    assert 0.1 in expected and len(set(expected)) > 3
    np.testing.assert_allclose([line["rho"] * LR * STEPS for line in result.history], expected)


def test_fednova_normalises_by_the_weight_of_the_gradients(tmp_path):
    # Under constant gradients, 1 and 3 steps at momentum 0.5 go as far as 1 and 1 + 1.5 + 1.75 plain ones.
    path = scalars(tmp_path, [1e-30, 1e-30], [-1.0, -3.0])
    groups = {"groups": [{"ids": [1], "steps": 3}]}
    result = affine(path, "fednova", rounds=1, steps=1, local={"momentum": 0.5}, clients=groups)
    assert result.model.item() == pytest.approx(LR * (1 + 4.25) / 2 * (1 + 3) / 2)


def test_admm_from_the_consensus():
    _, offsets, p = quadratics()
    z, u = START, np.zeros_like(offsets)
    rho, damping, l1 = 0.4, 0.3, 0.2
    for _ in range(4):
        x = z + moves(z, rho * u, pull=rho)[0]
        u += x - z
        before, mean = z, p @ x + damping * p @ u
        z = np.sign(mean) * np.maximum(np.abs(mean) - damping * l1 / rho, 0)
    algorithm = {"name": "admm", "start": "consensus", "rho": rho, "damping": damping, "l1": l1}
    result = affine(QUADRATICS, algorithm, rounds=4)
    np.testing.assert_allclose(result.model, z, atol=1e-12)
    scale, last = 1 + np.linalg.norm(z), result.history[-1]
    assert last["primal_residual"] == pytest.approx(np.sqrt(p @ np.square(x - z).sum(1)) / scale)
    assert last["dual_residual"] == pytest.approx(rho / damping * np.linalg.norm(z - before) / scale)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_PRESET)
def test_exact_with_half_the_clients_lost_replies_and_unequal_steps(name):
    groups = [{"ids": [0, 1], "steps": 2}]
    rounds = 9000 if name == "ssf" else 1800  # The same upload.
    result = affine(QUADRATICS, network(name), rounds=rounds, clients=UNRELIABLE | {"groups": groups})
    assert relative_error(result.model) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaffold", "ssf"])
def test_exact_under_local_momentum(name):
    result = affine(QUADRATICS, name, rounds=1200, lr=0.03, local={"momentum": 0.9}, clients=UNRELIABLE)
    assert relative_error(result.model) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"balance": True}, {"solver": "lbfgs"}], ids=str)
def test_admm_keeps_its_regulariser_and_stops_by_its_residuals(keys):
    matrices, offsets, p = quadratics()
    algorithm = network("admm", l1=0.3, l2=0.1, tolerance=1e-9, **keys)
    local = {"local": {"lr": LR, "steps": STEPS}} if "solver" not in keys else {}
    data = {"name": "affine", "path": str(QUADRATICS)}
    result = fedkeel.run({"rounds": 3000, "dtype": "float64", "data": data, "algorithm": algorithm, **local})
    z = result.model.numpy()
    gradient = np.tensordot(p, matrices, 1) @ z + p @ offsets + 0.1 * z
    assert result.status == "converged" and 0 < np.count_nonzero(z) < len(z)
    np.testing.assert_allclose(gradient[z != 0], -0.3 * np.sign(z[z != 0]), atol=1e-6)
    assert (np.abs(gradient[z == 0]) <= 0.3).all()


@pytest.mark.parametrize("name", WITH_PRESET)
def test_the_folder_records_what_the_preset_stood_for(tmp_path, name):
    experiment = experiment_in(tmp_path, algorithm=network(name, damping=0.5), clients={"per_round": 3})
    whole = fedkeel.run(experiment)
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    saved = tomllib.loads((tmp_path / "run" / "experiment.toml").read_text()) | {"rounds": 6}
    assert saved["algorithm"]["damping"] == 0.5 and saved["server"]["lookahead"] is True
    assert_same_bits(fedkeel.run(saved, tmp_path / "run", resume=True).weights, whole.weights)
    del saved["algorithm"]["preset"]
    assert_same_bits(fedkeel.run(saved).weights, whole.weights)


@pytest.mark.parametrize("name", WITH_PRESET)
def test_sites_give_the_simulations_result(tmp_path, name):
    assert_as_simulated(small(tmp_path, algorithm=network(name)), tmp_path)


def test_bytes():
    module, clients = torch.nn.Linear(10, 4, bias=False), [(torch.eye(10), torch.zeros(10, 4) + 0.5)] * 3
    whole, part = 3 * 40 * 4, 3 * 8 * 4

    def sent(algorithm, **tables):
        history = fedkeel.fit(module, clients, algorithm=algorithm, rounds=3, **tables).history
        return [(line["bytes_up"], line["bytes_down"]) for line in history]

    assert sent(fedkeel.Scaffold(preset="network")) == [(whole, 2 * whole)] * 3
    assert sent(fedkeel.ADMM(preset="network")) == [(whole, whole)] * 3
    assert sent(fedkeel.SSF(preset="network", ratio=0.2)) == [(part, whole + part), (part, 2 * part), (part, 2 * part)]


@pytest.mark.parametrize(("key", "value"), [("damping", 0.5), ("preset", "network")])
def test_admm_refuses_what_would_do_nothing_from_the_previous_solve(key, value):
    with pytest.raises(fedkeel.Error, match=f"algorithm.{key} would be ignored"):
        affine(QUADRATICS, {"name": "admm", "start": "previous", key: value}, rounds=1)


def test_a_published_rule_that_diverges_on_a_network_names_its_preset(tmp_path):
    experiment = experiment_in(tmp_path, algorithm={"name": "scaffold"}, local={"lr": 1e6})
    with pytest.warns(fedkeel.RunWarning, match='diverged .* Try algorithm.preset = "network"'):
        fedkeel.run(experiment)
    for changes in {"model": {"name": "linear"}, "server": {"lr": 1e30}}, {"algorithm": network("scaffold")}:
        with pytest.warns(fedkeel.RunWarning) as caught:
            assert fedkeel.run(experiment | changes).status == "diverged"
        assert not any("preset" in str(warning.message) for warning in caught)


def test_so_does_one_that_stays_where_it_began(tmp_path):
    experiment = experiment_in(tmp_path, rounds=20, algorithm={"name": "admm"}, local={"lr": 1e-6})
    with pytest.warns(fedkeel.RunWarning, match='held-out loss ended at .* Try algorithm.preset = "network"'):
        fedkeel.run(experiment)
    assert not fedkeel.run(experiment | {"local": {"lr": 0.1}}).summary["warnings"]


def test_what_a_preset_filled_in_does_not_pass_to_other_algorithms(tmp_path):
    fedkeel.run(experiment_in(tmp_path, algorithm=network("scaffold")), tmp_path / "run")
    runs = fedkeel.compare(tmp_path / "run" / "experiment.toml", ["fedavg", "admm"], seeds=1, workers=1).runs
    assert runs["fedavg"][0].final == fedkeel.run(experiment_in(tmp_path)).final
    assert runs["admm"][0].final == fedkeel.run(experiment_in(tmp_path, algorithm=network("admm"))).final
