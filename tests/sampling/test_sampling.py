"""Cohorts from large populations, against the probabilities of drawing one client after another."""

import numpy as np
import pytest

from fedkeel.core.problem import Participants
from fedkeel.plugins.privacy import mechanisms
from fedkeel.sampling import weighted
from fedkeel.server.client_settings import Clients
from fedkeel.server.history import ClientHistory

DRAWS = 1500


def history_of(mass):
    ones = np.ones(len(mass), np.int64)
    return ClientHistory(Participants([*map(str, range(len(mass)))], ones, np.array(mass, float), ones), Clients())


@pytest.mark.parametrize(
    ("basis", "odds"),
    [("size", [1, 2, 3, 10]), ("size", [1, 2, 3, 1000]), ("reliability", [1, 1 / 2, 1 / 4, 1 / 8])],
    ids=["size", "one client takes nearly every proposal", "reliability"],
)
@pytest.mark.slow
def test_proposals_give_the_weighted_sample(monkeypatch, basis, odds):
    monkeypatch.setattr(weighted, "MOST_SCANNED", 0)
    history = history_of(odds)
    history.asked[:] = [0, 1, 3, 7]
    sampler = {"size": weighted.BySize, "reliability": weighted.ByReliability}[basis](history, 2, 0)
    p = np.divide(odds, sum(odds))
    expected = p + p * ((p / (1 - p)).sum() - p / (1 - p))
    cohorts = np.array([sampler.sample(round) for round in range(DRAWS)])
    assert (cohorts[:, 0] < cohorts[:, 1]).all()
    np.testing.assert_allclose(np.bincount(cohorts.ravel()) / DRAWS, expected, atol=0.04)


def test_poisson_cohorts_have_the_moments_of_independent_coins(monkeypatch):
    monkeypatch.setattr(mechanisms, "MOST_SCANNED", 0)
    sampler = mechanisms.PoissonSampler(history_of([1] * 10), 3, mechanisms.HiddenRandomness([0]))
    taken = np.array([np.bincount(sampler.sample(round), minlength=10) for round in range(DRAWS)])
    assert taken.max() == 1
    np.testing.assert_allclose(taken.mean(0), 0.3, atol=0.04)
    np.testing.assert_allclose(np.cov(taken.T), 0.21 * np.eye(10), atol=0.02)
