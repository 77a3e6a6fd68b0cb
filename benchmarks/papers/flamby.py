"""FLamby's Fed-Heart-Disease (du Terrail et al. 2022): logistic regression at four hospitals."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from figures import band, percent
from sklearn.model_selection import train_test_split

from papers.bench import Claim

CENTRES = "cleveland", "hungarian", "switzerland", "va"
_DROPPED, _CHEST_PAIN, _ECG = [10, 11, 12], 2, 6


@cache
def centre(folder, name):
    """Inputs, labels, and which rows are for testing."""
    table = np.delete(np.genfromtxt(folder / f"processed.{name}.data", delimiter=","), _DROPPED, 1)
    table = table[~np.isnan(table).any(1)]
    levels = table[:, [_CHEST_PAIN]] == [2, 3, 4], table[:, [_ECG]] == [1, 2]
    x, y = np.hstack([np.delete(table, [_CHEST_PAIN, _ECG, -1], 1), *levels]), table[:, -1] > 0
    # Switzerland has one healthy patient, which is too few to stratify by.
    strata = None if name == "switzerland" else y
    train, _ = train_test_split(np.arange(len(y)), train_size=0.66, random_state=43, stratify=strata)
    return x, y.astype(np.int64), ~np.isin(np.arange(len(y)), train)


def standardised(x, y, tested):
    return np.float32((x - x[~tested].mean(0)) / (x[~tested].std(0, ddof=1) + 1e-9)), y, tested


def joined(parts):
    return [np.concatenate(columns) for columns in zip(*parts, strict=True)]


def write_rows(bench, pooled=False):
    """As in the authors' code, pooled rows are standardised together, although each centre scores on its own scale."""
    parts = [centre(bench.file("heart"), name) for name in CENTRES]
    x, y, tested = standardised(*joined(parts)) if pooled else joined([standardised(*part) for part in parts])
    columns = {"x": x, "y": y, "client": np.repeat(CENTRES, [len(labels) for _, labels, _ in parts])}
    halves = {
        name + end: column[rows] for name, column in columns.items() for end, rows in (("", ~tested), ("_test", tested))
    }
    return bench.write_arrays(**halves)


def mean_accuracy(bench, run):
    """Over the centres, each counting alike. The pooled run has no centres of its own to report on."""
    weight, bias = (run.weights[f"1.{name}"].numpy() for name in ("weight", "bias"))
    parts = (standardised(*centre(bench.file("heart"), name)) for name in CENTRES)
    return float(np.mean([((x[tested] @ weight[0] + bias > 0) == y[tested]).mean() for x, y, tested in parts]))


@dataclass(frozen=True)
class Row:
    title: str
    mean: float
    deviation: float
    changes: dict
    pooled: bool = False

    def __call__(self, bench):
        experiment = {
            "rounds": bench.size(15),
            "evaluate_every": 15,
            "data": {"name": "arrays", "path": write_rows(bench, self.pooled)},
            "model": {"name": "linear", "loss": "bce"},
            "local": {"lr": 0.001, "steps": 100, "batch_size": 4},
        }
        changes = self.changes
        if self.pooled:
            # One round, since Adam's state starts anew in each.
            changes = changes | {"rounds": 1, "local.steps": None, "local.epochs": bench.size(50)}
        runs = (bench.run(f"seed-{seed}", experiment, changes | {"seed": seed}) for seed in bench.seeds(5))
        scores = [mean_accuracy(bench, run) for run in runs]
        low, high = band(scores)
        overlaps = 100 * low <= self.mean + self.deviation and self.mean - self.deviation <= 100 * high
        yield Claim(f"Accuracy: {self.title}", f"{self.mean} ± {self.deviation}", percent(scores), overlaps)


_YOGI = {
    "algorithm.name": "fedyogi",
    "local.lr": 0.003162,
    "server.lr": 0.01,
    "server.beta2": 0.999,
    "server.tau": 1e-8,
}
PARTS = {
    "pooled": Row(
        "pooled, with Adam", 73.5, 0.3, {"algorithm.name": "centralized", "local.optimizer": "adam"}, pooled=True
    ),
    "fedavg": Row("FedAvg", 68.5, 2.8, {}),
    "fedprox": Row("FedProx", 68.5, 2.8, {"algorithm.name": "fedprox", "algorithm.mu": 0.01}),
    "scaffold": Row("SCAFFOLD", 68.4, 2.8, {"algorithm.name": "scaffold"}),
    "fedyogi": Row("FedYogi", 73.1, 1.3, _YOGI),
}
