"""An experiment as plain nested tables: reading them, and changing single keys."""

import itertools
import re
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fedkeel.core import usercode
from fedkeel.core.options import OptionError, absolute, nearest
from fedkeel.errors import ExperimentError

EXAMPLES = Path(__file__).parent.parent / "examples"
LARGEST_FILE = 1 << 20
DEEPEST_NESTING = 16
MOST_VALUES = 1_000_000

# tomllib takes time and memory by the square of the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PATH_KEYS = (".path", ".test_path", ".deployment", "model.weights")

NAMED_BY_OBJECT = "aggregator", "attack", "partition"
"""A function in the place of one of these tables stands for its `name`."""

_OBJECT_KEYS = re.compile(
    rf"({'|'.join(NAMED_BY_OBJECT)})\.name|clients\.sampling|(metrics|extra_tests|callbacks)\.[^.]+(\.name)?"
)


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
        return Tables(_copied(experiment), Path.cwd(), "experiment")
    if not isinstance(experiment, str | PathLike):
        raise ExperimentError(f"An experiment is a path or a dict, not a {type(experiment).__name__}.")
    path = _file_of(experiment)
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ExperimentError(f"{path} is over the limit of {LARGEST_FILE >> 20} MiB for an experiment file.")
        values = _loads(path.read_text("utf-8-sig"))
    except OSError as failure:
        raise ExperimentError(f"Cannot read {path}: {failure.strerror}.") from None
    except UnicodeDecodeError:
        raise ExperimentError(f"{path} is not UTF-8 text, as TOML has to be. Save it as UTF-8.") from None
    except ValueError as failure:
        raise ExperimentError(f"{path} is not valid TOML: {failure}.") from None
    return Tables(_copied(values), path.parent.resolve(), path.stem)


def _file_of(experiment: str | PathLike[str]) -> Path:
    absolute(Path(experiment), "The experiment", Path.cwd())
    path = Path(experiment).expanduser()
    if (path / "experiment.toml").is_file():
        return path / "experiment.toml"
    if path.is_file():
        return path
    if str(experiment) in examples():
        return EXAMPLES / f"{experiment}.toml"
    close = nearest(experiment, [*examples(), *(str(file) for file in path.parent.glob("*.toml"))])
    raise ExperimentError(f"There is no experiment file {path}, and no bundled example of that name.{close}")


def _loads(text: str) -> dict[str, Any]:
    """Raises only `ValueError`."""
    too_deep = ValueError(f"it is nested more than {DEEPEST_NESTING} deep")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    """As plain dicts and lists, without None, and within limits that all later code can rely on."""
    count = itertools.count()

    def entry(path: tuple[str, ...], value: Any, depth: int) -> Any:
        return copy_of(_in_full(path, value), path, depth)

    def copy_of(value: Any, path: tuple[str, ...], depth: int) -> Any:
        if depth > DEEPEST_NESTING:
            complaint = f"is nested more than {DEEPEST_NESTING} deep."
        elif next(count) > MOST_VALUES:
            complaint = f"takes the experiment over the limit of {MOST_VALUES:,} values."
        elif isinstance(value, Mapping):
            keys = (str(copy_of(key, path, depth)) for key in value)
            items = zip(keys, value.values(), strict=True)
            return {key: entry((*path, key), item, depth + 1) for key, item in items if item is not None}
        elif isinstance(value, list | tuple):
            return [copy_of(item, path, depth + 1) for item in value]
        elif isinstance(value, int) and value.bit_length() > 64:
            complaint = "has an integer of more than 64 bits."
        elif isinstance(value, str) and _SURROGATE.search(value):
            complaint = f"has {reprlib.repr(value)}, which cannot be written as UTF-8."
        else:
            return value
        raise OptionError(".".join(path) or "The experiment", complaint)

    copied: dict[str, Any] = copy_of(values, (), 0)
    return copied


def _in_full(path: tuple[str, ...], value: Any) -> Any:
    """A plug-in that is an object becomes a name that carries it, so that tables stay plain values."""
    key = ".".join(path) if len(path) <= 3 else ""
    if key == "callbacks" and not isinstance(value, Mapping):
        listed = value if isinstance(value, list | tuple) else [value]
        return {str(number): each for number, each in enumerate(listed, 1)}
    is_object = callable(value) or hasattr(value, "poison")
    if key in NAMED_BY_OBJECT and is_object:
        return {"name": value}
    is_rows = key.startswith("extra_tests.") and key.count(".") == 1 and not isinstance(value, str)
    if is_rows and isinstance(value, Mapping):
        is_rows = not (isinstance(value.get("name"), str) or callable(value.get("name")))
    if is_object and _OBJECT_KEYS.fullmatch(key):
        return usercode.GivenObject.of(value)
    return usercode.GivenObject.of(value, "rows") if is_rows else value


def placed(reference: str, key: str, folder: Path) -> str:
    """The `file.py:thing` that `key` holds, with its path made absolute from `folder`."""
    absolute(reference.rpartition(":")[0], key, folder)
    try:
        return usercode.resolve(reference, folder)
    except ExperimentError as failure:
        raise OptionError(key, f"= {failure}") from None


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, or remove it if `value` is None."""
    *parents, last = key.split(".")
    for parent in parents:
        if value is None and parent not in values:
            return
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise ExperimentError(f"{key} cannot be set, because {parent} is not a table.")
    if value is None:
        values.pop(last, None)
    else:
        values[last] = value


def with_values(tables: Tables, settings: Mapping[str, Any]) -> Tables:
    """A copy with dotted keys set, in order. None removes a key or a whole table."""
    values = _copied(tables.values)
    # Either of these replaces the experiment's choice of the other.
    if any(settings.get(key) is not None for key in ("local.steps", "local.epochs")):
        assign(values, "local.steps", None)
        assign(values, "local.epochs", None)
    for key, value in settings.items():
        assign(values, key, _copied({key: value}).get(key))
    return replace(tables, values=_copied(values))


def with_settings(tables: Tables, settings: Iterable[str]) -> Tables:
    """Apply `KEY=VALUE` pairs. A value is TOML or a bare word, and none at all removes the key."""
    latest: dict[str, Any] = {}
    for key, value in map(parse_setting, settings):
        latest.pop(key, None)
        latest[key] = value
    return with_values(tables, latest)


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not all(key.split(".")):
        raise ExperimentError(f"--set takes KEY=VALUE, as in local.lr=0.1, not {setting!r}.")
    try:
        # A line break could bring further keys.
        (value,) = _loads(f"value = {text}").values()
    except ValueError:
        try:
            value = float(text)
        except ValueError:
            value = text or None
    # One attack is called nan.
    value = text if isinstance(value, float) and key.endswith(".name") else value
    # What is typed in a shell is relative to that shell's folder.
    if value is not None and key.endswith(_PATH_KEYS):
        value = str(absolute(value if isinstance(value, str) else text, key, Path.cwd()))
    elif isinstance(value, str) and usercode.is_reference(value):
        value = placed(value, key, Path.cwd())
    return key, value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
