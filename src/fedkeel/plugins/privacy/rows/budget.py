"""Each client's noise, and the count of what its rows have spent. A coordinator and a site each work it out."""

import bisect
import math
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.plugins.privacy.composition import Gaussians, epsilon_of_all, noise_beside
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.counting import gradients_in_a_visit
from fedkeel.plugins.privacy.rows.summaries import summary_noise
from fedkeel.plugins.privacy.rows.trainer import Permit
from fedkeel.plugins.privacy.rows.units import sampling_rate
from fedkeel.sampling.sampler import Sampler, Uniform
from fedkeel.server.assignment import Assigner
from fedkeel.server.history import ClientHistory
from fedkeel.server.parts import Accountant
from fedkeel.server.settings import RoundSettings

if TYPE_CHECKING:
    from fedkeel.plugins.privacy.settings import Privacy

_MOST_CALIBRATED_SINGLY = 32
_GRID_POINTS_IN_A_DOUBLING = 4
_MOST_IDLE_CLIENTS_LISTED = 10_000


def _rounded_up(value: float) -> float:
    return float(2 ** (math.ceil(math.log2(value) * _GRID_POINTS_IN_A_DOUBLING) / _GRID_POINTS_IN_A_DOUBLING))


class StepPlan:
    """The noisy gradients that each client is to take up to the horizon. It follows from the experiment and from the
    clients' sizes alone.

    Attributes:
        per_visit: By client, how many a visit is charged for.
        summaries: What every client has spent before the first round.
    """

    def __init__(self, privacy: "Privacy", plan: TrainingPlan, settings: RoundSettings, history: ClientHistory) -> None:
        self._privacy = privacy
        self._clients = history.clients
        self._batch_size = plan.step_rule.batch_size
        noise = summary_noise(privacy)
        self.summaries = () if noise is None else (Gaussians(1.0, noise, 1),)
        work, _ = Assigner(history, settings).assign(np.arange(len(self._clients)), 1)
        lengths = np.stack([work.steps, self._clients.steps_per_epoch], 1)
        distinct, firsts, kinds = np.unique(lengths, return_index=True, return_inverse=True, axis=0)
        counts = [
            gradients_in_a_visit(plan, work[[first]], int(own[1])) for own, first in zip(distinct, firsts, strict=True)
        ]
        self.per_visit: Ints = np.array(counts)[kinds]
        self._history = history
        self._settings = settings
        self._visits = np.full(len(self._clients), settings.horizon)
        # Other samplers go by what the run brings, so any client may be asked in every round.
        if privacy.noise is None and settings.clients.per_round and settings.clients.sampling == Uniform.name:
            self._visits = self._uniform_visits(settings.clients.per_round, settings.horizon)

    def _uniform_visits(self, per_round: int, rounds: int) -> Ints:
        sampler = Uniform(self._history, per_round, self._settings.seed)
        visits = np.zeros(len(self._clients), np.int64)
        for round in range(1, rounds + 1):
            visits[sampler.sample(round)] += 1
        return visits

    def sure_visits(self, client: int, rounds: int) -> int:
        """Those that are known before a run of so many rounds, and that its own budget allows."""
        clients = self._settings.clients
        may_skip_it = clients.sampling != Uniform.name or clients.failure_rate > 0 or bool(clients.timing_keys())
        if may_skip_it or not self._history.included[client]:
            return 0
        visits = int(self._uniform_visits(clients.per_round, rounds)[client]) if clients.per_round else rounds
        if self._privacy.epsilon is None:
            return visits
        return bisect.bisect(range(1, visits + 1), self._privacy.epsilon, key=partial(self.epsilon, client))

    def rate(self, client: int) -> float:
        return sampling_rate(self._batch_size, int(self._clients.rows[client]))

    def noise(self, client: int) -> float:
        privacy = self._privacy
        if privacy.noise is not None:
            return privacy.noise
        assert privacy.epsilon is not None
        rate = self.rate(client)
        steps = max(1, int(self.per_visit[client]) * max(1, int(self._visits[client])))
        if len(self._clients) > _MOST_CALIBRATED_SINGLY and not self._are_alike:
            # A search takes a part of a second, so clients of about the same size share one.
            rate = _rounded_up(rate)
            steps = math.ceil(_rounded_up(steps))
        return noise_beside(self.summaries, privacy.epsilon, steps, rate, privacy.delta, privacy.accountant)

    @cached_property
    def _are_alike(self) -> bool:
        planned = np.stack([self._clients.rows, self.per_visit * self._visits], 1)
        return len(np.unique(planned, axis=0)) <= _MOST_CALIBRATED_SINGLY

    def epsilon(self, client: int, visits: int) -> float:
        steps = visits * int(self.per_visit[client])
        taken = [Gaussians(self.rate(client), self.noise(client), steps)] if steps else []
        return epsilon_of_all([*self.summaries, *taken], self._privacy.delta, self._privacy.accountant)

    def largest_epsilon(self, clients: Ints, visits: Ints) -> float:
        """Clients that are alike are worked out once."""
        facts = np.stack([self._clients.rows[clients], self.per_visit[clients], self._visits[clients], visits], 1)
        firsts = np.unique(facts, return_index=True, axis=0)[1]
        return max((self.epsilon(int(clients[i]), int(visits[i])) for i in firsts), default=self.epsilon(0, 0))


