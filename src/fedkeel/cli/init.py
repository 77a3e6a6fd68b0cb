"""`fedkeel init`."""

import shlex
import sys
from pathlib import Path

import typer

from fedkeel.cli.arguments import read_names
from fedkeel.cli.output import print_remarks
from fedkeel.config.tables import Tables, assign, with_settings
from fedkeel.core.terminal import harmless
from fedkeel.data.words import fold_name
from fedkeel.drafts.draft import write_draft


def initialise(
    data: Path, out: Path | None, target: str | None, client: str | None, columns: str | None, settings: list[str]
) -> None:
    wishes = with_settings(Tables({}, Path.cwd(), ""), settings).values
    for key, value in (("target", target), ("client", client), ("columns", read_names(columns))):
        if value is not None:
            assign(wishes, f"data.{key}", value)
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    draft = write_draft(data, out, wishes, _ask_for_target if has_terminal else None)
    print_remarks(draft.remarks)
    for line in draft.found:
        print(harmless(line))
    file = shlex.quote(str(draft.path))
    print(f"\nWrote {draft.path}. Next:\n  fedkeel data {file}\n  fedkeel run {file}")


def _ask_for_target(names: list[str], lines: list[str]) -> str:
    width = max(map(len, names))
    for number, (name, line) in enumerate(zip(names, lines, strict=True), 1):
        print(harmless(f"{number:>4}  {name:<{width}}  {line}"), file=sys.stderr)
    choices = {*map(fold_name, names), *map(str, range(1, len(names) + 1))}
    while True:
        answer = str(typer.prompt("Which column should the model predict? Its name or number", err=True)).strip()
        if fold_name(answer) in choices:
            return answer
        print(f"There is no column {harmless(answer)}.", file=sys.stderr)
