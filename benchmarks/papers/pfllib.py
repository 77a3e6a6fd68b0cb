"""PFLlib's practical label skew on Fashion-MNIST, as its authors report it (Zhang et al. 2023, GPFL, table 1)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from fedkeel.data.binary import read_idx
from papers.bench import Claim

CLIENTS, ALPHA, FEWEST_ROWS, ROUNDS = 20, 0.1, 40, 20
DEBIANS_COPY = Path("/usr/share/datasets/fashion-mnist")


def network():
    """McMahan's, without padding."""
    stages = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 32), (32, 64))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10))


def owners(labels):
    """A client that has its even share of the rows gets no further class. The draws are those of PFLlib's seed."""
    rng = np.random.RandomState(1)
    while True:
        owner = np.full(len(labels), -1)
        for label in range(labels.max() + 1):
            rows = rng.permutation(np.flatnonzero(labels == label))
            has_room = np.bincount(owner[owner >= 0], minlength=CLIENTS) < len(labels) / CLIENTS
            shares = rng.dirichlet([ALPHA] * CLIENTS) * has_room
            ends = (np.cumsum(shares / shares.sum()) * len(rows)).astype(int)[:-1]
            owner[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
        if np.bincount(owner, minlength=CLIENTS).min() >= FEWEST_ROWS:
            return owner


def write_rows(bench):
    """The official training and test sets together, scaled to -1..1."""
    folder = DEBIANS_COPY if DEBIANS_COPY.exists() else bench.file("fashion-mnist")
    x, y = (
        np.concatenate([read_idx(folder / f"{part}-{kind}-idx{n}-ubyte.gz", n) for part in ("train", "t10k")])
        for kind, n in (("images", 3), ("labels", 1))
    )
    kept = slice(None, None, bench.size(1, 200))
    return bench.write_arrays(x=np.float32(x[kept, None]) / 127.5 - 1, y=y[kept], client=owners(y)[kept])


@dataclass(frozen=True)
class Row:
    title: str
    published: float
    algorithm: dict

    def __call__(self, bench):
        experiment = {
            "rounds": max(bench.size(ROUNDS), bench.rounds_done("run")),
            "evaluate_every": 2,
            "data": {"name": "arrays", "path": write_rows(bench), "test_fraction": 0.25},
            "model": {"name": f"{__file__}:network"},
            "algorithm": self.algorithm,
            "local": {"lr": 0.005, "batch_size": 10, "epochs": 1},
        }
        run = bench.run("run", experiment, {})
        ours = 100 * run.final["test_accuracy"]
        says = f"Accuracy on the clients' own rows: {self.title}"
        found = f"{ours:.2f} after {len(run.history)} rounds"
        yield Claim(says, f"{self.published:.2f}, the best of 2,000 rounds", found, abs(ours - self.published) < 0.5)


PARTS = {
    "fedper": Row("FedPer", 97.44, {"name": "fedper"}),
    "fedrep": Row("FedRep", 97.56, {"name": "fedrep"}),
    "fedproto": Row("FedProto", 97.40, {"name": "fedproto"}),
    "ditto": Row("Ditto", 97.47, {"name": "ditto"}),
}
