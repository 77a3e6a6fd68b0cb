"""An experiment with every table checked and every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkeel.aggregation.rule import Rule
from fedkeel.attacks.attack import Attack
from fedkeel.config import registry
from fedkeel.config.choices import GIVEN
from fedkeel.config.engine import EngineSettings
from fedkeel.config.general import EarlyStopping, General, Scores
from fedkeel.config.minimax import Minimax
from fedkeel.config.plug_ins import Listed
from fedkeel.config.tables import assign
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.fine_tuning import FineTuning
from fedkeel.core.options import Options, as_table, defaults_of, dotted, keys_of
from fedkeel.core.own_code import Own, PlugIn
from fedkeel.core.plugin import Plugin
from fedkeel.core.usercode import UserCode
from fedkeel.data.partitions import Partition
from fedkeel.data.source import Source
from fedkeel.data.sources.affine import OperatorSource
from fedkeel.data.sources.own import GivenRows
from fedkeel.models.spec import GivenModel, ModelSpec
from fedkeel.models.starting_weights import StartingWeights
from fedkeel.server.client_settings import Clients
from fedkeel.server.graphs import Graph
from fedkeel.server.settings import LocalTraining, RoundSettings, Schedule, server_keys
from fedkeel.transforms.updates import Updates


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Most fields are the table of their name.

    Attributes:
        algorithm_name: As the experiment gives it, which for a user's own is a reference to a file.
        plugins: Those that it turns on, by the names of their tables.
        sampler: The user's own, if `clients.sampling` names one, and `listed` their metrics, test sets and callbacks.
        start: What `model.weights` names.
        resumed_from: The folder of a run that is being resumed.
    """

    general: General
    data: Source
    partition: Partition | None
    model: ModelSpec | None
    minimax: Minimax
    clients: Clients
    local: LocalTraining
    algorithm: Algorithm
    algorithm_name: str
    server: Schedule
    updates: Updates
    aggregator: Options
    graph: Graph
    attack: Attack | None
    plugins: Mapping[str, Plugin]
    fine_tuning: FineTuning | None
    early_stopping: EarlyStopping | None
    engine: EngineSettings
    code: UserCode
    start: StartingWeights | None = None
    resumed_from: Path | None = None
    sampler: PlugIn | None = None
    scores: Scores = field(default_factory=Scores)
    listed: Listed = field(default_factory=Listed)

    @property
    def _own(self) -> list[Own]:
        return [table for table in (self.partition, self.aggregator, self.attack) if isinstance(table, Own)]

    @property
    def deciding_plug_ins(self) -> list[PlugIn]:
        """The user's functions on which the model depends."""
        return [*(own.plug_in for own in self._own), *([self.sampler] if self.sampler else [])]

    def start_plug_ins(self) -> None:
        """Load the user's functions, and refuse a signature that does not fit. Callbacks and test sets come later."""
        for own in self._own:
            own.start()
        for plug_in in (*([self.sampler] if self.sampler else []), *self.listed.metrics.values()):
            plug_in.asks_for()

    @property
    def round_settings(self) -> RoundSettings:
        return RoundSettings(
            seed=self.general.seed,
            horizon=self.general.horizon or self.general.rounds,
            clients=self.clients,
            local=self.local,
            schedule=self.server,
            momentum=self.server.momentum_for(self.algorithm),
            updates=self.updates,
            rule=self.aggregator if isinstance(self.aggregator, Rule) else None,
            # Pooled clients send no update that could be corrupted.
            attack=None if self.algorithm.traits().pooled else self.attack,
            graph=self.graph,
            fine_tuning=self.fine_tuning,
            plugins=tuple(self.plugins.values()),
            sampler=self.sampler,
            own_scores=self.listed.score_names(),
        )

    def ignored(self) -> dict[str, str]:
        """The keys and tables that would have no effect on this experiment, and why."""
        reasons = dict.fromkeys(self.algorithm.traits().ignores, f"{self.algorithm_name} has no use for it")
        if "lr" not in keys_of(type(self.algorithm)):
            reasons |= dict.fromkeys(("server.warmup", "server.schedule"), f"{self.algorithm_name} has no server rate")
        if "aggregator" in reasons and "momentum" not in keys_of(type(self.algorithm)):
            keys = "server.momentum", "server.lookahead"
            reasons |= dict.fromkeys(keys, f"{self.algorithm_name} has no server step")
        if not self.algorithm.traits().peer_to_peer:
            reasons["graph"] = f"{self.algorithm_name} is not peer to peer"
        if "public rows" not in self.algorithm.traits().needs:
            reasons["server.public_rows"] = f"{self.algorithm_name} has no use for it"
        if isinstance(self.data, OperatorSource):
            of_rows = "partition", "model", "local.batch_size", "fine_tuning", "early_stopping", "scores"
            reasons |= dict.fromkeys(of_rows, "affine clients are operators, without rows or a model")
        reasons |= self.minimax.ignored(self.data)
        reasons |= self.engine.ignored
        brings_it = self.algorithm.local_defaults().get("optimizer") == self.local.optimizer
        whose = f", and {self.algorithm_name} trains with {self.local.optimizer}" if brings_it else ""
        reasons |= {key: reason + whose for key, reason in self.local.ignored().items()}
        if "local.batch_size" in reasons:
            reasons["local.accumulate"] = reasons["local.batch_size"]
        if self.model is not None and self.model.weights is None:
            reasons["model.preprocessing"] = "it applies only with model.weights"
        if self.updates.compress != "topk":
            reasons["updates.keep"] = 'it applies only to compress = "topk"'
        return reasons

    def _options(self) -> dict[str, Options]:
        """By name, each table that is present and is one object."""
        found: dict[str, Any] = vars(self) | {"game": self.minimax.game, **self.plugins}
        return {name: found[name] for name in registry.tables() if found.get(name) is not None}

    def defaults(self) -> dict[str, Any]:
        """The default of each dotted key that has one, in the tables that are present."""
        tables = [("", self.general), *self._options().items(), ("server", self.algorithm)]
        return {dotted(name, key): value for name, table in tables for key, value in defaults_of(table).items()}

    def table(self) -> dict[str, Any]:
        """The tables that, parsed, give this experiment again."""
        known = registry.tables()
        found: dict[str, Any] = {
            name: _named_table(options) if known[name].choices else as_table(options)
            for name, options in self._options().items()
        }
        own = as_table(self.algorithm)
        found["server"] = {key: own.pop(key) for key in server_keys(type(self.algorithm)) if key in own} | found[
            "server"
        ]
        is_bundled = self.algorithm_name == self.algorithm.name
        found["algorithm"] = {"name": self.algorithm_name} | (own if is_bundled else {"args": own})
        found |= self.minimax.tables() | self.listed.tables()
        tables = as_table(self.general) | {name: found[name] for name in known if found.get(name) is not None}
        for key in self.ignored():
            assign(tables, key, None)
        return {key: value for key, value in tables.items() if value != {}}


def _named_table(options: Options) -> dict[str, Any]:
    if isinstance(options, GivenRows | GivenModel):
        kept = "test_fraction", "validation_fraction", "loss", "outputs", "buffers", "personal"
        weights = {"weights": str(options.weights)} if isinstance(options, GivenModel) and options.weights else {}
        return (
            {"name": GIVEN}
            | weights
            | {key: value for key in kept if (value := getattr(options, key, None)) is not None}
        )
    table = as_table(options)
    return {"name": table.pop("reference", options.name)} | table
