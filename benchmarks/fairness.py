"""What a bound on the gap between the sexes' false-negative rates costs in accuracy, on UCI Adult.

Figures are in percent, on the published test rows.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from fedkeel.config.tables import read_tables, with_values
from fedkeel.examples.study import print_header, print_row
from fedkeel.studies.compare import compare

_FEDAVG = {"algorithm.correct_drift": None, "algorithm.name": "fedavg"}
_BY_SEX = {"partition": {"name": "column", "column": "sex"}}
VARIANTS: dict[str, dict[str, Any]] = {
    "FedAvg, no bound": _FEDAVG | {"game": None},
    "SCAFFOLD, no bound": _FEDAVG | {"game": None, "algorithm.name": "scaffold"},
    "Bound 0.05": {"game.bound": 0.05},
    "Bound 0.01": {},
    "Bound 0.01, FedAvg": _FEDAVG,
    "Bound 0.01, a client for each sex": _BY_SEX,
}
SCORES = ("train_false_negative_gap", "test_false_negative_gap", "test_accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, help="a folder with adult.data and adult.test, in place of a download")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tables = with_values(read_tables("fair-adult"), {"data.path": arguments.path and str(arguments.path.absolute())})
    print_header("Training", "Gap on training rows", "Test gap", "Test accuracy")
    for label, settings in VARIANTS.items():
        runs = compare(with_values(tables, settings), {label: {}}, seeds=arguments.seeds, workers=1).runs[label]
        columns = [[100 * run.final[key] for run in runs if key in run.final] for key in SCORES]
        spreads = (f"{statistics.mean(each):.1f} ± {statistics.pstdev(each):.1f}" if each else "" for each in columns)
        print_row([label, *spreads])


if __name__ == "__main__":
    main()
