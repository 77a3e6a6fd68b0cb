"""RAMP: the weighted mean without the longest updates."""

from dataclasses import dataclass

import numpy as np

from fedkeel.aggregation.rule import RuleResult
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.aggregation.rules.trimming import TrimmingRule
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class Ramp(TrimmingRule):
    """Drops the tenth of the updates that have the largest norms, and averages the rest."""

    name = "ramp"
    usual_fraction = 0.1

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        trusted = np.ones(len(stack), bool)
        if dropped := self.tolerated(len(stack)):
            trusted[np.argsort(stack.norms(), kind="stable")[-dropped:]] = False
        return stack.mean_of(trusted)
