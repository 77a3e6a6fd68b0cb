"""Accuracy against epsilon on the `mnist-private` example, with the noise added at the server or by each client."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from figures import percent

import fedkeel
from fedkeel.examples.study import print_header, print_row

BUDGETS = {"server": (0.25, 0.5, 1, 2, 4, 8), "client": (8, 32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files, which are otherwise downloaded")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    variants: dict[str, dict[str, Any]] = {
        f"{at} {epsilon}": {"privacy.at": at, "privacy.epsilon": epsilon} for at in BUDGETS for epsilon in BUDGETS[at]
    }
    variants["none"] = {"privacy": {}, "updates.clip": 0.1}
    if options.data is not None:
        variants = {
            label: settings | {"data.path": str(options.data.resolve())} for label, settings in variants.items()
        }
    # The rows are public, so it does not matter that the runs together spend more than any one of them.
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        comparison = fedkeel.compare("mnist-private", variants, seeds=options.seeds, workers=1)
    print_header("Noise added by", "Epsilon", "Noise multiplier", "Test accuracy")
    for runs in comparison.runs.values():
        privacy, scores = runs[0].summary["privacy"], [run.final["test_accuracy"] for run in runs]
        facts = (
            [privacy["at"], f"{privacy['epsilon']:.3g}", f"{privacy['noise']:.2f}"] if privacy else ["nobody", "", 0]
        )
        print_row([*facts, percent(scores)])


if __name__ == "__main__":
    main()
