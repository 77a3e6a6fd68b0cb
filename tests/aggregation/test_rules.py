"""The robust rules by themselves: hand-worked cases, plain NumPy versions, and properties."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel
from fedkeel.aggregation.rule import Replies, Rule
from fedkeel.aggregation.rules import robust, stack
from fedkeel.core.discovery import discover
from fedkeel.core.state import State
from fedkeel.core.workers import WorkerPool

RULES = discover("fedkeel.aggregation.rules", Rule)
PREPARATIONS = [{}, {"bucket_size": 2}, {"mix_nearest": True}, {"bucket_size": 2, "mix_nearest": True}]
every_rule = pytest.mark.parametrize("name", RULES)
seeds = st.integers(0, 2**32)


def combine(name, rows, *, weights=None, base=None, memory=None, clients=None, key=0, run=map, dtype=None, **keys):
    rows = torch.tensor(np.array(rows, float), dtype=dtype).reshape(len(rows), -1)
    weights = torch.ones(len(rows)) if weights is None else torch.tensor(weights)
    weights = weights.to(rows) / weights.to(rows).sum()
    base = torch.zeros_like(rows[0]) if base is None else torch.tensor(base).to(rows)
    clients = np.arange(len(rows)) if clients is None else np.array(clients)
    before = rows.clone()
    verdict = RULES[name](**keys).combine(Replies(rows, weights, clients, 50, base, key, run), memory or State())
    assert torch.equal(rows, before)
    assert verdict.update.dtype == rows.dtype
    return verdict


def kept(verdict):
    return np.flatnonzero(verdict.trusted).tolist()


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)


@pytest.mark.parametrize(
    ("name", "keys", "rows", "expected"),
    [
        ("median", {}, [[1, 9], [5, 2], [3, 100]], [3, 9]),
        ("median", {}, [1, 2, 3, 100], [2.5]),
        ("trimmed_mean", {"fraction": 0.25}, [1, 2, 3, 100], [2.5]),
        ("trimmed_mean", {"fraction": 0.24}, [1, 2, 3, 100], [26.5]),
        ("trimmed_mean", {"faulty": 1}, [100, 1, 2, 6, 0], [3]),
        ("trimmed_mean", {"fraction": 0.29}, [0] * 71 + [1] * 29, [0]),
        ("krum", {"faulty": 1}, [0, 1, 3, 6, 100], [1]),  # Scores: 10, 5, 13, 34 and 18,245.
        ("multi_krum", {"faulty": 1}, [0, 1, 3, 6, 100], [2.5]),
        ("multi_krum", {"faulty": 1, "keep": 2}, [0, 1, 3, 6, 100], [0.5]),
        ("ramp", {}, [-20, *range(1, 10)], [5]),
        ("ramp", {}, [-20, *range(1, 9)], [16 / 9]),
        ("ramp", {"faulty": 1, "weights": [1, 3, 6]}, [4, 8, 100], [7]),
        ("centered_clip", {"radius": 1}, [[0, 0], [3, 4]], [0.3, 0.4]),
        ("centered_clip", {"radius": 1, "iterations": 2}, [0, 0, 10], [4 / 9]),
        ("centered_clip", {}, [1, 2, 100], [5 / 3]),
        # The diagonals of a convex quadrilateral cross at its geometric median.
        ("geometric_median", {}, [[0, 0], [3, 0], [9, 9], [0, 1]], [0.75, 0.75]),
        # The sides of a triangle are 120 degrees apart as seen from there. The search starts on a corner.
        ("geometric_median", {}, [[0, 0], [1, 0], [0, 1]], [(3 - 3**0.5) / 6] * 2),
        # Mixing gives 4/3, 4/3, 4/3 and 104/3.
        ("trimmed_mean", {"faulty": 1, "mix_nearest": True}, [0, 1, 3, 100], [4 / 3]),
        ("median", {"bucket_size": 4}, [1, 2, 3, 100], [26.5]),
    ],
)
def test_cases_worked_by_hand(name, keys, rows, expected):
    precision = 1e-4 if name == "geometric_median" else 1e-12
    assert combine(name, rows, **keys).update.tolist() == pytest.approx(expected, abs=precision)


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("asmr", at_angles(0, 0, 0, 90, 180), [0, 1, 2, 3]),  # Densities: 4/7 three times, 1/2 and 4/11.
        ("asmr", at_angles(0, 0, 0, 180, 180), [0, 1, 2]),  # 1/2 three times, and 2/5 twice.
        # Single linkage would cut at the widest gap, between 0 and 32.
        ("cfl", at_angles(0, 32, 60, 90, 100, 105, 108), [3, 4, 5, 6]),
        ("cfl", [[5, 0], [5, 0], [0, 1], [0, 1]], [2, 3]),
        # The cosines are 1 and -1, with a standard deviation of 0.968, so the cut is at -0.94.
        ("afa", at_angles(0, 0, 0, 0, 0, 180, 180, 180), [0, 1, 2, 3, 4]),
        # The long model takes the mean with it, and so has the outlying high cosine.
        ("afa", [[1, 0]] * 5 + [[0, 500]], [0, 1, 2, 3, 4]),
    ],
)
def test_choices_by_angle_worked_by_hand(name, rows, expected):
    assert kept(combine(name, rows)) == expected


def test_centered_clip_starts_from_the_last_aggregate():
    first = combine("centered_clip", [10, 10], radius=1)
    assert combine("centered_clip", [10, 10], radius=1, memory=first.memory).update.tolist() == [2]


def test_afa_weights_by_reputation_and_blocks_after_six_bad_rounds():
    # The CDF of Beta(3, 3 + k) at 0.5 is 0.945 for k = 5, and 0.967 for k = 6.
    clients, memory, honest = [3, 5, 7, 9, 11, 40], State(), [[1, 0]] * 6
    for bad_rounds in range(1, 7):
        before = {name: tensor.clone() for name, tensor in memory.items()}
        verdict = combine("afa", [*honest[:5], [-1, 0]], clients=clients, memory=memory)
        assert all(torch.equal(memory[name], before[name]) for name in before)
        memory = verdict.memory
        good, bad = (3 + bad_rounds) / (6 + bad_rounds), 3 / (6 + bad_rounds) * (bad_rounds < 6)
        reformed = combine("afa", honest, clients=clients, memory=memory)
        assert reformed.shares[-1].item() == pytest.approx(bad / (5 * good + bad))
    alone = combine("afa", [[1, 0]], clients=[40], memory=memory)
    assert (alone.update.tolist(), kept(alone)) == ([0, 0], [])


@pytest.mark.parametrize(
    ("name", "keys", "fewest"),
    [
        ("median", {}, 1),
        ("median", {"faulty": 2}, 5),
        ("trimmed_mean", {"faulty": 2}, 5),
        ("krum", {}, 3),
        ("krum", {"faulty": 1}, 5),
        ("krum", {"faulty": 1, "bucket_size": 2}, 9),
        ("multi_krum", {"faulty": 1, "keep": 7}, 8),
    ],
)
def test_fewest_replies(name, keys, fewest):
    assert RULES[name](**keys).fewest_replies() == fewest


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [({"fraction": 0.5}, "fraction should be less than 0.5"), ({"fraction": 0.1, "faulty": 1}, "Give one of them")],
)
def test_impossible_trimming_is_refused(keys, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        RULES["trimmed_mean"](**keys)


@every_rule
@pytest.mark.parametrize("keys", PREPARATIONS)
def test_most_replies_is_where_a_round_would_be_refused(name, keys, monkeypatch):
    for module in (stack, robust):
        monkeypatch.setattr(module, "MOST_PAIRED", 6)
    most, rows = RULES[name](**keys).most_replies(), np.arange(1.0, 20)
    assert combine(name, rows[: int(min(most, len(rows)))], **keys).update.isfinite().all()
    if most < len(rows):
        with pytest.raises(fedkeel.Error, match="at most 6, not 7"):
            combine(name, rows[: most + 1], **keys)


def test_too_many_pairs_are_refused():
    with pytest.raises(fedkeel.Error, match="at most 5,000, not 5,001"):
        combine("krum", np.zeros(5001))


def gaps(rows):
    return np.linalg.norm(rows[:, None] - rows, axis=2)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def plain_krum(rows, f, keep):
    scores = [sum(sorted(np.delete(row, i) ** 2)[: len(rows) - f - 2]) for i, row in enumerate(gaps(rows))]
    return rows[np.argsort(scores, kind="stable")[:keep]].mean(0)


def plain_asmr(models):
    others = [np.delete(models, i, 0) for i in range(len(models))]
    density = [1 / (1 + np.mean([1 - cosine(a, b) for b in rest])) for a, rest in zip(models, others, strict=True)]
    return models[np.argsort(density)[np.argmax(np.diff(sorted(density))) + 1 :]].mean(0)


def plain_cfl(models):
    clusters = [[model] for model in models]
    while len(clusters) > 2:
        pairs = [(i, j) for j in range(len(clusters)) for i in range(j)]
        i, j = max(pairs, key=lambda ij: min(cosine(a, b) for a in clusters[ij[0]] for b in clusters[ij[1]]))
        clusters[i] += clusters.pop(j)
    return np.mean(max(clusters, key=len), 0)


def plain_afa(models, k=2):
    cosines = np.array([cosine(model, models.mean(0)) for model in models])
    side = -1 if cosines.mean() < np.median(cosines) else 1
    bad = side * (cosines - np.median(cosines)) > k * cosines.std() + 1e-13
    return plain_afa(models[~bad], k + 0.25) if bad.any() else models.mean(0)


@given(seeds, st.sampled_from([5, 7, 9, 13]), st.integers(2, 8))
def test_rules_agree_with_plain_versions(seed, n, width):
    rng = np.random.default_rng(seed)
    rows, base = rng.standard_normal((n, width)) * rng.uniform(0.2, 3, (n, 1)), rng.standard_normal(width)
    f = int(rng.integers((n - 3) // 2 + 1))
    expected = {
        "median": np.median(rows, 0),
        "trimmed_mean": np.sort(rows, 0)[f : n - f].mean(0),
        "krum": plain_krum(rows, f, 1),
        "multi_krum": plain_krum(rows, f, n - f),
        "ramp": np.mean(sorted(rows, key=np.linalg.norm)[: n - f], 0),
        "asmr": plain_asmr(base + rows) - base,
        "cfl": plain_cfl(base + rows) - base,
        "afa": plain_afa(base + rows) - base,
    }
    for name, update in expected.items():
        np.testing.assert_allclose(combine(name, rows, base=base, faulty=f).update, update, atol=1e-12, err_msg=name)
    mixed = [rows[np.argsort(row)[: n - f]].mean(0) for row in gaps(rows)]
    np.testing.assert_allclose(combine("median", rows, faulty=f, mix_nearest=True).update, np.median(mixed, 0))


@given(seeds, st.sampled_from([1e-9, 1, 1e9]))
def test_the_geometric_median_is_where_the_directions_to_the_rows_cancel(seed, scale):
    rows = scale * np.random.default_rng(seed).standard_normal((9, 20))
    away = rows - combine("geometric_median", rows).update.numpy()
    assert np.linalg.norm((away / np.linalg.norm(away, axis=1, keepdims=True)).mean(0)) < 1e-5


def test_buckets_are_a_random_partition():
    # Of one-hot rows, Krum returns the mean of one bucket, which shows who was in it.
    picks = [combine("krum", np.eye(12), bucket_size=3, key=key) for key in (1, 1, 2, 3)]
    for verdict in picks:
        np.testing.assert_allclose(verdict.update, verdict.trusted / 3)
        assert len(kept(verdict)) == 3
    assert kept(picks[0]) == kept(picks[1]) != kept(picks[2]) != kept(picks[3])


def test_an_incomplete_bucket_counts_for_less():
    assert combine("ramp", [1, 2, 4, 8, 15], bucket_size=2).update.item() == pytest.approx(6)


def test_krum_tells_nearby_float32_rows_apart_beside_a_huge_one():
    rows = 1000 + np.array([1e18, 0, 1, 3, 6])[:, None] * np.full(500, 2.0**-13)
    assert kept(combine("krum", rows, faulty=1, dtype=torch.float32)) == [2]


@pytest.mark.slow
@every_rule
@settings(max_examples=8)
@given(seed=seeds)
def test_the_order_of_the_rows_does_not_matter(name, seed):
    rng = np.random.default_rng(seed)
    rows, order = rng.standard_normal((11, 4)), rng.permutation(11)
    # Mixing makes groups of equal rows, whose Krum scores can tie.
    mix = bool(seed % 2) and "krum" not in name
    ours, theirs = (combine(name, each, faulty=2, mix_nearest=mix).update for each in (rows, rows[order]))
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


@every_rule
@pytest.mark.parametrize("keys", PREPARATIONS, ids=str)
def test_huge_rows_from_a_tolerated_minority_do_not_spoil_the_result(name, keys):
    rng = np.random.default_rng(0)
    base = 10 * rng.standard_normal(30)
    n = RULES[name](faulty=2, **keys).fewest_replies()
    for dtype, size in ((torch.float32, 1e6), (torch.float32, 1e18), (torch.float32, 1e36), (torch.float64, 1e152)):
        for direction in (rng.standard_normal((2, 30)), base, [base, -base]):
            rows = rng.standard_normal((n, 30))
            rows[:2] = size * np.array(direction)
            verdict = combine(name, rows, base=base, faulty=2, dtype=dtype, **keys)
            assert verdict.update.norm() < 2 * np.linalg.norm(rows[2:], axis=1).max()
            assert verdict.trusted is None or not verdict.trusted[:2].any()


@every_rule
def test_a_huge_majority_still_gives_a_finite_update(name):
    for dtype, size in ((torch.float32, 3e38), (torch.float64, 9e153)):
        rows = [[1, 1], [size, size], [-size, -size], [size, -size], [size, size]]
        assert combine(name, rows, dtype=dtype).update.isfinite().all()


@every_rule
@pytest.mark.parametrize("keys", PREPARATIONS, ids=str)
def test_unanimous_rows_are_returned_and_all_trusted(name, keys):
    fewest = RULES[name](**keys).fewest_replies()
    for count, row in ((fewest, [0.1, -0.7]), (fewest + 1, [0, 0]), (fewest + 5, [0.3, 0.9])):
        verdict = combine(name, [row] * count, **keys)
        np.testing.assert_allclose(verdict.update, row, atol=1e-15)
        assert name not in ("afa", "asmr", "cfl") or verdict.trusted.all()


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"median", "trimmed_mean", "centered_clip"}))
@pytest.mark.parametrize("keys", PREPARATIONS, ids=str)
def test_shares_give_the_update_and_match_who_is_trusted(name, keys):
    rows = np.random.default_rng(1).standard_normal((15, 6))
    verdict = combine(name, rows, faulty=2, **keys)
    np.testing.assert_allclose(verdict.shares.numpy() @ rows, verdict.update, atol=1e-12)
    # A clipped update counts for less than its vote.
    assert name == "screened_mean" or verdict.shares.sum().item() == pytest.approx(1)
    assert verdict.trusted is None or np.array_equal(verdict.trusted, verdict.shares > 0)


@pytest.mark.slow
@every_rule
def test_blocks_of_columns_and_workers_change_nothing(name, monkeypatch):
    rows = np.random.default_rng(2).standard_normal((15, 700))
    keys = {"faulty": 2, "bucket_size": 2, "mix_nearest": True}
    whole = combine(name, rows, **keys).update
    monkeypatch.setattr(stack, "_BLOCK_NUMBERS", 1)
    with WorkerPool(2, torch.device("cpu")) as engine:
        serial, threaded = (combine(name, rows, run=run, **keys).update for run in (map, engine.map))
    assert torch.equal(serial, threaded)
    np.testing.assert_allclose(serial, whole, atol=1e-12)
