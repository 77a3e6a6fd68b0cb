"""From plain tables to a checked experiment. Nothing here reads data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.algorithm_tables import parse_algorithm
from fedkeel.config.choices import named
from fedkeel.config.conflicts import check_conflicts
from fedkeel.config.engine import ENGINES, EngineSettings, FlowerSettings
from fedkeel.config.experiment import GIVEN, SERVER_KEYS, EarlyStopping, Experiment, General
from fedkeel.config.game_tables import parse_contest
from fedkeel.config.tables import Tables, placed
from fedkeel.core import usercode
from fedkeel.core.algorithm import Algorithm, Traits
from fedkeel.core.options import OptionError, Options, build, keys_of, nearest, refuse_unknown
from fedkeel.data.partitions import PARTITIONS
from fedkeel.data.source import DEFAULT_VALIDATION_FRACTION, RowSource, Source
from fedkeel.data.sources.own import GivenRows, OwnRows
from fedkeel.models.spec import GivenModel, ModelSpec, OwnModel
from fedkeel.privacy.settings import Privacy
from fedkeel.problems.games.own import GivenGame
from fedkeel.server.settings import Clients, LocalTraining, Schedule
from fedkeel.server.topology import GRAPHS
from fedkeel.tasks.losses import LOSSES
from fedkeel.transforms.updates import Uplink

TABLES = (
    *("data", "partition", "model", "clients", "local", "algorithm"),
    *("server", "updates", "aggregator", "early_stopping", "engine"),
    *("game", "constraints", "rates", "graph", "attack", "privacy"),
)
_PLAIN_TABLES: dict[str, type[Options]] = {
    "data": RowSource,
    "clients": Clients,
    "local": LocalTraining,
    "server": Schedule,
    "updates": Uplink,
    "privacy": Privacy,
    "early_stopping": EarlyStopping,
    "engine": EngineSettings,
}


@dataclass(frozen=True)
class Given:
    """The objects that `fit` has in place of names."""

    module: Any
    loss: Any
    clients: Any
    test: Any
    algorithm: Algorithm | None
    game: GivenGame | None = None


def parse(tables: Tables, given: Given | None = None, earlier: Mapping[str, Any] | None = None) -> Experiment:
    """`earlier` is the experiment of a run that is being resumed, which keeps defaults that follow `rounds`."""
    values, folder, code = tables.values, tables.folder, usercode.UserCode()
    _check_outline(values)
    values = {key: value for key, value in values.items() if key != "compare"}
    algorithm, algorithm_name = parse_algorithm(values, folder, code, given.algorithm if given else None)
    traits = algorithm.traits()
    engine = named(values.get("engine", {}), "engine", ENGINES, "local", folder)
    at_sites, stops_early = isinstance(engine, FlowerSettings), "early_stopping" in values
    data = _data(values, folder, given, stops_early or traits.examines is not None, at_sites)
    contest, model = parse_contest(values, folder, given.game if given else None), None
    if isinstance(data, RowSource) and "data.test_fraction" in contest.ignored(data):
        data = replace(data, test_fraction=0.0)
    if isinstance(data, RowSource) and contest.has_model:
        model = _model(values.get("model", {}), data, folder, given)
    schedule = {key: value for key, value in values.get("server", {}).items() if key in keys_of(Schedule)}
    privacy = build(Privacy, {"secret": at_sites, **values["privacy"]}, "privacy") if "privacy" in values else None
    # Noise at the server is scaled for a sum.
    usual = "mean" if privacy and privacy.at == "server" else traits.aggregator
    aggregator = named(values.get("aggregator", {}), "aggregator", catalogue.aggregators(), usual)
    weighting = _usual_weighting(traits, aggregator, privacy)
    experiment = Experiment(
        general=_general(values, earlier or {}),
        data=data,
        partition=named(values["partition"], "partition", PARTITIONS, "iid") if "partition" in values else None,
        model=model,
        contest=contest,
        clients=build(Clients, weighting | values.get("clients", {}), "clients"),
        local=build(LocalTraining, values.get("local", {}), "local"),
        algorithm=algorithm,
        algorithm_name=algorithm_name,
        schedule=build(Schedule, schedule, "server"),
        updates=build(Uplink, values.get("updates", {}), "updates"),
        aggregator=aggregator,
        graph=named(values.get("graph", {}), "graph", GRAPHS, "complete"),
        attack=named(values["attack"], "attack", catalogue.attacks()) if "attack" in values else None,
        privacy=privacy,
        early_stopping=build(EarlyStopping, values["early_stopping"], "early_stopping") if stops_early else None,
        engine=engine,
        code=code,
    )
    check_conflicts(experiment, values)
    return experiment


def _usual_weighting(traits: Traits, aggregator: Options, privacy: Privacy | None) -> dict[str, str]:
    if privacy is not None or aggregator.name not in ("mean", traits.aggregator):
        return {"weighting": "uniform"}
    # Control variates and duals fix the objective whoever is sampled, so their weights must not make up for sampling.
    return {"weighting": "size"} if traits.increments else {}


def known_keys() -> list[str]:
    """The dotted keys that do not depend on a choice of name, for suggestions."""
    keys = [f"{table}.{key}" for table, kind in _PLAIN_TABLES.items() for key in keys_of(kind)]
    return [*keys_of(General), *keys, *(f"server.{key}" for key in SERVER_KEYS)]


def _check_outline(values: Mapping[str, Any]) -> None:
    known, variants = [*keys_of(General), *TABLES, "compare"], values.get("compare", {})
    if not isinstance(variants, Mapping) or not all(isinstance(table, Mapping) for table in variants.values()):
        raise OptionError("compare", "should hold a table for each variant, as in [compare.fedadam].")
    for key, value in values.items():
        if key in TABLES and key != "constraints" and not isinstance(value, Mapping):
            example = f', as in [{key}] name = "{value}"' if isinstance(value, str) else ""
            raise OptionError(key, f"should be a table{example}.")
        if key not in known and (homes := [home for home in known_keys() if home.endswith(f".{key}")]):
            raise OptionError(key, f"belongs in a table. Did you mean {' or '.join(homes)}?")
    refuse_unknown(values, known, "")


def _general(values: Mapping[str, Any], earlier: Mapping[str, Any]) -> General:
    inherited = {key: earlier[key] for key in ("horizon", "evaluate_every") if key in earlier}
    general = build(General, inherited | {key: value for key, value in values.items() if key not in TABLES}, "")
    horizon = general.horizon or general.rounds
    every = 1 if "early_stopping" in values else min(10, max(1, horizon // 20))
    return replace(general, horizon=horizon, evaluate_every=general.evaluate_every or every)


def _data(values: Mapping[str, Any], folder: Path, given: Given | None, validates: bool, at_sites: bool) -> Source:
    table = values.get("data", {})
    data: Source
    if given is not None:
        refuse_unknown(table, keys_of(RowSource), "data")
        data = build(GivenRows, {"test_fraction": 0.0, **table, "clients": given.clients, "test": given.test}, "data")
    else:
        if at_sites and (kind := catalogue.sources().get(str(table.get("name")))) and "path" in keys_of(kind):
            # Each site puts its own in place of this.
            table = {"path": "(at each site)", **table}
        data = named(table, "data", catalogue.sources(), None, folder, OwnRows)
    if validates and isinstance(data, RowSource) and "validation_fraction" not in table:
        return replace(data, validation_fraction=DEFAULT_VALIDATION_FRACTION)
    return data


def _model(table: Mapping[str, Any], data: RowSource, folder: Path, given: Given | None) -> ModelSpec:
    if given is None:
        defaults = data.model_defaults()
        # A source's defaults for its own model say nothing about another model, except for the loss.
        if str(table.get("name", defaults["name"])) != defaults["name"]:
            defaults = {key: value for key, value in defaults.items() if key == "loss"}
        model = parse_model({**defaults, **table}, folder)
    else:
        refuse_unknown(table, ["outputs", "buffers", "personal"], "model")
        by_name = given.loss is None or isinstance(given.loss, str)
        objects = {"loss": given.loss} if by_name else {"loss": GIVEN, "function": given.loss}
        model = build(GivenModel, {**table, "module": given.module, **objects}, "model")
        if not by_name:
            return model
    if model.loss is not None and usercode.is_reference(model.loss):
        return replace(model, loss=placed(model.loss, "model.loss", folder))
    if model.loss is not None and model.loss not in LOSSES:
        choices = f"The choices are {', '.join(LOSSES)} and file.py:function."
        raise OptionError("model.loss", f"cannot be {model.loss!r}.{nearest(model.loss, LOSSES)} {choices}")
    return model


def parse_model(table: Mapping[str, Any], folder: Path) -> ModelSpec:
    return named(table, "model", catalogue.models(), None, folder, OwnModel)
