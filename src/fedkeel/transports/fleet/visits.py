"""One device's visit, from the request that it was given to what became of its reply."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from fedkeel.core.messages import FitRequest
from fedkeel.transports.devices.format import Reply, Request


@dataclass(frozen=True)
class Receipt:
    """What became of a device's reply.

    Attributes:
        reason: `accepted`, or one word for [why not](device-server.md#rejections).
        detail: The same in a sentence, for a log.
    """

    reason: str
    detail: str

    @property
    def accepted(self) -> bool:
        """Whether the round has taken the reply. A robust aggregator may still leave it out."""
        return self.reason == "accepted"


@dataclass(eq=False)
class Visit:
    """It is for one client.

    Attributes:
        expires: When it stops holding a place, or may be offered again after an overflow, by the monotonic clock.
        reply: The one that was accepted.
        fault: Why its latest reply was rejected.
    """

    client: int
    fit: FitRequest
    request: Request
    expires: float
    reply: Reply | None = None
    fault: str | None = None

    @property
    def is_non_finite(self) -> bool:
        return self.reply is None and self.fault == "non-finite"


def is_finite(reply: Reply) -> bool:
    """As in the round's own check, a norm that overflows counts as not finite."""
    with np.errstate(all="ignore"):
        squares = float(reply.residual @ reply.residual)
    # With a margin, since the round adds the squares in another order.
    is_small = squares < float(np.finfo(np.float32).max) / 2
    return is_small and (reply.figures is None or all(map(math.isfinite, astuple(reply.figures))))
