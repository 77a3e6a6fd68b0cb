"""An algorithm whose rounds are asynchronous."""

from dataclasses import dataclass

from fedkeel.core.algorithm import Algorithm


@dataclass(frozen=True, kw_only=True)
class BufferedAlgorithm(Algorithm):
    """Its cohort is the next `buffer` arrivals, which trained from the messages of this round and of earlier ones.

    What `cohort.aggregate` gives for an update is its sum, each damped for its staleness, over `buffer`.
    """

    buffer: int
