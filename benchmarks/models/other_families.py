"""Five models of other families than those of usual_models.py, written after the kernels were and in the same form."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def double_convolution(inputs, outputs):
    def one(channels):
        return nn.Conv2d(channels, outputs, 3, padding=1), nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(0.1)

    return nn.Sequential(*one(inputs), *one(outputs))


class UNet(nn.Module):
    """Its map of classes is pooled, since these workloads have one label for each row."""

    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.down = nn.ModuleList(map(double_convolution, (1, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(double_convolution(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x).flatten(2).logsumexp(2)


class WaveNet(nn.Module):
    """Gated, dilated and causal convolutions with skip connections."""

    def __init__(self, width=24):
        super().__init__()
        self.stem = nn.Conv1d(1, width, 1)
        self.gates = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=2**level) for level in range(6))
        self.mixes = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in self.gates)
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x, total = self.stem(x), 0
        for gate, mix in zip(self.gates, self.mixes, strict=True):
            signal, opening = gate(F.pad(x, (gate.dilation[0], 0))).chunk(2, 1)
            skip = mix(signal.tanh() * opening.sigmoid())
            x, total = x + skip, total + skip
        return self.head(total.relu().mean(2))


class GraphAttention(nn.Module):
    """Each row has features at the nodes of one fixed graph, as of sensors or brain regions."""

    def __init__(self, nodes=30, heads=4, width=16):
        super().__init__()
        links = torch.rand(nodes, nodes) < 0.1
        self.register_buffer("unlinked", ~(links | links.T | torch.eye(nodes, dtype=torch.bool)))
        self.layers = nn.ModuleList(nn.Linear(inputs, heads * width) for inputs in (12, heads * width))
        self.scorers = nn.ParameterList(0.1 * torch.randn(heads, width, 2) for _ in self.layers)
        self.head = nn.Linear(heads * width, 2)

    def forward(self, x):
        for layer, scorer in zip(self.layers, self.scorers, strict=True):
            features = layer(x).unflatten(2, scorer.shape[:2]).transpose(1, 2)
            own, other = (features @ scorer).unbind(3)
            scores = F.leaky_relu(own[..., None] + other[..., None, :], 0.2).masked_fill(self.unlinked, -torch.inf)
            weights = F.dropout(scores.softmax(3), 0.2, self.training)
            x = F.elu((weights @ features).transpose(1, 2).flatten(2))
        return self.head(x.mean(1))


class MixerBlock(nn.Module):
    def __init__(self, patches, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.across_patches, self.across_channels = (
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size)) for size in (patches, width)
        )

    def forward(self, x):
        x = x + self.across_patches(self.first_norm(x).mT).mT
        return x + self.across_channels(self.second_norm(x))


class Mixer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, 4)
        self.blocks = nn.Sequential(*(MixerBlock(64, width) for _ in range(3)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).flatten(2).mT).mean(1))


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = 3, 32, 64, 256
        pairs = pairwise(widths)
        self.points = nn.Sequential(*(f for a, b in pairs for f in (nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU())))
        self.head = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 40))

    def forward(self, x):
        return self.head(self.points(x).max(2).values)


USUAL = {
    "unet": (UNet, (1, 48, 48), 3, 6, 32, 4, {"optimizer": "adam"}),
    "wavenet": (WaveNet, (1, 256), 5, 10, 48, 8, {"momentum": 0.9}),
    "graph_attention": (GraphAttention, (30, 12), 2, 20, 70, 16, {"optimizer": "adam", "weight_decay": 5e-4}),
    "mixer": (Mixer, (3, 32, 32), 10, 10, 50, 10, {}),
    "pointnet": (PointNet, (3, 256), 40, 10, 40, 16, {"momentum": 0.9}),
}