class RowAccountant(Accountant):
    """A client is charged for every visit that it is asked for, whatever becomes of its reply.

    A round that is run again after a crash has the same batches and noise, or at a site gets the same answer, and so
    releases nothing new.
    """

    def __init__(self, privacy: "Privacy", steps: StepPlan, sampler: Sampler, randomness: HiddenRandomness) -> None:
        self._privacy = privacy
        self._steps = steps
        self._sampler = sampler
        self._history = sampler.history
        self._randomness = randomness
        if privacy.epsilon is not None and privacy.noise is not None:
            present = self._history.present
            if (first := steps.largest_epsilon(present, np.ones_like(present))) > privacy.epsilon:
                complaint = f"spends epsilon {first:.3g} in one round, which is over the budget."
                raise OptionError("privacy.noise", f"{complaint} Raise it, or take fewer or smaller local steps.")

    def allows(self, round: int) -> bool:
        if self._privacy.epsilon is None:
            return True
        sampler = self._sampler
        # A sampler of the user's may keep state, so it is not asked ahead.
        cohort = sampler.sample(round) if sampler.name else self._history.present
        return self._steps.largest_epsilon(cohort, self._history.asked[cohort] + 1) <= self._privacy.epsilon

    def permit(self, work: Work, round: int) -> Permit:
        noise = np.array([self._steps.noise(client) for client in work.clients.tolist()])
        return Permit(round, noise, self._steps.per_visit[work.clients], self._randomness)

    def spent(self, rounds: int) -> dict[str, float]:
        asked = np.flatnonzero(self._history.asked)
        return {"epsilon": self._steps.largest_epsilon(asked, self._history.asked[asked])}

    def facts(self, rounds: int) -> dict[str, Any]:
        """For `summary.json`."""
        privacy = self._privacy
        facts: dict[str, Any] = {"delta": privacy.delta, "clip": privacy.clip, "at": privacy.at}
        facts["accountant"] = privacy.accountant or "rdp"
        if privacy.summary_share is not None:
            facts["summary_noise"] = summary_noise(privacy)
        return self.spent(rounds) | facts | {"clients": self._by_client()}

    def _by_client(self) -> dict[str, dict[str, Any]]:
        """Of a large population, only those that have been asked."""
        steps = self._steps
        history = self._history
        listed = history.included if len(history.present) <= _MOST_IDLE_CLIENTS_LISTED else history.asked
        return {
            history.clients.ids[client]: {
                "sampling_rate": steps.rate(client),
                "noise": steps.noise(client),
                "steps": int(history.asked[client] * steps.per_visit[client]),
                "epsilon": steps.epsilon(client, int(history.asked[client])),
            }
            for client in np.flatnonzero(listed).tolist()
        }

    def snapshot(self) -> State:
        return self._randomness.snapshot()

    def restore(self, saved: State) -> None:
        self._randomness.restore(saved)
