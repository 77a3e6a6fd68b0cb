"""What `fedkeel compare` and `fedkeel tune` share."""

import re
import shlex
import signal
import sys
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkeel.cli.arguments import read_experiment
from fedkeel.cli.output import printing_warnings
from fedkeel.errors import Error, ExperimentError, RunWarning

if TYPE_CHECKING:
    from fedkeel.config.tables import Tables

SearchOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUES", help="Search a key over LOW:HIGH or A,B,C. KEY= holds it fixed."),
]
MetricOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Such as accuracy, loss, auroc or residual. By default the usual one."),
]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder to write, or to continue in. By default a new one.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Without --out, continue in the latest folder in runs/.")]
WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", help="How many processes. By default one a core, unless runs are short.")
]


def add_report(folder: Path) -> None:
    """The results are whole without it, so a page that cannot be made is no failure."""
    from fedkeel.reports.write import write_report

    try:
        print(f"Report: {write_report([folder])[0]}")
    except Error as failure:
        warnings.warn(f"There is no report. {failure}", RunWarning, stacklevel=1)


@contextmanager
def attended(
    experiment: str, settings: list[str] | None, out: Path | None, resume: bool, command: str
) -> Iterator[tuple["Tables", Path]]:
    """The experiment and its folder. Within the block warnings are plain lines, and an interruption is explained."""
    from fedkeel.cli.run import default_folder

    tables = read_experiment(experiment, settings)
    folder = out.expanduser() if out else default_folder(replace(tables, title=f"{tables.title}-{command}"), resume)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with printing_warnings():
            yield tables, folder
    except KeyboardInterrupt:
        print(f"Interrupted. To continue, repeat the command with --out {shlex.quote(str(folder))}", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def read_ranges(searches: list[str] | None) -> dict[str, Any]:
    ranges: dict[str, Any] = {}
    for search in searches or []:
        key, equals, text = (part.strip() for part in search.partition("="))
        if not (key and equals):
            raise ExperimentError(f"--search takes KEY=LOW:HIGH, KEY=A,B,C or KEY=, not {search!r}.")
        values = [_value(word.strip()) for word in text.split(":" if ":" in text else ",")]
        ranges[key] = tuple(values) if ":" in text else values if text else None
    return ranges


def read_sweep(sweeps: list[str] | None) -> dict[str, list[Any]]:
    """Each value is read as `--set` reads it."""
    from fedkeel.config.tables import parse_setting

    swept = {}
    for sweep in sweeps or []:
        key, equals, text = (part.strip() for part in sweep.partition("="))
        if not (equals and all(key.split("."))):
            raise ExperimentError(f"--sweep takes KEY=A,B,C, as in partition.alpha=0.1,0.5, not {sweep!r}.")
        swept[key] = [parse_setting(f"{key}={word}")[1] for word in _outside_brackets(text)] if text else []
    return swept


def _outside_brackets(text: str) -> list[str]:
    """Split at the commas that lie in no list, table or quotation."""
    words, depth = [""], 0
    for piece in re.findall(r""""(?:[^"\\]|\\.)*"|'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            words.append("")
        else:
            words[-1] += piece
    return words


def _value(word: str) -> Any:
    for read in (lambda: tomllib.loads(f"value = {word}")["value"], lambda: float(word)):
        try:
            return read()
        except (ValueError, RecursionError):
            continue
    return word
