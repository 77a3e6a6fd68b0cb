"""Every table of an experiment, listed once. Parsing, writing, defaults and the reference all go by this list."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fedkeel.aggregation.own import OwnRule
from fedkeel.attacks.own import OwnAttack
from fedkeel.config import catalogue
from fedkeel.config.choices import named
from fedkeel.config.engine import EngineSettings
from fedkeel.config.general import EarlyStopping, General, Scores
from fedkeel.config.minimax import GAMES
from fedkeel.config.plug_ins import ROLES
from fedkeel.core.fine_tuning import FineTuning
from fedkeel.core.options import Options, build, keys_of
from fedkeel.core.own_code import Own
from fedkeel.data.own_partition import OwnPartition
from fedkeel.data.partitions import PARTITIONS
from fedkeel.data.source import RowSource
from fedkeel.problems.constraints import CONSTRAINTS
from fedkeel.server.client_settings import Clients
from fedkeel.server.graphs import GRAPHS
from fedkeel.server.settings import SERVER_KEYS, LocalTraining, Schedule
from fedkeel.transforms.updates import Updates


@dataclass(frozen=True)
class TableSpec:
    """One table.

    Attributes:
        keys: The class of the keys that do not depend on a `name`.
        choices: What its `name` can be, if it has one, and `title` what a list of those is called.
        default: The name to take if none is given.
        optional: Writing it turns something on, even if it is empty.
        own: The class of a choice that is the user's own code.
    """

    keys: type[Options] | None = None
    choices: Mapping[str, type[Options]] = field(default_factory=dict)
    title: str = ""
    default: str | None = None
    optional: bool = False
    own: type[Own] | None = None

    def parse(self, name: str, values: Mapping[str, Any], folder: Path) -> Any:
        if self.choices:
            return named(values, name, self.choices, self.default, folder)
        assert self.keys is not None
        return build(self.keys, values, name)


@cache
def tables() -> dict[str, TableSpec]:
    """In the order in which an experiment is written."""
    return {
        "data": TableSpec(RowSource, catalogue.sources(), "Data sets"),
        "partition": TableSpec(None, PARTITIONS, "Partitions", default="iid", optional=True, own=OwnPartition),
        "model": TableSpec(None, catalogue.models(), "Models"),
        "game": TableSpec(None, GAMES, "Games", optional=True),
        "constraints": TableSpec(None, CONSTRAINTS, "Constraints"),
        "rates": TableSpec(),
        "clients": TableSpec(Clients),
        "local": TableSpec(LocalTraining),
        "algorithm": TableSpec(None, catalogue.algorithms(), "Algorithms"),
        "server": TableSpec(Schedule),
        "updates": TableSpec(Updates),
        "aggregator": TableSpec(None, catalogue.aggregators(), "Aggregators", own=OwnRule),
        "graph": TableSpec(None, GRAPHS, "Graphs", default="complete"),
        "attack": TableSpec(None, catalogue.attacks(), "Attacks", optional=True, own=OwnAttack),
        **{name: TableSpec(plugin, optional=True) for name, plugin in catalogue.plugins().items()},
        "fine_tuning": TableSpec(FineTuning, optional=True),
        "early_stopping": TableSpec(EarlyStopping, optional=True),
        "scores": TableSpec(Scores),
        **{name: TableSpec() for name in ROLES},
        "engine": TableSpec(EngineSettings, catalogue.engines(), "Engines", default="local"),
    }


def is_optional(key: str) -> bool:
    """Whether a dotted key belongs to an optional table."""
    table = tables().get(key.partition(".")[0])
    return table is not None and table.optional


def known_keys() -> list[str]:
    """The dotted keys that do not depend on a choice of name, for suggestions."""
    keys = [f"{name}.{key}" for name, table in tables().items() if table.keys for key in keys_of(table.keys)]
    of_algorithms = [*(f"server.{key}" for key in SERVER_KEYS), "algorithm.preset"]
    rarer = [key for key in keys if is_optional(key)]
    usual = [key for key in keys if key not in rarer]
    return list(dict.fromkeys([*keys_of(General), *usual, *of_algorithms, *rarer]))
