"""Every command and flag."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer.main
from generators.markdown import joined, table

from fedkeel.cli import app, arguments

INTRODUCTION = f"""
# Commands

Progress and warnings go to stderr, and results to stdout. `python -m fedkeel` is the same as `fedkeel`, and every
command takes `--help`.

| Exit status | Meaning |
| --- | --- |
| 0 | Done. A run finished, converged, stopped early, or spent its privacy budget |
| {arguments.BAD_INPUT} | Bad input, or a folder that cannot be written |
| {arguments.DIVERGED} | The run diverged. Its folder is whole, and holds the last finite model |
| {arguments.INTERRUPTED} | Interrupted. `--resume` continues |
"""


def commands(command: Any = None, name: str = "fedkeel") -> Iterator[tuple[str, Any]]:
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def _options(command: Any) -> list[Any]:
    return [one for one in command.params if one.param_type_name == "option"]


def _arguments(command: Any) -> list[str]:
    return [one.metavar for one in command.params if one.param_type_name == "argument"]


def _row(option: Any) -> tuple[str, str, str]:
    flag = option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar}"
    default = "required" if option.required else f"`{option.default}`" if option.default else ""
    return f"`{flag}`", default, option.help + " It may be repeated." * option.multiple


def page() -> str:
    parts = [INTRODUCTION]
    for name, command in commands():
        parts += [f"## `{name}`", f"`{' '.join([name, *_arguments(command)])}`" if _arguments(command) else ""]
        parts += [inspect.cleandoc(command.help), table(("Option", "Default", "Meaning"), map(_row, _options(command)))]
    return joined(parts)


def promises() -> Iterator[str]:
    for name, command in commands():
        yield " ".join(["command", name, *_arguments(command)])
        yield from (f"command {name} {option.opts[0]}" for option in _options(command))
