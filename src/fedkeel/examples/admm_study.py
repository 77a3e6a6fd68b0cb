"""FedAvg against inexact and exact ADMM on logistic regression with one class a client, over rho.

Run it as `python -m fedkeel.examples.admm_study`.
"""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import fedkeel
from fedkeel.examples.study import distance, print_header, print_row
from fedkeel.studies.ranking import Outcome

RHOS = (0.01, 0.1, 0.3, 1, 10, None)
TARGET = 1e-3


def _cells(run: Outcome) -> list[object]:
    assert run.folder is not None
    rounds, last = len(run.history), run.history[-1]
    found = last.get("primal_residual"), last.get("dual_residual")
    residuals = ["" if residual is None else f"{residual:.0e}" for residual in found]
    steps = fedkeel.load(run.folder).records["steps"].to_numpy().mean()
    cost = f"{steps:.0f}", f"{1000 * run.summary['seconds'] / rounds:.1f}"
    return [rounds, distance(run), run.reached or "never", *residuals, *cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    common: dict[str, Any] = {"rounds": parser.parse_args().rounds, "evaluate_every": 1}
    over_rho = {str(rho or "balanced"): common | {"algorithm.rho": rho} for rho in RHOS}
    methods = [
        ("FedAvg", "admm-logistic", {"fedavg": common}),
        ("Inexact ADMM", "admm-logistic", over_rho),
        ("Exact ADMM", "admm-exact", over_rho),
    ]
    columns = "Rounds run", "Distance", f"Rounds to {TARGET}", "Primal residual", "Dual residual"
    print_header("Method", "rho", *columns, "Gradients a visit", "ms a round")
    for method, example, variants in methods:
        # The folder is for the clients' records. One run at a time, since the rounds are timed.
        with TemporaryDirectory() as folder:
            comparison = fedkeel.compare(example, variants, seeds=1, target=TARGET, out=folder, workers=1)
            for label, (run,) in comparison.runs.items():
                print_row([method, label if label in over_rho else "", *_cells(run)])


if __name__ == "__main__":
    main()
