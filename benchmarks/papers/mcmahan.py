"""McMahan et al. 2017, Table 1: FedAvg's rounds to 97% on MNIST with the 784-200-200-10 network."""

from dataclasses import dataclass, replace
from itertools import islice

from papers.bench import Claim
from papers.numpy_fedavg import accuracies

TARGET = 0.97
ALLOWANCE = 2
"""A factor either way. Independent runs differ from the table by nearly this much."""

_SHARDS = {"partition.name": "shards", "partition.per_client": 2}


@dataclass(frozen=True)
class Cell:
    title: str
    published: int
    changes: dict
    first_rate: float
    pilot_rounds: int
    evaluate_every: int

    def run(self, bench, label, rate, changes):
        given = {"data.path": str(bench.file("mnist")), "local.lr": rate}
        return bench.run(f"{label}-{rate:g}", "mnist-2nn", self.changes | given | changes)

    def pilot_error(self, bench, rate):
        """The least validation error of a short run."""
        short = {"rounds": self.pilot_rounds, "evaluate_every": self.pilot_rounds // 5}
        run = self.run(bench, "pilot", rate, short | {"data.validation_fraction": 0.05})
        return 1 if run.status == "diverged" else min(1 - line.get("validation_accuracy", 0) for line in run.history)

    def rounds_to_target(self, bench, rate, cap):
        """The run is extended in stages, so that it ends soon after the target."""
        stage, schedule = bench.size(self.pilot_rounds), {"horizon": cap, "evaluate_every": self.evaluate_every}
        for rounds in range(stage, cap + stage, stage):
            if bench.rounds_done(f"run-{rate:g}") > rounds:
                continue
            run = self.run(bench, "run", rate, schedule | {"rounds": rounds})
            reached = [line["round"] for line in run.history if line.get("test_accuracy", 0) >= TARGET]
            if reached or run.status == "diverged":
                return min(reached, default=None)
        return None

    def cap(self, bench):
        return bench.size(ALLOWANCE * self.published)

    def claim(self, bench, rounds, rate):
        ours = f"{rounds or f'over {self.cap(bench)}'}, at a rate of {rate:g}"
        holds = rounds is not None and self.published / ALLOWANCE <= rounds <= self.cap(bench)
        return Claim(f"Rounds to 97%: {self.title}", str(self.published), ours, holds)

    def __call__(self, bench):
        rate = bench.rate(lambda rate: self.pilot_error(bench, rate), self.first_rate)
        yield self.claim(bench, self.rounds_to_target(bench, rate, self.cap(bench)), rate)


def in_numpy(bench):
    """The first cell again, by code that shares nothing with fedkeel."""
    cell = PARTS["iid"]
    scores = enumerate(islice(accuracies(bench.file("mnist"), cell.first_rate), cell.cap(bench)), 1)
    rounds = next((round for round, accuracy in scores if accuracy >= TARGET), None)
    yield replace(cell, title=f"{cell.title}, in plain NumPy").claim(bench, rounds, cell.first_rate)


PARTS = {
    "iid": Cell("IID, batch 10", 87, {}, 0.2, 20, 1),
    "shards": Cell("two shards, batch 10", 664, _SHARDS, 0.1, 60, 2),
    "iid-full": Cell("IID, full batches", 1474, {"local.batch_size": 600}, 0.4, 100, 10),
    "shards-full": Cell("two shards, full batches", 1796, _SHARDS | {"local.batch_size": 600}, 0.4, 100, 10),
    "numpy": in_numpy,
}
