"""The transport to sites that answer only with masked words, so that it has their sum and no single reply."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkeel.client.schema import upload_schema
from fedkeel.core.evaluation import Evaluation, SiteSums
from fedkeel.core.messages import FitRequest
from fedkeel.core.model import Models
from fedkeel.core.phrases import counted
from fedkeel.core.state import State, nest
from fedkeel.errors import SiteError
from fedkeel.metrics.final.scores import FinalScores
from fedkeel.metrics.final.scoring import Sums
from fedkeel.server.secure_sum import SummingTransport, Weights
from fedkeel.transports.sites import final_scores, scoring
from fedkeel.transports.sites.messages import FinalBody, ScoreBody, Topic
from fedkeel.transports.sites.rpc import log
from fedkeel.transports.sites.secure import words
from fedkeel.transports.sites.secure.coordinator import SameSitesNeeded, SecureSums, SumCall
from fedkeel.transports.sites.secure.messages import SiteWeights
from fedkeel.transports.sites.transport import SitesTransport, questions_on, train_questions
from fedkeel.transports.sites.wire import Malformed, Message, Tensors

_ALL_SITES = ["all sites"]
"""The scores' code takes sums by site. Here it gets one, for all of them."""


@dataclass(kw_only=True)
class SecureTransport(SitesTransport, SummingTransport):
    sums: SecureSums

    def fit_and_sum(self, requests: list[FitRequest], weights: Weights) -> tuple[State, list[int], Callable[[], None]]:
        plan = self.plan
        first = requests[0]
        self.store.round = first.round
        schema = upload_schema(plan, first)
        form = words.blank_words(plan, first, schema)
        questions = train_questions(requests)
        by_site = {
            site: SiteWeights(**{name: float(values[row]) for name, values in vars(weights).items()})
            for row, site in enumerate(questions)
        }
        total = self.sums.total(SumCall("train", first.round, questions, by_site, form, {}))

        def commit() -> None:
            if schema.has_state:
                self.store.accepted[total.sites] = total.ticket

        return total.words, total.sites, commit

    @property
    def _scored(self) -> list[int]:
        return [int(site) for site in np.flatnonzero(self.mass)]

    def _added_up(
        self, topic: Topic, questions: Mapping[int, tuple[Message, Tensors]], form: Tensors
    ) -> tuple[State, dict[str, int], int]:
        """The sums that any site had, how many had each, and how many sites are not in them for a fault."""
        shapes = {name: list(like.shape) for name, like in form.items()}
        weights = {site: SiteWeights(in_population=float(self.mass[site] / self.mass.sum())) for site in questions}
        call = SumCall(topic, self.store.round, questions, weights, words.of_scores({}, shapes, 0), shapes)
        try:
            total = self.sums.total(call)
        except SameSitesNeeded as failure:
            log.warning("These scores are left out. %s", failure)
            return State(), dict.fromkeys(shapes, 0), len(questions)
        sums, counts, unusable = words.scores_in(total.words, shapes)
        return sums, counts, len(questions) - len(total.sites) + unusable

    def evaluate(self, models: Models) -> Evaluation:
        questions = questions_on(models, self._scored, ScoreBody(own=models.shared is None))
        sums, counts, unscored = self._added_up("score", questions, self.sums_form)
        if counts.get(words.OPERATOR) != len(questions):
            # Without one site's operator, the mean is that of another problem.
            sums = State(**{name: each for name, each in sums.items() if name != words.OPERATOR})
        try:
            sums = scoring.read_sums(sums, {name: self.sums_form[name].double() for name in sums})
        except Malformed as failure:
            raise SiteError(f"The sum of the sites' scores cannot be right: {failure}.") from None
        self._warn_of_missing_groups(counts)
        found = self.metrics.combine(models, SiteSums({0: sums}, _ALL_SITES, np.ones(1)))
        return Evaluation.merged([found, Evaluation({"sites_unscored": unscored} if unscored else {})])

    def _warn_of_missing_groups(self, counts: Mapping[str, int]) -> None:
        by_part = {name.partition("/")[0]: count for name, count in counts.items()}
        most = max(by_part.values(), default=0)
        if any(count < by_part.get(part.partition(" by ")[0], most) for part, count in by_part.items()):
            warning = "The scores by group or class leave out some sites, where one has fewer rows than min_rows."
            if warning not in self.warnings:
                self.warnings.append(warning)

    def final_scores(self, models: Models) -> FinalScores | None:
        lacking = {}

        def ask(body: FinalBody, whole: Sums, sites: Iterable[int], form: Tensors) -> dict[int, Sums]:
            pooled = nest(whole=final_scores.as_tensors(whole))
            asked = questions_on(models, self._scored, body)
            questions = {site: (own, {**sent, **pooled}) for site, (own, sent) in asked.items()}
            added = {name: like for name, like in form.items() if name not in final_scores.RANKED}
            sums, counts, faults = self._added_up("final", questions, {**added, **final_scores.WITHHELD})
            lacking[body.step] = faults + counts["withheld"]
            told = {name: sums[name] for name in added if name in sums}
            if body.step == "spread" and lacking["spread"] != lacking["test"]:
                # Without one site's part, there is no interval.
                told = {}
            try:
                return {0: final_scores.read(told, {name: like.to(torch.float64) for name, like in added.items()})}
            except Malformed as failure:
                raise SiteError(f"The sum of the sites' final scores cannot be right: {failure}.") from None

        if (example := self.metrics.held_out(models, map)) is None:
            return None
        found = final_scores.Gathering(ask, example, _ALL_SITES, [0]).final_scores()
        self._choices = None if found.scoring is None else found.scoring.choices
        if not (most := max(lacking.values(), default=0)):
            return found
        return replace(found, warnings=[*found.warnings, final_scores.lacking_rows(counted(most, "site"))])
