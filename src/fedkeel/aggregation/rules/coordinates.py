"""Rules that treat each coordinate by itself (Yin et al., 2018)."""

from dataclasses import dataclass

from fedkeel.aggregation.rule import RuleResult
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.aggregation.rules.trimming import TrimmingRule
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class Median(RobustRule):
    """Each coordinate's middle value, or the mean of the middle two."""

    name = "median"

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        return RuleResult(stack.median())


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(TrimmingRule):
    """Each coordinate's mean without its lowest and its highest quarter."""

    name = "trimmed_mean"
    usual_fraction = 0.25

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        return RuleResult(stack.middle(self.tolerated(len(stack))))
