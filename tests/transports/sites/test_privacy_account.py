"""A site's own count of its privacy, whatever the coordinator varies, against the exact epsilon of what it sent."""

import json
import math
import os
import shutil
import stat

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm
from transports.sites.in_process import Sites, small

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.plugins.privacy.account import Release, epsilon_of
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, tensors_of

BUDGET, CLIP, DELTA = 2.0, 0.5, 1e-5
PRIVACY = {"epsilon": BUDGET, "clip": CLIP, "at": "client"}
WIDTH = 6 * 300 + 300 + 300 * 3 + 3
DX = "upload/dx/values"


def exact_epsilon(noises):
    """Of Gaussian releases with a sensitivity of two clips (Balle and Wang 2018, theorem 8)."""
    mu = math.sqrt(sum((2 / noise) ** 2 for noise in noises))

    def delta(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    return brentq(lambda epsilon: delta(epsilon) - DELTA, 0, 200)


class Coordinator:
    """It has run one honest round, and then asks the site `ash` whatever it likes.

    Attributes:
        noises: That of each different update that the site has sent, as the request named it.
    """

    def __init__(self, folder, horizon=4, privacy=PRIVACY, limits=(), **changes):
        model = {"name": "mlp", "hidden": [300]}
        experiment = small(folder, privacy=privacy, rounds=1, horizon=horizon, model=model, **changes)
        self.sites, self.runs = Sites(experiment, folder, **dict(limits)), folder / "ash"
        self.sites.run(folder / "run")
        heard = {request.topic: (request, answer) for site, request, answer in self.sites.heard if site == "ash"}
        self._ready, (self._train, first) = heard["ready"][0], heard["train"]
        self.run, self.honest_noise = self._train.terms.run, json.loads(self._train.body)["noise"]
        self.noises, self._updates = [self.honest_noise], [tensors_of(first)[DX]]
        self._ticket = 0

    def _send(self, request, tensors, run, tables, **changes):
        tables = {key: table for key, table in (request.terms.tables | tables).items() if table is not None}
        terms = request.terms.model_copy(update={"run": run or self.run, "tables": tables})
        self._ticket = max(self._ticket, self.sites.heard[-1][1].ticket) + 1
        request = request.model_copy(update={"ticket": self._ticket, "terms": terms} | changes)
        return self.sites.ask("ash", request, tensors)

    def ready(self, run=None):
        return header_of(Answer, self._send(self._ready, {}, run, {})).refusal

    def train(self, round, noise, run=None, x=0.0, tables=(), saved_round=0, base=0):
        """The site's reason for refusing, or None."""
        body = json.dumps(json.loads(self._train.body) | {"round": round, "noise": noise})
        model = {"message/x": torch.full((WIDTH,), x, dtype=torch.float64)}
        answer = self._send(self._train, model, run, dict(tables), body=body, saved_round=saved_round, base=base)
        if (refusal := header_of(Answer, answer).refusal) is None:
            update = tensors_of(answer)[DX]
            assert float(update.std()) == pytest.approx(noise * CLIP, rel=0.1)
            if not any(torch.equal(update, earlier) for earlier in self._updates):
                assert all(abs(np.corrcoef(update, earlier)[0, 1]) < 0.12 for earlier in self._updates)
                self._updates.append(update)
                self.noises.append(noise)
        return refusal

    def assert_stopped_at(self, budget, refused_noise):
        """The Rényi bound is up to a tenth above the exact epsilon, so a site may stop that much early."""
        assert exact_epsilon(self.noises) <= budget < 1.1 * exact_epsilon([*self.noises, refused_noise])


@pytest.mark.parametrize("noises", [[8.0], [8.0, 8.0, 30.0], [4.0, 400.0, 40.0], [20.0] * 50])
def test_each_release_is_priced_at_its_own_noise(noises):
    assert exact_epsilon(noises) <= epsilon_of([Release(noise=n) for n in noises], DELTA) <= 1.1 * exact_epsilon(noises)


@pytest.mark.parametrize(
    "factor",
    [lambda k: k**0.5 / 2, lambda k: 1.0, lambda k: (3.0, 0.9)[k % 2]],
    ids=["as if all earlier rounds had this noise too", "constant", "up and down"],
)
def test_a_site_stops_at_its_budget_however_the_noise_changes(factor, tmp_path):
    coordinator = Coordinator(tmp_path)
    for round in range(2, 40):
        if refusal := coordinator.train(round, noise := coordinator.honest_noise * factor(round)):
            break
    assert refusal == "budget spent" and len(coordinator.noises) > 1
    coordinator.assert_stopped_at(BUDGET, noise)


@pytest.mark.slow
def test_nothing_that_a_coordinator_varies_between_requests_resets_the_count(tmp_path):
    coordinator = Coordinator(tmp_path, horizon=6, limits={"total_epsilon": BUDGET})
    noise = coordinator.honest_noise
    assert coordinator.train(2, noise, tables={"algorithm": {"name": "fedprox"}, "horizon": 1000}) is None
    assert coordinator.ready() is None and coordinator.train(3, noise) is None
    coordinator.sites.restart("ash")
    assert coordinator.train(4, noise, tables={"local": {"batch_size": 20}}) is None
    assert coordinator.train(1, noise, run="aa") == "lost state"
    assert coordinator.ready("aa") is None and coordinator.train(1, noise, run="aa") is None
    shutil.rmtree(coordinator.runs / coordinator.run)
    assert coordinator.ready("bb") is None and coordinator.train(1, noise, run="bb") is None
    assert coordinator.ready("cc") is None and coordinator.train(1, noise, run="cc") == "budget spent"
    assert len(coordinator.noises) == 6
    coordinator.assert_stopped_at(BUDGET, noise)


@pytest.mark.slow
def test_a_coordinator_cannot_change_the_mechanism(tmp_path):
    coordinator = Coordinator(tmp_path)
    noise = coordinator.honest_noise
    for change in ({"clip": 5.0}, {"delta": 0.1}, {"at": "server"}, {"epsilon": 9.0}, {"noise": 50.0}):
        assert coordinator.train(2, noise, tables={"privacy": PRIVACY | change}) == "other terms"
    assert coordinator.train(2, noise, tables={"privacy": None}) == "other terms"
    assert coordinator.train(2, noise / 3) == "budget spent"
    assert {coordinator.train(2, impossible) for impossible in (0.0, -noise, 1e-30, None)} == {
        "failed",
        "malformed request",
    }
    assert len(coordinator.noises) == 1


@pytest.mark.slow
def test_a_round_is_released_once(tmp_path):
    coordinator = Coordinator(tmp_path, algorithm={"name": "ditto"})
    noise = coordinator.honest_noise
    assert coordinator.train(2, noise) is None
    # Neither another state to start from nor other rows may give another update under the same noise.
    base = max(int(path.stem) for path in coordinator.runs.glob("*/state/*.safetensors"))
    assert coordinator.train(2, noise, base=base) is None
    rows = dict(np.load(tmp_path / "rows.npz"))
    np.savez(tmp_path / "rows.npz", **rows | {"x": -rows["x"]})
    coordinator.sites.restart("ash")
    assert coordinator.train(2, noise) == "changed data"
    assert coordinator.ready() is None and coordinator.train(2, noise) is None
    assert len(coordinator.noises) == 2
    assert coordinator.train(2, noise, x=0.01) == coordinator.train(2, 2 * noise) == "round released"
    assert coordinator.train(3, noise, saved_round=2) is None
    assert [path.name for path in coordinator.runs.glob("*/state/releases/*")] == ["3.safetensors"]
    assert coordinator.train(2, noise) == "round released"


@pytest.mark.slow
def test_a_site_may_set_a_budget_for_all_runs(tmp_path):
    experiment = small(tmp_path, privacy=PRIVACY, rounds=2)
    sites = Sites(experiment, tmp_path)
    assert sites.run().final["epsilon"] == pytest.approx(BUDGET, rel=1e-3)
    noise = sites.run().summary["privacy"]["noise"]
    sites = Sites(experiment, tmp_path, total_epsilon=3.0)
    with pytest.raises(SiteError, match=r"ash: another update would take it over .* total_epsilon"):
        sites.run()
    assert exact_epsilon([noise] * 4) <= 3.0 < exact_epsilon([noise] * 5)
    with pytest.raises(fedkeel.Error, match="total_epsilon would be ignored"):
        Sites(small(tmp_path, privacy={"noise": 1.0}), tmp_path, total_epsilon=3.0)


@pytest.mark.slow
def test_a_site_keeps_to_its_own_noise_and_total_when_the_run_has_no_budget(tmp_path):
    coordinator = Coordinator(
        tmp_path, privacy={"noise": 7.0, "clip": CLIP, "at": "client"}, limits={"total_epsilon": 2.0}
    )
    assert [coordinator.train(round, 7.0) for round in (2, 3)] == [None, "budget spent"]
    assert coordinator.train(3, 1000.0) == "budget spent"
    coordinator.assert_stopped_at(2.0, 7.0)


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("{")])
@pytest.mark.slow
def test_a_site_that_has_lost_its_count_releases_nothing(damage, tmp_path):
    coordinator = Coordinator(tmp_path)
    damage(coordinator.runs / "privacy.json")
    coordinator.sites.restart("ash")
    assert coordinator.train(2, coordinator.honest_noise) == coordinator.ready("aa") == "lost state"


