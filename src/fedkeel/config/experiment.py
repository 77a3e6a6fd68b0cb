"""An experiment with every table checked and every default filled in."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from fedkeel.aggregation.rule import Rule
from fedkeel.attacks.attack import Attack
from fedkeel.config.engine import EngineSettings, FlowerSettings
from fedkeel.config.minimax import Contest
from fedkeel.config.tables import assign
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import Count, NonNegative, Options, as_table, defaults_of, dotted, keys_of
from fedkeel.core.usercode import UserCode
from fedkeel.data.partitions import Partition
from fedkeel.data.source import Source
from fedkeel.data.sources.affine import OperatorSource
from fedkeel.data.sources.own import GivenRows
from fedkeel.models.spec import GivenModel, ModelSpec
from fedkeel.privacy.settings import Privacy
from fedkeel.server.settings import Clients, LocalTraining, RoundSettings, Schedule
from fedkeel.server.topology import Graph
from fedkeel.transforms.updates import Uplink

SERVER_KEYS = ("lr", "momentum", "beta1", "beta2", "tau")
"""An algorithm's fields of these names stand in `[server]`, and the rest in `[algorithm]`."""

GIVEN = "python"
"""The name of data, a model or a loss that was passed to `fit`, and so cannot be written down."""

APP = "flower_app"
"""The name of the data and the model of a Flower app that used `fedkeel.flower.Strategy`."""


@dataclass(frozen=True, kw_only=True)
class General(Options):
    """The keys above the first table.

    Args:
        rounds: How many rounds to run.
        horizon: The rounds that schedules and privacy budgets span. By default the first `rounds`; it stays when a
            run is extended.
        seed: Decides the split, initial weights, cohorts, batches, dropout and lost replies.
        dtype: The type of all floats.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one.
        evaluate_every: Rounds between scorings. By default `horizon / 20`, from 1 to 10, and 1 with early stopping.
            The last round is always scored.
        checkpoint_every: Rounds between checkpoints. By default they go by the clock, and take under 5% of the run.
    """

    rounds: Count
    horizon: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    dtype: Literal["float32", "float64"] = "float32"
    device: str = "auto"
    evaluate_every: Count | None = None
    checkpoint_every: Count | None = None


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Options):
    """Stop when the validation score no longer improves.

    The table turns it on, and sets `data.validation_fraction` to 0.1 unless that is given. The saved model is the
    best on the validation rows, whether or not the run stopped early. It needs one global model.

    Args:
        patience: Evaluations without improvement.
        min_delta: The least change that is an improvement.
        metric: The validation score to follow.
    """

    patience: Count = 10
    min_delta: NonNegative = 0.0
    metric: Literal["loss", "accuracy", "f1", "auroc", "dice"] = "loss"


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """`algorithm_name` is as the experiment gives it, which for a user's own is a reference to a file."""

    general: General
    data: Source
    partition: Partition | None
    model: ModelSpec | None
    contest: Contest
    clients: Clients
    local: LocalTraining
    algorithm: Algorithm
    algorithm_name: str
    schedule: Schedule
    updates: Uplink
    aggregator: Options
    graph: Graph
    attack: Attack | None
    privacy: Privacy | None
    early_stopping: EarlyStopping | None
    engine: EngineSettings
    code: UserCode

    @property
    def round_settings(self) -> RoundSettings:
        return RoundSettings(
            seed=self.general.seed,
            horizon=self.general.horizon or self.general.rounds,
            clients=self.clients,
            local=self.local,
            schedule=self.schedule,
            uplink=self.updates,
            local_buffers=self.model is not None and self.model.buffers == "local",
            rule=self.aggregator if isinstance(self.aggregator, Rule) else None,
            attack=self.attack,
            privacy=self.privacy,
            graph=self.graph,
        )

    def ignored(self) -> dict[str, str]:
        """The keys and tables that would have no effect on this experiment, and why."""
        reasons = dict.fromkeys(self.algorithm.traits().ignores, f"{self.algorithm_name} has no use for it")
        if "lr" not in keys_of(type(self.algorithm)):
            reasons |= dict.fromkeys(("server.warmup", "server.schedule"), f"{self.algorithm_name} has no server rate")
        if not self.algorithm.traits().peer_to_peer:
            reasons["graph"] = f"{self.algorithm_name} is not peer to peer"
        if isinstance(self.data, OperatorSource):
            keys = "partition", "model", "local.batch_size", "early_stopping"
            reasons |= dict.fromkeys(keys, "affine clients are operators, without rows or a model")
        reasons |= self.contest.ignored(self.data)
        if isinstance(self.engine, FlowerSettings):
            reasons |= dict.fromkeys(("data.path", "data.test_path"), "each site names its own files")
            reasons["engine.state_memory_mb"] = "each site keeps its state on its own disk"
        if self.local.optimizer == "adam":
            reasons["local.momentum"] = "Adam has its own"
        if self.updates.compress != "topk":
            reasons["updates.keep"] = 'it applies only to compress = "topk"'
        return reasons

    def defaults(self) -> dict[str, Any]:
        """The default of each dotted key that has one, in the tables that are always there."""
        tables: list[tuple[str, Options | None]]
        tables = [("", self.general), ("data", self.data), ("partition", self.partition), ("model", self.model)]
        tables += [("clients", self.clients), ("local", self.local), ("server", self.schedule)]
        tables += [("updates", self.updates), ("aggregator", self.aggregator), ("engine", self.engine)]
        tables += [("graph", self.graph), ("attack", self.attack), ("privacy", self.privacy)]
        tables += [("game", self.contest.game), ("algorithm", self.algorithm), ("server", self.algorithm)]
        return {
            dotted(name, key): value for name, table in tables if table for key, value in defaults_of(table).items()
        }

    def table(self) -> dict[str, Any]:
        """The tables that, parsed, give this experiment again."""
        own = as_table(self.algorithm)
        server = {key: own.pop(key) for key in SERVER_KEYS if key in own}
        is_bundled = self.algorithm_name == self.algorithm.name
        tables: dict[str, Any] = as_table(self.general) | {
            "data": _named_table(self.data),
            "partition": self.partition and _named_table(self.partition),
            "model": self.model and _named_table(self.model),
            **self.contest.tables(),
            "clients": as_table(self.clients),
            "local": as_table(self.local),
            "algorithm": {"name": self.algorithm_name} | (own if is_bundled else {"args": own}),
            "server": server | as_table(self.schedule),
            "updates": as_table(self.updates),
            "aggregator": _named_table(self.aggregator),
            "graph": _named_table(self.graph),
            "attack": self.attack and _named_table(self.attack),
            "privacy": self.privacy and as_table(self.privacy),
            "early_stopping": self.early_stopping and as_table(self.early_stopping),
            "engine": _named_table(self.engine),
        }
        tables = {key: value for key, value in tables.items() if value is not None}
        for key in self.ignored():
            assign(tables, key, None)
        return {key: value for key, value in tables.items() if value != {}}


def _named_table(options: Options) -> dict[str, Any]:
    if isinstance(options, GivenRows | GivenModel):
        kept = "test_fraction", "validation_fraction", "loss", "outputs", "buffers", "personal"
        return {"name": GIVEN} | {key: value for key in kept if (value := getattr(options, key, None)) is not None}
    table = as_table(options)
    return {"name": table.pop("reference", options.name)} | table
