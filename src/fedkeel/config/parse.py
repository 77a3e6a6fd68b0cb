"""From plain tables to a checked experiment. Nothing here reads data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedkeel.config import catalogue, registry
from fedkeel.config.algorithm_tables import parse_algorithm, parse_schedule
from fedkeel.config.choices import GIVEN, named
from fedkeel.config.conflicts import conflicts, refuse
from fedkeel.config.experiment import Experiment
from fedkeel.config.general import General
from fedkeel.config.minimax import parse_minimax
from fedkeel.config.plug_ins import PlugInParser, is_own
from fedkeel.config.tables import Tables, flatten, placed
from fedkeel.core import usercode
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import OptionError, build, keys_of, nearest, refuse_unknown
from fedkeel.core.plugin import Plugin
from fedkeel.data.source import DEFAULT_VALIDATION_FRACTION, RowSource, Source
from fedkeel.data.sources.own import GivenRows, OwnRows
from fedkeel.models.spec import GivenModel, ModelSpec, OwnModel
from fedkeel.models.starting_weights import StartingWeights
from fedkeel.problems.games.own import GivenGame
from fedkeel.sampling.own import SAMPLER
from fedkeel.tasks.losses import LOSSES

_PLAIN_TABLES = "partition", "clients", "local", "updates", "graph", "attack", "fine_tuning", "early_stopping", "scores"
"""Those that no other table depends on."""

_ADAMW_DECAY = 0.01
"""PyTorch's default."""


@dataclass(frozen=True)
class Given:
    """The objects that `fit` has in place of names."""

    module: Any
    loss: Any
    clients: Any
    test: Any
    algorithm: Algorithm | None
    game: GivenGame | None = None
    collate: Any = None


def parse(
    tables: Tables,
    given: Given | None = None,
    earlier: Mapping[str, Any] | None = None,
    data: Source | None = None,
    code: usercode.UserCode | None = None,
) -> Experiment:
    """Check the tables, and fill in their defaults.

    Args:
        earlier: The experiment of a run that is being resumed, which keeps the defaults that follow `rounds`.
        data: Stands for `[data]`, if the clients are not fedkeel's own.
        code: What is to run the user's files, if it may not run just any.
    """
    folder = tables.folder
    code = code or usercode.UserCode()
    _check_outline(tables.values)
    values = {key: value for key, value in tables.values.items() if key not in ("compare", "sweep")}
    defaults: dict[str, Any] = {}
    general = _general(values, earlier or {})
    plug_ins = PlugInParser(folder, code, general.seed)
    sampler = None
    if is_own(sampling := values.get("clients", {}).get("sampling")):
        sampler = plug_ins.plug_in("clients.sampling", SAMPLER, sampling, values["clients"].get("sampling_args", {}))
        values["clients"] = values["clients"] | {"sampling": str(sampler.reference)}

    def parsed(name: str) -> Any:
        table = registry.tables()[name]
        if table.optional and name not in values:
            return None
        if table.own is not None and is_own(values.get(name, {}).get("name")):
            return plug_ins.own(table.own, name, values[name])
        own = {key.partition(".")[2]: value for key, value in defaults.items() if key.startswith(f"{name}.")}
        return table.parse(name, own | values.get(name, {}), folder)

    algorithm, algorithm_name = parse_algorithm(values, folder, code, given.algorithm if given else None)
    traits = algorithm.traits()
    engine = parsed("engine")
    validates = "early_stopping" in values or traits.examines is not None
    validates |= "sensitivity" in values.get("scores", {})
    validates |= "public rows" in traits.needs and "public_rows" not in values.get("server", {})
    data = data or _data(values, folder, given, validates, engine.remote)
    minimax = parse_minimax(values, folder, given.game if given else None)
    model = None
    if isinstance(data, RowSource) and "data.test_fraction" in minimax.ignored(data):
        data = replace(data, test_fraction=0.0)
    if isinstance(data, RowSource) and minimax.has_model:
        model = _model(values.get("model", {}), data, folder, given)

    defaults["aggregator.name"] = traits.aggregator
    defaults |= {f"local.{key}": value for key, value in algorithm.local_defaults().items()}
    optimizer = values.get("local", {}).get("optimizer", defaults.get("local.optimizer"))
    if isinstance(optimizer, str) and optimizer == "adamw":
        defaults.setdefault("local.weight_decay", _ADAMW_DECAY)
    plugins: dict[str, Plugin] = {}
    for name, kind in catalogue.all_plugins().items():
        if kind.turned_on_by:
            plugins |= {name: kind()} if flatten(values).get(kind.turned_on_by) is True else {}
        elif name in values:
            plugins[name] = build(kind, {**(kind.defaults_at_sites if engine.remote else {}), **values[name]}, name)
            defaults |= plugins[name].defaults()
            data = plugins[name].source(data)
    aggregator = parsed("aggregator")
    if aggregator.name not in ("mean", traits.aggregator):
        defaults.setdefault("clients.weighting", "uniform")
    elif traits.increments:
        # Control variates and duals fix the objective whoever is sampled, so weights must not make up for sampling.
        defaults.setdefault("clients.weighting", "size")
    experiment = Experiment(
        general=general,
        data=data,
        model=model,
        minimax=minimax,
        algorithm=algorithm,
        algorithm_name=algorithm_name,
        server=parse_schedule(values, algorithm, folder),
        aggregator=aggregator,
        plugins=plugins,
        engine=engine,
        code=code,
        sampler=sampler,
        listed=plug_ins.listed(values),
        start=StartingWeights(model.weights) if model and model.weights else None,
        **{name: parsed(name) for name in _PLAIN_TABLES},
    )
    refuse(conflicts(experiment, values))
    return experiment


