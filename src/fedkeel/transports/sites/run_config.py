"""Which experiments can run across sites, how one is sent, and what a site insists on in it."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.plug_ins import Listed
from fedkeel.config.tables import Tables, assign, flatten, read_tables
from fedkeel.core import usercode
from fedkeel.core.options import OptionError, as_table, keys_of
from fedkeel.core.phrases import quoted
from fedkeel.data import keeping
from fedkeel.data.agreement import Agreement
from fedkeel.data.sources.own import GivenRows
from fedkeel.data.tables.format import FileKeys
from fedkeel.factory.warm_start import preprocessing_to_keep
from fedkeel.transports.sites.messages import Refusal, RunConfig

AT_THE_COORDINATOR = "(at the coordinator)"
"""Stands for the path of its public rows, which is no business of the sites."""

_PLAIN_WORDS = r"(?:[\w ,+=-]|(?<=\d)\.(?=\d))*"

_FRACTIONS = "test_fraction", "validation_fraction"
_OWN_AFFAIR = {"path", "test_path", "args", *_FRACTIONS, *keys_of(FileKeys)}
"""The keys of `[data]` in which a site may differ from the coordinator."""


def obstacles(experiment: Experiment, lacks_some: bool) -> Iterator[OptionError]:
    """What cannot run across sites. With `lacks_some`, a round may go on without some of them."""

    def obstacle(key: str, reason: str) -> OptionError:
        return OptionError(key, f"cannot be used across sites: {reason}.")

    traits = experiment.algorithm.traits()
    data = experiment.data
    if isinstance(data, GivenRows):
        yield obstacle("fedkeel.fit", "it is given everyone's rows. Write an experiment file for fedkeel deploy")
    is_fitted = data.kind().fits_preprocessing and not data.is_stated
    for plugin in experiment.plugins.values():
        yield from starmap(obstacle, plugin.obstacles_at_sites(is_fitted, lacks_some).items())
    if experiment.partition is not None:
        yield obstacle("partition", "it deals out rows that lie in one place, and each site keeps its own")
    if experiment.attack is not None:
        yield obstacle("attack", "attackers are simulated, and these sites are real")
    if experiment.listed.metrics:
        yield obstacle("metrics", "each needs all rows' outputs in one place, and none leaves its site")
    if experiment.listed.extra_tests:
        yield obstacle("extra_tests", "only sites score the model, each on its own rows. A callback can score others")
    for plug_in in experiment.deciding_plug_ins:
        if plug_in.is_object:
            yield obstacle(plug_in.key, "it is a Python object, and all parties agree on files. Use file.py:thing")
    if "public rows" in traits.needs and experiment.server.public_rows is None:
        reason = "no row leaves a site, so the coordinator needs rows of its own in server.public_rows"
        yield obstacle(f'algorithm.name = "{experiment.algorithm_name}"', reason)
    if traits.pooled:
        yield obstacle(f'algorithm.name = "{experiment.algorithm_name}"', "it moves all rows to one place")
    if experiment.early_stopping is not None and experiment.early_stopping.metric == "auroc":
        reason = "it ranks all sites' rows together, and no row's score leaves a site"
        yield obstacle('early_stopping.metric = "auroc"', reason)
    if lacks_some and traits.full_participation:
        yield obstacle("engine.quorum", f"{experiment.algorithm_name} needs every site in every round")


def keeps_parameters(experiment: Experiment) -> bool:
    """Whether a site's own model stays there: part of it is promised to, or it is not on the allow-list."""
    model = experiment.model
    has_local_part = model is not None and bool(model.personal or model.buffers == "local")
    algorithm = experiment.algorithm
    has_local_part |= bool(algorithm.traits().personal or algorithm.has_personalise or experiment.fine_tuning)
    allowed = experiment.round_settings.allowed
    return has_local_part or not (allowed.client_models and allowed.single_clients)


