"""The algorithm, whose keys stand in two tables: `[algorithm]` and `[server]`."""

import dataclasses
import inspect
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.choices import GIVEN, choose
from fedkeel.config.tables import Tables, placed, with_values
from fedkeel.core import usercode
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import IgnoredOption, OptionError, build, keys_of, refuse_unknown
from fedkeel.errors import ExperimentError, blame
from fedkeel.server.settings import SERVER_KEYS, Schedule, server_keys


def parse_algorithm(
    values: Mapping[str, Any], folder: Path, code: usercode.UserCode, given: Algorithm | None
) -> tuple[Algorithm, str]:
    """The algorithm, and its name as an experiment gives it."""
    table = dict(values.get("algorithm", {}))
    name = table.pop("name", "fedavg")
    prefix = "algorithm"
    fields = {}
    if given is not None:
        kind = type(given)
        fields = {key: getattr(given, key) for key in keys_of(type(given))}
        name = kind.name if catalogue.algorithms().get(kind.name) is kind else f"{GIVEN}:{kind.__name__}"
    elif isinstance(name, str) and usercode.is_reference(name):
        name = placed(name, "algorithm.name", folder)
        kind = _check_own(code.load(name), name)
        refuse_unknown(table, ["args"], "algorithm", name)
        table = table.get("args", {})
        prefix = "algorithm.args"
        if not isinstance(table, Mapping):
            raise OptionError(prefix, "should be a table.")
    else:
        kind = choose(name, "algorithm", catalogue.algorithms())

    at_server = server_keys(kind)
    common = _common_keys(kind)
    server = {key: value for key, value in values.get("server", {}).items() if key not in common}
    for key in server:
        if key not in at_server and key in keys_of(kind):
            raise OptionError(f"server.{key}", f"belongs in [{prefix}]. Did you mean {prefix}.{key}?")
        if key not in at_server and key in SERVER_KEYS:
            users = [other for other, known in catalogue.algorithms().items() if key in server_keys(known)]
            valid = f" Its keys in [server]: {', '.join([*at_server, *common])}." if at_server else ""
            raise IgnoredOption(f"server.{key}", f"would be ignored by {name}; it is for {', '.join(users)}.{valid}")
    refuse_unknown(server, [*at_server, *common], "server")
    for key in table:
        is_common = key in common and key not in keys_of(kind)
        if is_common or (key in at_server and (prefix == "algorithm" or key in server)):
            raise OptionError(f"{prefix}.{key}", f"belongs in [server]. Did you mean server.{key}?")
    refuse_unknown(
        [key for key in table if key not in at_server], [k for k in keys_of(kind) if k not in at_server], prefix, name
    )
    try:
        with blame(ExperimentError, f"Setting up {name} failed"):
            return build(kind, {**fields, **table, **server}, ""), name
    except OptionError as failure:
        raise failure.within("server" if failure.key in at_server else prefix) from None


def _common_keys(kind: type[Algorithm]) -> list[str]:
    """The keys of `[server]` that are not the algorithm's. One with a `momentum` of its own takes that key."""
    return [key for key in keys_of(Schedule) if key not in server_keys(kind)]


def parse_schedule(values: Mapping[str, Any], algorithm: Algorithm, folder: Path) -> Schedule:
    common = _common_keys(type(algorithm))
    written = {key: value for key, value in values.get("server", {}).items() if key in common}
    # An algorithm's look-ahead goes along its momentum, so turning that off turns off both.
    momentum = written.get("momentum")
    defaults = {} if isinstance(momentum, Real) and momentum == 0 else algorithm.server_defaults()
    return build(Schedule, defaults | written, "server", folder)


def without_own_algorithm(tables: Tables) -> Tables:
    """Parsing executes the file of a user's algorithm. A command that trains nothing puts the default in its place."""
    table = tables.values.get("algorithm")
    if not (isinstance(table, Mapping) and usercode.is_reference(str(table.get("name")))):
        return tables
    return with_values(tables, dict.fromkeys(("algorithm", "server", "graph", "clients.groups")))


def _check_own(kind: Any, name: str) -> type[Algorithm]:
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise ExperimentError(f"{name} should be a subclass of fedkeel.Algorithm.")
    if inspect.isabstract(kind):
        raise ExperimentError(f"{name} needs a method called {min(kind.__abstractmethods__)}.")
    if inspect.get_annotations(kind) and dataclasses.is_dataclass(kind) and "__dataclass_fields__" not in vars(kind):
        raise ExperimentError(f"{name} needs @dataclass(frozen=True) above it for its fields to be settings.")
    return kind
