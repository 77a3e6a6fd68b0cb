"""One run's differential privacy: its noise, the randomness that must stay hidden, and what has been spent."""

import secrets
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.core.state import State
from fedkeel.privacy import accountant
from fedkeel.privacy.settings import Privacy
from fedkeel.sampling import weighted
from fedkeel.server.history import Roster
from fedkeel.server.settings import RoundSettings

_SECRET_WORDS = 8


class Budget:
    """At the server, a client is present or absent, and hides among Poisson-sampled cohorts.

    At the client, the server sees who takes part, so sampling hides nothing: the count is that of the client
    asked most often. Its rows may be swapped for any others, which can move its update by twice the clip.

    Attributes:
        noise: The standard deviation over the clip.
    """

    def __init__(self, privacy: Privacy, settings: RoundSettings, roster: Roster) -> None:
        self.privacy, self._roster = privacy, roster
        self.central = privacy.at == "server"
        self.expected_cohort = settings.clients.per_round or len(roster.present)
        self._rate = self.expected_cohort / len(roster.present) if self.central else 1.0
        self._sensitivity = 1 if self.central else 2
        # It is kept in the checkpoint, so that a round run again after a crash releases nothing new.
        self._entropy = [secrets.randbits(32) for _ in range(_SECRET_WORDS)] if privacy.secret else [settings.seed]
        self.noise = privacy.noise or self._calibrated(settings.horizon)
        if privacy.epsilon is not None and (first := self._epsilon(1)) > privacy.epsilon:
            raise OptionError("privacy.noise", f"spends epsilon {first:.3g} in one round, which is over the budget.")

    def _calibrated(self, horizon: int) -> float:
        assert self.privacy.epsilon is not None
        releases = horizon
        if not self.central and self.expected_cohort < len(self._roster.present):
            asked = np.zeros_like(self._roster.asked)
            for round in range(1, horizon + 1):
                asked[self._roster.sample(round)] += 1
            releases = int(asked.max())
        return self._sensitivity * accountant.least_noise(
            self.privacy.epsilon, releases, self._rate, self.privacy.delta
        )

    def _epsilon(self, releases: int) -> float:
        return accountant.epsilon_after(releases, self._rate, self.noise / self._sensitivity, self.privacy.delta)

    def spent(self, rounds: int) -> float:
        return self._epsilon(rounds if self.central else int(self._roster.asked.max()))

    def allows(self, round: int) -> bool:
        """Whether this, the next round, would stay within the budget."""
        if self.privacy.epsilon is None:
            return True
        releases = round if self.central else int(self._roster.asked[self._roster.sample(round)].max()) + 1
        return self._epsilon(releases) <= self.privacy.epsilon

    def _generator(self, purpose: str, *parts: int) -> np.random.Generator:
        entropy = np.random.SeedSequence(self._entropy, spawn_key=[streams.text_key(purpose), *parts])
        return np.random.Generator(np.random.Philox(entropy))

    def sample(self, round: int) -> Ints:
        if not self.central:
            return self._roster.sample(round)
        present = self._roster.present
        return np.sort(present[weighted.poisson(self._generator("cohort", round), len(present), self._rate)])

    def draw(self, like: Tensor, name: str, round: int, client_key: int = 0) -> Tensor:
        """Noise for one upload, in the shape of `like`."""
        normal = self._generator(f"noise {name}", round, client_key).standard_normal(like.shape)
        return torch.from_numpy(normal * (self.noise * self.privacy.clip)).to(like)

    def facts(self, rounds: int) -> dict[str, Any]:
        privacy = self.privacy
        facts = {"epsilon": self.spent(rounds), "delta": privacy.delta, "noise": self.noise, "clip": privacy.clip}
        return facts | {"at": privacy.at, "sampling_rate": self._rate}

    def snapshot(self) -> State:
        return State(entropy=torch.tensor(self._entropy))

    def restore(self, saved: State) -> None:
        self._entropy = saved.entropy.tolist()
