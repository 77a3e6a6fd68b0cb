"""Users' models of every awkward kind. Each entry is (build, input shape, the kernel that a short run gets)."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from support import blobs, seeded


class Forward(nn.Module):
    """A module made of some layers and any forward function."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self._forward(self, x)


def frozen(module):
    return module.requires_grad_(False)


def two(forward, **more):
    return lambda: Forward(
        forward, a=nn.Linear(6, 6), b=nn.Linear(6, 3), **{name: make() for name, make in more.items()}
    )


def chain(*between):
    return lambda: nn.Sequential(nn.Linear(6, 8), *(make() for make in between), nn.Linear(8, 3))


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    return model


def tied_embedding():
    model = Forward(lambda m, x: m.out(m.embed(x).mean(1)), embed=nn.Embedding(7, 4), out=nn.Linear(4, 7))
    model.out.weight = model.embed.weight
    return model


def functional_cnn(m, x):
    if x.dim() > 3:
        x = F.max_pool2d(F.relu(m.conv(x / 2 - 0.1), inplace=True), 2)
    return F.log_softmax(m.out(F.dropout(x.view(x.size(0), -1), 0.2, m.training)), dim=1)


def running_total(m, x):
    if m.training:
        m.total = m.total + x.mean(0).detach()
    return m.b(m.a(x - 0.1 * m.total))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient


def halved_gradient():
    model = chain(nn.ReLU)()
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    return model


def masked_attention(m, x):
    return m.out(((x @ m.key(x).mT + m.mask).softmax(-1) @ x).mean(1))


def checkpointed(reentrant):
    def forward(m, x):
        return m.b(checkpoint(m.inner, m.a(x), use_reentrant=reentrant) if m.training else m.inner(m.a(x)))

    return two(forward, inner=lambda: nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 6)))


