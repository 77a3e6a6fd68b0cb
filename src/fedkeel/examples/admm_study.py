"""FedAvg against inexact and exact ADMM on logistic regression with one class a client, over rho.

Run it as `python -m fedkeel.examples.admm_study`.
"""

import argparse

from fedkeel.examples.study import distance, print_header, print_row, run_variant

RHOS = (0.01, 0.1, 0.3, 1, 10, None)
TARGET = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    common = f"rounds={parser.parse_args().rounds}", "evaluate_every=1"
    variants = [("FedAvg", "", "admm-logistic", ["algorithm.name=fedavg"])]
    for method, example in (("Inexact ADMM", "admm-logistic"), ("Exact ADMM", "admm-exact")):
        for rho in RHOS:
            variants.append((method, str(rho or "balanced"), example, [f"algorithm.rho={rho or ''}"]))

    columns = "Rounds run", "Distance", f"Rounds to {TARGET}", "Primal residual", "Dual residual"
    print_header("Method", "rho", *columns, "Gradients a visit", "ms a round")
    for method, label, example, settings in variants:
        result = run_variant(example, *common, *settings)
        rounds, last = len(result.history), result.history[-1]
        near = (line for line in result.history if line["distance"] is not None and line["distance"] < TARGET)
        reached = next((line["round"] for line in near), "never")
        found = last.get("primal_residual"), last.get("dual_residual")
        residuals = ["" if residual is None else f"{residual:.0e}" for residual in found]
        cost = f"{result.records['steps'].to_numpy().mean():.0f}", f"{1000 * result.summary['seconds'] / rounds:.1f}"
        print_row([method, label, rounds, distance(result), reached, *residuals, *cost])


if __name__ == "__main__":
    main()
