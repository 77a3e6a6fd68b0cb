"""From an experiment that is simulated to the same one across sites, and to the files that each site would have."""

import copy
from dataclasses import dataclass
from pathlib import Path

from fedkeel.config.algorithm_tables import without_own_algorithm
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, assign
from fedkeel.core import usercode
from fedkeel.core.options import OptionError, absolute
from fedkeel.data.source import RowSource
from fedkeel.factory.setup import load_rows
from fedkeel.transports.sites.run_config import map_references
from fedkeel.transports.sites.settings import FlowerSettings

_PATHS = "path", "test_path"


@dataclass(frozen=True)
class SiteBundle:
    """What the sites are given. `files` has each site's `path` and `test_path`, if the experiment came with files."""

    tables: Tables
    experiment: Experiment
    sites: list[str]
    files: dict[str, dict[str, Path]]


def _parsed(tables: Tables) -> Experiment:
    """A user's own algorithm is checked later, by the parties that execute it."""
    return parse(without_own_algorithm(tables))


def bundle_for_sites(tables: Tables, sites: list[str] | None = None) -> SiteBundle:
    """Without `sites`, they are those of `[engine]`, or else the clients of the experiment's data."""
    values = map_references(copy.deepcopy(tables.values), lambda name: usercode.resolve(name, tables.folder))
    given = _parsed(tables)
    files = {}
    if not given.engine.remote:
        kernel = {key: value for key, value in values.get("engine", {}).items() if key == "kernel"}
        values["engine"] = {"name": FlowerSettings.name, "sites": ["any"], **kernel}
        simulated_only = [f"{name}.{key}" for name, each in given.plugins.items() for key in each.defaults_at_sites]
        for key in ("data.path", "data.test_path", *simulated_only):
            assign(values, key, None)
        # A source may choose its model by looking at the files.
        if (model := given.table().get("model")) is not None and given.data.name == "images":
            values["model"] = model
        # What cannot be deployed is refused before any file is read.
        _parsed(Tables(values, tables.folder, tables.title))
        if sites is None:
            files = _files_by_site(given)
        values["engine"]["sites"] = list(files)
    if sites is not None:
        values["engine"]["sites"] = sites
    values.pop("compare", None)
    values.pop("sweep", None)
    if isinstance(server := values.get("server"), dict) and isinstance(rows := server.get("public_rows"), str | Path):
        server["public_rows"] = str(absolute(rows, "server.public_rows", tables.folder))
    assign(values, "engine.deployment", None)
    deployed = Tables(values, tables.folder, tables.title)
    return SiteBundle(deployed, _parsed(deployed), values["engine"]["sites"], files)


def _files_by_site(experiment: Experiment) -> dict[str, dict[str, Path]]:
    source = experiment.data
    if isinstance(source, RowSource) and (files := source.site_files()):
        return files
    if (loaded := load_rows(experiment)).partition or loaded.population or len(loaded.federation.ids) < 2:
        raise OptionError("data", "has no clients of its own to make sites of. Name the sites with --sites.")
    paths = {key: path for key in _PATHS if (path := getattr(source, key, None)) is not None}
    return dict.fromkeys(loaded.federation.ids, paths)
