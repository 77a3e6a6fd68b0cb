"""DP-SGD in a simulation: its batches and noise, its accounting, and what it goes with."""

import logging
import math
import shutil
import statistics

import dp_accounting
import numpy as np
import pytest
import torch
from torch import nn

import fedkeel
from fedkeel.core.state import State
from fedkeel.plugins.privacy.composition import Gaussians, epsilon_after, epsilon_of_all, noise_beside
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.gradients import ClippedGradients
from support import experiment_in

pytestmark = pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")

ROW = {"unit": "row", "noise": 1.5}


def recomputed(own, method="rdp", before=()):
    accountant = dp_accounting.pld.PLDAccountant() if method == "pld" else dp_accounting.rdp.RdpAccountant()
    step = dp_accounting.PoissonSampledDpEvent(own["sampling_rate"], dp_accounting.GaussianDpEvent(own["noise"]))
    for noise in before:
        accountant.compose(dp_accounting.GaussianDpEvent(noise))
    return accountant.compose(step, own["steps"]).get_epsilon(1e-5)


def private(folder, **changes):
    return experiment_in(folder, rounds=2, dtype="float64", privacy=ROW, engine={"kernel": "loop"}) | changes


@pytest.fixture
def batches(monkeypatch):
    """The rows of every batch that is drawn."""
    drawn, real = [], ClippedGradients.add

    def add(self, total, step, units, keys):
        drawn.append(units.rows)
        real(self, total, step, units, keys)

    monkeypatch.setattr(ClippedGradients, "add", add)
    return drawn


def test_batches_are_poisson_and_even_empty_ones_get_noise_over_the_expected_size(monkeypatch):
    drawn = []
    monkeypatch.setattr(ClippedGradients, "add", lambda self, total, step, units, keys: drawn.append(units.rows))
    model = nn.Linear(400, 5, bias=False)
    rows = torch.zeros(20, 400), torch.zeros(20, 5)
    settings = {"local_steps": 600, "local_batch_size": 2, "local_lr": 1.0, "privacy_clip": 0.5}
    result = fedkeel.fit(model, [rows], rounds=1, privacy_unit="row", privacy_noise=3.0, **settings)
    sizes = np.array([len(rows) for rows in drawn])
    assert (sizes.mean(), sizes.var()) == pytest.approx((2, 20 * 0.1 * 0.9), rel=0.15)
    assert (sizes == 0).mean() == pytest.approx(0.9**20, abs=0.04)
    assert np.bincount(np.concatenate(drawn)).tolist() == pytest.approx([60] * 20, abs=25)
    moved = (result.model.weight - model.weight).std().item()
    assert moved == pytest.approx(3.0 * 0.5 / 2 * math.sqrt(600), rel=0.04)


@pytest.mark.parametrize("method", ["rdp", pytest.param("pld", marks=pytest.mark.slow)])
def test_each_client_gets_the_noise_that_spends_its_budget_lost_replies_included(method, batches):
    clients = {name: (torch.randn(n, 2), torch.randn(n, 1)) for name, n in {"a": 8, "b": 30}.items()}
    privacy = {"privacy_unit": "row", "privacy_epsilon": 2.0, "privacy_accountant": method}
    result = fedkeel.fit(nn.Linear(2, 1), clients, rounds=5, clients_per_round=1, clients_failure_rate=0.5, **privacy)
    told = result.summary["privacy"]["clients"]
    assert [own["sampling_rate"] for own in told.values()] == [1, 1 / 3]
    assert told["a"]["steps"] + told["b"]["steps"] / 3 == 5
    assert len(batches) < told["a"]["steps"] + told["b"]["steps"]
    for own in told.values():
        assert 1.99 < own["epsilon"] <= 2
        assert own["epsilon"] == pytest.approx(recomputed(own, method), rel=0.01)
    assert result.final["epsilon"] == max(own["epsilon"] for own in told.values())
    assert not {"train_loss", "accepted"} & {*result.history[-1]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_calibration_finds_the_least_noise(seed):
    rng = np.random.default_rng(seed)
    epsilon, rate, steps = 10 ** rng.uniform(-1, 1.3), 10 ** rng.uniform(-3, 0), int(10 ** rng.uniform(0, 4))
    noise = noise_beside((), epsilon, steps, rate, 1e-5, None)
    enough, too_little = (epsilon_of_all([Gaussians(rate, noise * f, steps)], 1e-5) for f in (1, 0.999))
    assert enough <= epsilon < too_little


def test_pld_is_tighter_for_whole_clients_too(tmp_path):
    def spent(**more):
        return fedkeel.run(private(tmp_path, privacy={"noise": 4.0} | more)).final["epsilon"]

    exact = recomputed({"sampling_rate": 1.0, "noise": 4.0, "steps": 2}, "pld")
    assert spent(accountant="pld") == pytest.approx(exact, rel=0.005)
    assert spent() == spent(accountant="rdp") > 1.05 * exact


@pytest.mark.slow
def test_a_run_ends_when_a_client_cannot_afford_another_visit():
    rows = torch.randn(20, 2), torch.randn(20, 1)
    result = fedkeel.fit(nn.Linear(2, 1), [rows], rounds=50, privacy_unit="row", privacy_epsilon=3.0, privacy_noise=2.5)
    (own,) = result.summary["privacy"]["clients"].values()
    assert result.status == "budget_spent"
    assert recomputed(own) <= 3 < recomputed(own | {"steps": own["steps"] + 2})


def named(name, **keys):
    return {"algorithm": {"name": name} | keys}


ALLOWED = [
    named("scaffold", single_upload=True),
    named("admm"),
    named("ditto"),
    named("gossip"),
    {"aggregator": {"name": "median"}, "updates": {"compress": "topk"}},
]
ALSO_ALLOWED = [
    *map(named, ["fedprox", "fedsam", "fednova", "feddyn", "fedntd", "fedper", "ssf", "fedsub", "fedadam", "diloco"]),
    *map(named, ["centralized", "local", "lippax_adaptive", "fedacg", "extragradient", "fedrep", "moon"]),
]


@pytest.mark.parametrize(
    "changes", [*ALLOWED, *(pytest.param(c, marks=pytest.mark.slow) for c in ALSO_ALLOWED)], ids=str
)
def test_every_noisy_gradient_that_an_algorithm_takes_is_counted(tmp_path, changes, batches):
    model = {"name": "mlp", "hidden": [3]}
    result = fedkeel.run(private(tmp_path, model=model, local={"batch_size": 2, "steps": 2}, **changes))
    assert sum(own["steps"] for own in result.summary["privacy"]["clients"].values()) == len(batches) > 0


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (named("admm", solver="lbfgs") | {"local": {}}, "line search"),
        (named("fedproto"), "means over a client's rows"),
        (named("fedlc"), "counts a client's labels"),
        (named("lightyear"), "judge their peers"),
        ({"fine_tuning": {"steps": 1}}, "outside the budget"),
        ({"game": {"name": "worst"}}, "a game"),
        ({"early_stopping": {}}, "Remove it"),
        ({"engine": {"kernel": "compiled"}}, "single rows"),
        ({"privacy": ROW | {"at": "server"}}, "each client adds the noise"),
        ({"privacy": ROW | {"epsilon": 0.01}}, "in one round"),
        ({"privacy": ROW | {"epsilon": 1.0, "summary_share": 0.1}}, "would be ignored"),
    ],
    ids=str,
)
def test_what_reaches_rows_without_noise_is_refused_before_anything_is_written(tmp_path, changes, reason):
    with pytest.raises(fedkeel.Error, match=reason):
        fedkeel.run(private(tmp_path, **changes), tmp_path / "run")
    assert not (tmp_path / "run" / "summary.json").exists()


