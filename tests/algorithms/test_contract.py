from dataclasses import dataclass, field

import pytest

import fedkeel
from fedkeel import Algorithm, Reply, State
from fedkeel.config import catalogue
from fedkeel.testing import check_algorithm

EXACT = {"scaffold", "ssf", "admm", "feddyn", "centralized"}
# The contract's clients have no rows to examine a model on.
KEYS = {"lightyear": {"score": "none", "guard": False}, "feddf": {"distil_steps": 2}}
# SAM circles a minimum, at a distance that follows its radius.
KEYS["fedsam"] = {"rho": 0.001}
ON_ROWS = {name for name, kind in catalogue.algorithms().items() if kind().traits().uses_model}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in ON_ROWS)) for name in catalogue.algorithms()]


@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_meets_the_contract(name):
    check_algorithm(catalogue.algorithms()[name](**KEYS.get(name, {})), exact=name in EXACT)


@pytest.mark.parametrize(
    "algorithm",
    [
        fedkeel.ADMM(solver="lbfgs"),
        fedkeel.ADMM(rho=1.0, local_tolerance=1e-5),
        fedkeel.ADMM(rho=0.01, balance=True),
        fedkeel.SSF(ratio=0.5, refresh=3, projector="coordinates"),
        fedkeel.Extragradient(correct_drift=True),
        fedkeel.OGDA(correct_drift=True, remember=True),
        fedkeel.Lippax(correct_drift=True, inner_steps=2),
        fedkeel.LippaxAdaptive(correct_drift=True, lr=0.5),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_variants_meet_it_too(algorithm):
    check_algorithm(algorithm, exact=True)


@dataclass(frozen=True)
class Flawed(Algorithm):
    flaw: str
    memory: list = field(default_factory=list)

    def client(self, local, mine, message):
        move = local.descend(message.x).dense()
        if self.flaw == "mixes clients":
            move = move - 0.1 * move.mean(0)
        if self.flaw == "wrong axis" and len(move) == move.shape[1]:
            move = move * (local.steps[:, 0] / 5)
        if self.flaw == "changes the message":
            message.x.mul_(0.999)
        return Reply(updates={"dx": -move if self.flaw == "wrong sign" else move})

    def round(self, server, cohort):
        dx = cohort.aggregate(server).dx
        if self.flaw == "changes the server":
            return State(x=server.x.add_(dx))
        if self.flaw == "hidden state":
            self.memory[:] = [dx + (0.5 * self.memory[0] if self.memory and cohort.context.round > 1 else 0)]
            dx = self.memory[0]
        return State(x=server.x + dx)


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [
        ("mixes clients", "train together"),
        ("wrong axis", "train together"),
        ("changes the message", "changes message.x in place"),
        ("changes the server", "server's old x in place"),
        ("hidden state", "resumed"),
        ("wrong sign", "diverged"),
        ("drifts", "exact solution"),
    ],
)
def test_the_contract_catches_a_flaw(flaw, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_algorithm(Flawed(flaw), exact=True)
