"""Every table and key of an experiment."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from generators.markdown import joined, meanings, prose, table
from pydantic import TypeAdapter

from fedkeel.aggregation.own import OwnRule
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.attacks.attack import Attack
from fedkeel.attacks.own import OwnAttack
from fedkeel.config import registry
from fedkeel.config.engine import EngineSettings
from fedkeel.config.general import EarlyStopping, General, Scores
from fedkeel.config.tables import examples
from fedkeel.core.fine_tuning import FineTuning
from fedkeel.data.own_partition import OwnPartition
from fedkeel.data.partitions import Partition
from fedkeel.data.source import RowSource
from fedkeel.data.sources.own import OwnRows
from fedkeel.models.spec import ModelSpec, OwnModel
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.problems.constraints import Constraint
from fedkeel.problems.games.own import OwnGame
from fedkeel.server.client_settings import Clients, Group
from fedkeel.server.settings import LocalTraining, Schedule, server_keys
from fedkeel.transforms.updates import Updates

INTRODUCTION = """
# Experiment keys

[Write an experiment](experiments.md) explains the file. In a table with a `name`, the further keys depend on that
name. An empty default means that the key is not set, or that its meaning says how the value is found. A count is at
most a billion, unless a lower limit is given.
"""

# For each table: the class of the keys that do not depend on a name, that of `file.py:thing`, and a remark.
TABLES: dict[str, tuple[type | None, type | None, str]] = {
    "data": (RowSource, OwnRows, "Required. The [data reference](data-reference.md) has the formats and limits."),
    "partition": (Partition, OwnPartition, "It deals the rows out afresh. Data without clients gets `iid`."),
    "model": (ModelSpec, OwnModel, "The [data](data-reference.md) has a default. See also [your own](own-model.md)."),
    "clients": (Clients, None, "See [cohorts and weights](experiments.md#cohorts-and-weights)."),
    "clients.groups": (Group, None, ""),
    "local": (LocalTraining, None, ""),
    "algorithm": (
        None,
        None,
        "By default `fedavg`. See [which to use](choosing.md). [Your own](own-algorithm.md) is `file.py:Class`, "
        "with its fields in `args`.",
    ),
    "server": (Schedule, None, "Its other keys are listed with each [algorithm](#algorithm)."),
    "updates": (Updates, None, ""),
    "aggregator": (RobustRule, OwnRule, "By default `mean`. See [robust aggregators](defences.md)."),
    "attack": (Attack, OwnAttack, "Every algorithm takes it. See [attacks](defences.md#attacks)."),
    "privacy": (Privacy, None, "See [what is protected](privacy.md)."),
    "graph": (None, None, "Who is linked in a [peer-to-peer run](peers.md). By default `complete`."),
    "game": (None, OwnGame, "See [games](games.md)."),
    "constraints": (Constraint, None, "A table for each [constraint](games.md#constraints)."),
    "rates": (None, None, "Parameter patterns, each with a [factor on the learning rate](games.md#learning-rates)."),
    "fine_tuning": (FineTuning, None, "See [personalised models](personal.md)."),
    "early_stopping": (EarlyStopping, None, ""),
    "scores": (Scores, None, "See [the final scores](scores.md#final-scores)."),
    "metrics": (None, None, "Names of your choice, each with [a metric](plug-ins.md#metrics) as `file.py:thing`."),
    "extra_tests": (None, None, "Names of your choice, each with [a function that gives rows](plug-ins.md#test-sets)."),
    "callbacks": (
        None,
        None,
        "Names of your choice, each with [a callback](plug-ins.md#callbacks). A list will do too.",
    ),
    "engine": (
        EngineSettings,
        None,
        "By default `local`. See [Ray](ray.md), [real sites](deployment.md) and [devices](on-device.md).",
    ),
    "compare": (None, None, "`[compare.NAME]` holds [one variant's settings](comparing.md#overrides-and-labels)."),
    "sweep": (None, None, "Keys with a list of values each, for the [columns of a comparison](comparing.md#sweeps)."),
}
OWN = "file.py:thing"

_NOUNS = {"integer": "whole number", "string": "text", "boolean": "Boolean", "object": "table"}
_USUAL_LIMIT = 10**9
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Key(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str
    words: tuple[str, ...]

    def row(self) -> tuple[str, ...]:
        return f"`{self.name}`", self.takes, self.default, self.meaning


def _bounds(schema: Mapping[str, Any]) -> str:
    found = [(sign, schema[key]) for key, sign in _BOUNDS.items() if key in schema and schema[key] != _USUAL_LIMIT]
    return ", ".join(f"{sign} {value:,.10g}" for sign, value in found)


def _takes(schema: Mapping[str, Any], bounded: bool = True) -> str:
    if "anyOf" in schema:
        return " or ".join(_takes(one, bounded) for one in schema["anyOf"] if one.get("type") != "null")
    if words := _own_words(schema):
        return ", ".join(f"`{word}`" for word in words)
    if schema.get("type") == "array":
        items = _takes(schema.get("items", {}), bounded=False)
        return f"list of ({items})" if " or " in items else f"list of {items}"
    kind = "object" if "$ref" in schema else schema.get("format") or schema.get("type", "any")
    return f"{_NOUNS.get(kind, kind)} {_bounds(schema) if bounded else ''}".strip()


def _own_words(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _words(schema: Mapping[str, Any]) -> list[str]:
    inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
    return [*map(str, _own_words(schema)), *(word for one in inner for word in _words(one))]


def _default(field: dataclasses.Field[Any]) -> str:
    value = field.default_factory() if callable(field.default_factory) else field.default
    if value is dataclasses.MISSING:
        return "required"
    return "" if value is None else f"`{json.dumps(value, default=str)}`"


@cache
def keys_of(kind: type, table_name: str = "") -> tuple[Key, ...]:
    hints, meant, found = get_type_hints(kind, include_extras=True), meanings(kind), []
    for field in dataclasses.fields(kind):
        if field.name != "reference":
            schema = TypeAdapter(hints[field.name]).json_schema()
            at_server = table_name == "algorithm" and field.name in server_keys(kind)
            name = f"server.{field.name}" if at_server else field.name
            found.append(Key(name, _takes(schema), _default(field), meant.get(field.name, ""), tuple(_words(schema))))
    return tuple(found)


def _named(table_name: str) -> dict[str, type]:
    own = TABLES[table_name][1]
    choices = registry.tables().get(table_name, registry.TableSpec()).choices
    return {**choices, **({OWN: own} if own else {})}


def every_key() -> Iterator[tuple[str, Key]]:
    """Each with its table, and the name that it goes with."""
    yield from (("top", key) for key in keys_of(General))
    for name, (shared, _, _) in TABLES.items():
        owners = {f"{name} {choice}": kind for choice, kind in _named(name).items()} or {name: shared}
        yield from ((owner, key) for owner, kind in owners.items() if kind for key in keys_of(kind, name))


def _rows(keys: tuple[Key, ...], without: tuple[Key, ...] = ()) -> str:
    return table(("Key", "Takes", "Default", "Meaning"), (key.row() for key in keys if key not in without))


def _heading(name: str) -> str:
    return f"`[[{name}]]`" if name in ("constraints", "clients.groups") else f"`[{name}]`"


def _section(name: str) -> Iterator[str]:
    (shared, _, remark), named = TABLES[name], _named(name)
    common = keys_of(shared, name) if shared else ()
    yield f"## {_heading(name)}"
    yield " ".join([*(prose(shared) if shared and not named else []), remark])
    if shared and named:
        others = ", ".join(f"`{choice}`" for choice, kind in named.items() if not issubclass(kind, shared))
        yield f"These keys go with every `name`{f' but {others}' if others else ''}:"
    yield _rows(common)
    for choice, kind in named.items():
        yield from (f"### {name}: `{choice}`", *prose(kind)[: 1 if name == "algorithm" else None])
        yield _rows(keys_of(kind, name), common)


def page() -> str:
    contents = ", ".join(f"[{_heading(name)}](#{name.replace('.', '')})" for name in TABLES)
    parts = [INTRODUCTION, f"{contents}, [examples](#bundled-examples).", "## Top-level keys", _rows(keys_of(General))]
    parts += [part for name in TABLES for part in _section(name)]
    bundled = [(f"`{name}`", text) for name, text in examples().items()]
    return joined([*parts, "## Bundled examples", table(("`fedkeel run NAME`", "Is"), bundled)])


def promises() -> Iterator[str]:
    yield from (f"example {name}" for name in examples())
    yield from (f"experiment {name}" for name in TABLES)
    yield from (f"experiment {name} {choice}" for name in TABLES for choice in _named(name))
    for owner, key in every_key():
        yield f"experiment {owner} {key.name}"
        yield from (f"experiment {owner} {key.name} = {word}" for word in key.words)
