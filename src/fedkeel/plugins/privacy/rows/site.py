"""A site under DP-SGD. It works out its own noise, and counts every step on its disk before anything leaves."""

import json
import math
from dataclasses import replace

import numpy as np

from fedkeel.core.problem import Participants
from fedkeel.core.state import State
from fedkeel.plugins.privacy.account import Account, Release, digest_of
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.budget import StepPlan
from fedkeel.plugins.privacy.rows.summaries import CanAfford, NoisySums, SummaryQuestion, noisy_sums, summary_noise
from fedkeel.plugins.privacy.rows.trainer import Permit
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.plugins.privacy.site import HeldOutScoring
from fedkeel.server.history import ClientHistory
from fedkeel.transports.sites import min_rows, uploads
from fedkeel.transports.sites.client import SiteParts
from fedkeel.transports.sites.messages import Readiness, Refusal, Request, TrainBody
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.wire import Message, Tensors, parsed


class RowSiteClient(HeldOutScoring):
    def __init__(self, privacy: Privacy, account: Account, parts: SiteParts) -> None:
        super().__init__(parts)
        self._privacy = privacy
        self._account = account
        self._federation = parts.loaded.federation
        own = self._problem.clients
        self._units = int(own.rows[0])
        engine = self._experiment.engine
        assert isinstance(engine, FlowerSettings)
        if own.ids[0] not in engine.sites:
            raise Refusal("other terms", "The coordinator's engine.sites does not list this site.")
        self._place = engine.sites.index(own.ids[0])
        # The other sites' sizes have no part in this one's noise.
        is_own = np.arange(len(engine.sites)) == self._place
        sites = Participants.by_rows(
            engine.sites, np.where(is_own, own.rows, 1), np.where(is_own, own.steps_per_epoch, 1)
        )
        settings = self._experiment.round_settings
        self._steps = StepPlan(privacy, self._plan, settings, ClientHistory(sites, settings.clients))

    def ready(self, request: Request) -> Message:
        self._account.check_plan(request.terms.run, self._planned, self._privacy)
        if not (question := json.loads(request.body)):
            return CanAfford()
        if "columns" in question:
            return self._summarise(request)
        super().ready(request)
        self._account.open(request.terms.run)
        return Readiness(rows=self._units, steps_per_epoch=self._steps_per_epoch, loss=None, warnings=0, shares=[])

    def _planned(self) -> list[Release]:
        plan = self._steps
        place = self._place
        releases = [Release(noise=each.noise, rate=each.rate) for each in plan.summaries]
        if steps := plan.sure_visits(place, self._experiment.general.rounds) * int(plan.per_visit[place]):
            releases.append(Release(noise=plan.noise(place), rate=plan.rate(place), steps=steps))
        return releases

    def _summarise(self, request: Request) -> NoisySums:
        """A question that is asked again gets the same answer. Any other is charged, up to the summaries' share."""
        run = request.terms.run
        question = parsed(SummaryQuestion, request.body)
        if (of_all := summary_noise(self._privacy)) is None:
            raise Refusal("other terms", "The coordinator asked for summaries, and privacy.summary_share is not set.")
        self._account.open(run)
        digest = digest_of(request, question, {})
        earlier = [release for release in self._account.of_run(run) if release.answer is not None]
        if kept := next((release.answer for release in earlier if release.question == digest), None):
            return NoisySums.model_validate_json(kept)
        noises = [question.noise(of_all), *(release.noise or 0 for release in earlier)]
        if (precision := sum((of_all / noise) ** 2 for noise in noises)) > 1 and not math.isclose(precision, 1):
            raise Refusal(
                "budget spent", "The coordinator asked for more summaries than privacy.summary_share pays for."
            )
        answer = noisy_sums(
            self._federation, 0, question, of_all, HiddenRandomness.from_system().generator("summaries")
        )
        release = Release(noise=noises[0], question=digest, rate=1.0, steps=1, answer=answer.model_dump_json())
        self._account.charge(run, release, self._privacy)
        return answer

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        task = parsed(TrainBody, request.body)
        run = request.terms.run
        min_rows.check_update(task.steps, self._batch_size, self._steps_per_epoch, self._min_rows)
        fit = self._fit_request(task, tensors, self._experiment.round_settings)
        held = self._state(request.base, fit)
        question = digest_of(request, task, tensors)
        earlier = [release for release in self._account.of_run(run) if release.round is not None]
        # The same answer again tells nothing new. A round that is asked for in another way is charged once more.
        same_round = [release.question for release in earlier if release.round == task.round]
        if same_round[-1:] == [question] and (kept := self._disk.released(task.round, question)) is not None:
            return kept
        # Within a run the noise never falls, whatever becomes of its settings.
        noise = max([self._steps.noise(self._place), *(release.noise or 0 for release in earlier)])
        steps = int(self._steps.per_visit[self._place])
        release = Release(
            round=task.round, noise=noise, question=question, rate=self._steps.rate(self._place), steps=steps
        )
        self._account.check(run, release, self._privacy)
        permit = Permit(task.round, np.array([noise]), np.array([steps]), HiddenRandomness.from_system(), forgives=True)
        try:
            result = self._runtime.fit(replace(fit, permit=permit), held)
            sent = uploads.result_tensors(self._plan, fit, result)
        except Exception:
            # That the algorithm failed on the noisy gradients is also something that is told of them.
            self._account.charge(run, release.model_copy(update={"question": None}), self._privacy)
            raise
        # In this order, a site that is killed on the way has sent nothing and has paid nothing.
        self._disk.keep_release(task.round, sent, result.pending, question)
        self._account.charge(run, release, self._privacy)
        return sent, result.pending