TOKENS = "tokens"
ZOO = {
    "linear": (lambda: nn.Linear(6, 3), (6,), "compiled"),
    "wide mlp": (
        lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(90, 83), nn.ReLU(), nn.Linear(83, 70, bias=False), nn.ReLU(), nn.Linear(70, 3)
        ),
        (9, 10),
        "compiled",
    ),
    "own class": (two(lambda m, x: m.b(m.a(x.view(-1, 6)).relu())), (2, 3), "compiled"),
    "squeezes": (two(lambda m, x: m.b(m.a(x).relu()).squeeze()), (6,), "compiled"),
    "small cnn": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 5, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 7, (2, 3), bias=False)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(7 * 3 * 9, 3)),
        ),
        (2, 9, 22),
        "compiled",
    ),
    "pooled cnn with dropout": (
        lambda: nn.Sequential(
            *(nn.Conv2d(1, 16, 2), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(16, 11, (2, 5), (2, 1), 1)),
            *(nn.MaxPool2d(3, 2), nn.Dropout2d(0.25), nn.Flatten(), nn.Linear(66, 7), nn.Dropout(0.5), nn.ReLU()),
            nn.Linear(7, 3),
        ),
        (1, 10, 11),
        "compiled",
    ),
    "activations": (chain(nn.GELU, lambda: nn.LeakyReLU(0.1, inplace=True), nn.Tanh, nn.Sigmoid), (6,), "stack"),
    "dropout": (chain(nn.ReLU, lambda: nn.Dropout(0.3), lambda: nn.Dropout(0.2)), (6,), "stack"),
    "frozen": (lambda: nn.Sequential(nn.Linear(6, 8), frozen(nn.Linear(8, 8)), nn.Linear(8, 3)), (6,), "stack"),
    "unused": (two(lambda m, x: m.b(m.a(x)), spare=lambda: nn.Linear(2, 2)), (6,), "stack"),
    "convolutions": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Dropout2d(0.2)),
            *(frozen(nn.Conv2d(4, 4, 1)), nn.Conv2d(4, 6, 2, stride=(1, 2), groups=2, bias=False), nn.AvgPool2d(2, 1)),
            *(nn.Flatten(), nn.Linear(12, 3)),
        ),
        (2, 7, 8),
        "stack",
    ),
    "functional cnn": (
        lambda: Forward(functional_cnn, conv=nn.Conv2d(1, 3, 3), out=nn.Linear(12, 3)),
        (1, 6, 6),
        "stack",
    ),
    "residual": (
        lambda: Forward(
            lambda m, x: m.out(F.adaptive_avg_pool2d(((y := m.stem(x).relu()) + m.inner(y)).relu(), 1).flatten(1)),
            stem=nn.Conv2d(2, 4, 3, padding=1),
            inner=nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)),
            out=nn.Linear(4, 3),
        ),
        (2, 4, 5),
        "batched",
    ),
    "characters": (
        lambda: Forward(
            lambda m, x: m.out(m.lstm(m.embed(x))[0][:, -1]),
            embed=nn.Embedding(7, 4),
            lstm=nn.LSTM(4, 16, batch_first=True),
            out=nn.Linear(16, 3),
        ),
        TOKENS,
        "loop",
    ),
    "batch norm": (chain(lambda: nn.BatchNorm1d(8), nn.ReLU, lambda: nn.Dropout(0.2)), (6,), "batched"),
    "image norms": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3)
        ),
        (1, 4, 4),
        "batched",
    ),
    "skip connection": (two(lambda m, x: m.b(x + m.a(x).relu())), (6,), "batched"),
    "one bias": (
        two(lambda m, x: m.b(F.linear(x, m.a.weight, m.level)), level=lambda: nn.Parameter(torch.ones(1))),
        (6,),
        "batched",
    ),
    "tied": (tied, (6,), "batched"),
    "weight used twice": (two(lambda m, x: m.b(m.a(x)) * m.a.weight.norm()), (6,), "batched"),
    "mixes rows": (two(lambda m, x: m.b(m.a(x - x.mean(0)))), (6,), "batched"),
    "tied embedding": (tied_embedding, TOKENS, "batched"),
    "infinite mask": (
        lambda: Forward(
            masked_attention,
            key=nn.Linear(4, 4),
            out=nn.Linear(4, 3),
            mask=nn.Buffer(torch.full((3, 3), -torch.inf).triu(1)),
        ),
        (3, 4),
        "batched",
    ),
    "lstm": (
        lambda: Forward(
            lambda m, x: m.out(m.lstm(m.embed(x))[0][:, -1]),
            embed=nn.Embedding(7, 4, sparse=True),
            lstm=nn.LSTM(4, 5, 2, batch_first=True, dropout=0.2),
            out=nn.Linear(5, 3),
        ),
        TOKENS,
        "loop",
    ),
    "gru": (lambda: Forward(lambda m, x: m.gru(x)[0][:, -1], gru=nn.GRU(4, 3, batch_first=True)), (3, 4), "loop"),
    "branches on data": (two(lambda m, x: m.b(m.a(x) if x.sum() > 0 else x)), (6,), "loop"),
    "draws noise": (two(lambda m, x: m.b(m.a(x + 0.1 * torch.randn_like(x) + 0.1 * np.random.rand()))), (6,), "loop"),
    "replaces a buffer": (two(running_total, total=lambda: nn.Buffer(torch.zeros(6))), (6,), "loop"),
    "own gradient": (two(lambda m, x: m.b(StraightThrough.apply(m.a(x)))), (6,), "loop"),
    "gradient hook": (halved_gradient, (6,), "loop"),
    "checkpointed": (checkpointed(False), (6,), "loop"),
    "reentrant": (checkpointed(True), (6,), "loop"),
    "padded embedding": (lambda: nn.Sequential(nn.Embedding(7, 2, 6), nn.Flatten(), nn.Linear(10, 3)), TOKENS, "loop"),
    "lazy norm": (chain(nn.LazyBatchNorm1d), (6,), "batched"),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(5), nn.ReLU(), nn.LazyLinear(3)), (6,), "compiled"),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), (6,), "loop"),
}


def specimen(name, sizes=(13, 9, 9, 4, 1)):
    """The model, and clients of unequal size to train it on."""
    build, shape, _ = ZOO[name]
    if shape != TOKENS:
        return seeded(build), blobs(sizes, shape)
    rng = np.random.default_rng(0)
    return seeded(build), [(x := rng.integers(7, size=(size, 5)), x[:, -1] % 3) for size in sizes]
