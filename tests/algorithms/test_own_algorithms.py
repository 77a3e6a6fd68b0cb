"""Settings and state under algorithms that the user wrote."""

import copy
from dataclasses import dataclass

import pytest
import torch
from awkward import rows
from torch import nn
from torch.nn import functional as F

import fedkeel
from support import mlp


@dataclass(frozen=True)
class OnOperators(fedkeel.FedAvg):
    def client(self, local, mine, message):
        operators, y = local.operators(), message.x.expand(len(local.lr), -1)
        for active in operators.steps():
            y = y - active * local.lr * operators(y)
        return fedkeel.Reply(updates={"dx": y - message.x})


@dataclass(frozen=True)
class OnGradients(fedkeel.FedAvg):
    def client(self, local, mine, message):
        return fedkeel.Reply(updates={"dx": -local.lr * local.evaluate(message.x)[1]})


@dataclass(frozen=True)
class Alternating(fedkeel.FedAvg):
    def client(self, local, mine, message):
        is_odd = local.context.round % 2
        return fedkeel.Reply(updates={"dx": 0 * local.evaluate(message.x)[1] if is_odd else local.descend(message.x)})


@pytest.mark.parametrize(
    ("algorithm", "setting", "key"),
    [
        (OnOperators(), {"local_momentum": 0.9}, "local.momentum"),
        (OnOperators(), {"local_optimizer": "adam"}, 'local.optimizer = "adam"'),
        (OnGradients(), {"local_momentum": 0.9}, "local.momentum"),
        (OnGradients(), {"local_clip": 0.1}, "local.clip"),
    ],
)
def test_an_optimiser_that_would_not_run_is_refused(algorithm, setting, key):
    with pytest.raises(fedkeel.Error, match=f"{key} would be ignored"):
        fedkeel.fit(mlp(), rows([20, 20]), algorithm, rounds=1, **setting)


def test_one_that_runs_in_some_rounds_is_not():
    plain, heavy = (fedkeel.fit(mlp(), rows([20]), Alternating(), rounds=2, local_momentum=m) for m in (0.0, 0.9))
    assert not torch.equal(plain.weights["0.weight"], heavy.weights["0.weight"])


@dataclass(frozen=True)
class Counting(fedkeel.Algorithm):
    """Each client counts its visits, and the server the increments. `weightless` says who has no weight in round 2."""

    weightless: float

    def traits(self):
        return fedkeel.Traits(increments=True)

    def init(self, x):
        return fedkeel.State(x=x, visits=x.new_zeros(1))

    def init_client(self, message, context):
        return fedkeel.State(visits=message.x.new_zeros(1))

    def client(self, local, mine, message):
        weight = (local.steps > self.weightless * (local.context.round == 2)).to(local.lr)
        visits = mine.visits + 1
        increments = {"more": visits - mine.visits}
        return fedkeel.Reply(fedkeel.State(visits=visits), {"held": visits}, increments, weight=weight)

    def round(self, server, cohort):
        got = cohort.aggregate(fedkeel.State(x=server.x))
        cohort.note(at_clients=got.held, at_server=server.visits + got.more)
        return server.replace(visits=server.visits + got.more)


@pytest.mark.parametrize(("weightless", "visits"), [(9, 2), (1, 3)], ids=["all", "one block"])
def test_state_is_kept_only_with_the_increments_of_a_round_that_counts(weightless, visits):
    result = fedkeel.fit(mlp(), rows([5, 25]), Counting(weightless), rounds=3, engine_kernel="loop")
    assert result.history[1].get("skipped", False) == (visits == 2)
    assert [result.history[-1][key] for key in ("at_clients", "at_server")] == pytest.approx([visits] * 2)


def test_dittos_personal_model_has_the_statistics_of_its_own_descent():
    model, ((x, y),) = mlp(nn.BatchNorm1d(16)), rows([10])
    result = fedkeel.fit(model, [(x, y)], fedkeel.Ditto(lam=0), rounds=2, local_steps=3, local_lr=0.05)
    alone = copy.deepcopy(model)
    optimiser = torch.optim.SGD(alone.parameters(), 0.05)
    for _ in range(6):
        optimiser.zero_grad()
        F.cross_entropy(alone(x), y).backward()
        optimiser.step()
    torch.testing.assert_close(result.models["0"].state_dict(), alone.state_dict())


TEMPERED = """
import dataclasses, fedkeel

@dataclasses.dataclass(frozen=True)
class Tempered(fedkeel.Algorithm):
    tau: float = 0.5

    def client(self, local, mine, message):
        return fedkeel.Reply(updates={"dx": local.descend(message.x)})

    def round(self, server, cohort):
        return fedkeel.State(x=server.x + self.tau * cohort.aggregate(server).dx)
"""


@pytest.mark.slow
def test_the_doctor_takes_a_tau_that_is_no_servers(tmp_path):
    (tmp_path / "mine.py").write_text(TEMPERED)
    algorithm = {"name": f"{tmp_path / 'mine.py'}:Tempered"}
    experiment = {"rounds": 20, "data": {"name": "digits"}, "model": {"name": "linear"}, "local": {"lr": 1e-3}}
    fedkeel.run(experiment | {"algorithm": algorithm}, tmp_path / "run")
    assert [finding.cause for finding in fedkeel.doctor(tmp_path / "run").findings] == ["local_lr_too_low"]
