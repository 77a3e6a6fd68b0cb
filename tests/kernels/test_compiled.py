"""The C kernel's optimisers and objectives give torch.optim's result."""

import random

import numpy as np
import pytest
import torch
from agreement import assert_agrees, needs_compiled
from descents import OPTIMISERS, assert_is_torch_optim
from torch import nn
from zoo import specimen

import fedkeel
from support import blobs, mlp, seeded

pytestmark = needs_compiled


def pooled(channels=3):
    first = nn.Conv2d(channels, 6, 3), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 20, 2, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Conv2d(20, 4, 2), nn.Flatten(), nn.Linear(16, 3))


def rectified(sizes, shape):
    """Half the inputs are zero, as an image's may be."""
    return [(np.maximum(x, 0), y) for x, y in blobs(sizes, shape)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_every_optimiser_on_convolutions(optimiser, seed):
    assert_is_torch_optim(seeded(pooled), blobs([7, 3], (3, 12, 12)), optimiser, random.Random(f"{optimiser}{seed}"))


@pytest.mark.parametrize(
    ("optimiser", "seed"), [*((name, 0) for name in OPTIMISERS), *(("sgd", i) for i in range(1, 12))]
)
def test_every_optimiser_on_a_wide_layer(optimiser, seed):
    # Under plain SGD, the two smaller clients have it factored.
    model = mlp(inputs=171, width=133)
    assert_is_torch_optim(model, rectified([30, 9, 2], (171,)), optimiser, random.Random(f"{optimiser}{seed}"))


def test_batches_that_leave_the_cache():
    assert_is_torch_optim(mlp(inputs=300, width=140), rectified([500], (300,)), "momentum", random.Random(0))


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": fedkeel.SSF(ratio=0.3), "local_momentum": 0.9, "local_clip": 0.5},
        {"algorithm": "fedprox", "local_momentum": 0.9, "local_keep_state": True, "model_personal": ["8.*"]},
    ],
    ids=["in a subspace", "with personal layers"],
)
def test_momentum_agrees_with_the_loop(settings):
    assert_agrees("compiled", seeded(pooled), blobs([9, 3], (3, 12, 12)), **settings)


def test_momentum_with_dropout_agrees_with_the_loop():
    assert_agrees("compiled", *specimen("pooled cnn with dropout"), local_momentum=0.9, local_nesterov=True)


@pytest.mark.parametrize("scale", [1, 30, 3000])
def test_cross_entropy_of_confident_outputs(scale):
    model = seeded(nn.Linear, 6, 37)
    (x, y), *_ = clients = [(x * scale, y) for x, y in blobs([9], classes=37)]
    result = fedkeel.fit(model, clients, rounds=1, local_lr=1 / scale, engine_kernel="compiled")
    loss = nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))
    loss.backward()
    assert result.history[0]["train_loss"] == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close(result.model.weight, model.weight - model.weight.grad / scale, rtol=0, atol=2e-6)


def test_a_nan_client_leaves_nothing_to_a_smaller_one_after_it():
    clients = rectified([40, 30, 4], (171,))
    clients[1][0][0, 0] = np.nan
    with pytest.warns(fedkeel.RunWarning, match="from client 1 [^,]*, first in round 1"):
        assert_agrees("compiled", mlp(inputs=171, width=133), clients, rounds=1)


def test_pooling_does_not_hide_one_nan_pixel():
    clients = blobs([4, 3], (3, 12, 12))
    clients[1][0][0, 0, 11, 11] = np.nan
    with pytest.warns(fedkeel.RunWarning, match="from client 1 [^,]*, first in round 1"):
        assert_agrees("compiled", seeded(pooled), clients, rounds=1)


def test_the_norm_is_that_of_a_move_that_the_algorithm_changed_in_place():
    class Doubling(fedkeel.FedAvg):
        def client(self, local, mine, message):
            reply = super().client(local, mine, message)
            reply.updates["dx"].dense().mul_(2)
            return reply

    runs = [fedkeel.fit(mlp(), blobs([9, 3]), each, rounds=1) for each in (Doubling(), fedkeel.FedAvg())]
    doubled, plain = (torch.tensor(run.records["update_norm"].to_pylist()) for run in runs)
    torch.testing.assert_close(doubled, 2 * plain)
