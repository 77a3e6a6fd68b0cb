"""Cohorts from large populations, against the probabilities of drawing one client after another."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedkeel.sampling import weighted
from fedkeel.server.history import Roster
from fedkeel.server.settings import Clients, RoundSettings

DRAWS = 1500


@pytest.mark.parametrize(
    ("basis", "odds"),
    [("size", [1, 2, 3, 10]), ("size", [1, 2, 3, 1000]), ("reliability", [1, 1 / 2, 1 / 4, 1 / 8])],
    ids=["size", "one client takes nearly every proposal", "reliability"],
)
@pytest.mark.slow
def test_proposals_give_the_weighted_sample(monkeypatch, basis, odds):
    monkeypatch.setattr(weighted, "MOST_SCANNED", 0)
    problem = SimpleNamespace(ids=list("abcd"), mass=np.array(odds, float), keys=np.arange(4, dtype=np.uint64))
    roster = Roster(problem, RoundSettings(clients=Clients(per_round=2, sampling=basis)))
    roster.asked[:] = [0, 1, 3, 7]
    p = problem.mass / problem.mass.sum()
    expected = p + p * ((p / (1 - p)).sum() - p / (1 - p))
    cohorts = np.array([roster.sample(round) for round in range(DRAWS)])
    assert (cohorts[:, 0] < cohorts[:, 1]).all()
    np.testing.assert_allclose(np.bincount(cohorts.ravel()) / DRAWS, expected, atol=0.04)


def test_poisson_cohorts_have_the_moments_of_independent_coins(monkeypatch):
    monkeypatch.setattr(weighted, "MOST_SCANNED", 0)
    rng = np.random.default_rng(0)
    taken = np.array([np.bincount(weighted.poisson(rng, 5, 0.3), minlength=5) for _ in range(DRAWS)])
    assert taken.max() == 1
    np.testing.assert_allclose(taken.mean(0), 0.3, atol=0.04)
    np.testing.assert_allclose(np.cov(taken.T), 0.21 * np.eye(5), atol=0.02)
