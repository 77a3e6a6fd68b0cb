"""The server's count of the privacy that whole clients have spent."""

from typing import TYPE_CHECKING

import numpy as np

from fedkeel.core.options import OptionError
from fedkeel.core.state import State
from fedkeel.plugins.privacy.composition import epsilon_after, least_noise
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.parts import Accountant

if TYPE_CHECKING:
    from fedkeel.plugins.privacy.settings import Privacy

LOCAL_SENSITIVITY = 2
"""In clips. Other rows can move an update from one side of the clipping ball to the other."""


class PrivacyAccountant(Accountant):
    """With noise at the server, a client is present or absent, and hides among Poisson-sampled cohorts.

    With noise at the client, the server sees who takes part, so sampling hides nothing: the count is that of the
    client asked most often. Its rows may be swapped for any others, which can move its update by twice the clip.

    Attributes:
        noise: The standard deviation over the clip.
    """

    def __init__(self, privacy: "Privacy", sampler: Sampler, horizon: int, randomness: HiddenRandomness) -> None:
        self._privacy = privacy
        self._sampler = sampler
        self._randomness = randomness
        self.sampling_rate = sampler.size / len(sampler.history.present) if privacy.is_central else 1.0
        self._sensitivity = 1 if privacy.is_central else LOCAL_SENSITIVITY
        self.noise = privacy.noise or self._calibrated(horizon)
        if privacy.epsilon is not None and (first := self._epsilon(1)) > privacy.epsilon:
            raise OptionError("privacy.noise", f"spends epsilon {first:.3g} in one round, which is over the budget.")

    def _calibrated(self, horizon: int) -> float:
        privacy = self._privacy
        releases = horizon
        assert privacy.epsilon is not None
        if not (privacy.is_central or self._sampler.takes_everyone):
            asked = np.zeros_like(self._sampler.history.asked)
            for round in range(1, horizon + 1):
                asked[self._sampler.sample(round)] += 1
            releases = int(asked.max())
        noise = least_noise(privacy.epsilon, releases, self.sampling_rate, privacy.delta, privacy.accountant)
        return self._sensitivity * noise

    def _epsilon(self, releases: int) -> float:
        noise = self.noise / self._sensitivity
        return epsilon_after(releases, self.sampling_rate, noise, self._privacy.delta, self._privacy.accountant)

    def spent(self, rounds: int) -> dict[str, float]:
        releases = rounds if self._privacy.is_central else int(self._sampler.history.asked.max())
        return {"epsilon": self._epsilon(releases)}

    def allows(self, round: int) -> bool:
        if self._privacy.epsilon is None:
            return True
        if self._privacy.is_central:
            return self._epsilon(round) <= self._privacy.epsilon
        most_asked = int(self._sampler.history.asked[self._sampler.sample(round)].max())
        return self._epsilon(most_asked + 1) <= self._privacy.epsilon

    def snapshot(self) -> State:
        return self._randomness.snapshot()

    def restore(self, saved: State) -> None:
        self._randomness.restore(saved)
