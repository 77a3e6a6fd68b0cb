"""An experiment as plain nested tables: reading them, and changing single keys."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from fedkeel.core import usercode
from fedkeel.core.options import nearest
from fedkeel.errors import ExperimentError

EXAMPLES = Path(__file__).parent.parent / "examples"
LARGEST_FILE = 1 << 20
DEEPEST_NESTING = 16


@dataclass(frozen=True)
class Tables:
    """`folder` is where relative paths start, and `title` what the run is called."""

    values: dict[str, Any]
    folder: Path
    title: str


def examples() -> dict[str, str]:
    """The bundled experiments, each with the comment on its first line."""
    files = sorted(EXAMPLES.glob("*.toml"))
    return {file.stem: file.read_text("utf-8").partition("\n")[0].removeprefix("# ") for file in files}


def read_tables(experiment: str | PathLike[str] | Mapping[str, Any]) -> Tables:
    """From a file, a run folder, a bundled example's name, or a mapping."""
    if isinstance(experiment, Mapping):
        return Tables(_copied(experiment, "The experiment"), Path.cwd(), "experiment")
    if not isinstance(experiment, str | PathLike):
        raise ExperimentError(f"An experiment is a path or a dict, not a {type(experiment).__name__}.")
    path = Path(experiment).expanduser()
    if (path / "experiment.toml").is_file():
        path = path / "experiment.toml"
    elif not path.is_file() and str(experiment) in examples():
        path = EXAMPLES / f"{experiment}.toml"
    elif not path.is_file():
        close = nearest(experiment, [*examples(), *(str(file) for file in path.parent.glob("*.toml"))])
        raise ExperimentError(f"There is no experiment file {path}, and no bundled example of that name.{close}")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ExperimentError(f"{path} is over the limit of {LARGEST_FILE >> 20} MiB for an experiment file.")
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as failure:
        raise ExperimentError(f"Cannot read {path}: {failure.strerror}.") from None
    except UnicodeDecodeError:
        raise ExperimentError(f"{path} is not UTF-8 text, as TOML has to be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as failure:
        raise ExperimentError(f"{path} is not valid TOML: {failure}.") from None
    return Tables(_copied(values, str(path)), path.parent.resolve(), path.stem)


def _copied(value: Any, where: str, depth: int = 0) -> Any:
    if depth > DEEPEST_NESTING:
        raise ExperimentError(f"{where} is nested more than {DEEPEST_NESTING} deep.")
    if isinstance(value, Mapping):
        return {str(key): _copied(item, where, depth + 1) for key, item in value.items() if item is not None}
    return [_copied(item, where, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, or remove it if `value` is None."""
    *parents, last = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise ExperimentError(f"{key} cannot be set, because {parent} is not a table.")
    if value is None:
        values.pop(last, None)
    else:
        values[last] = value


def with_settings(tables: Tables, settings: Iterable[str]) -> Tables:
    """Apply `KEY=VALUE` pairs. A value is TOML or a bare word, and none at all removes the key."""
    values = copy.deepcopy(tables.values)
    pairs = [_parse_setting(setting) for setting in settings]
    # Either of these replaces the file's choice of the other.
    if {"local.steps", "local.epochs"} & {key for key, value in pairs if value is not None}:
        pairs = [("local.steps", None), ("local.epochs", None), *pairs]
    for key, value in pairs:
        assign(values, key, value)
    return Tables(_copied(values, "--set"), tables.folder, tables.title)


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not all(key.split(".")):
        raise ExperimentError(f"--set takes KEY=VALUE, as in local.lr=0.1, not {setting!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            value = float(text)
        except ValueError:
            value = text or None
    # One attack is called nan.
    value = text if isinstance(value, float) and key.endswith(".name") else value
    # What is typed in a shell is relative to that shell's folder.
    if value is not None and key.endswith((".path", ".test_path")):
        value = str(Path(value if isinstance(value, str) else text).expanduser().absolute())
    elif isinstance(value, str) and usercode.is_reference(value):
        value = usercode.resolve(value, Path.cwd())
    return key, value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
