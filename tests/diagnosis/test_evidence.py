"""The parts that turn numbers into evidence, on cases whose answer is known by construction."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.core.training import StepRule
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import RawData, hold_out
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.diagnosis import rotation, rows, symptoms, updates
from fedkeel.diagnosis.past_run import ClientRecords, MetricHistory
from fedkeel.problems.affine import affine_problem
from fedkeel.storage.update_products import UpdateProducts

ROUNDS = np.arange(1, 41)
FALLING = 2 * np.exp(-ROUNDS / 6) + 0.05


def course(**curves):
    return MetricHistory([{"round": int(r)} | {key: float(v[r - 1]) for key, v in curves.items()} for r in ROUNDS])


def client_records(norms, steps):
    """Three like rounds of all clients."""
    n = len(norms)
    round, client = np.repeat([1, 2, 3], n), np.tile(np.arange(n), 3)
    steps, norms = np.tile(steps, 3), np.tile(norms, 3)
    return ClientRecords(
        [str(i) for i in range(n)], round, client, steps, steps, norms * 0, norms, np.zeros(3 * n, bool)
    )


@given(st.lists(st.integers(1, 500), min_size=4, max_size=12), st.floats(0, 1), st.floats(1e-6, 1e6))
def test_a_client_that_only_takes_more_steps_is_no_outlier(steps, power, unit):
    steps = np.array(steps)
    assert updates.oversized(client_records(unit * steps**power, steps), gap=3) == []


@given(st.sets(st.integers(0, 9), min_size=1, max_size=7), st.floats(10, 1e6), st.integers(0, 99))
def test_large_updates_are_found_even_when_most_clients_send_them(faulty, factor, seed):
    norms = np.random.default_rng(seed).uniform(1, 1.5, 10) * np.where(np.isin(range(10), list(faulty)), factor, 1)
    (found,) = updates.oversized(client_records(norms, np.full(10, 5)), gap=3)
    assert set(found.clients) == set(map(str, faulty))
    assert found.flagrant


def test_a_long_tail_without_a_jump_has_no_outliers():
    assert not updates.beyond_a_gap(1.5 ** np.arange(12), 2).any()


def probe(moves, round=1):
    return UpdateProducts(round, [str(i) for i in range(len(moves))], ["all"], (moves @ moves.T)[None])


def test_opposed_clients_count_only_against_a_majority_that_agrees():
    noise = np.random.default_rng(0).standard_normal((8, 400))
    flipped = (noise + 1.5) * np.array([1, 1, -1, 1, 1, -1, 1, 1])[:, None]
    assert updates.opposed([probe(flipped)])[0].clients == ["2", "5"]
    assert updates.opposed([probe(noise - noise.mean(0))]) == []


def test_the_spread_is_the_sample_variance():
    moves = np.random.default_rng(0).standard_normal((6, 9)) + 3
    assert updates.spread(probe(moves)) == pytest.approx(moves.var(0, ddof=1).sum())


def test_overfitting_needs_the_training_loss_to_go_on_falling():
    rising = FALLING + 0.3 + 0.02 * ROUNDS
    assert f"round {rising.argmin() + 1}" in symptoms.overfitting(course(train_loss=FALLING, test_loss=rising))
    assert not symptoms.overfitting(course(train_loss=rising, test_loss=rising))
    assert not symptoms.overfitting(course(train_loss=FALLING, test_loss=FALLING + 0.3))


@given(st.integers(0, 999))
def test_a_noisy_curve_that_improves_is_not_overfitting(seed):
    train, test = FALLING * np.random.default_rng(seed).lognormal(0, 0.3, (2, 40)) + [[0], [0.3]]
    assert not symptoms.overfitting(course(train_loss=train, test_loss=test, test_accuracy=1 - test / 4))


def test_swings_are_told_from_a_climb_and_from_chance_on_few_rows():
    wave = np.sin(ROUNDS * 1.3)
    assert "swings" in symptoms.swings(course(test_accuracy=0.7 + 0.1 * wave, test_loss=1 - 0.3 * wave))
    assert not symptoms.swings(course(test_accuracy=ROUNDS / 50, test_loss=FALLING))
    assert not symptoms.swings(course(test_accuracy=0.7 + 0.1 * wave, test_loss=0.5 + 0 * wave))


@pytest.mark.parametrize(("curvature", "turning"), [(1, 0), (0, 1), (3, 4)])
def test_rotation_is_the_skew_share_of_the_jacobian(curvature, turning):
    matrix = torch.tensor([[curvature, turning], [-turning, curvature]], dtype=torch.float64)
    operators = AffineOperators(
        matrix.expand(2, 2, 2).clone(), matrix.new_ones(2, 2), matrix.new_zeros(2), matrix.new_ones(2)
    )
    share = rotation.skewness(affine_problem(operators, StepRule(), matrix), seed=0)
    assert share == pytest.approx(turning / np.hypot(curvature, turning), abs=1e-6)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.sampled_from([0, 0.1, 0.3]), st.integers(0, 99))
def test_controls_get_the_training_and_validation_rows_and_never_a_test_row(sizes, validation, seed):
    owner, ids = np.repeat(np.arange(len(sizes)), sizes), [str(i) for i in range(len(sizes))]
    whole = hold_out(RawData(tensor_examples(owner[:, None] * 1.0, owner, "rows"), owner, ids), 0.2, validation, seed)
    held = rows.with_validation(whole, seed)
    assert held.test is None
    assert held.train.counts.min() >= 1
    for client in range(len(sizes)):
        allowed = {*whole.train.of(client), *(whole.validation.of(client) if whole.validation else ())}
        assert sorted([*held.train.of(client), *held.validation.of(client)]) == sorted(allowed)
    mixed = rows.reshuffled(held, ["0"], seed).train
    assert sorted(mixed.rows) == sorted(held.train.rows)
    assert (mixed.counts == held.train.counts).all()
    assert (mixed.of(0) == held.train.of(0)).all()
