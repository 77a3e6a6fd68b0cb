"""`fedkeel list`."""

import inspect
import textwrap

from fedkeel.config import registry
from fedkeel.config.tables import examples

_WIDTH = 100


def summary(thing: object) -> str:
    """The first paragraph of its docstring."""
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def print_choices() -> None:
    sections = {"Examples (fedkeel run NAME)": examples()}
    for key, table in registry.tables().items():
        if table.choices:
            described = {name: summary(kind).replace("`", "") for name, kind in table.choices.items()}
            sections[f"{table.title} ({key}.name)"] = described
    column = max(len(name) for texts in sections.values() for name in texts) + 4
    for title, texts in sections.items():
        print(title)
        for name, text in texts.items():
            print(textwrap.fill(text, _WIDTH, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column))
        print()
    print('Your own data, model, game or algorithm goes in as name = "file.py:thing".')