def test_an_algorithm_cannot_take_more_gradients_than_it_was_charged_for():
    class Greedy(fedkeel.FedAvg):
        def client(self, local, mine, message):
            return [super(Greedy, self).client(local, mine, message) for _ in range(local.context.round)][-1]

    with pytest.raises(fedkeel.Error, match="takes more of them in round 2"):
        rows = torch.randn(8, 2), torch.randn(8, 1)
        fedkeel.fit(nn.Linear(2, 1), [rows], Greedy(), rounds=2, privacy_unit="row", privacy_noise=1.0)


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_count_and_its_secret(tmp_path):
    experiment = private(tmp_path, horizon=2, privacy=ROW | {"secret": True})
    first = fedkeel.run(experiment | {"rounds": 1}, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    a, b = (fedkeel.run(experiment, tmp_path / name, resume=True) for name in "ab")
    torch.testing.assert_close(a.weights, b.weights, rtol=0, atol=0)
    assert not torch.equal(*(next(iter(run.weights.values())) for run in (a, fedkeel.run(experiment))))
    for name, own in a.summary["privacy"]["clients"].items():
        assert own["steps"] == 2 * first.summary["privacy"]["clients"][name]["steps"]


def test_secret_draws_come_from_aes_and_an_older_checkpoint_keeps_its_generator():
    randomness = HiddenRandomness.from_system()
    assert type(randomness.generator("noise", 1).bit_generator).__name__ == "AESCounter"
    assert len({randomness.generator("noise", *parts).random() for parts in [(1, 2), (1, 2), (12,), (2, 1)]}) == 3
    randomness.restore(State(entropy=torch.arange(8)))
    assert randomness.generator("noise", 1).random() == HiddenRandomness([*range(8)]).generator("noise", 1).random()
    assert "entropy" in randomness.snapshot()


@pytest.mark.slow
def test_heart_at_epsilon_3_for_each_patient(shared):
    """With every default, and preprocessing that owes nothing to the rows."""
    data = {"name": "heart", "path": str(shared / "data" / "heart")}
    experiment = {"rounds": 3, "data": data, "privacy": {"unit": "row", "epsilon": 3.0}}
    runs = [fedkeel.run(experiment | {"seed": seed}) for seed in range(3)]
    assert min(run.final["test_auroc"] for run in runs) >= 0.8
    assert statistics.mean(run.final["epsilon"] for run in runs) <= 3
    assert "the fitted preprocessing" not in runs[0].summary["privacy"]["not_covered"]


def test_accounting_leaves_the_root_logger_without_a_handler(monkeypatch):
    """At this rate and noise the library warns of orders that do not converge."""
    monkeypatch.setattr(logging.root, "handlers", [])
    assert epsilon_after(1, 0.31, 0.9, 1e-5) > 0
    assert not logging.root.handlers
