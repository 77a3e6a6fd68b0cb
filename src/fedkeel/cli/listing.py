"""`fedkeel list`."""

import inspect
import textwrap
from collections.abc import Mapping

from fedkeel.data.partitions import PARTITIONS
from fedkeel.problems.constraints import CONSTRAINTS
from fedkeel.rounds.graph import GRAPHS
from fedkeel.runs import catalogue
from fedkeel.runs.game_tables import GAMES
from fedkeel.runs.tables import examples

_WIDTH = 100


def _first_lines(kinds: Mapping[str, type]) -> dict[str, str]:
    return {name: (inspect.getdoc(kind) or "").partition("\n")[0].replace("`", "") for name, kind in kinds.items()}


def print_choices() -> None:
    sections = {
        "Examples (fedkeel run NAME)": examples(),
        "Data sets (data.name)": _first_lines(catalogue.sources()),
        "Partitions (partition.name)": _first_lines(PARTITIONS),
        "Models (model.name)": _first_lines(catalogue.models()),
        "Games (game.name)": _first_lines(GAMES),
        "Constraints (constraints.name)": _first_lines(CONSTRAINTS),
        "Algorithms (algorithm.name)": _first_lines(catalogue.algorithms()),
        "Aggregators (aggregator.name)": _first_lines(catalogue.aggregators()),
        "Attacks (attack.name)": _first_lines(catalogue.attacks()),
        "Graphs (graph.name)": _first_lines(GRAPHS),
    }
    column = max(len(name) for choices in sections.values() for name in choices) + 4
    for title, choices in sections.items():
        print(title)
        for name, text in choices.items():
            print(textwrap.fill(text, _WIDTH, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column))
        print()
    print('Your own data, model or algorithm goes in as name = "file.py:thing".')
