"""SCAFFOLD, SSF, FedSub and FedAvg on matrix regression, over the subspace's size and the heterogeneity.

Run it as `python -m fedkeel.examples.subspace_study`. Each figure is the relative distance to the solution.
"""

import argparse

import fedkeel
from fedkeel.data.sources.convex import HETEROGENEITY, MatrixRegression
from fedkeel.examples.study import distance, print_header, print_row

RANKS = (1, 5, 10, 20, 50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    rounds, width = parser.parse_args().rounds, MatrixRegression().features
    rows = [("FedAvg", width), ("SCAFFOLD", width), *((method, r) for method in ("SSF", "FedSub") for r in RANKS)]
    variants = {
        f"{method} {rank} {level}": {
            "rounds": rounds,
            "data.heterogeneity": level,
            "algorithm.name": method.lower(),
            "algorithm.ratio": rank / width if rank < width else None,
        }
        for level in HETEROGENEITY
        for method, rank in rows
    }
    comparison = fedkeel.compare("ssf-regression", variants, seeds=1)

    print_header("Method", "r", "Bytes up a visit", *(level.title() for level in HETEROGENEITY))
    for method, rank in rows:
        runs = [comparison.runs[f"{method} {rank} {level}"][0] for level in HETEROGENEITY]
        first = runs[0].history[0]
        print_row([method, rank, first["bytes_up"] // first["clients"], *map(distance, runs)])


if __name__ == "__main__":
    main()
