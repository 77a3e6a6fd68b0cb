"""The cases for sites in this process. They record every message, and each site's folder too."""

import json
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

from golden.matrix import experiment
from golden.snapshot import fixed_entropy, message
from transports.sites.in_process import Sites

from fedkeel.transports.sites.envelope import unverified_content


class Crash(BaseException):
    pass


class Overheard(Sites):
    def __init__(self, *arguments, **limits):
        super().__init__(*arguments, **limits)
        self.messages, self.standing = {}, {}

    def send(self, site, request, seconds):
        asked = message(unverified_content(request))
        for key in ("terms", "agreement"):
            if self.standing.get(key, ()) == asked[key]:
                asked[key] = "as in the last request"
            else:
                self.standing[key] = asked[key]
        entry = self.messages[f"{len(self.messages)} {site} {asked['topic']}"] = {"request": asked}
        super().send(site, request, seconds)
        entry["answer"] = message(self.heard[-1][2])


@contextmanager
def start(number):
    """The clock names a run and numbers its requests. It stands still, and is later at each start."""
    clock = mock.patch.multiple("time", time_ns=lambda: number * 10**6, strftime=lambda *_: "20000101-000000")
    with clock, fixed_entropy(number):
        yield


def crash(answer):
    raise Crash


# What happens to the answers of the site `elm` to its task in round 3.
FAULTS = {
    "late": lambda answer: [],
    "failed": lambda answer: [b""],
    "cut": lambda answer: [answer[:-3]],
    "twice": lambda answer: [answer, answer],
    "killed": crash,
}
LIMITS = {"min_rows": {"min_rows": 10}, "total_epsilon": {"total_epsilon": 0.5}}


def run(name):
    parts = name.removeprefix("refused-").split("+")
    features = [part for part in parts if part not in {*FAULTS, *LIMITS, "quorum"}]
    fault = next((FAULTS[part] for part in parts if part in FAULTS), None)
    limits = next((LIMITS[part] for part in parts if part in LIMITS), {})
    engine = {"quorum": 4} if "quorum" in parts else {}
    tables = experiment("+".join(features), {"rounds": 4} if fault else {})
    sites = Overheard(tables, Path("sites").absolute(), **limits)

    def meddle(site, request, answer):
        now = (site, request.topic, json.loads(request.body).get("round")) == ("elm", "train", 3)
        return fault(answer) if fault and now else [answer]

    sites.meddle = meddle
    if resume := "resume" in parts or "killed" in parts:
        with start(1), suppress(Crash):
            sites.run("run", engine=engine, **({} if fault else {"rounds": 2}))
        fault = None
        for site in list(sites.workers):
            sites.restart(site)
    with start(2):
        result = sites.run("run", resume, engine)
    return {"status": result.status, "final": result.final, "messages": sites.messages}


NAMES = """
    fedavg fedadam+schedule+by_quality scaffold+some+lost feddyn+loop admm+l1 ssf ditto fednova+stragglers+exclude
    lippax_adaptive+devices own_algorithm topk+clip scaffold+topk_few float16+normalize
    median+normed krum+lost afa central+some local_privacy epsilon+at_client+topk+lost small_budget+at_client
    central+personal personal normed+local_buffers gossip+ring+lost lightyear early box+rates
    worst+extragradient fair+extragradient gan+ogda operator+extragradient table table_regression images+cnn
    diverging scaffold+late+quorum topk+cut+quorum scaffold+twice gossip+failed+quorum
    scaffold+topk+killed local_privacy+killed resume+central resume+personal+fedavgm resume+scclip
    refused-sign_flip refused-centralized refused-scaffold+late refused-fedavg+min_rows refused-pooled+shards
    refused-local_privacy+total_epsilon
""".split()  # noqa: SIM905
CASES = {name: partial(run, name) for name in NAMES}
