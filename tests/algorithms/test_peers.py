"""Peer-to-peer rounds, their graphs, and the rules that go by distance."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel.server.graphs import RandomGraph
from support import affine, blobs, experiment_in, flat, mlp, scalars

RULES = ["gossip", "balance", "scclip", "lightyear"]


def after_training_to(folder, points, algorithm, *, rounds=1, **tables):
    """One step at rate 1 takes each client to its own point, so what is left is the mixing."""
    result = affine(
        scalars(folder, [1.0] * len(points), np.negative(points)), algorithm, rounds=rounds, lr=1, steps=1, **tables
    )
    return [model.item() for model in result.models.values()], result


def test_gossip_uses_metropolis_weights_and_counts_each_link(tmp_path):
    star = {"name": "edges", "edges": [[0, 1], [0, 2], [0, 3], [3, 2]]}
    mixed, result = after_training_to(tmp_path, [0, 4, 8, 20], "gossip", graph=star)
    assert mixed == pytest.approx([8, 3, 8 - 2 + 4, 20 - 5 - 4])
    assert (result.history[0]["bytes_up"], result.links["bytes"].to_pylist()) == (8 * 8, [8] * 8)


@given(st.lists(st.floats(-9, 9), min_size=5, max_size=9), st.sampled_from(["ring", "complete", "random"]))
def test_gossip_keeps_the_mean_on_any_graph(tmp_path_factory, points, graph):
    mixed, _ = after_training_to(tmp_path_factory.mktemp("peers"), points, "gossip", graph={"name": graph})
    assert np.mean(mixed) == pytest.approx(np.mean(points), abs=1e-12)
    assert np.var(mixed) <= np.var(points) + 1e-12


@given(st.integers(3, 12), st.data())
def test_a_random_graph_is_regular_and_symmetric(half, data):
    degree = data.draw(st.integers(2, 2 * half - 1))
    linked = RandomGraph(degree=degree).neighbours([str(i) for i in range(2 * half)], seed=half)
    assert all(len(others) == degree and i not in others for i, others in enumerate(linked))
    assert all(i in linked[j] for i, others in enumerate(linked) for j in others)


def test_balance_goes_halfway_to_those_within_its_shrinking_radius(tmp_path):
    # In round 1 of 2 the radius is 0.3 exp(-1/2) = 0.182 of a client's norm.
    mixed, _ = after_training_to(tmp_path, [10, 11, 11.9, 50], "balance", horizon=2)
    assert 1.9 > 0.3 * math.exp(-0.5) * 10 > 1
    assert mixed == pytest.approx([10.5, (11 + 10.95) / 2, (11.9 + 10.5) / 2, 50])


def test_scclip_bounds_each_neighbours_pull(tmp_path):
    mixed, _ = after_training_to(tmp_path, [1, 1.5, 100], {"name": "scclip", "radius": 2.0})
    assert mixed == pytest.approx([1 + 2.5 / 3, 1.5 + 1.5 / 3, 100 - 4 / 3])


def test_lightyears_step_decays(tmp_path):
    algorithm = {"name": "lightyear", "score": "none", "guard": False, "gamma": 0.5}
    assert after_training_to(tmp_path, [0, 3, 9], algorithm)[0] == pytest.approx([4, 4, 4])
    assert after_training_to(tmp_path, [0, 3, 9], algorithm, rounds=3)[0] == pytest.approx([1, 3.25, 7.75])


def test_an_attacker_sends_a_false_model_and_keeps_its_true_one(tmp_path):
    mixed, _ = after_training_to(tmp_path, [3, 6, 9], "gossip", attack={"name": "sign_flip", "scale": 2.0})
    assert mixed == pytest.approx([-3, -3, 6])


def test_absent_clients_neither_send_nor_change(tmp_path):
    mixed, result = after_training_to(
        tmp_path, [3, 6, 9], "gossip", clients={"groups": [{"ids": [1], "failure_rate": 1.0}]}
    )
    assert mixed == pytest.approx([5, 0, 7])
    assert result.history[0]["links"] == 2


@pytest.mark.filterwarnings("ignore:Updates that were not finite")
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("attack", "reason"),
    [
        ({"name": "nan"}, "non-finite"),
        ({"name": "noise", "scale": 1e38}, "non-finite"),
        ({"name": "noise", "scale": 1e9}, "huge"),
    ],
)
def test_spoilt_and_huge_models_reach_no_honest_one(name, attack, reason):
    settings = {f"attack_{key}": value for key, value in attack.items()} | {"data_validation_fraction": 0.2}
    result = fedkeel.fit(mlp(), blobs([40] * 3), name, rounds=2, **settings)
    links = result.links.to_pylist()
    assert {(link["reason"], link["weight"]) for link in links if link["peer"] == "2"} == {(reason, 0)}
    assert all(flat(result.models[client]).norm() < 10 for client in "01")


@pytest.mark.parametrize(("settings", "shared"), [({}, True), ({"model_buffers": "local"}, False)])
def test_buffers_are_mixed_unless_they_are_local(settings, shared):
    result = fedkeel.fit(mlp(nn.BatchNorm1d(16)), blobs([20, 30]), "gossip", rounds=1, **settings)
    one, other = result.models.values()
    torch.testing.assert_close(flat(one), flat(other))
    assert torch.allclose(one[1].running_mean, other[1].running_mean, atol=1e-6) == shared


def test_links_are_recorded_once_across_a_resume(tmp_path):
    experiment = experiment_in(tmp_path, algorithm={"name": "scclip"}, graph={"name": "ring"})
    fedkeel.run(experiment | {"rounds": 2}, tmp_path / "run")
    fedkeel.run(experiment, tmp_path / "run", resume=True)
    links = fedkeel.load(tmp_path / "run").links
    assert (links.num_rows, links.to_pylist()) == (6 * 8, fedkeel.run(experiment).links.to_pylist())


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"graph": {"name": "edges", "edges": [["ash", "elm"], ["elm", "fir"]]}}, "no path leads from oak to ash"),
        ({"graph": {"name": "edges", "edges": [["ash", "elmm"]]}}, r"edges\[1\] names elmm.*Did you mean elm"),
        ({"graph": {"name": "edges", "edges": [["ash", "ash"]]}}, "links ash to itself"),
        ({"graph": {"name": "random", "degree": 4}}, "under the number of clients, 4"),
        ({"graph": {"name": "random", "degree": 1}}, "falls into 2 parts"),
        ({"graph": {"name": "ring"}, "algorithm": {}}, "fedavg is not peer to peer"),
        ({"aggregator": {"name": "median"}}, "would be ignored"),
    ],
)
def test_bad_graphs_are_refused(tmp_path, changes, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.run(experiment_in(tmp_path, algorithm={"name": "gossip"}) | changes)


@pytest.mark.filterwarnings("ignore:The training loss ended")
def test_a_peer_with_unscaled_inputs_spoils_no_statistics_and_ends_no_run():
    clients = [(x * (1e4 if i else 1), y) for i, (x, y) in enumerate(blobs([30] * 4))]
    result = fedkeel.fit(mlp(nn.BatchNorm1d(16)), clients, "scclip", rounds=2)
    assert (result.status, bool(result.models["0"][1].running_var.max() < 10)) == ("finished", True)
    assert fedkeel.fit(mlp(), clients, "balance", rounds=2, local_lr=1e-3).status == "finished"


def test_mixing_keeps_to_the_constraints(tmp_path):
    box, attack = [{"name": "box", "lower": 0.0, "upper": 5.0}], {"name": "sign_flip", "scale": 9.0}
    assert after_training_to(tmp_path, [1, 2, 3], "gossip", constraints=box, attack=attack)[0] == pytest.approx(
        [0, 0, 2]
    )
