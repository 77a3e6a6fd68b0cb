"""From plain tables to a checked experiment. Nothing here reads data."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedkeel.aggregation.privacy import Privacy
from fedkeel.aggregation.uplink import Uplink
from fedkeel.core import usercode
from fedkeel.core.algorithm import Algorithm, Traits
from fedkeel.core.options import OptionError, Options, OptionsT, build, keys_of, nearest, refuse_unknown
from fedkeel.data.partitions import PARTITIONS
from fedkeel.data.source import DEFAULT_VALIDATION_FRACTION, RowSource, Source
from fedkeel.data.sources.own import GivenRows, OwnRows
from fedkeel.errors import ExperimentError, blame
from fedkeel.kernels.losses import LOSSES
from fedkeel.models.spec import GivenModel, ModelSpec, OwnModel
from fedkeel.problems.games.own import GivenGame
from fedkeel.rounds.graph import GRAPHS
from fedkeel.rounds.rules import check_combination
from fedkeel.rounds.settings import Clients, LocalTraining, Schedule
from fedkeel.runs import catalogue
from fedkeel.runs.engine_settings import ENGINES, EngineSettings, FlowerSettings
from fedkeel.runs.experiment import GIVEN, SERVER_KEYS, EarlyStopping, Experiment, General
from fedkeel.runs.game_tables import parse_contest
from fedkeel.runs.tables import Tables, flatten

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
    algorithm, algorithm_name = _algorithm(values, folder, code, given.algorithm if given else None)
    traits = algorithm.traits()
    engine = _named(values.get("engine", {}), "engine", ENGINES, "local", folder)
    at_sites = isinstance(engine, FlowerSettings)
    data = _data(values, folder, given, "early_stopping" in values or traits.examines is not None, at_sites)
    contest, model = parse_contest(values, folder, _named, given.game if given else None), None
    if isinstance(data, RowSource) and "data.test_fraction" in contest.ignored(data):
        data = replace(data, test_fraction=0.0)
    if isinstance(data, RowSource) and contest.has_model:
        model = _model(values.get("model", {}), data, folder, given)
    schedule = {key: value for key, value in values.get("server", {}).items() if key in keys_of(Schedule)}
    privacy = build(Privacy, {"secret": at_sites, **values["privacy"]}, "privacy") if "privacy" in values else None
    # Noise at the server is scaled for a sum.
    usual = "mean" if privacy and privacy.at == "server" else traits.aggregator
    aggregator = _named(values.get("aggregator", {}), "aggregator", catalogue.aggregators(), usual)
    weighting = _usual_weighting(traits, aggregator, privacy)
    experiment = Experiment(
        general=_general(values, earlier or {}),
        data=data,
        partition=_named(values["partition"], "partition", PARTITIONS, "iid") if "partition" in values else None,
        model=model,
        contest=contest,
        clients=build(Clients, weighting | values.get("clients", {}), "clients"),
        local=build(LocalTraining, values.get("local", {}), "local"),
        algorithm=algorithm,
        algorithm_name=algorithm_name,
        schedule=build(Schedule, schedule, "server"),
        updates=build(Uplink, values.get("updates", {}), "updates"),
        aggregator=aggregator,
        graph=_named(values.get("graph", {}), "graph", GRAPHS, "complete"),
        attack=_named(values["attack"], "attack", catalogue.attacks()) if "attack" in values else None,
        privacy=privacy,
        early_stopping=build(EarlyStopping, values["early_stopping"], "early_stopping")
        if "early_stopping" in values
        else None,
        engine=engine,
        code=code,
    )
    written = flatten(values)
    for ignored, reason in experiment.ignored().items():
        if found := [
            key
            for key in (*written, *(t for t in values if t == "early_stopping"))
            if f"{key}.".startswith(f"{ignored}.")
        ]:
            raise OptionError(found[0], f"would be ignored: {reason}. Remove it.")
    check_combination(algorithm_name, traits, experiment.round_settings)
    _check_model_use(experiment)
    return experiment


def _usual_weighting(traits: Traits, aggregator: Options, privacy: Privacy | None) -> dict[str, str]:
    if privacy is not None or aggregator.name not in ("mean", traits.aggregator):
        return {"weighting": "uniform"}
    # Control variates and duals fix the objective whoever is sampled, so their weights must not make up for sampling.
    return {"weighting": "size"} if traits.increments else {}


def _check_model_use(experiment: Experiment) -> None:
    contest, attack = experiment.contest, experiment.attack
    if experiment.model and experiment.model.personal and (contest.game or contest.constraints or contest.rates):
        raise OptionError("model.personal", "cannot be used with a game, constraints or rates, which span one model.")
    if attack and attack.flips_labels and not (isinstance(experiment.data, RowSource) and contest.supervises):
        raise OptionError(f'attack.name = "{attack.name}"', "shifts class labels, and this problem uses none.")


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
        homes = [home for home in known_keys() if home.endswith(f".{key}")]
        if homes and key not in known:
            raise OptionError(key, f"belongs in a table. Did you mean {' or '.join(homes)}?")
    refuse_unknown(values, known, "")


def _general(values: Mapping[str, Any], earlier: Mapping[str, Any]) -> General:
    inherited = {key: earlier[key] for key in ("horizon", "evaluate_every") if key in earlier}
    general = build(General, inherited | {key: value for key, value in values.items() if key not in TABLES}, "")
    horizon = general.horizon or general.rounds
    every = 1 if "early_stopping" in values else min(10, max(1, horizon // 20))
    return replace(general, horizon=horizon, evaluate_every=general.evaluate_every or every)


def _choose(name: Any, table: str, choices: Mapping[str, type[OptionsT]]) -> type[OptionsT]:
    if name == GIVEN or str(name).startswith(f"{GIVEN}:"):
        raise OptionError(f"{table}.name", "shows that fedkeel.fit made this run. Repeat or resume it with fit.")
    if not isinstance(name, str) or name not in choices:
        complaint = "is required." if name is None else f"cannot be {name!r}.{nearest(name, choices)}"
        raise OptionError(f"{table}.name", f"{complaint} The choices are: {', '.join(choices)}.")
    return choices[name]


def _named(
    values: Mapping[str, Any],
    table: str,
    choices: Mapping[str, type[OptionsT]],
    default: str | None = None,
    folder: Path | None = None,
    own: type[OptionsT] | None = None,
) -> OptionsT:
    """The choice that `name` picks. With `own`, that may be a reference to the user's code."""
    rest = {key: value for key, value in values.items() if key != "name"}
    name = values.get("name", default)
    if own is not None and folder is not None and isinstance(name, str) and usercode.is_reference(name):
        refuse_unknown(rest, [key for key in keys_of(own) if key != "reference"], table, name)
        return build(own, rest | {"reference": usercode.resolve(name, folder)}, table, folder)
    return build(_choose(name, table, choices), rest, table, folder)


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
        data = _named(table, "data", catalogue.sources(), None, folder, OwnRows)
    if validates and isinstance(data, RowSource) and "validation_fraction" not in table:
        return replace(data, validation_fraction=DEFAULT_VALIDATION_FRACTION)
    return data


