"""Who trains in a round, and whose replies the server gets."""

from typing import TYPE_CHECKING, Any

from fedkeel.core.arrays import Floats
from fedkeel.core.state import State
from fedkeel.data.preprocessing import Remarks
from fedkeel.server.collector import Collector
from fedkeel.server.log import RoundLog

if TYPE_CHECKING:
    from fedkeel.server.server import Server


class Scheduler:
    """This base class knows no time: the sampler's cohort trains, and the round waits for all of it.

    Attributes:
        remarks: On the files that it has read.
    """

    def __init__(self, server: "Server") -> None:
        self.server = server
        self.remarks = Remarks()

    def begin(self, round: int) -> RoundLog:
        server = self.server
        return RoundLog(round, server.clients, *server.assigner.assign(server.parts.sampler.sample(round), round))

    def collector(self, log: RoundLog, message: State, bytes_down: Floats) -> Collector:
        """For the round that it has just begun. `bytes_down` is what each of the cohort has to fetch."""
        return Collector(self.server, log, message)

    def weights(self, log: RoundLog) -> Floats:
        """The cohort's, in the mean of their updates."""
        return self.server.history.weights(log.work.clients)

    def metrics(self, log: RoundLog) -> dict[str, Any]:
        """Of the round that has just ended. Its log is empty if the clients' fates may not be recorded."""
        return {}

    def hashes(self) -> dict[str, str]:
        """Of the files that it has read."""
        return {}

    def snapshot(self) -> State:
        return State()

    def restore(self, saved: State) -> None:
        """Go back to a snapshot."""
