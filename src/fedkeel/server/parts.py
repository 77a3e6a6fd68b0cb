"""The parts of a round that an experiment chooses and a plugin may replace."""

from dataclasses import dataclass

from fedkeel.core.state import State
from fedkeel.core.transform import Pipeline
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.aggregators import Aggregator


class Accountant:
    """Counts what the rounds use up, and ends the run when nothing is left. This base class sets no limit."""

    def allows(self, round: int) -> bool:
        """Whether this, the next round, may be run."""
        return True

    def spent(self, rounds: int) -> dict[str, float]:
        """Metrics of what these rounds have used."""
        return {}

    def snapshot(self) -> State:
        return State()

    def restore(self, saved: State) -> None:
        """Go back to a snapshot."""


@dataclass(frozen=True)
class RoundParts:
    sampler: Sampler
    transforms: Pipeline
    aggregator: Aggregator
    accountant: Accountant