def with_books_of_the_first_release(sites, releases):
    """Those had each run's count and the secret of its noise in `books.json`, which anybody could read."""
    for site in sites.workers:
        (sites.folder / site / "privacy.json").unlink()
        (books,) = (sites.folder / site).glob("*/state/books.json")
        shutil.rmtree(books.with_name("releases"))
        counted = {"secret": "ab" * 32, "releases": [f"{n:064x}" for n in range(releases)], "whole": True}
        books.write_text(json.dumps(counted | json.loads(books.read_text())))
        books.chmod(0o644)
        sites.restart(site)
        assert "abab" not in books.read_text() and stat.S_IMODE(books.stat().st_mode) == 0o600


@pytest.mark.slow
def test_a_run_with_books_of_the_first_release_resumes_and_they_count(tmp_path):
    coordinator = Coordinator(tmp_path, algorithm={"name": "ditto"})
    with_books_of_the_first_release(coordinator.sites, 1)
    assert coordinator.sites.run(tmp_path / "run", resume=True, rounds=4).final["epsilon"] <= BUDGET
    assert coordinator.train(5, 2 * coordinator.honest_noise) == "budget spent"


@pytest.mark.slow
def test_more_noise_does_not_cheapen_the_books_of_the_first_release(tmp_path):
    coordinator = Coordinator(tmp_path, limits={"total_epsilon": BUDGET})
    with_books_of_the_first_release(coordinator.sites, 3)
    noise = coordinator.honest_noise
    assert coordinator.ready("aa") is None and coordinator.train(1, noise, run="aa") == "budget spent"
    assert [coordinator.train(4, 10 * noise), coordinator.train(5, 0.8 * noise)] == [None, "budget spent"]


def test_all_that_a_site_keeps_is_its_owners_alone_from_the_start(tmp_path, monkeypatch):
    modes, replace, umask = [], os.replace, os.umask(0)

    def noting(partial, path):
        if (tmp_path / "ash") in path.parents:
            modes.append(partial.stat().st_mode)
        replace(partial, path)

    monkeypatch.setattr(os, "replace", noting)
    try:
        runs = Coordinator(tmp_path, algorithm={"name": "ditto"}).runs
    finally:
        assert os.umask(umask) == 0
    kept = [runs, *runs.rglob("*")]
    assert {"privacy.json", "books.json", "releases", "model.safetensors"} <= {path.name for path in kept}
    assert len(modes) > 5 and not any(mode & 0o077 for mode in [*modes, *(path.stat().st_mode for path in kept)])
