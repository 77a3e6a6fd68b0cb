"""What the studies share: running a bundled example with changes, and printing a table as it fills."""

import warnings
from collections.abc import Iterable

import fedkeel
from fedkeel.runs.tables import read_tables, with_settings


def run_variant(example: str, *settings: str) -> fedkeel.Result:
    """As `fedkeel run EXAMPLE --set ...` would, but without a folder. A study expects some runs to diverge."""
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        return fedkeel.run(with_settings(read_tables(example), settings).values, progress=False)


def distance(result: fedkeel.Result) -> str:
    return "diverged" if result.status == "diverged" else f"{result.final['distance']:.0e}"


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(titles)
    print_row(["---"] * len(titles))
