"""What the drift-correcting methods promise, and the combinations that would break the promise."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedkeel
from support import QUADRATICS, affine, blobs, flat, mlp, relative_error, scalars

CORRECTING = ["scaffold", "ssf", "admm", "feddyn"]
UNRELIABLE = {"per_round": 3, "failure_rate": 0.1}


def server_state(folder):
    tensors = load_file(folder / "checkpoint" / "state.safetensors")
    return {name.rpartition("/")[2]: tensor for name, tensor in tensors.items() if "/server/" in name}


@pytest.mark.parametrize(("name", "limit"), [("scaffold", 0.8), ("admm", 0.8), ("feddyn", 0.8), ("fedavg", 0.604126)])
def test_two_parabolas(tmp_path, name, limit):
    assert affine(scalars(tmp_path, [1, 4], [0, -4]), name, rounds=300, steps=10).model.item() == pytest.approx(
        limit, abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECTING)
def test_exact_with_half_the_clients_and_lost_replies(name):
    result = affine(QUADRATICS, name, rounds=1200 if name == "ssf" else 500, clients=UNRELIABLE)
    assert relative_error(result.model) < 1e-8
    assert "lost" in result.records["reason"].to_pylist()


def test_fedavg_stalls_there():
    assert relative_error(affine(QUADRATICS, rounds=500, clients=UNRELIABLE).model) > 0.05


@pytest.mark.parametrize(
    ("name", "updates"),
    [
        ("scaffold", {"clip": 0.2}),
        ("scaffold", {"compress": "topk", "keep": 0.25}),
        *((name, {"compress": "float16"}) for name in ("scaffold", "admm", "feddyn")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_lossy_uploads_still_reach_the_solution(name, updates):
    result = affine(QUADRATICS, name, rounds=700, clients=UNRELIABLE, updates=updates)
    # The smallest float16 is 6e-8.
    assert relative_error(result.model) < (1e-5 if "float16" in updates.values() else 1e-8)


@pytest.mark.parametrize("name", CORRECTING)
def test_a_rejected_reply_rolls_the_clients_state_back(tmp_path, name):
    """A spoilt reply must leave the run just where a lost one would."""
    clients = blobs([12, 12, 12])
    spoilt = [*clients[:2], (clients[2][0] * np.nan, clients[2][1])]
    with pytest.warns(fedkeel.RunWarning, match="client 2"):
        rejected = fedkeel.fit(mlp(), spoilt, name, rounds=4, dtype="float64")
    lost = fedkeel.fit(
        mlp(), clients, name, rounds=4, dtype="float64", clients_groups=[{"ids": [2], "failure_rate": 1}]
    )
    torch.testing.assert_close(flat(rejected.model), flat(lost.model), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The loss is .* when every answer is right:fedkeel.RunWarning")
def test_scaffold_divides_by_the_steps_of_every_epoch(tmp_path):
    model, ones = nn.Linear(1, 1, bias=False), np.ones((30, 1), np.float32)
    fedkeel.fit(
        model, [(ones, ones)], "scaffold", rounds=1, loss=lambda out, y: out.mean(), local_epochs=2, out=tmp_path
    )
    assert server_state(tmp_path)["c"].item() == pytest.approx(1, abs=1e-5)


def test_the_servers_control_is_over_the_population_not_the_cohort(tmp_path):
    affine(scalars(tmp_path, [0] * 4, [1] * 4), "scaffold", rounds=1, clients={"per_round": 1}, out=tmp_path / "run")
    assert server_state(tmp_path / "run")["c"].item() == pytest.approx(0.25)


def test_a_client_smaller_than_a_batch_takes_one_step_and_has_a_finite_control():
    result = fedkeel.fit(mlp(), blobs([5]), "scaffold", rounds=2, local_batch_size=32)
    assert result.records["steps"].to_pylist() == [1, 1]
    assert 0 < result.history[-1]["control_norm"] < 100


@pytest.mark.parametrize("memory_mb", [2000, 0], ids=["in memory", "on disk"])
def test_a_clients_control_waits_for_its_next_visit(tmp_path, memory_mb):
    curvatures, offsets = np.array([1.0, 2, 3, 4]), np.array([1.0, -2, 3, -5])
    result = affine(
        scalars(tmp_path, curvatures, offsets), "scaffold", rounds=12, steps=2,
        clients={"per_round": 1}, engine={"state_memory_mb": memory_mb},
    )  # fmt: skip
    x, controls = 0.0, np.zeros(4)
    for i in map(int, result.records["client"].to_pylist()):
        y = x
        for _ in range(2):
            y -= 0.1 * (curvatures[i] * y + offsets[i] - controls[i] + controls.mean())
        controls[i] += (x - y) / 0.2 - controls.mean()
        x = y
    assert result.model.item() == pytest.approx(x, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "tables", "reason"),
    [
        ("fedsub", {"local": {"momentum": 0.9}}, "local.momentum cannot be used with fedsub: .*plain SGD"),
        ("ssf", {"local": {"optimizer": "adam"}}, "written for SGD"),
        ("fednova", {"local": {"optimizer": "adam"}}, "written for SGD"),
        ("admm", {"updates": {"normalize": True}}, "must shrink to zero"),
        ("feddyn", {"clients": {"weighting": "quality"}}, "once weights change"),
        ("admm", {"updates": {"clip": 1.0}}, "state would run ahead"),
        ("feddyn", {"updates": {"compress": "topk"}}, "state would run ahead"),
        ("ssf", {"updates": {"clip": 1.0}}, "subspace is another"),
        ("fedsub", {"updates": {"compress": "float16"}}, "sum to zero"),
        ("fedsub", {"clients": {"per_round": 3}}, "every client takes part"),
        ("fedsub", {"clients": {"failure_rate": 0.1}}, "every client takes part"),
        ("admm", {"server": {"lr": 0.5}}, "would be ignored"),
        ("admm", {"server": {"warmup": 5}}, "no server rate"),
        ("local", {"updates": {"clip": 1.0}}, "would be ignored"),
        ("local", {"clients": {"groups": [{"ids": [0], "failure_rate": 0.5}]}}, "failure_rate .* would be ignored"),
        ("centralized", {"clients": {"per_round": 1}}, "would be ignored"),
        ({"name": "admm", "solver": "lbfgs"}, {}, "local.lr would be ignored"),
        ({"name": "ssf", "ratio": 0}, {}, "algorithm.ratio should be greater than 0"),
        ({"name": "ssf", "ratio": 1.5}, {}, "algorithm.ratio should be less than or equal to 1"),
        ({"name": "admm", "rho": 0}, {}, "algorithm.rho should be greater than 0"),
        ({"name": "admm", "rho": -1}, {}, "algorithm.rho should be greater than 0"),
    ],
)
def test_refused_with_the_reason(name, tables, reason):
    with pytest.raises(fedkeel.Error, match=reason):
        affine(QUADRATICS, name, rounds=1, **tables)


@pytest.mark.parametrize("name", CORRECTING)
@pytest.mark.slow
def test_sampling_by_size_leaves_the_objective_alone(tmp_path, name):
    path = scalars(tmp_path, [1] * 4, [0, -1, -1, -1], weights=[6, 1, 1, 1])
    result = affine(path, name, rounds=400, clients={"per_round": 2, "sampling": "size"})
    assert result.model.item() == pytest.approx(1 / 3)
    assert result.final["distance"] < 1e-6


@pytest.mark.parametrize("name", ["scaffold", "admm"])
def test_a_rate_that_halves_for_ever_does_not_underflow(name):
    assert fedkeel.fit(mlp(), blobs([5, 5]), name, rounds=170, local_lr_decay=0.5).status == "finished"


def test_the_classes_check_their_own_arguments():
    with pytest.raises(fedkeel.Error, match="ratio"):
        fedkeel.SSF(ratio=2)
