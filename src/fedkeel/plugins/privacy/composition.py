"""Epsilon for Gaussian releases one after another, from dp-accounting, and the noise that a budget needs."""

import bisect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.core.options import OptionError

Method = Literal["rdp", "pld"] | None

NOISE_RANGE = (0.01, 1e5)

# Fewer fractional orders than the library's default, which would make calibration take seconds.
_ORDERS = [*np.arange(1.25, 5, 0.25), *np.arange(5, 10, 0.5), *range(10, 64), *range(64, 256, 16), 256, 512, 1024]

_LARGEST_PLD_EPSILON = 100
"""Above it the distribution of the loss is too wide to hold, and the Rényi bound is given."""
_GRID_RANGE = (1e-4, 1e-2)
_TOLERANCE = 1e-4


class Gaussians(NamedTuple):
    """`releases` alike. A record takes part in each with chance `rate`, and `noise` is over its sensitivity."""

    rate: float
    noise: float
    releases: int


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """An order whose series does not converge is left out, which can only raise epsilon."""
    return "failed to converge" not in record.getMessage()


@contextmanager
def _library() -> Iterator[Any]:
    """It logs through absl, which gives the root logger a lasting handler whenever it finds that it has none."""
    import dp_accounting

    logging.getLogger("absl").addFilter(_is_worth_showing)
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield dp_accounting
    finally:
        logging.root.removeHandler(placeholder)


@lru_cache(maxsize=4096)
def _divergences(rate: float, noise: float, orders: int) -> Floats:
    """At the first so many of the orders."""
    with _library() as library:
        event = library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise))
        return np.array(library.rdp.RdpAccountant(_ORDERS[:orders]).compose(event).rdp)


@lru_cache(maxsize=64)
def _loss_distribution(rate: float, noise: float, grid: float) -> Any:
    with _library() as library:
        distributions = library.pld.privacy_loss_distribution
        return distributions.from_gaussian_mechanism(noise, value_discretization_interval=grid, sampling_prob=rate)


def _by_loss_distribution(parts: tuple[Gaussians, ...], delta: float) -> float:
    """The grid is a small part of the spread of one release's loss. Rounding to it can only raise epsilon."""
    spread = min(math.sqrt(_divergences(part.rate, part.noise, _ORDERS.index(2) + 1)[-1]) for part in parts)
    grid = 10.0 ** math.floor(math.log10(np.clip(spread / 10, *_GRID_RANGE)))
    total, *others = (_loss_distribution(part.rate, part.noise, grid).self_compose(part.releases) for part in parts)
    for other in others:
        total = total.compose(other)
    return float(total.get_epsilon_for_delta(delta))


@lru_cache(maxsize=1 << 16)
def _epsilon(parts: tuple[Gaussians, ...], delta: float, method: Method, orders: int) -> float:
    divergences = sum(_divergences(part.rate, part.noise, orders) * part.releases for part in parts)
    with _library() as library:
        bound = float(library.rdp.compute_epsilon(_ORDERS[:orders], divergences, delta)[0])
    if method != "pld" or not 0 < bound <= _LARGEST_PLD_EPSILON:
        return bound
    return min(bound, _by_loss_distribution(parts, delta))


def epsilon_of_all(
    parts: Iterable[Gaussians], delta: float, method: Method = None, orders: int = len(_ORDERS)
) -> float:
    """Fewer `orders` take less time, and can only give more."""
    counts = Counter[tuple[float, float]]()
    for part in parts:
        counts[part.rate, part.noise] += part.releases
    merged = tuple(Gaussians(*alike, count) for alike, count in sorted(counts.items()) if count)
    return _epsilon(merged, delta, method, orders) if merged else 0.0


def epsilon_after(releases: int, rate: float, noise: float, delta: float, method: Method = None) -> float:
    return epsilon_of_all([Gaussians(rate, noise, releases)], delta, method)


def _check_reachable(excess: Callable[[float], float], delta: float) -> None:
    if excess(NOISE_RANGE[1]) > 0:
        raise OptionError("privacy.epsilon", f"is too small for any noise to reach at delta = {delta}.")


@lru_cache(maxsize=8)
def least_noise(epsilon: float, releases: int, rate: float, delta: float, method: Method = None) -> float:
    """To a ten-thousandth, and never too little. Saved runs of whole clients have the noise of this very search."""
    if method == "pld":
        return noise_beside((), epsilon, releases, rate, delta, method)
    low, high = NOISE_RANGE
    _check_reachable(lambda noise: epsilon_after(releases, rate, noise, delta) - epsilon, delta)
    while high > (1 + _TOLERANCE) * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if epsilon_after(releases, rate, middle, delta) > epsilon else (low, middle)
    return high


@lru_cache(maxsize=4096)
def noise_beside(
    spent: tuple[Gaussians, ...], epsilon: float, releases: int, rate: float, delta: float, method: Method
) -> float:
    """The least noise with which these releases and those `spent` stay within epsilon, in a few evaluations."""
    from scipy.optimize import brentq

    # The high orders take most of the time, and near the budget the best one is at most half of this.
    orders = bisect.bisect(_ORDERS, 2 + 4 * math.log(1 / delta) / epsilon)

    def excess(noise: float) -> float:
        return epsilon_of_all([*spent, Gaussians(rate, noise, releases)], delta, method, orders) - epsilon

    least, most = NOISE_RANGE
    low = high = min(max(1.0, rate * math.sqrt(2 * releases * math.log(1 / delta)) / epsilon), most)
    while excess(high) > 0:
        if high == most:
            _check_reachable(excess, delta)
        low = high
        high = min(2 * high, most)
    while excess(low) <= 0:
        if low == least:
            return least
        high = low
        low = max(low / 1.5, least)
    noise = float(brentq(excess, low, high, rtol=_TOLERANCE)) * (1 + _TOLERANCE)
    while excess(noise) > 0:
        noise *= 1 + _TOLERANCE
    return noise
