"""Clients that are made on demand, against the same clients in memory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel import Population
from fedkeel.core.ids import Numbered
from fedkeel.storage.reader import RunReader
from support import assert_same_bits, mlp, untimed

SIZES = [9, 14, 5, 22, 7, 11, 16, 8]


def rows_of(index, count=None):
    rng = np.random.default_rng(index)
    x = rng.standard_normal((count or SIZES[index], 6), np.float32)
    return x, x[:, :3].argmax(1)


@pytest.fixture
def small_panel(monkeypatch):
    monkeypatch.setattr("fedkeel.data.population.PANEL_CLIENTS", 4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("scaffold", {}),
        ("fedavg", {"model_personal": ["2"], "attack_name": "label_flip", "attack_clients": [1, 4]}),
        slow("ditto", {"engine_kernel": "stack"}),
        slow("admm", {"algorithm_solver": "lbfgs", "algorithm_local_tolerance": 3.0, "engine_kernel": "batched"}),
        slow("extragradient", {"engine_kernel": "loop", "clients_exclude": [2]}),
        slow("ssf", {"clients_sampling": "size", "data_validation_fraction": 0.2, "early_stopping_patience": 1}),
        slow("fedadam", {"aggregator_name": "median", "attack_name": "sign_flip", "updates_compress": "topk"}),
        slow("fedavg", {"privacy_noise": 1.0, "clients_groups": [{"ids": [3], "lr": 0.01}], "dtype": "float64"}),
    ],
)
def test_it_gives_the_bits_of_the_same_clients_in_memory(algorithm, settings):
    held, made = (
        fedkeel.fit(mlp(), clients, algorithm, rounds=4, clients_per_round=6, data_test_fraction=0.25, **settings)
        for clients in ([rows_of(i) for i in range(8)], Population(rows_of, SIZES))
    )
    assert untimed(made.history) == untimed(held.history)
    assert made.records.equals(held.records)
    for ours, theirs in [(made.models[i], held.models[i]) for i in made.models] or [(made.model, held.model)]:
        assert_same_bits(ours.state_dict(), theirs.state_dict())


@pytest.mark.slow
def test_only_the_panel_and_the_cohorts_are_made_or_saved(tmp_path, small_panel):
    calls = []

    def make(index):
        calls.append(index)
        return rows_of(index, 8)

    def fit(rounds, **more):
        settings = {"clients_per_round": 3, "data_test_fraction": 0.25, "model_personal": ["2"], "evaluate_every": 1}
        return fedkeel.fit(mlp(), Population(make, [8] * 30_000), "scaffold", rounds=rounds, **settings, **more)

    fit(2, out=tmp_path, engine_state_memory_mb=0.002)
    # Client 0 is watched once. It and the panel's four are made twice to see that they repeat. Then come the panel
    # and two cohorts.
    assert len(calls) == 1 + 2 * 5 + 4 + 2 * 3
    assert (tmp_path / "checkpoint" / "state.safetensors").stat().st_size < 10_000
    resumed, unbroken = fit(4, out=tmp_path, resume=True), fit(4)
    assert untimed(resumed.history) == untimed(unbroken.history)
    assert set(resumed.models) == set(unbroken.records["client"].to_pylist())
    for client in resumed.models:
        assert_same_bits(resumed.models[client].state_dict(), unbroken.models[client].state_dict())
    assert RunReader(tmp_path).read_clients().ids == [str(index) for index in calls[11:15]]


def test_a_panel_client_is_scored_with_its_own_model(small_panel):
    population = Population(rows_of, SIZES)
    test = rows_of(99, 50)
    result = fedkeel.fit(mlp(), population, "local", rounds=3, test=test)
    own = result.models[result.final["test_worst_client"]]
    accuracy = (own(torch.from_numpy(test[0])).argmax(1).numpy() == test[1]).mean()
    assert result.final["test_accuracy_worst"] == pytest.approx(accuracy)


def test_a_function_may_use_global_generators_and_reuse_its_arrays(monkeypatch):
    x = torch.empty(8, 6)

    def make(index):
        return x.normal_(), x[:, :3].argmax(1)

    whole = fedkeel.fit(mlp(), Population(make, [8] * 6), rounds=2)
    monkeypatch.setattr("fedkeel.problems.on_demand.BLOCK_ROW_BYTES", 1)
    one_by_one = fedkeel.fit(mlp(), Population(make, [8] * 6), rounds=2, engine_workers=2)
    assert len(set(whole.records["loss"].to_pylist())) == 12
    np.testing.assert_allclose(one_by_one.records["loss"], whole.records["loss"], rtol=1e-5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y + 3), "too few for the labels: client 13 has"),
        (lambda x, y: (x, y - 3), "class labels.*client 13 has"),
        (lambda x, y: (x[:, :5], y), r"Client 13 has x of float32 \[5\]"),
        (lambda x, y: (x, y / 2), "Client 13 has .* y of float64"),
        (lambda x, y: (x[1:], y[1:]), r"Client 13 has x of shape \[7, 6\].* size was given as 8"),
        (lambda x, y: x, r"client 13 should give a pair"),
        (lambda x, y: 1 / 0, "Making client 13 failed: ZeroDivisionError"),
    ],
)
def test_a_bad_client_is_named_when_it_is_made(small_panel, spoil, message):
    population = Population(lambda i: spoil(*rows_of(i, 8)) if i == 13 else rows_of(i, 8), [8] * 20)
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.fit(nn.Linear(6, 3), population, rounds=1)


@pytest.mark.parametrize(
    ("make", "sizes", "settings", "message"),
    [
        (rows_of, 8, {}, "a whole number for each client"),
        (rows_of, [9, 0], {}, "Client 1 has the size 0"),
        (SIZES, rows_of, {}, "should be a function"),
        (lambda i: rows_of(None, 8), [8], {}, "the same rows at every call"),
        (lambda i: rows_of(None if i % 2 else i, 8), [8] * 6, {}, "for client [135] it does not"),
        (lambda i: (rows_of(i, 8)[0], rows_of(i, 7)[1]), [8], {}, r"Client 0 has .* y of shape \[7\]"),
        (rows_of, SIZES, {"algorithm": "gossip"}, "gossip cannot be used with clients that are made on demand"),
        (
            rows_of,
            SIZES,
            {"algorithm": "centralized"},
            "centralized cannot be used with clients that are made",
        ),
        (rows_of, SIZES, {"game_name": "worst"}, r"game] cannot be used"),
        (rows_of, SIZES, {"partition_name": "iid"}, "partition deals out"),
        (rows_of, SIZES, {"test": [rows_of(0)]}, "test set is one"),
        (rows_of, SIZES, {"clients_exclude": ["08"]}, "names 08, which is not a client"),
    ],
)
def test_refusals(make, sizes, settings, message):
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.fit(mlp(), Population(make, sizes), rounds=1, **settings)


def test_many_synthetic_clients_are_made_on_demand(monkeypatch):
    monkeypatch.setattr("fedkeel.data.population.PANEL_CLIENTS", 30)
    data = {"name": "synthetic", "clients": 20_000}
    result = fedkeel.run({"rounds": 2, "data": data, "clients": {"per_round": 5}, "local": {"steps": 1}})
    assert result.summary["clients"] == 20_000
    assert min(result.records["rows"].to_pylist()) >= 40
    assert len(fedkeel.describe({"rounds": 1, "data": data})["clients"]) == 30


@given(st.integers(1, 30), st.slices(30))
def test_numbered_ids_are_the_list_that_they_stand_for(size, part):
    ids, listed = Numbered(size), [str(i) for i in range(size)]
    assert (list(ids), ids[part], ids[np.int64(size - 1)]) == (listed, listed[part], listed[-1])
