"""How much of each change a control variate or a dual takes up."""

from typing import Literal

from fedkeel.core.algorithm import Cohort
from fedkeel.core.options import Ratio

Damping = Ratio | Literal["auto"]

_PER_ROUND = 0.02
MOST_AUTOMATIC = 0.1


def damping_for(cohort: Cohort, setting: Damping | None) -> float:
    """This round's factor.

    On a network, a correction that builds up within a few rounds costs accuracy, and one that is seldom updated
    needs larger changes to build up at all. So `auto` follows the rounds since the clients were last asked.
    """
    if setting != "auto":
        return setting or 1.0
    absence = cohort.context.round - cohort.last_round
    return min(_PER_ROUND * float(absence.double().mean()), MOST_AUTOMATIC)