def _check_outline(values: Mapping[str, Any]) -> None:
    tables = registry.tables()
    known = [*keys_of(General), *tables, "compare", "sweep"]
    variants = values.get("compare", {})
    if not isinstance(variants, Mapping) or not all(isinstance(table, Mapping) for table in variants.values()):
        raise OptionError("compare", "should hold a table for each variant, as in [compare.fedadam].")
    for key, value in values.items():
        if key in tables and key != "constraints" and not isinstance(value, Mapping):
            example = f', as in [{key}] name = "{value}"' if isinstance(value, str) else ""
            raise OptionError(key, f"should be a table{example}.")
        if key not in known and (homes := [home for home in registry.known_keys() if home.endswith(f".{key}")]):
            raise OptionError(key, f"belongs in a table. Did you mean {' or '.join(homes)}?")
    refuse_unknown(values, known, "")


def _general(values: Mapping[str, Any], earlier: Mapping[str, Any]) -> General:
    inherited = {key: earlier[key] for key in ("horizon", "evaluate_every") if key in earlier}
    general = build(
        General, inherited | {key: value for key, value in values.items() if key not in registry.tables()}, ""
    )
    horizon = general.horizon or general.rounds
    every = 1 if "early_stopping" in values else min(10, max(1, horizon // 20))
    return replace(general, horizon=horizon, evaluate_every=general.evaluate_every or every)


def _data(values: Mapping[str, Any], folder: Path, given: Given | None, validates: bool, at_sites: bool) -> Source:
    table = values.get("data", {})
    data: Source
    if given is not None:
        refuse_unknown(table, keys_of(RowSource), "data")
        objects = {"clients": given.clients, "test": given.test, "collate": given.collate}
        data = build(GivenRows, {"test_fraction": 0.0, **table, **objects}, "data")
    else:
        kind = catalogue.sources().get(str(table.get("name")))
        if at_sites and kind and "path" in keys_of(kind) and "dataset" not in table:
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
        refuse_unknown(table, ["outputs", "buffers", "personal", "weights"], "model")
        by_name = given.loss is None or isinstance(given.loss, str)
        objects = {"loss": given.loss} if by_name else {"loss": GIVEN, "function": given.loss}
        model = build(GivenModel, {**table, "module": given.module, **objects}, "model", folder)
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
