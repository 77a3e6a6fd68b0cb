"""The files that the cases read. From a case's working directory they are in `../inputs`."""

import json

import numpy as np
from PIL import Image

SIZES = {"ash": 22, "bay": 17, "elm": 20, "fir": 16, "oak": 19, "yew": 24}

OWN = """
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import fedkeel


def normed():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.ReLU(), nn.Linear(6, 3)
    )


def frozen():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 3))
    model[1].requires_grad_(False)
    return model


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(16, 5), nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = self.first(x.flatten(1)).relu()
        return self.head(x + self.second(x).tanh())


class Branching(Residual):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else x / 2)


def smoothed(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)


def rows():
    return [(x, x.argmax(1)) for x in torch.randn(5, 15, 3, generator=torch.Generator().manual_seed(0))]


def operator(x, batch):
    return x - batch[0].flatten(1).mean(0)[:2] + x.flip(0) * x.new_tensor([1, -1])


def saddle(x, y, batch):
    return (x * y).sum() + (x - batch[0].flatten(1).mean(0)[:2]).square().sum() - y.square().sum() / 2


@dataclass(frozen=True, kw_only=True)
class Pulled(fedkeel.FedAvg):
    pull: float = 0.1

    def client(self, local, mine, server):
        return fedkeel.Reply(updates={"dx": local.descend(server.x, pull=self.pull, anchor=server.x).dense()})


class Crash(BaseException):
    pass


@dataclass(frozen=True, kw_only=True)
class Crashing(fedkeel.Scaffold):
    def round(self, server, cohort):
        stepped = super().round(server, cohort)
        if cohort.context.round == 4 and not Path("crashed").exists():
            Path("crashed").touch()
            raise Crash
        return stepped
"""


def write_inputs(folder):
    folder.mkdir()
    (folder / "own.py").write_text(OWN)
    rng, client = np.random.default_rng(0), np.repeat(list(SIZES), list(SIZES.values()))
    y, group = rng.integers(3, size=len(client)), rng.choice(["f", "m"], len(client))
    x = (rng.standard_normal((3, 4, 4))[y] + rng.standard_normal((len(y), 4, 4))).astype(np.float32)
    np.savez(folder / "labels.npz", x=x, y=y, client=client)
    np.savez(folder / "pooled.npz", x=x, y=y)
    np.savez(folder / "groups.npz", x=x, y=y % 2, client=client, group=group)
    np.savez(folder / "masks.npz", x=x, y=np.digitize(x, [-0.5, 0.5]), client=client)
    np.savez(folder / "quantities.npz", x=x, y=x[:, 0, :2] + x[:, 1, :2], client=client)
    roots = rng.standard_normal((6, 4, 4))
    np.savez(folder / "affine.npz", A=roots @ roots.mT / 4 + np.eye(4), b=rng.standard_normal((6, 4)))

    for kind in ("tables", "texts"):
        (folder / kind).mkdir()
    leaf = {"users": list(SIZES), "num_samples": list(SIZES.values()), "user_data": {}}
    for name in SIZES:
        mine = np.flatnonzero(client == name)
        lines = [
            f"{x[i, 0, 0]:.3f},{'?' if i % 9 == 0 else round(float(x[i, 0, 1]), 2)},{group[i]},{'abc'[y[i]]}"
            for i in mine
        ]
        (folder / "tables" / f"{name}.csv").write_text("\n".join(["dose,level,sex,kind", *lines]) + "\n")
        (folder / "texts" / f"{name}.txt").write_text(" ".join(rng.choice(["to", "be", "or", "not"], 40)))
        leaf["user_data"][name] = {"x": x[mine].reshape(-1, 16).tolist(), "y": y[mine].tolist()}
        for i in mine[:12]:
            (place := folder / "images" / name / "abc"[y[i]]).mkdir(parents=True, exist_ok=True)
            pixels = np.kron(x[i] * 40 + 128, np.ones((2, 2))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(place / f"{i}.png")
    (folder / "leaf.json").write_text(json.dumps(leaf))
