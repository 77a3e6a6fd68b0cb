"""How many rows a rule that trims leaves out."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.core.options import OptionError


@dataclass(frozen=True, kw_only=True)
class TrimmingRule(RobustRule):
    """Trims `faulty` rows, or a `fraction` of them, rounded down.

    Args:
        fraction: Another way to give `faulty`: this share of the replies, rounded down. Without either, it is a
            quarter for `trimmed_mean` and a tenth for `ramp`.
    """

    usual_fraction: ClassVar[float]

    fraction: Annotated[float, Field(ge=0, lt=0.5)] | None = None

    def check(self) -> None:
        if self.fraction is not None and self.faulty is not None:
            raise OptionError("fraction", "and faulty both say how many updates to trim. Give one of them.")

    def tolerated(self, count: int) -> int:
        if self.faulty is not None:
            return self.faulty
        fraction = self.usual_fraction if self.fraction is None else self.fraction
        # In binary, 0.29 times 100 is just under 29.
        return min(math.floor(fraction * count + 1e-9), (count - 1) // 2)
