"""Sampling, weighting, lost replies, per-client settings and the records of a round."""

import gc
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

import fedkeel
from fedkeel.config.parse import Given
from fedkeel.config.tables import read_tables
from fedkeel.runs.opening import open_run
from fedkeel.server import aggregators
from support import affine, blobs, flat, mlp, scalars


def constant_moves(folder, moves, rounds=1, weights=None, **tables):
    """Clients whose updates are always these numbers."""
    path = scalars(folder, [0] * len(moves), -np.array(moves, float), **{"weights": weights} if weights else {})
    return affine(path, rounds=rounds, lr=1, steps=1, **tables)


def visits(result):
    return Counter(result.records["client"].to_pylist())


@pytest.mark.parametrize(("weighting", "mean"), [("size", 4), ("uniform", 3)])
def test_weighting(tmp_path, weighting, mean):
    assert constant_moves(tmp_path, [1, 5], weights=[1, 3], clients={"weighting": weighting}).model.item() == mean


def test_the_mean_is_over_those_who_replied(tmp_path):
    result = constant_moves(
        tmp_path, [1, 5, 100], weights=[1, 3, 4], clients={"groups": [{"ids": [2], "failure_rate": 1}]}
    )
    assert result.model.item() == 4
    assert result.records["reason"].to_pylist() == [None, None, "lost"]
    assert result.records["weight"].to_pylist() == [0.25, 0.75, 0]
    assert (result.history[0]["bytes_down"], result.history[0]["bytes_up"]) == (24, 16)


def test_an_empty_round_is_skipped(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="Every reply was lost"):
        all_lost = constant_moves(tmp_path, [1, 2], 2, algorithm="fedavgm", clients={"failure_rate": 1})
    weightless = constant_moves(tmp_path, [1, 2], 2, [0, 1], clients={"groups": [{"ids": [1], "failure_rate": 1}]})
    for result in (all_lost, weightless):
        assert result.model.item() == 0
        assert [line["skipped"] for line in result.history] == [True, True]
        assert result.status == "finished"


def test_uniform_cohorts_are_even_without_repeats_and_lose_their_share(tmp_path):
    result = constant_moves(tmp_path, range(10), 400, clients={"per_round": 5, "failure_rate": 0.2})
    cohorts = np.array(result.records["client"].to_pylist()).reshape(400, 5)
    assert all(len(set(cohort)) == 5 for cohort in cohorts)
    assert list(visits(result).values()) == pytest.approx([200] * 10, abs=35)
    assert np.mean(result.records["rejected"].to_pylist()) == pytest.approx(0.2, abs=0.03)


def test_sampling_by_size_is_in_proportion_and_not_weighted_twice(tmp_path):
    result = constant_moves(tmp_path, [0, 0, 1], 600, [1, 3, 6], clients={"per_round": 1, "sampling": "size"})
    assert [visits(result)[name] for name in "012"] == pytest.approx([60, 180, 360], abs=35)
    pair = constant_moves(tmp_path, [0, 0, 1], 1, [1, 3, 6], clients={"per_round": 2, "sampling": "size"})
    assert pair.records["weight"].to_pylist() == [0.5, 0.5]


def test_unreliable_clients_are_asked_less_and_count_for_less(tmp_path):
    flaky = [{"ids": [0], "failure_rate": 0.8}]
    sampled = constant_moves(
        tmp_path, [1] * 4, 400, clients={"per_round": 1, "sampling": "reliability", "groups": flaky}
    )
    assert visits(sampled)["0"] < 0.5 * visits(sampled)["1"]
    records = constant_moves(tmp_path, [1, 1], 60, clients={"weighting": "reliability", "groups": flaky}).records
    own = [row for row in records.to_pylist() if row["client"] == "0"]
    for asked, row in enumerate(own):
        reliability = (1 + sum(not earlier["rejected"] for earlier in own[:asked])) / (1 + asked)
        assert row["weight"] == pytest.approx(0 if row["rejected"] else reliability / (1 + reliability))


