"""Epsilon for repeated Gaussian releases, from dp-accounting's Rényi accountant."""

import logging
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedkeel.core.arrays import Floats
from fedkeel.core.options import OptionError
from fedkeel.core.state import State
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.parts import Accountant

if TYPE_CHECKING:
    from fedkeel.plugins.privacy.settings import Privacy

NOISE_RANGE = (0.01, 1e5)

LOCAL_SENSITIVITY = 2
"""In clips. Other rows can move an update from one side of the clipping ball to the other."""

# Fewer fractional orders than the library's default, which would make calibration take seconds.
_ORDERS = [*np.arange(1.25, 5, 0.25), *np.arange(5, 10, 0.5), *range(10, 64), *range(64, 256, 16), 256, 512, 1024]


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """An order whose series does not converge is left out, which can only raise epsilon."""
    return "failed to converge" not in record.getMessage()


def _library() -> Any:
    import dp_accounting

    logging.getLogger("absl").addFilter(_is_worth_showing)
    return dp_accounting


def _event(rate: float, noise: float) -> Any:
    library = _library()
    return library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise))


@lru_cache(maxsize=8)
def _divergences(rate: float, noise: float) -> Floats:
    return np.array(_library().rdp.RdpAccountant(_ORDERS).compose(_event(rate, noise)).rdp)


def epsilon_after(releases: int, rate: float, noise: float, delta: float) -> float:
    """In each release a client takes part with chance `rate`, and the noise is `noise` times its sensitivity."""
    if not releases:
        return 0.0
    return float(_library().rdp.compute_epsilon(_ORDERS, _divergences(rate, noise) * releases, delta)[0])


@lru_cache(maxsize=8)
def least_noise(epsilon: float, releases: int, rate: float, delta: float) -> float:
    """To a ten-thousandth, and never too little."""
    low, high = NOISE_RANGE
    if epsilon_after(releases, rate, high, delta) > epsilon:
        raise OptionError("privacy.epsilon", f"is too small for any noise to reach at delta = {delta}.")
    while high > 1.0001 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if epsilon_after(releases, rate, middle, delta) > epsilon else (low, middle)
    return high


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
        return self._sensitivity * least_noise(privacy.epsilon, releases, self.sampling_rate, privacy.delta)

    def _epsilon(self, releases: int) -> float:
        return epsilon_after(releases, self.sampling_rate, self.noise / self._sensitivity, self._privacy.delta)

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
        """The entropy is kept, so that a round run again after a crash releases nothing new."""
        return State(entropy=torch.tensor(self._randomness.entropy))

    def restore(self, saved: State) -> None:
        self._randomness.entropy = saved.entropy.tolist()
