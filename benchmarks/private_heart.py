"""AUROC on the four heart hospitals under DP-SGD for each patient. Every setting of training is the default."""

import argparse
import statistics
import warnings
from pathlib import Path

import fedkeel
from fedkeel.examples.study import print_header, print_row

ROUNDS = 10
VARIANTS = {
    "No privacy": None,
    "Epsilon 3, stated bounds": {"epsilon": 3.0},
    "Epsilon 3, noisy summaries": {"epsilon": 3.0, "summary_share": 0.2},
    "Epsilon 1, stated bounds": {"epsilon": 1.0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the four files, which are otherwise downloaded")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    data = {"name": "heart"} | ({"path": str(options.data.resolve())} if options.data else {})
    warnings.simplefilter("ignore", fedkeel.RunWarning)
    print_header("Run", "Test AUROC", "Lowest")
    for label, privacy in VARIANTS.items():
        experiment = {"rounds": ROUNDS, "data": data} | ({"privacy": {"unit": "row"} | privacy} if privacy else {})
        scores = [fedkeel.run(experiment | {"seed": seed}).final["test_auroc"] for seed in range(options.seeds)]
        print_row([label, f"{statistics.mean(scores):.3f} ± {statistics.pstdev(scores):.3f}", f"{min(scores):.3f}"])


if __name__ == "__main__":
    main()
