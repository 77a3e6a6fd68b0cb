"""The parts of a round that an experiment chooses and a plugin may replace."""

from dataclasses import dataclass
from typing import Any

from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.core.transform import Pipeline
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.aggregators import Aggregator


class Accountant:
    """Counts what the rounds use up, and ends the run when nothing is left. This base class sets no limit."""

    def allows(self, round: int) -> bool:
        """Whether this, the next round, may be run."""
        return True

    def permit(self, work: Work, round: int) -> Any:
        """What these clients' training may use in this round, if the trainer has to be told."""
        return None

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