def _model(table: Mapping[str, Any], data: RowSource, folder: Path, given: Given | None) -> ModelSpec:
    if given is None:
        defaults = data.model_defaults()
        # A source's defaults for its own model say nothing about another model, except for the loss.
        if table.get("name", defaults["name"]) != defaults["name"]:
            defaults = {key: value for key, value in defaults.items() if key == "loss"}
        model = parse_model({**defaults, **table}, folder)
    else:
        refuse_unknown(table, ["buffers", "personal"], "model")
        named = given.loss is None or isinstance(given.loss, str)
        objects = {"loss": given.loss} if named else {"loss": GIVEN, "function": given.loss}
        model = build(GivenModel, {**table, "module": given.module, **objects}, "model")
        if not named:
            return model
    if model.loss is not None and usercode.is_reference(model.loss):
        return replace(model, loss=usercode.resolve(model.loss, folder))
    if model.loss is not None and model.loss not in LOSSES:
        choices = f"The choices are {', '.join(LOSSES)} and file.py:function."
        raise OptionError("model.loss", f"cannot be {model.loss!r}.{nearest(model.loss, LOSSES)} {choices}")
    return model


def parse_model(table: Mapping[str, Any], folder: Path) -> ModelSpec:
    return _named(table, "model", catalogue.models(), None, folder, OwnModel)


def _algorithm(
    values: Mapping[str, Any], folder: Path, code: usercode.UserCode, given: Algorithm | None
) -> tuple[Algorithm, str]:
    table = dict(values.get("algorithm", {}))
    name, prefix, fields = table.pop("name", "fedavg"), "algorithm", {}
    if given is not None:
        kind, fields = type(given), {key: getattr(given, key) for key in keys_of(type(given))}
        name = kind.name if catalogue.algorithms().get(kind.name) is kind else f"{GIVEN}:{kind.__name__}"
    elif isinstance(name, str) and usercode.is_reference(name):
        name = usercode.resolve(name, folder)
        kind = _check_own(code.load(name), name)
        refuse_unknown(table, ["args"], "algorithm", name)
        table, prefix = table.get("args", {}), "algorithm.args"
        if not isinstance(table, Mapping):
            raise OptionError(prefix, "should be a table.")
    else:
        kind = _choose(name, "algorithm", catalogue.algorithms())

    server = {key: value for key, value in values.get("server", {}).items() if key not in keys_of(Schedule)}
    at_server = [key for key in keys_of(kind) if key in SERVER_KEYS]
    for key in server:
        if key not in at_server and key in SERVER_KEYS:
            users = [other for other, known in catalogue.algorithms().items() if key in keys_of(known)]
            valid = f" Its keys in [server]: {', '.join([*at_server, *keys_of(Schedule)])}." if at_server else ""
            raise OptionError(f"server.{key}", f"would be ignored by {name}; it is for {', '.join(users)}.{valid}")
    refuse_unknown(server, [*at_server, *keys_of(Schedule)], "server")
    for key in table:
        if key in at_server and (prefix == "algorithm" or key in server):
            raise OptionError(f"{prefix}.{key}", f"belongs in [server]. Did you mean server.{key}?")
    refuse_unknown(
        [key for key in table if key not in at_server], [k for k in keys_of(kind) if k not in at_server], prefix, name
    )
    try:
        with blame(ExperimentError, f"Setting up {name} failed"):
            return build(kind, {**fields, **table, **server}, ""), name
    except OptionError as failure:
        raise OptionError(
            f"{'server' if failure.key in at_server else prefix}.{failure.key}", failure.complaint
        ) from None


def _check_own(kind: Any, name: str) -> type[Algorithm]:
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise ExperimentError(f"{name} should be a subclass of fedkeel.Algorithm.")
    if inspect.isabstract(kind):
        raise ExperimentError(f"{name} needs a method called {min(kind.__abstractmethods__)}.")
    if inspect.get_annotations(kind) and dataclasses.is_dataclass(kind) and "__dataclass_fields__" not in vars(kind):
        raise ExperimentError(f"{name} needs @dataclass(frozen=True) above it for its fields to be settings.")
    return kind
