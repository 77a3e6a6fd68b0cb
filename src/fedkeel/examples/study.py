"""What the studies share: printing a comparison's runs as a Markdown table."""

from collections.abc import Iterable

from fedkeel.studies.ranking import Outcome


def distance(run: Outcome) -> str:
    return "diverged" if run.status == "diverged" else f"{run.final['distance']:.0e}"


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(titles)
    print_row(["---"] * len(titles))
