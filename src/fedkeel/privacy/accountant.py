"""Epsilon for repeated Gaussian releases, from dp-accounting's Rényi accountant."""

import logging
from functools import lru_cache
from typing import Any

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.core.options import OptionError
from fedkeel.privacy.settings import NOISE_RANGE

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
