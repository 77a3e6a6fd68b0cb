"""The simulation with which a rehearsal is compared."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables
from fedkeel.core.arrays import offsets_of
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation, Split
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded, Reading, Source
from fedkeel.diagnosis.rows import InMemory
from fedkeel.runs.opening import open_run
from fedkeel.runs.progress import complete
from fedkeel.runs.result import Result
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.sites.bundle import Handout
from fedkeel.transports.sites.coordinator import saved_versions
from fedkeel.transports.sites.data.table_agreement import WITHHELD_VALUES
from fedkeel.transports.sites.data.tables import TableHolding


def simulate(tables: Tables, rows: Source | None = None) -> Result:
    with open_run(tables, None, resume=False, rows=rows) as run:
        return complete(run, show=False, catch_signals=False)


def rows_as_agreed(handout: Handout, deployed: RunFolder) -> Source | None:
    """All sites' rows under the deployment's preprocessing, if they withheld values that a simulation would use."""
    charter, experiment = saved_versions(handout.sites, deployed).charter, parse(handout.tables)
    if charter is None or not any(warning.startswith(WITHHELD_VALUES) for warning in charter.warnings):
        return None
    source: Any = experiment.data
    reading = Reading(experiment.general.seed, experiment.code, None)
    holdings = (TableHolding(replace(source, **handout.files[site]), site, reading, 1) for site in handout.sites)
    return InMemory(loaded=_pooled([holding.load(charter.agreement) for holding in holdings]))


def _pooled(sites: list[Loaded]) -> Loaded:
    """One table of rows, by split and then by site."""
    inputs, targets, groups, counts = [], [], [], {}
    for name in ("train", "validation", "test"):
        counts[name] = np.zeros(len(sites), np.int64)
        for position, site in enumerate(sites):
            if (split := site.federation.splits.get(name)) is None:
                continue
            x, y = split.examples.take(split.rows)
            inputs.append(x)
            targets.append(y)
            counts[name][position] = len(y)
            if (own := site.groups) is not None:
                groups.append((own.of_test if name == "test" and own.of_test is not None else own.of)[split.rows])
    examples, splits, first = TensorExamples(torch.cat(inputs), torch.cat(targets)), {}, 0
    for name, sizes in counts.items():
        if total := int(sizes.sum()):
            splits[name] = Split(examples, np.arange(first, first + total), offsets_of(sizes))
        first += total
    ids, one = [site.federation.ids[0] for site in sites], sites[0]
    federation = Federation(
        ids, splits["train"], splits.get("validation"), splits.get("test"), one.federation.preprocessing
    )
    return replace(one, federation=federation, groups=one.groups and Groups(one.groups.names, np.concatenate(groups)))


def largest_difference(deployed: Result, simulated: Result) -> float | None:
    """Between their models' numbers, if the coordinator has any model."""
    if simulated.models:
        pairs = [(deployed.models[site].state_dict(), simulated.models[site].state_dict()) for site in deployed.models]
    else:
        pairs = [(deployed.weights, simulated.weights)]
    gaps = [(ours[name].double() - theirs[name].double()).abs().flatten() for ours, theirs in pairs for name in ours]
    return float(torch.cat(gaps).max()) if gaps else None
