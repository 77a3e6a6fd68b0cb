"""Scores across sites. A site sends sums over its rows, never a row's own score, and the coordinator adds them up."""

import math

import numpy as np
import torch

from fedkeel.core.allow_list import AllowList
from fedkeel.core.evaluation import Evaluation, SiteSums
from fedkeel.core.state import State, nest, unnest
from fedkeel.metrics.held_out import HELD_OUT
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed

_WITHIN_A_SITE = [f"{split}_{key}" for split in HELD_OUT for key in ("auroc", "energy_distance")]
"""They compare rows with one another, so each site computes its own, and the run reports the mean."""

_COUNTS = "rows", "right", "labelled", "overlap", "classes"
_MOST_COUNTED = 1e18


def sums_to_send(evaluation: Evaluation, allowed: AllowList) -> State:
    """From a site's evaluation on its own rows."""
    parts = dict(evaluation.sums)
    if not allowed.data_statistics:
        parts = {part: sums for part, sums in parts.items() if part.partition(" ")[0] in HELD_OUT}
    if allowed.single_clients:
        parts["own"] = {key: np.array(evaluation.scores.get(key, math.nan)) for key in _WITHIN_A_SITE}
    return nest(**{part: {key: torch.tensor(values) for key, values in sums.items()} for part, sums in parts.items()})


def read_sums(tensors: Tensors, form: Tensors) -> State:
    """A site leaves out the splits in which it has no rows."""
    present = {name.partition("/")[0] for name in tensors}
    found = conformed(tensors, {name: like for name, like in form.items() if name.partition("/")[0] in present})
    for name, values in found.items():
        counts = values[1] if " by " in name else values if name.partition("/")[2] in _COUNTS else torch.zeros(1)
        if not ((counts >= 0) & (counts <= _MOST_COUNTED)).all():
            raise Malformed(f"{name} is no count")
    for split in HELD_OUT:
        sums = unnest(found, split)
        if any((sums[key] < 0).any() for key in sums.keys() & {"squared_error"}):
            raise Malformed("a squared error is negative")
        if (area := found.get(f"own/{split}_auroc")) is not None and (area < 0 or area > 1):
            raise Malformed("its AUROC is no share")
        if "right" in sums and sums.right > sums.labelled:
            raise Malformed("more rows are right than there are")
    return State(**found)


def is_finite(sums: State) -> bool:
    """A site's own scores are NaN where it has none."""
    return all(values.isfinite().all() for name, values in sums.items() if not name.startswith("own/"))


def means_over_sites(sites: SiteSums) -> Evaluation:
    known = {key: values[np.isfinite(values)] for key, values in sites.stacked("own", math.nan).items()}
    return Evaluation({f"{key}_mean": float(values.mean()) for key, values in known.items() if len(values)})
