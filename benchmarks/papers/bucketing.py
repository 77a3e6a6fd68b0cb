"""Karimireddy, He and Jaggi 2022: robust rules and bucketing, on label-sorted MNIST under the mimic attack."""

import statistics
from dataclasses import dataclass

import torch
from mnist_files import read_mnist
from torch import nn

import fedkeel
from fedkeel.core.streams import text_key
from papers.bench import Claim

HONEST, ATTACKERS = 20, 5
SCORED_ROUNDS = range(480, 601, 30)
"""The authors' figure is the mean of the test accuracies at these."""

COPIED_SHARD = 14
"""The authors' attackers search for a worker that lies far from the others. With seed 0 their logs name this one."""

_PIXEL_MEAN, _PIXEL_DEVIATION = 0.1307, 0.3081
_LEAST_ALLOWANCE = 1.0


def network():
    """As in the authors' code, the second convolution has no ReLU, and dropout after it takes whole channels."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.Dropout2d(0.25)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def rows(bench, part):
    x, y = (torch.tensor(each[: bench.size(None, HONEST)]) for each in read_mnist(bench.file("mnist"), part))
    return (x[:, None] / 255 - _PIXEL_MEAN) / _PIXEL_DEVIATION, y


def workers(bench):
    """The honest ones share all the rows. An attacker sends another's update, so one row is all that it needs."""
    x, y = rows(bench, "train")
    honest = [(x[shard], y[shard]) for shard in y.argsort(stable=True).chunk(HONEST)]
    # Our attackers copy the client whose id has the lowest hash.
    copied = min(range(HONEST), key=lambda client: text_key(str(client)))
    honest[copied], honest[COPIED_SHARD] = honest[COPIED_SHARD], honest[copied]
    return honest + [(x[:1], y[:1])] * ATTACKERS


@dataclass(frozen=True)
class Cell:
    title: str
    mean: float
    deviation: float
    rule: dict

    def accuracies(self, bench):
        """Scoring costs as much as several rounds, so the run is extended from one scored round to the next."""
        clients, test = workers(bench), rows(bench, "t10k")
        settings = {"local_lr": 0.01, "local_steps": 1, "local_batch_size": 32, "clients_weighting": "uniform"}
        settings |= {"attack_name": "mimic", "attack_clients": ATTACKERS, "evaluate_every": 600, **self.rule}
        wanted, folder = bench.size(SCORED_ROUNDS, [1]), bench.out / "run"
        for rounds in wanted:
            if rounds >= bench.rounds_done("run"):
                run = fedkeel.fit(network(), clients, rounds=rounds, test=test, out=folder, resume=True, **settings)
        return [run.history[round - 1]["test_accuracy"] for round in wanted]

    def __call__(self, bench):
        ours = 100 * statistics.mean(self.accuracies(bench))
        published = f"{self.mean} ± {self.deviation}" if self.deviation else str(self.mean)
        holds = abs(ours - self.mean) <= max(2 * self.deviation, _LEAST_ALLOWANCE)
        yield Claim(f"Accuracy: {self.title}", published, f"{ours:.1f}", holds)


_KRUM, _MEDIAN = {"aggregator_name": "krum", "aggregator_faulty": ATTACKERS}, {"aggregator_name": "median"}
_BUCKETS = {"aggregator_bucket_size": 2}
PARTS = {
    "krum": Cell("Krum", 37.3, 6.8, _KRUM),
    "krum-buckets": Cell("Krum, buckets of 2", 53.2, 4.0, _KRUM | _BUCKETS),
    "median": Cell("median", 64.3, 3.7, _MEDIAN),
    "median-buckets": Cell("median, buckets of 2", 78.6, 3.2, _MEDIAN | _BUCKETS),
    "mean": Cell("mean", 92.7, 0, {}),
}
