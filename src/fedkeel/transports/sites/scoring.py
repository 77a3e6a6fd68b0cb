"""Scores across sites. A site sends sums over its rows, never a row's own score, and the coordinator adds them up."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.problem import Model, Problem
from fedkeel.core.state import State, nest, unnest
from fedkeel.metrics.classification import mean_overlap
from fedkeel.metrics.disparity import Disparity
from fedkeel.metrics.equilibrium import Equilibrium
from fedkeel.metrics.held_out import Scorer
from fedkeel.problems.games.problem import GameProblem
from fedkeel.problems.personal import PersonalProblem
from fedkeel.problems.supervised import SupervisedProblem
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed

_HELD_OUT = "validation", "test"
_WITHIN_A_SITE = [f"{split}_{key}" for split in _HELD_OUT for key in ("auroc", "energy_distance")]
"""They compare rows with one another, so each site computes its own, and the run reports the mean."""

_COUNTS = "rows", "right", "labelled", "overlap", "classes"
_MOST_COUNTED = 1e18


class Scoring:
    """Of a problem with one client, whose rows are real or made up.

    Attributes:
        by_client: As a `Scorer` has it, after `combine`.
    """

    def __init__(self, problem: Problem, private: bool) -> None:
        self._problem, self._private = problem, private
        self.by_client: dict[str, tuple[Ints, Floats]] = {}
        supervised, measures = problem, [*problem.measures]
        if isinstance(problem, PersonalProblem):
            supervised, measures = problem.whole, []
        elif isinstance(problem, GameProblem):
            supervised, measures = problem.supervised or problem, [*problem.staged.measures, *measures]
        measures += supervised.measures if supervised is not problem else []
        self._scorer: Scorer | None = supervised.scorer if isinstance(supervised, SupervisedProblem) else None
        self._disparities = [measure for measure in measures if isinstance(measure, Disparity)]
        self._equilibrium = next((measure for measure in measures if isinstance(measure, Equilibrium)), None)

    def tally(self, model: Model, shared: bool) -> tuple[State, dict[str, Any]]:
        """The tensors to send, and the scores on these rows alone. `shared` says that all sites use this model."""
        scores = self._problem.score(model if shared else lambda client: model, map)
        parts: dict[str, Mapping[str, Floats]] = {**self._scorer.sums} if self._scorer else {}
        for measure in self._disparities:
            splits = [split for split in measure.totals if split != "train" or not self._private]
            parts |= {f"{split} by {measure.word}": measure.totals[split] for split in splits}
        if self._equilibrium is not None and shared:
            parts["operator"] = {"value": self._equilibrium.value.numpy()}
        own = [] if self._private else _WITHIN_A_SITE
        parts["own"] = {key: np.array(scores.get(key, math.nan)) for key in own}
        tensors = {part: {key: torch.tensor(sums) for key, sums in found.items()} for part, found in parts.items()}
        return nest(**tensors), scores

    @staticmethod
    def read(tensors: Tensors, form: Tensors) -> State:
        """A site leaves out the splits in which it has no rows."""
        present = {name.partition("/")[0] for name in tensors}
        found = conformed(tensors, {name: like for name, like in form.items() if name.partition("/")[0] in present})
        for name, values in found.items():
            counts = values[1] if " by " in name else values if name.partition("/")[2] in _COUNTS else torch.zeros(1)
            if not ((counts >= 0) & (counts <= _MOST_COUNTED)).all():
                raise Malformed(f"{name} is no count")
        for split in _HELD_OUT:
            sums = unnest(found, split)
            if any((sums[key] < 0).any() for key in sums.keys() & {"squared_error"}):
                raise Malformed("a squared error is negative")
            if (area := found.get(f"own/{split}_auroc")) is not None and (area < 0 or area > 1):
                raise Malformed("its AUROC is no share")
            if "right" in sums and sums.right > sums.labelled:
                raise Malformed("more rows are right than there are")
        return State(**found)

    def combine(self, tallies: Mapping[int, State], ids: Sequence[str], mass: Floats, model: Model) -> dict[str, Any]:
        """`tallies` are by site, and `mass` has every site's weight in the objective, or 0 if it does not count."""
        scores: dict[str, Any] = {}
        for split in _HELD_OUT:
            if self._scorer is None or not (sums := _stacked(tallies, split, len(ids))):
                continue
            sums = {key: rows[:, 0] for key, rows in sums.items()}
            found = self._scorer.summary(sums, True, ids)
            if found and "classes" in sums:
                found["f1"] = mean_overlap(sums["classes"].sum(0))
            self.by_client |= {f"{split}_{key}": each for key, each in found.pop("by_client", {}).items()}
            scores |= {f"{split}_{key}": value for key, value in found.items()}
        for key, values in _stacked(tallies, "own", len(ids), math.nan).items():
            if len(known := values[np.isfinite(values)]):
                scores[f"{key}_mean"] = float(known.mean())
        for measure in self._disparities:
            for split in ("train", *_HELD_OUT):
                totals = {k: v.sum(0) for k, v in _stacked(tallies, f"{split} by {measure.word}", len(ids)).items()}
                scores |= {f"{split}_{key}": value for key, value in measure.summary(totals).items()}
        # Without one site's operator, the mean is that of another problem.
        if self._equilibrium and sum("operator/value" in own for own in tallies.values()) == np.count_nonzero(mass):
            operators = torch.stack([own["operator/value"] for own in tallies.values()])
            shares = torch.from_numpy(mass[list(tallies)] / mass.sum())
            scores |= self._equilibrium.summary(model, shares @ operators, operators.norm(dim=1))
        return scores


def is_finite(tally: State) -> bool:
    """A site's own scores are NaN where it has none."""
    return all(values.isfinite().all() for name, values in tally.items() if not name.startswith("own/"))


def _stacked(tallies: Mapping[int, State], part: str, sites: int, absent: float = 0.0) -> dict[str, Floats]:
    """Each of a part's tensors with a row for every site."""
    rows: dict[str, Floats] = {}
    for site, tensors in tallies.items():
        for key, values in unnest(tensors, part).items():
            rows.setdefault(key, np.full((sites, *values.shape), absent))[site] = values.numpy()
    return rows
