"""`fedkeel list`."""

import inspect
import textwrap
from collections.abc import Mapping

from fedkeel.config import catalogue
from fedkeel.config.engine import ENGINES
from fedkeel.config.game_tables import GAMES
from fedkeel.config.tables import examples
from fedkeel.core.options import Options
from fedkeel.data.partitions import PARTITIONS
from fedkeel.problems.constraints import CONSTRAINTS
from fedkeel.server.topology import GRAPHS

_WIDTH = 100


def choices() -> dict[str, tuple[str, Mapping[str, type[Options]]]]:
    """For each table that has a `name`: a title, and what can be named."""
    return {
        "data": ("Data sets", catalogue.sources()),
        "partition": ("Partitions", PARTITIONS),
        "model": ("Models", catalogue.models()),
        "algorithm": ("Algorithms", catalogue.algorithms()),
        "aggregator": ("Aggregators", catalogue.aggregators()),
        "attack": ("Attacks", catalogue.attacks()),
        "graph": ("Graphs", GRAPHS),
        "game": ("Games", GAMES),
        "constraints": ("Constraints", CONSTRAINTS),
        "engine": ("Engines", ENGINES),
    }


def summary(thing: object) -> str:
    """The first paragraph of its docstring."""
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def print_choices() -> None:
    sections = {"Examples (fedkeel run NAME)": examples()}
    for table, (title, kinds) in choices().items():
        sections[f"{title} ({table}.name)"] = {name: summary(kind).replace("`", "") for name, kind in kinds.items()}
    column = max(len(name) for texts in sections.values() for name in texts) + 4
    for title, texts in sections.items():
        print(title)
        for name, text in texts.items():
            print(textwrap.fill(text, _WIDTH, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column))
        print()
    print('Your own data, model, game or algorithm goes in as name = "file.py:thing".')
