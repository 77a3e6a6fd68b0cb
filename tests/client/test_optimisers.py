"""Local optimisers, against `torch.optim`."""

import copy

import pytest
import torch
from plain_pytorch import fedavg
from torch import nn
from torch.nn import functional as F

import fedkeel
from fedkeel.core.training import StepRule
from support import assert_same_bits, blobs, experiment_in, flat, mlp

CLIENTS = [(torch.from_numpy(x).double(), torch.from_numpy(y)) for x, y in blobs([12, 7, 9])]
WHOLE = {"local_steps": 3, "local_batch_size": 100, "local_lr": 0.02}

OPTIMISERS = {
    "adamw": (lambda p: torch.optim.AdamW(p, 0.02), {"local_optimizer": "adamw"}),
    "adamw with its keys": (
        lambda p: torch.optim.AdamW(p, 0.02, (0.8, 0.95), weight_decay=0.5),
        {"local_optimizer": "adamw", "local_betas": (0.8, 0.95), "local_weight_decay": 0.5},
    ),
    "nesterov": (
        lambda p: torch.optim.SGD(p, 0.02, 0.9, weight_decay=0.1, nesterov=True),
        {"local_momentum": 0.9, "local_nesterov": True, "local_weight_decay": 0.1},
    ),
}


@pytest.mark.parametrize("kernel", ["loop", "stack", "batched"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_is_pytorchs(name, kernel):
    make, keys = OPTIMISERS[name]
    model = mlp().double()
    found = fedkeel.fit(model, CLIENTS, rounds=2, engine_kernel=kernel, **WHOLE, **keys).model
    torch.testing.assert_close(flat(found), flat(fedavg(model, CLIENTS, 2, 3, make)), rtol=0, atol=1e-9)


@pytest.mark.parametrize("personal", [[], ["2"]])
@pytest.mark.parametrize("name", ["adamw", "nesterov"])
def test_a_client_keeps_its_optimiser_between_its_rounds(name, personal):
    make, keys = OPTIMISERS[name]
    model = mlp().double()
    settings = {"rounds": 5, "clients_per_round": 2, "local_keep_state": True, "model_personal": personal}
    result = fedkeel.fit(model, CLIENTS, **WHOLE, **keys, **settings)

    locals_ = [copy.deepcopy(model) for _ in CLIENTS]
    steppers = [make(local.parameters()) for local in locals_]
    records = result.records.to_pylist()
    for round in range(1, 6):
        cohort = [int(row["client"]) for row in records if row["round"] == round]
        for i in cohort:
            for _ in range(3):
                steppers[i].zero_grad()
                F.cross_entropy(locals_[i](CLIENTS[i][0]), CLIENTS[i][1]).backward()
                steppers[i].step()
        sizes = {i: len(CLIENTS[i][1]) for i in cohort}
        shared = [key for key in model.state_dict() if key[0] not in personal]
        mean = {key: sum(n * locals_[i].state_dict()[key] for i, n in sizes.items()) for key in shared}
        for local in locals_:
            local.load_state_dict({key: total / sum(sizes.values()) for key, total in mean.items()}, strict=False)
    found = result.models["1"] if personal else result.model
    torch.testing.assert_close(flat(found), flat(locals_[1]), rtol=0, atol=1e-9)


@pytest.mark.parametrize("algorithm", ["fedavg", "ditto", "gossip"])
def test_kept_state_resumes_exactly(tmp_path, algorithm):
    local = {"optimizer": "adamw", "lr": 0.01, "keep_state": True}
    experiment = experiment_in(tmp_path, local=local, clients={"failure_rate": 0.3}, algorithm={"name": algorithm})
    whole = fedkeel.run(experiment)
    fedkeel.run(experiment | {"rounds": 3, "horizon": 6}, tmp_path / "run")
    resumed = fedkeel.run(experiment, tmp_path / "run", resume=True)
    assert_same_bits(*((run.models["oak"] if run.models else run.model).state_dict() for run in (whole, resumed)))


def test_accumulated_batches_give_the_step_of_one_large_batch():
    model = mlp().double()
    settings = {"rounds": 2, "local_epochs": 2, "local_momentum": 0.5, "local_clip": 0.5}
    accumulated = fedkeel.fit(model, CLIENTS, local_batch_size=2, local_accumulate=4, **settings)
    large = fedkeel.fit(model, CLIENTS, local_batch_size=8, **settings)
    torch.testing.assert_close(flat(accumulated.model), flat(large.model), rtol=0, atol=1e-12)
    assert accumulated.records["steps"].to_pylist() == large.records["steps"].to_pylist()


def test_accumulation_shows_batch_norm_one_small_batch_at_a_time():
    model = mlp(nn.BatchNorm1d(16)).double()
    result = fedkeel.fit(model, CLIENTS[:1], rounds=1, local_steps=1, local_batch_size=3, local_accumulate=4)
    assert result.model[1].num_batches_tracked == 4


def test_nesterov_counts_as_far_as_it_goes_along_a_constant_gradient():
    point = torch.zeros((), dtype=torch.float64, requires_grad=True)
    stepper = torch.optim.SGD([point], 1, 0.7, nesterov=True)
    for _ in range(6):
        point.grad = torch.ones_like(point)
        stepper.step()
    steps = StepRule(momentum=0.7, nesterov=True).effective_steps(torch.tensor(6.0, dtype=torch.float64))
    assert float(steps) == pytest.approx(-point.item())


@pytest.mark.parametrize(
    ("algorithm", "settings", "complaint"),
    [
        ("fedavg", {"local_nesterov": True}, "local.nesterov would be ignored: it needs local.momentum"),
        ("fedavg", {"local_keep_state": True}, "local.keep_state would be ignored"),
        ("fedavg", {"local_betas": [0.9, 0.99]}, "local.betas would be ignored"),
        ("fedavg", {"local_optimizer": "adamw", "local_momentum": 0.9}, "local.momentum would be ignored"),
        ("scaffold", {"local_momentum": 0.9, "local_keep_state": True}, "local.keep_state cannot be used"),
        ("fedavg", {"local_accumulate": 2, "engine_kernel": "stack"}, "because gradients are accumulated"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(algorithm, settings, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.fit(mlp(), CLIENTS, algorithm, rounds=1, **settings)