def map_references(value: Any, change: Callable[[str], str]) -> Any:
    """Tables, with every `file.py:thing` in them changed."""
    if isinstance(value, Mapping):
        return {key: item if key == "args" else map_references(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) and ".py:" in value else value


def _unplaced(reference: str) -> str:
    return Path(reference).name


def _references(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every `file.py:thing` in some tables, after its dotted key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name != "args":
                yield from _references(item, f"{key}.{name}" if key else name)
    elif isinstance(value, str) and ".py:" in value:
        yield key, value


def _names(references: Iterable[str]) -> dict[str, str]:
    """What each is called in the terms, which is the same wherever a party keeps its files."""
    paths = {reference: Path(reference) for reference in references}
    names = usercode.short_names(paths.values())
    return {reference: names[path] for reference, path in paths.items()}


def _hashes(experiment: Experiment) -> dict[str, tuple[Path, str]]:
    """Each file that has been run and its hash, under the key that led to it and its path from that key's folder.

    The parties have run different files, so what one file is called must not depend on the others.
    """
    found = {}
    for key, reference in _references(experiment.table()):
        folder = Path(reference.rpartition(":")[0]).parent
        for path, digest in experiment.code.hashes(reference).items():
            found[f"{key} {path.relative_to(folder).as_posix()}"] = path, digest
    return found


def run_config_of(experiment: Experiment, run: str) -> RunConfig:
    # Callbacks are the coordinator's own affair.
    experiment = replace(experiment, listed=Listed())
    names = _names(reference for _, reference in _references(experiment.table()))
    tables = map_references(experiment.table(), names.__getitem__)
    kept = {key: value for key, value in tables["engine"].items() if key in ("name", "sites", "kernel")}
    code = {name: digest for name, (_, digest) in _hashes(experiment).items()}
    if experiment.start is not None:
        # Each party has a copy of its own, and a site opens no path that it is sent.
        tables["model"]["weights"] = experiment.start.digest
    if "public_rows" in tables.get("server", {}):
        tables["server"]["public_rows"] = AT_THE_COORDINATOR
    return RunConfig(run=run, tables=tables | {"engine": kept}, code=code)


def accepted(terms: RunConfig, own: Experiment, references: Mapping[str, str], code: usercode.UserCode) -> Experiment:
    """The coordinator's experiment as a site runs it.

    Args:
        own: The site's copy, which says where its files are and what may leave it.
        references: The code that this copy names, by key. No other is loaded, and none under another key.
    """
    for key, reference in _references(terms.tables):
        # The parties may name different sets of files, and so give one file paths of different lengths.
        if key not in references or not f"/{references[key]}".endswith(f"/{reference}"):
            raise Refusal("other terms", f"The coordinator names {reference} in {key}, and this site's copy does not.")
    _check_paths(terms.tables, own)
    _check_args(terms.tables, own.table())
    values = copy.deepcopy(terms.tables)
    for key, _ in _references(terms.tables):
        assign(values, key, references[key])
    try:
        theirs = parse(Tables(read_tables(values).values, Path(), "experiment"), code=code)
    except OptionError as failure:
        raise Refusal("other terms", f"The coordinator's experiment cannot be run: {failure}") from None
    if own.updates.secure and not theirs.updates.secure:
        raise Refusal("other terms", "This site's experiment has updates.secure, and the coordinator's has not.")
    if not theirs.engine.remote:
        raise Refusal("other terms", "The coordinator's experiment is not one for sites.")
    with_split = not own.round_settings.allowed.data_statistics
    for (what, ours), asked in zip(_fixed(own, with_split).items(), _fixed(theirs, with_split).values(), strict=True):
        if asked != ours:
            raise Refusal("other terms", f"{what} is {ours} here, and the coordinator has {asked}.")
    if theirs.model is not None and theirs.model.weights is not None:
        assert own.start is not None
        theirs = replace(theirs, model=replace(theirs.model, weights=own.start.path), start=own.start)
    data = replace(own.data, **{key: getattr(theirs.data, key) for key in _FRACTIONS})
    return replace(theirs, data=data, general=replace(theirs.general, device=own.general.device))


def _check_paths(tables: Mapping[str, Any], own: Experiment) -> None:
    """Before they are parsed, since a source may look at its files to choose a model."""
    sent = flatten(tables)
    if "model.weights" in sent and (own.start is None or own.start.digest != sent["model.weights"]):
        raise Refusal("other terms", "The coordinator's model.weights are not those of this site's experiment.")
    for key in ("data.path", "data.test_path", "engine.deployment", "server.public_rows"):
        if sent.get(key, AT_THE_COORDINATOR) != AT_THE_COORDINATOR:
            raise Refusal("other terms", f"The coordinator names a path in {key}, and a site opens none.")


def _texts(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Every string at any depth, after its place. A key that could be no argument's name is one too."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if not name.isidentifier():
                yield place, name
            yield from _texts(item, f"{place}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, place)
    elif isinstance(value, str):
        yield place, value


def _check_args(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """The user's code may take a string for a path, a module or an address. So only plain words are free."""

    def texts_in_args(tables: Mapping[str, Any]) -> set[tuple[str, str]]:
        # A site gives its loader its own `data.args`.
        texts = _texts({name: table for name, table in tables.items() if name != "data"}, "")
        return {(place[1:], text) for place, text in texts if {"args", "sampling_args"} & set(place.split("."))}

    for place, text in sorted(texts_in_args(theirs) - texts_in_args(ours)):
        if not re.fullmatch(_PLAIN_WORDS, text):
            found = f"The coordinator has the text {quoted(text)} in {place}"
            raise Refusal("other terms", f"{found}. It could be a path or an address, and this site's copy lacks it.")


def changes(terms: RunConfig, own: Experiment) -> dict[str, list[Any]]:
    """Each dotted key in which a run differs from a site's copy, with the site's value and the run's, or None."""
    ours, theirs = flatten(run_config_of(own, terms.run).tables), flatten(terms.tables)
    kept = tuple(f"data.{key}." for key in _OWN_AFFAIR - set(_FRACTIONS))
    keys = [key for key in ours | theirs if not f"{key}.".startswith(kept)]
    return {key: [ours.get(key), theirs.get(key)] for key in keys if ours.get(key) != theirs.get(key)}


def _fixed(experiment: Experiment, with_split: bool) -> dict[str, Any]:
    data = experiment.data
    model = experiment.model
    traits = experiment.algorithm.traits()
    shared = {key: value for key, value in as_table(data).items() if key not in _OWN_AFFAIR}
    # Where only the training rows are protected, they must be the same ones in every run.
    split = {"seed": experiment.general.seed} | {f"data.{key}": getattr(data, key) for key in _FRACTIONS}
    return {
        "[data]": {"name": data.name} | map_references(shared, _unplaced),
        **{f"[{name}]": experiment.table().get(name) for name in catalogue.plugins()},
        "model.personal": model.personal if model else [],
        "What the algorithm keeps personal": [getattr(kind, "__name__", kind) for kind in traits.personal],
        "algorithm.head": traits.head if "head" in traits.personal else None,
        "model.buffers": model.buffers if model else "average",
    } | (split if with_split else {})


def check_preprocessing(agreement: Agreement, experiment: Experiment) -> None:
    """The coordinator's must be the one that came with this site's copy of the weights, if one did."""
    own = keeping.kept(agreement, preprocessing_to_keep(experiment), lambda warning: None)
    if own.preprocessing != agreement.preprocessing:
        raise Refusal("other terms", "The coordinator's preprocessing is not that of this site's model.weights.")


def check_code(terms: RunConfig, held: Mapping[str, tuple[Path, str]]) -> None:
    """The coordinator lists the files that it has run so far."""
    for name, (path, digest) in held.items():
        if terms.code.get(name, digest) != digest:
            raise Refusal("other terms", f"This site's {path} differs from the coordinator's.")


def references_by_key(tables: Tables) -> dict[str, str]:
    return {key: usercode.resolve(reference, tables.folder) for key, reference in _references(tables.values)}


def references_in(tables: Tables) -> list[str]:
    return list(references_by_key(tables).values())
