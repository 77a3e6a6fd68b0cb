import torch
from torch import nn


class Clipped(nn.Linear):
    """Clips its weights in every forward pass, so that merely running it changes it."""

    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


def build():
    return Clipped(6, 3)
