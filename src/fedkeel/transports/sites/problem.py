"""The coordinator's problem: every site's name and size, and no site's rows."""

import hashlib
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.peers import Examination
from fedkeel.core.phrases import some
from fedkeel.core.problem import Examiner, Map, Model, Objective, Oracle, Outcome, Problem, Work
from fedkeel.core.state import State
from fedkeel.transports.sites.messages import Nothing
from fedkeel.transports.sites.min_rows import lacks_groups
from fedkeel.transports.sites.rpc import Call, Caller
from fedkeel.transports.sites.scoring import Scoring, is_finite
from fedkeel.transports.sites.uploads import model_tensors
from fedkeel.transports.sites.versions import Charter
from fedkeel.transports.sites.wire import packed_size

_AS_MADE_UP = (
    *("layout", "initial", "has_loss", "has_descent", "domain", "learns_buffers", "private"),
    *("measures_training_rows", "signature"),
)


class SitesProblem(Problem):
    """Scores come from the sites. Training here is on made-up rows, and serves only to learn a reply's form.

    Args:
        made_up: The same problem on those rows.
        weights: Each site's in the objective.
    """

    def __init__(self, made_up: Problem, charter: Charter, weights: Floats, caller: Caller, private: bool) -> None:
        self._made_up, self._charter, self._weights, self._caller = made_up, charter, weights, caller
        for key in _AS_MADE_UP:
            setattr(self, key, getattr(made_up, key))
        self.ids, told = list(charter.sites), charter.sites.values()
        self.rows = np.array([site.rows for site in told])
        self.mass, self.kernel = self.rows.astype(np.float64), "chosen at each site"
        self._steps = np.minimum([site.steps_per_epoch for site in told], self.rows)
        self.initial_loss = statistics.median_low([site.loss for site in told if site.loss is not None] or [1.0])
        self.scored = np.ones(len(self.ids), np.bool_)
        self._scoring = Scoring(made_up, private)

    def scores_by_client(self) -> dict[str, tuple[Ints, Floats]]:
        return self._scoring.by_client

    def steps_per_epoch(self, clients: Ints) -> Ints:
        return self._steps[clients]

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        return list(np.arange(len(work))[:, None])

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> Outcome:
        return self._made_up.descend(_only_client(work), objective, buffers)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return self._made_up.oracle(_only_client(work), buffers)

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return self._made_up.gradients(_only_client(work), points, buffers)

    def examiner(self, examination: Examination, clients: Ints) -> Examiner:
        return self._made_up.examiner(examination, np.zeros(1, np.int64))

    def fresh(self, key: int) -> Tensor:
        return self._made_up.fresh(key)

    def score_only(self, clients: Bools) -> None:
        self.scored = clients

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        """Where each site has its own model, it is sent a new client's, and puts in what it holds."""
        common = model if isinstance(model, Model) else model(0)
        form, here = self._scoring.tally(common, shared=common is model)
        question = Nothing(), model_tensors(common)
        questions = dict.fromkeys(np.flatnonzero(self.scored).tolist(), question)
        call = Call("score", questions, lambda site, body, tensors: Scoring.read(tensors, form), packed_size(form))
        tallies = self._caller.ask(call)
        # If no site's are finite, the fault is the model's, and the scores should show it.
        if len(spoilt := [site for site, tally in tallies.items() if not is_finite(tally)]) < len(tallies):
            for site in spoilt:
                del tallies[site]
                self._caller.fault(call, site, "non-finite")
        self._warn_of_small_groups(tallies, form)
        scores = self._scoring.combine(tallies, self.ids, self._weights * self.scored, common)
        # The distance to a solution that the user has given depends on no rows.
        scores |= {"distance": here["distance"]} if "distance" in here else {}
        return scores | ({"sites_unscored": len(call.faults)} if call.faults else {})

    def _warn_of_small_groups(self, tallies: Mapping[int, State], form: State) -> None:
        if sites := [self.ids[site] for site, tally in tallies.items() if lacks_groups(tally, form)]:
            where = "where one has fewer rows than min_rows, in all or with one of two labels"
            warning = f"The scores by group or class leave out {some(sites)}, {where}."
            if warning not in self._charter.warnings:
                self._charter.warnings.append(warning)

    def weights(self, model: Model) -> dict[str, Tensor]:
        return self._made_up.weights(model)

    def adversary(self, model: Model) -> dict[str, Tensor]:
        return self._made_up.adversary(model)

    def assembler(self) -> Callable[[dict[str, Tensor]], Any]:
        return self._made_up.assembler()

    def fingerprint(self) -> dict[str, str]:
        """Each site checks for itself that its rows stay the same."""
        agreed = hashlib.sha256(self._charter.agreement.model_dump_json().encode()).hexdigest()
        return self._made_up.fingerprint() | {"data": agreed, "engine": "sites"}


def _only_client(work: Work) -> Work:
    return replace(work, clients=np.zeros_like(work.clients))
