"""What an entry is given, and what it gives back."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rates import best_rate

import fedkeel
from fedkeel.config.tables import read_tables, with_values
from fedkeel.studies.study import run_to_end


@dataclass(frozen=True)
class Claim:
    says: str
    published: str
    ours: str
    holds: bool


@dataclass(frozen=True)
class Bench:
    data: Path
    out: Path
    tiny: bool

    def size(self, full, tiny=1):
        return tiny if self.tiny else full

    def file(self, name):
        if not (path := self.data / name).exists():
            raise fedkeel.Error(f"{path} is missing. docs/published.md says what --data should hold.")
        return path

    def run(self, label, experiment, changes):
        """An experiment with some dotted keys changed. A run that was begun is continued."""
        return run_to_end(with_values(read_tables(experiment), changes), self.out.absolute() / label)[0]

    def write_arrays(self, **arrays):
        self.out.mkdir(parents=True, exist_ok=True)
        np.savez(path := self.out.absolute() / "rows.npz", **arrays)
        return path

    def seeds(self, count):
        return range(self.size(count))

    def rate(self, cost, first):
        return first if self.tiny else best_rate(cost, first)

    def rounds_done(self, label):
        return len(fedkeel.load(self.out / label).history) if (self.out / label / "summary.json").exists() else 0


def rounds_to(run, distance):
    """The first evaluated round at that distance from the solution, or infinity unless the run also ends there."""
    if run.status == "diverged" or run.final["distance"] > distance:
        return math.inf
    return next(line["round"] for line in run.history if line.get("distance", math.inf) <= distance)


def count(rounds):
    return "never" if math.isinf(rounds) else f"{rounds:,.0f}"
