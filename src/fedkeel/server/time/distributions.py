"""A setting of a group that may be drawn at random, for each client or for each visit."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Keys
from fedkeel.core.options import IgnoredOption, NonNegative, OptionError, Options, Positive, build

_PARAMETERS = {"exponential": ("mean",), "lognormal": ("median", "sigma"), "uniform": ("low", "high")}
_WIDEST_SIGMA = 20


@dataclass(frozen=True, kw_only=True)
class Distribution(Options):
    distribution: Literal["exponential", "lognormal", "uniform"]
    mean: Positive | None = None
    median: Positive | None = None
    sigma: NonNegative | None = None
    low: NonNegative | None = None
    high: Positive | None = None
    per: Literal["client", "visit"] = "client"

    def check(self) -> None:
        own = _PARAMETERS[self.distribution]
        for key in (key for keys in _PARAMETERS.values() for key in keys):
            if key in own and getattr(self, key) is None:
                raise OptionError(key, f"is required: {self.distribution} takes {' and '.join(own)}.")
            if key not in own and getattr(self, key) is not None:
                raise IgnoredOption(key, f"would be ignored: {self.distribution} takes {' and '.join(own)}.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise OptionError("low", f"is {self.low:g}, which is above high.")
        if (self.sigma or 0) > _WIDEST_SIGMA:
            raise OptionError("sigma", f"is that of the logarithm, and at most {_WIDEST_SIGMA}. 1 is already wide.")

    def draw(self, keys: Keys) -> Floats:
        """One number for each key, so that a client's does not depend on who else is asked."""
        uniform = streams.uniform(keys)
        if self.mean is not None:
            return -self.mean * np.log(uniform)
        if self.low is not None and self.high is not None:
            return self.low + (self.high - self.low) * uniform
        assert self.median is not None and self.sigma is not None
        angle = 2 * np.pi * streams.uniform(streams.derive(keys, "angle"))
        drawn: Floats = self.median * np.exp(self.sigma * np.sqrt(-2 * np.log(uniform)) * np.cos(angle))
        return drawn


def number_or_distribution(value: float | dict[str, Any], key: str) -> float | Distribution:
    return build(Distribution, value, key) if isinstance(value, dict) else value
