"""Every solver on the same games, each with its local rate tuned in the same way, by rounds, operator calls and bytes.

For each seed, the rate is the one that is soonest at the target residual and also ends there, or failing that ends
lowest. Figures are means over seeds.
"""

import argparse
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rates import best_rate

from fedkeel.config.tables import read_tables, with_values
from fedkeel.examples.study import print_header, print_row
from fedkeel.studies.compare import compare
from fedkeel.studies.measure import Measure
from fedkeel.studies.ranking import Outcome

Settings = Mapping[str, Any]

RESIDUAL = Measure("residual")
FIRST_RATE = 0.1
_CORRECTED = {"algorithm.correct_drift": True}
_ADAPTIVE = {"algorithm.name": "lippax_adaptive"}
SOLVERS: dict[str, Settings] = {
    **{name: {"algorithm.name": name} for name in ("fedavg", "extragradient", "ogda", "lippax", "dual_averaging")},
    "lippax_adaptive": _ADAPTIVE,
    "lippax_adaptive, server.lr 1": _ADAPTIVE | {"server.lr": 1.0},
    "scaffold": {"algorithm.name": "scaffold"},
    **{f"{name}, corrected": {"algorithm.name": name} | _CORRECTED for name in ("extragradient", "ogda", "lippax")},
    "lippax_adaptive, corrected": _ADAPTIVE | _CORRECTED,
    "lippax_adaptive, corrected, server.lr 1": _ADAPTIVE | _CORRECTED | {"server.lr": 1.0},
}


@dataclass(frozen=True)
class Trial:
    """A bundled example with changes, and the residual to reach on it."""

    example: str
    changes: Settings
    target: float
    rates: tuple[float, float] = 0.01, 10.0

    def but(self, changes: Settings) -> "Trial":
        return replace(self, changes={**self.changes, **changes})

    def best_run(self, solver: Settings, seed: int) -> Outcome:
        tables = with_values(read_tables(self.example), {"algorithm": None, "seed": seed, **self.changes})

        @cache
        def run(rate: float) -> Outcome:
            variant = {"trial": {**solver, "local.lr": rate}}
            found = compare(tables, variant, seeds=1, metric=RESIDUAL.key, target=self.target, workers=1)
            (outcome,) = found.runs["trial"]
            reached = outcome.reached if RESIDUAL.meets(outcome.final, self.target) else None
            return replace(outcome, settings={"local.lr": rate}, reached=reached)

        def rank(rate: float) -> tuple[float, float, float]:
            return run(rate).reached or math.inf, last_residual(run(rate)), rate

        return run(best_rate(rank, FIRST_RATE, *self.rates))


def last_residual(run: Outcome) -> float:
    return math.inf if run.status == "diverged" else RESIDUAL.cost(run.final)


DIGITS = Trial(
    "worst-digit", {"data.test_fraction": 0.0, "local.weight_decay": 0.05, "rounds": 40, "evaluate_every": 2}, 0.2
)
MONOTONE = Trial(
    "bilinear", {"data.name": "strongly_monotone", "local.steps": 5, "rounds": 80, "evaluate_every": 1}, 1e-2
)
_FLEET = [
    {"ids": list(range(8, 16)), "gradient_noise": 0.1, "failure_rate": 0.1, "precision": "float16"},
    {"ids": list(range(16, 20)), "gradient_noise": 2.0, "failure_rate": 0.3, "precision": "float16"},
]
PARTS = {
    "digits": {
        **{f"Dirichlet {alpha}": DIGITS.but({"partition.alpha": alpha}) for alpha in (0.1, 0.3, 0.5)},
        "Dirichlet 0.3, 20% lost": DIGITS.but({"partition.alpha": 0.3, "clients.failure_rate": 0.2}),
    },
    "affine": {
        "Bilinear, clients alike": MONOTONE.but({"data.name": "bilinear", "data.heterogeneity": 0.0}),
        "Strongly monotone, clients differ": MONOTONE.but({"data.heterogeneity": 0.5}),
    },
    "fleet": {
        f"Mixed fleet, heterogeneity {h:g}": replace(MONOTONE, target=0.1).but(
            {"data.heterogeneity": h, "clients.groups": _FLEET}
        )
        for h in (0.0, 0.5)
    },
}


def costs(runs: Sequence[Outcome]) -> list[str]:
    """Rounds, operator calls and kilobytes both ways to the target, if every seed reached it."""
    if (reached := sum(bool(run.reached) for run in runs)) < len(runs):
        return [f"only {reached} of {len(runs)} seeds" if reached else "never", "", ""]
    lines = [line for run in runs for line in run.history[: run.reached]]
    totals = len(lines), sum(line["operator_calls"] for line in lines)
    kilobytes = sum(line["bytes_up"] + line["bytes_down"] for line in lines) / 1000
    return [f"{total / len(runs):,.0f}" for total in (*totals, kilobytes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for title, trial in PARTS[arguments.part].items():
        print(f"\n{title}, to a residual of {trial.target:g}\n")
        print_header("Solver", "local.lr", "Rounds", "Operator calls", "kB", "Last residual")
        for label, solver in SOLVERS.items():
            runs = [trial.best_run(solver, seed) for seed in range(arguments.seeds)]
            rates = ", ".join(f"{run.settings['local.lr']:g}" for run in runs)
            print_row([label, rates, *costs(runs), f"{statistics.mean(map(last_residual, runs)):.2g}"])


if __name__ == "__main__":
    main()
