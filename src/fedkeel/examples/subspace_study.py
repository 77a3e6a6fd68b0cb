"""SCAFFOLD, SSF, FedSub and FedAvg on matrix regression, over the subspace's size and the heterogeneity.

Run it as `python -m fedkeel.examples.subspace_study`. Each figure is the relative distance to the solution.
"""

import argparse

from fedkeel.data.sources.convex import HETEROGENEITY, MatrixRegression
from fedkeel.examples.study import distance, print_header, print_row, run_variant

RANKS = (1, 5, 10, 20, 50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    rounds, width = parser.parse_args().rounds, MatrixRegression().features
    variants: list[tuple[str, int, list[str]]] = [(method, width, []) for method in ("FedAvg", "SCAFFOLD")]
    variants += [(method, r, [f"algorithm.ratio={r / width}"]) for method in ("SSF", "FedSub") for r in RANKS]

    print_header("Method", "r", "Bytes up a visit", *(level.title() for level in HETEROGENEITY))
    for method, rank, settings in variants:
        common = f"rounds={rounds}", f"algorithm.name={method.lower()}", *settings
        results = [run_variant("ssf-regression", *common, f"data.heterogeneity={level}") for level in HETEROGENEITY]
        first = results[0].history[0]
        print_row([method, rank, first["bytes_up"] // first["clients"], *map(distance, results)])


if __name__ == "__main__":
    main()
