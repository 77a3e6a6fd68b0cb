"""The columns of a sweep: every combination of some keys' values."""

import hashlib
import itertools
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.config.tables import Tables, flatten, read_tables
from fedkeel.core import file_names
from fedkeel.core.options import OptionError
from fedkeel.errors import ExperimentError
from fedkeel.studies.settings import Settings, dotted_settings, in_words, overlap

MOST_COLUMNS = 24

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_,.+=-]{0,99}(?<!\.)")
_EXAMPLE = "as in partition.alpha = [0.1, 0.5]"


def columns_of(tables: Tables, sweep: Mapping[str, Sequence[Any]] | None) -> list[Settings]:
    """From `[sweep]` and then `sweep`, where no values end a key's sweep. Without any, one column sets nothing."""
    if not isinstance(sweep, Mapping | None):
        raise ExperimentError('sweep should map dotted keys to lists, as in {"partition.alpha": [0.1, 0.5]}.')
    if not isinstance(written := tables.values.get("sweep", {}), Mapping):
        raise OptionError("sweep", f"should be a table of keys with their values, {_EXAMPLE}.")
    asked = flatten(written) | flatten(sweep or {})
    swept = {key: values for key in asked if (values := _values(key, asked[key]))}
    for one, other in itertools.combinations(swept, 2):
        if overlap(one, other):
            raise OptionError(f"sweep.{one}", f"cannot be swept together with {other}: one holds the other.")
    if (count := math.prod(map(len, swept.values()))) > MOST_COLUMNS:
        raise OptionError("sweep", f"would make {count:,} columns; the limit is {MOST_COLUMNS}.")
    return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]


def _values(key: str, given: Any) -> list[Any]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if key.partition(".")[0] in ("seed", "compare", "sweep") or key in ("algorithm", "algorithm.name"):
        raise OptionError(f"sweep.{key}", "cannot be swept: a table's rows are its algorithms, each over all seeds.")
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise OptionError(f"sweep.{key}", f"should be a list of values, {_EXAMPLE}.")
    if len(given) > MOST_COLUMNS:
        raise OptionError(f"sweep.{key}", f"has {len(given):,} values; the limit is {MOST_COLUMNS} columns.")
    plain = [value.item() if isinstance(value, np.generic) else value for value in given]
    plain = [str(value) if isinstance(value, Path) else {} if value is None else value for value in plain]
    # As an experiment holds them: within its limits, and with names for plug-in objects.
    values = [read_tables({key: value}).values[key] for value in plain]
    for position, value in enumerate(values):
        if not _is_plain(value):
            raise OptionError(f"sweep.{key}", f"cannot take {reprlib.repr(value)}.")
        if value in values[:position]:
            raise OptionError(f"sweep.{key}", f"has {in_words(value)} twice.")
    return values


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def changes_of(column: Settings) -> Settings:
    """A table replaces the experiment's whole table, and an empty one removes its key."""
    return {key: None if value == {} else value for key, value in column.items()}


def check_open(column: Settings, variants: Mapping[str, Settings]) -> None:
    """A variant that set a swept key itself would stand under a heading that is not true of it."""

    def same(key: str) -> str:
        return "local.steps" if key == "local.epochs" else key

    for (label, settings), key in itertools.product(variants.items(), dotted_settings(column)):
        if any(overlap(same(key), same(own)) for own in settings):
            raise ExperimentError(f"{key} is swept, and {label} sets it too. Remove one of the two.")


def title_of(column: Settings) -> str:
    return ", ".join(f"{key} = {in_words(value)}" for key, value in column.items())


def folder_of(column: Settings) -> str:
    """It follows from the column alone, so that a sweep can gain values and keep its runs."""
    name = ",".join(f"{key}={in_words(column[key])}" for key in sorted(column))
    if _PLAIN_NAME.fullmatch(name) and name == name.lower() and not file_names.obstacle(name):
        return name
    digest = hashlib.sha256(repr(sorted(dotted_settings(column).items())).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_,.+=]+', '-', name)[:60].strip('-.')}-{digest}"
