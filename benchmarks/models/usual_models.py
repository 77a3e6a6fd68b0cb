"""Models and local settings as the papers and libraries of the field have them.

Each file in this folder is one group for `usual.py`, whose `Workload` says what the entries of `USUAL` mean.
"""

import torch
from torch import nn


def pooled(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)


def lenet():
    """As in NIID-Bench."""
    head = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    return nn.Sequential(*pooled(3, 6), *pooled(6, 16), nn.Flatten(), *head)


def mcmahan():
    """McMahan's CNN, as in PFLlib."""
    head = nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)
    return nn.Sequential(*pooled(1, 32), *pooled(32, 64), nn.Flatten(), *head)


def normed(inputs, outputs, side, stride):
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.GroupNorm(2, outputs)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*normed(inputs, outputs, 1, stride))

    def forward(self, x):
        return nn.functional.relu(self.main(x) + self.shortcut(x))


def resnet18():
    """With GroupNorm in place of BatchNorm."""
    stem = *normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    blocks = map(Residual, widths, widths[1:])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100))


def tabular():
    first = nn.Linear(40, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1)
    return nn.Sequential(*first, nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))


def signal():
    first = nn.Conv1d(9, 32, 9), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2)
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 6)
    return nn.Sequential(*first, nn.Conv1d(32, 32, 9), nn.ReLU(), *head)


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(9, 50, batch_first=True), nn.Linear(50, 6)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(2000, 64), nn.Parameter(torch.zeros(32, 64))
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, 0.1, batch_first=True), 2)
        self.head = nn.Linear(64, 4)

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens) + self.places).mean(1))


SGD, MOMENTUM, ADAM = {}, {"momentum": 0.9, "weight_decay": 1e-5}, {"optimizer": "adam"}
USUAL = {
    "niid_bench": (lenet, (3, 32, 32), 10, 10, 512, 64, MOMENTUM),
    "pfllib": (mcmahan, (1, 28, 28), 10, 20, 60, 10, SGD),
    "resnet18": (resnet18, (3, 24, 24), 100, 4, 60, 20, SGD),
    "tabular": (tabular, (40,), 2, 100, 64, 16, ADAM),
    "signal": (signal, (9, 128), 6, 20, 96, 16, MOMENTUM),
    "gru": (Gru, (32, 9), 6, 20, 64, 16, ADAM),
    "transformer": (Encoder, 32, 4, 20, 48, 16, ADAM),
}