def test_a_client_that_opposes_the_rest_is_asked_less_counts_for_less_and_can_be_slowed(tmp_path):
    moves = [1, 1, 1, 1, 1, -1]
    weights = constant_moves(tmp_path, moves, 2, clients={"weighting": "quality"}).records["weight"].to_pylist()
    assert weights == pytest.approx([1 / 6] * 6 + [1 / 5.05] * 5 + [0.05 / 5.05])
    sampled = visits(constant_moves(tmp_path, moves, 100, clients={"sampling": "quality", "per_round": 4}))
    assert sampled["5"] < 0.3 * sampled["0"]
    slowed = constant_moves(tmp_path, moves, 2, clients={"groups": [{"agreement_below": 0, "lr": 0.1}]})
    assert slowed.records["lr"].to_pylist() == [1] * 11 + [0.1]


def test_groups_set_rates_and_epochs_and_the_later_one_wins():
    groups = [{"fewer_rows_than": 25, "lr": 0.01, "epochs": 1}, {"ids": ["0"], "steps": 7}]
    records = fedkeel.fit(mlp(), blobs([5, 20, 30]), rounds=1, local_epochs=3, clients_groups=groups).records
    assert records.select(["rows", "lr", "steps"]).to_pydict() == {
        "rows": [5, 20, 30],
        "lr": [0.01, 0.01, 0.05],
        "steps": [7, 2, 9],
    }


def test_the_local_rate_decays_by_round_not_by_client(tmp_path):
    result = constant_moves(tmp_path, [1, 1, 1], 3, local={"lr_decay": 0.5})
    assert result.records["update_norm"].to_pylist() == [1] * 3 + [0.5] * 3 + [0.25] * 3


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_client_that_is_not_finite_is_dropped_and_named(poison):
    clients = dict(zip("abc", blobs([20, 30, 20]), strict=True))
    good = fedkeel.fit(mlp(), {name: clients[name] for name in "ac"}, rounds=3)
    clients["b"][0][:, 2] = poison
    with pytest.warns(fedkeel.RunWarning, match=r"client b \(3 of 3, first in round 1\)"):
        result = fedkeel.fit(mlp(), clients, rounds=3, test=clients)
    torch.testing.assert_close(flat(result.model), flat(good.model))
    assert result.status == "finished"
    assert [line["rejected"] for line in result.history] == [["b"]] * 3
    assert result.records["reason"].to_pylist() == [None, "non-finite", None] * 3
    assert result.final["test_loss"] is not None


def test_an_unscaled_site_shows_in_the_records():
    clients = blobs([20] * 5)
    clients[3] = (255 * clients[3][0], clients[3][1])
    norms = fedkeel.fit(mlp(), clients, rounds=1, local_lr=1e-3, updates_clip=0.1).records["update_norm"].to_numpy()
    assert norms[3] > 50 * np.delete(norms, 3).max()


@pytest.mark.parametrize(("budget", "tolerance"), [(1 << 30, 1e-9), (0, 0.05)], ids=["exact", "sketched"])
def test_norms_and_cosines_are_those_of_the_clients_own_updates(monkeypatch, budget, tolerance):
    monkeypatch.setattr(aggregators, "KEPT_UPDATES_BYTES", budget)
    model, clients = mlp(inputs=100, width=300), dict(enumerate(blobs([8, 12, 20], (100,))))
    records = fedkeel.fit(model, clients, rounds=1, dtype="float64").records
    alone = [fedkeel.fit(model, {i: clients[i]}, rounds=1, dtype="float64") for i in clients]
    moves = torch.stack([flat(result.model) - flat(model) for result in alone])
    mean = torch.tensor([0.2, 0.3, 0.5]).double() @ moves
    np.testing.assert_allclose(records["update_norm"], moves.norm(dim=1), rtol=1e-9)
    np.testing.assert_allclose(records["cosine"], torch.cosine_similarity(moves, mean), atol=max(tolerance, 1e-7))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rounds(tmp_path, monkeypatch):
    def held():
        gc.collect()
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
            for t in gc.get_objects()
            if type(t) is torch.Tensor and torch._C._has_storage(t)
        }
        return sum(storages.values()) + tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr("fedkeel.storage.records._MOST_ROWS_HELD", 1000)
    left_by_other_tests = held()
    given = Given(mlp(inputs=400, width=50), None, blobs([4] * 1000, (400,)), None, None)
    with open_run(read_tables({"rounds": 200, "clients": {"per_round": 20}}), tmp_path, False, given) as run:
        tracemalloc.start()
        try:
            early, late = (held() - left_by_other_tests for line in run.rounds() if line["round"] in (20, 200))
        finally:
            tracemalloc.stop()
    assert late < 1.05 * early
