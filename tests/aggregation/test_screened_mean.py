"""`screened_mean`: hand-worked cases, a plain NumPy version over several rounds, and whole runs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transports.sites.in_process import assert_as_simulated, small

import fedkeel
from fedkeel.aggregation.rule import Replies
from fedkeel.aggregation.rules import ascent
from fedkeel.aggregation.rules.screened import ScreenedMean
from fedkeel.core.state import State
from support import affine


class Rounds:
    """The rule, with its memory carried from each call to the next."""

    def __init__(self, **keys):
        self.rule = ScreenedMean(**keys)
        self.memory = State()

    def __call__(self, rows, x=0.0, clients=None):
        rows = torch.tensor(np.array(rows, float)).reshape(len(rows), -1)
        clients = np.arange(len(rows)) if clients is None else np.array(clients)
        weights = rows.new_full((len(rows),), 1 / len(rows))
        base = torch.tensor(np.array(x, float)).expand(rows.shape[1])
        before = {name: tensor.clone() for name, tensor in self.memory.items()}
        result = self.rule.combine(Replies(rows, weights, clients, 50, base, 0, map), self.memory)
        assert all(torch.equal(self.memory[name], before[name]) for name in before)
        self.memory = result.memory
        return result


def rejected(result):
    return np.flatnonzero(~result.trusted).tolist()


@pytest.mark.parametrize(
    ("lengths", "keys", "expected"),
    [
        ([2, 2, 2, 2, 3], {}, [0.4, 0.4, 0.4, 0.4, 0.6]),
        ([2, 2, 2, 2, 8], {}, [0.4, 0.4, 0.4, 0.4, 0.6]),
        ([2, 2, 2, 2, 9], {}, [0.5, 0.5, 0.5, 0.5, 0]),
        ([2, 2, 2, 2, 9], {"cutoff": 5}, [0.4, 0.4, 0.4, 0.4, 0.6]),
        ([0, 0, 0, 1, 9], {}, [0, 0, 0, 0, 0]),
    ],
)
def test_long_updates_are_clipped_and_far_longer_ones_rejected(lengths, keys, expected):
    assert Rounds(**keys)(np.diag(lengths)).update.tolist() == pytest.approx(expected)


def test_a_cohort_with_a_majority_of_long_updates_is_judged_by_earlier_ones():
    rounds = Rounds()
    rounds([1, 1, 1], clients=[0, 1, 2])
    result = rounds([2, 100, 100], clients=[3, 4, 5])
    assert result.update.tolist() == [2]
    assert rejected(result) == [1, 2]


def test_copies_share_one_vote():
    result = Rounds()(np.eye(4)[[0, 1, 2, 3, 3, 3]])
    assert result.shares.tolist() == pytest.approx([1 / 4] * 3 + [1 / 12] * 3)
    assert rejected(result) == []


def test_near_copies_share_a_part_of_their_votes():
    # The typical squared distance is 2, and the last two are 0.4 apart. So each occurs 1 + (1 - 0.4 / 1) times.
    rows = np.eye(5)
    rows[4, 3:] = 0.8, 0.6
    votes = np.array([1, 1, 1, 1 / 1.6, 1 / 1.6])
    assert Rounds()(rows).shares.tolist() == pytest.approx(votes / votes.sum())


def test_a_majority_that_agrees_keeps_its_votes():
    assert Rounds()(np.eye(3)[[0, 0, 0, 1, 2]]).update.tolist() == pytest.approx([0.6, 0.2, 0.2])


def after_one_ascent():
    """The model moves by 1. Three clients pull back by 1, and the last pushes on."""
    rounds = Rounds()
    assert rejected(rounds([3, 3, 3, 1], x=0)) == []
    result = rounds([2, 2, 2, 2], x=1)
    assert rejected(result) == [3]
    assert result.shares.tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])
    return rounds


def test_a_client_that_descends_again_is_let_back_in():
    # Its score goes from 0.1 to 0.09 - 0.1.
    assert rejected(after_one_ascent()([1, 1, 1, 1], x=2)) == []


def test_a_model_that_stands_still_changes_no_score():
    assert rejected(after_one_ascent()([3, 3, 3, 1], x=1 + 1e-15)) == [3]


def test_a_cohort_in_which_all_ascend_moves_nothing():
    result = after_one_ascent()([3], x=2, clients=[3])
    assert result.update.tolist() == [0]
    assert rejected(result) == [0]


def test_nobody_is_rejected_while_most_seem_to_ascend():
    rounds = Rounds()
    rounds([1, 1, 1, 3], x=0)
    assert rejected(rounds([2, 2, 2, 2], x=1)) == []


def test_the_clients_that_replied_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(ascent, "_MOST_REMEMBERED", 4)
    rounds = Rounds()
    for clients in ([0, 1], [2, 3], [1, 4]):
        rounds([1, 1], clients=clients)
    assert sorted(rounds.memory.clients.tolist()) == [1, 2, 3, 4]


def test_sketches_of_a_wide_model_find_who_ascends():
    rng = np.random.default_rng(0)
    optima = rng.standard_normal((7, 5000))
    signs = np.array([1, 1, -1, 1, 1, -1, 1])[:, None]
    rounds = Rounds()
    rounds(signs * optima)
    x = rng.standard_normal(5000)
    assert rejected(rounds(signs * (optima - x), x)) == [2, 5]
    assert rounds.memory.updates.shape == (7, 1024)


def test_a_cutoff_under_the_median_is_refused():
    with pytest.raises(fedkeel.Error, match="cutoff"):
        ScreenedMean(cutoff=0.5)


def lower_median(values):
    return sorted(values)[(len(values) - 1) // 2]


def plain_mean(rows):
    median = lower_median([np.linalg.norm(row) for row in rows])
    rows = [row * min(1, 1.5 * median / np.linalg.norm(row)) for row in rows if np.linalg.norm(row) <= 4 * median]
    if len(rows) == 1:
        return rows[0]
    gaps = np.array([[np.sum((a - b) ** 2) for b in rows] for a in rows])
    typical = lower_median([lower_median(np.delete(gaps[i], i)) for i in range(len(rows))])
    votes = [1 / sum(max(0, 1 - 2 * gap / typical) for gap in each) for each in gaps]
    return np.average(rows, 0, votes)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(2, 9), st.integers(2, 6))
def test_rounds_with_changing_cohorts_agree_with_a_plain_version(seed, cohort, width):
    rng = np.random.default_rng(seed)
    rounds = Rounds()
    last = {}
    scores = np.zeros(10)
    for _ in range(6):
        clients = rng.permutation(10)[:cohort]
        x = rng.standard_normal(width)
        rows = rng.standard_normal((cohort, width)) * rng.lognormal(size=(cohort, 1)) - x / 2
        for client, row in zip(clients, rows, strict=True):
            if client in last:
                du = row - last[client][0]
                dx = x - last[client][1]
                scores[client] = 0.9 * scores[client] + 0.1 * du @ dx / np.linalg.norm(du) / np.linalg.norm(dx)
            last[client] = row, x
        heard = (scores[clients] <= 0) | (np.sign(scores).sum() >= 0)
        if len(last) > cohort:
            heard &= np.linalg.norm(rows, axis=1) <= 4 * lower_median([np.linalg.norm(row) for row, _ in last.values()])
        kept = rows[heard]
        result = rounds(rows, x, clients)
        np.testing.assert_allclose(result.update, plain_mean(kept) if len(kept) else 0, atol=1e-10)
        np.testing.assert_allclose(result.shares.numpy() @ rows, result.update, atol=1e-12)


@pytest.mark.parametrize("server", [{}, {"momentum": 0.5, "lookahead": True}], ids=str)
@pytest.mark.parametrize(
    "attack",
    [{"name": "sign_flip", "target": "update", "scale": 1}, {"name": "ipm"}, {"name": "mimic"}],
    ids=lambda attack: attack["name"],
)
def test_a_run_ends_at_the_honest_clients_solution(tmp_path, attack, server):
    # Each client's optimum is its own unit vector, so no two have anything in common.
    path = tmp_path / "corners.npz"
    np.savez(path, A=np.tile(np.eye(10), (10, 1, 1)), b=-np.eye(10))
    tables = {"aggregator": {"name": "screened_mean"}, "attack": attack | {"clients": 2}, "server": server}
    result = affine(path, rounds=100, lr=0.5, steps=1, **tables)
    assert result.model.tolist() == pytest.approx([1 / 8] * 8 + [0] * 2, abs=1e-9)


def test_sites_give_the_simulations_result(tmp_path):
    assert_as_simulated(small(tmp_path, aggregator={"name": "screened_mean"}), tmp_path)
