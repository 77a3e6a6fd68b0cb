import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fedkeel
from fedkeel.errors import ExperimentError

ROUNDS = 7


def warm_cosine(optimizer):
    rising = lr_scheduler.LinearLR(optimizer, 1 / 3, total_iters=2)
    return lr_scheduler.SequentialLR(optimizer, [rising, lr_scheduler.CosineAnnealingLR(optimizer, ROUNDS - 3)], [3])


@pytest.fixture
def problem():
    torch.manual_seed(0)
    return nn.Linear(4, 2).double(), torch.randn(40, 4).double(), torch.randint(2, (40,))


def fit(problem, algorithm="fedavg", rounds=ROUNDS, **keys):
    model, x, y = problem
    clients = list(zip(x.chunk(2), y.chunk(2), strict=True))
    return fedkeel.fit(model, clients, algorithm, rounds=rounds, local_batch_size=20, local_lr=0.5, **keys).model


@pytest.mark.parametrize(
    ("keys", "scheduler"),
    [
        ({"local_lr_decay": 0.1, "local_lr_decay_every": 3}, lambda o: lr_scheduler.StepLR(o, 3, 0.1)),
        ({"local_schedule": "cosine"}, lambda o: lr_scheduler.CosineAnnealingLR(o, ROUNDS)),
        ({"local_schedule": "cosine", "local_warmup": 3}, warm_cosine),
    ],
)
def test_a_schedule_is_pytorchs(problem, keys, scheduler):
    model, x, y = problem
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    schedule = scheduler(optimizer)
    for _ in range(ROUNDS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(x), y).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(fit(problem, **keys).state_dict(), expected.state_dict())


def test_a_cosine_keeps_its_horizon_when_resumed(problem, tmp_path):
    fit(problem, rounds=3, horizon=ROUNDS, local_schedule="cosine", out=tmp_path)
    resumed = fit(problem, local_schedule="cosine", out=tmp_path, resume=True)
    assert torch.equal(resumed.weight, fit(problem, local_schedule="cosine").weight)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"local_lr_decay_every": 2}, "local.lr_decay_every would be ignored"),
        ({"local_schedule": "cosine", "local_warmup": ROUNDS}, "local.warmup leaves no rounds"),
    ],
)
def test_a_schedule_that_cannot_act_is_refused(problem, keys, words):
    with pytest.raises(ExperimentError, match=words):
        fit(problem, **keys)
