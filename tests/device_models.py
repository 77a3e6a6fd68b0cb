"""Models and rows for the tests of the device runtime."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedkeel
from fedkeel.ondevice.library import library

needs_runtime = pytest.mark.skipif(library() is None, reason="needs the device runtime, which a C compiler builds")


class FrozenNorm(nn.BatchNorm2d):
    def __init__(self, channels, trains=False):
        super().__init__(channels)
        for tensor in (self.running_mean, self.running_var, self.weight.data, self.bias.data):
            tensor.uniform_(0.5, 1.5)
        self.requires_grad_(trains)

    def train(self, mode=True):
        return super().train(False)


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if isinstance(part, torch.Tensor) else self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def by_functions(m, x):
    x = functional.max_pool2d(functional.relu(m.first((x - m.mean) / 2)), 2)
    x = functional.dropout(torch.tanh(m.second(x)).mean((2, 3)), 0.2, m.training)
    return functional.log_softmax(m.out(x.view(x.size(0), -1)), dim=1)


def frozen_by_hand(m, x):
    with torch.no_grad():
        x = m.first(x) * (m.variance + 1e-5).rsqrt().reshape(1, -1, 1, 1) + m.shift
    return m.out(1 - x.sigmoid().flatten(1))


def every_layer():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same").requires_grad_(False),
        FrozenNorm(4),
        nn.Hardswish(),
        nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 1), (2, 1), groups=2, bias=False),
        FrozenNorm(6),
        nn.LeakyReLU(0.2, inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Dropout2d(0.2),
        nn.Conv2d(6, 6, 3, padding=1, groups=6).requires_grad_(False),
        FrozenNorm(6, trains=True),
        nn.ELU(0.7),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.Flatten(),
        nn.Linear(72, 17),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(17, 9, bias=False),
        nn.Tanh(),
        nn.Linear(9, 9).requires_grad_(False),
        nn.ReLU6(),
        nn.Linear(9, 5),
        nn.Sigmoid(),
        nn.Linear(5, 3),
    )


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Dropout(0.1), nn.Linear(13, outputs))


IMAGE = 2, 9, 8
MODELS = {
    "mlp": (mlp, (7,)),
    "every layer": (every_layer, IMAGE),
    "functions": (
        lambda: Calls(
            by_functions,
            mean=torch.tensor([0.1, -0.4]).view(2, 1, 1),
            first=nn.Conv2d(2, 5, 3, padding=1),
            second=nn.Conv2d(5, 9, 3, 2, 1),
            out=nn.Linear(9, 3),
        ),
        IMAGE,
    ),
    "frozen by hand": (
        lambda: Calls(
            frozen_by_hand,
            first=nn.Conv2d(2, 3, 5).requires_grad_(False),
            variance=torch.rand(3) + 0.5,
            shift=torch.randn(3, 5, 4),
            out=nn.Linear(60, 3),
        ),
        IMAGE,
    ),
    "signals": (
        lambda: nn.Sequential(
            *(nn.Conv1d(3, 4, 5, 2, 2), nn.ReLU(), nn.AvgPool1d(3, 1, 1), nn.MaxPool1d(2), nn.Conv1d(4, 6, 1)),
            *(nn.Hardtanh(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(6, 3)),
        ),
        (3, 21),
    ),
}


def built(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    return build(), shape


def clients_of(shape, sizes=(13, 6, 1, 9)):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(size, *shape, generator=generator) for size in sizes]
    return [(x, (x.flatten(1)[:, :3]).argmax(1)) for x in inputs]


def vector(weights):
    return torch.cat([tensor.flatten().double() for _, tensor in sorted(weights.items())])


def assert_same_training(model, clients, algorithm="fedavg", tolerance=2e-4, **settings):
    """On devices and in plain autograd. The tolerance is relative to how far the model moved."""
    settings = {"rounds": 2, "local_batch_size": 5, "local_lr": 0.1, "progress": False} | settings
    plain = fedkeel.fit(model, clients, algorithm, engine_kernel="loop", **settings)
    found = fedkeel.fit(model, clients, algorithm, engine_name="device", **settings)
    moved = (vector(plain.weights) - vector(model.state_dict())).norm()
    assert moved > 0
    assert (vector(found.weights) - vector(plain.weights)).norm() <= tolerance * moved
    for ours, theirs in zip(found.history, plain.history, strict=True):
        assert ours.keys() == theirs.keys()
        for key in {"train_loss", "noise_estimate", "operator_calls", "accepted", "clock", "epsilon"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=10 * tolerance, abs=1e-7), key
    return found
