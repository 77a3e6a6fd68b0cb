"""Sites in this process, behind a channel that carries real bytes and can be made to misbehave."""

import time
import warnings
from collections import deque
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.transports.sites.bundle import bundle_for_sites
from fedkeel.transports.sites.envelope import Signer, unverified_content
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Request
from fedkeel.transports.sites.rpc import Channel
from fedkeel.transports.sites.signatures import SiteKeys, new_key
from fedkeel.transports.sites.wire import header_of, pack
from fedkeel.transports.sites.worker import Worker
from support import experiment_in


class Sites(Channel):
    """The channel to a worker for each site.

    Args:
        limits: Every site's own. Most tests' sites are tiny, so here `min_rows` is 1 unless it is given.

    Attributes:
        meddle: Given a site's name, the request's header and the answer, it returns the answers that arrive.
        replay: If set, it answers in the sites' place, given a name and the request's header.
        heard: Every site's name, request and answer, as the site made it.
    """

    def __init__(self, experiment, folder, **limits):
        self.limits = Limits(**{"min_rows": 1} | limits)
        self.bundle, self.folder = bundle_for_sites(read_tables(experiment)), folder
        self.workers, self.heard, self._waiting = {}, [], deque()
        self.meddle = lambda site, request, answer: [answer]
        self.replay = None
        self.keys = {site: new_key() for site in self.bundle.sites}
        self.roster = {site: key.public_key() for site, key in self.keys.items()}
        self.signer, self.audit_log = Signer(new_key()), folder / "coordinator.jsonl"
        for site in self.bundle.sites:
            self.restart(site)

    def restart(self, site, tables=None):
        tables = read_tables(tables) if tables else self.bundle.tables
        keys = SiteKeys(self.keys[site], self.roster, self.signer.key.public_key())
        folders = self.folder / site, self.folder / "records" / site
        self.workers[site] = Worker(site, tables, self.bundle.files[site], *folders, self.limits, keys)

    def send(self, site, request, seconds):
        header = header_of(Request, unverified_content(request))
        answer = self.replay(site, header) if self.replay else self.workers[site].answer(request)
        self.heard.append((site, header, answer))
        self._waiting += [(site, arriving) for arriving in self.meddle(site, header, answer)]

    def ask(self, site, request, tensors):
        """A site's answer to a request of the test's own, which is signed and newer than any that it has had."""
        ticket = max(time.time_ns(), request.ticket)
        return self.workers[site].answer(
            self.signed(request.model_copy(update={"site": site, "ticket": ticket}), tensors)
        )

    def signed(self, request, tensors):
        return self.signer.signed(pack(request, tensors))

    def receive(self, seconds):
        return self._waiting.popleft() if self._waiting else None

    def tables(self, engine=(), **changes):
        values = self.bundle.tables.values
        return values | changes | {"engine": values["engine"] | dict(engine)}

    def run(self, out=None, resume=False, engine=(), **changes):
        channel = mock.patch("fedkeel.deployment.reach.flower_channel", lambda settings: nullcontext(self))
        with channel, quietly():
            return fedkeel.run(self.tables(engine, **changes), out, resume)


@contextmanager
def quietly():
    """Warnings are read from the summary, and a page for each run would take most of these tests' time."""
    with warnings.catch_warnings(), mock.patch("fedkeel.reports.write.write_report"):
        warnings.simplefilter("ignore", fedkeel.RunWarning)
        yield


def simulated(experiment, out=None):
    with quietly():
        return fedkeel.run(experiment, out)


def small(folder, **changes):
    experiment = experiment_in(folder, rounds=3, dtype="float64", evaluate_every=2, engine={"kernel": "loop"}) | changes
    if changes.get("algorithm", {}).get("name") == "lightyear":
        experiment["data"] |= {"validation_fraction": 0.3}
    return experiment


def assert_as_simulated(experiment, folder):
    ours, theirs = Sites(experiment, folder).run(), simulated(experiment)
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)
    return ours, theirs


def assert_same_models(ours, theirs, tolerance=1e-9):
    assert list(ours.models) == list(theirs.models)
    pairs = [(ours.models[site].state_dict(), theirs.models[site].state_dict()) for site in theirs.models]
    for our, their in pairs or [(ours.weights, theirs.weights)]:
        torch.testing.assert_close(our, their, rtol=tolerance, atol=tolerance)


def nearly(line):
    return {key: pytest.approx(v, rel=1e-6, abs=1e-9) if isinstance(v, float) else v for key, v in line.items()}


def assert_same_history(ours, theirs):
    """Scores that rank all rows together are the only ones that sites cannot give."""

    def comparable(line):
        return {k: v for k, v in line.items() if k != "seconds" and "auroc" not in k and "energy_distance" not in k}

    assert len(ours.history) == len(theirs.history)
    for our, their in zip(ours.history, theirs.history, strict=True):
        assert comparable(our) == nearly(comparable(their))
