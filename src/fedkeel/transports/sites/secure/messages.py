"""What the coordinator and the sites tell each other about a secure sum."""

from typing import Annotated

from pydantic import Field

from fedkeel.server.secure_sum import FEWEST_CLIENTS
from fedkeel.transports.sites.wire import Message

_Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$")]
_Share = Annotated[float, Field(ge=0, le=1.001)]


class SessionKey(Message):
    """A site's public X25519 key, signed with its `site.key`."""

    key: Annotated[_Hex, Field(min_length=64, max_length=64)]
    signature: Annotated[_Hex, Field(max_length=512)]


class SiteWeights(Message):
    """As `server.secure_sum.Weights`, for one site."""

    in_cohort: _Share = 1.0
    in_population: _Share = 1.0
    rows: Annotated[float, Field(ge=0)] = 0.0


class SumRequest(Message):
    """The part of a request that is the same for every site of a sum.

    Attributes:
        session: Random, and new whenever the coordinator starts.
        asked: The sites, with their weights.
        keys: Of those that are to mask their replies: the cohort. Any other answers with its key.
        quorum: How many of them are enough.
        shapes: For scores, what is added up. A site sends zeros for what it lacks.
    """

    session: Annotated[_Hex, Field(min_length=32, max_length=32)]
    round: int
    asked: dict[str, SiteWeights]
    keys: dict[str, SessionKey]
    quorum: Annotated[int, Field(ge=FEWEST_CLIENTS)]
    shapes: dict[str, list[Annotated[int, Field(ge=0)]]]

    @property
    def has_self_masks(self) -> bool:
        return self.quorum < len(self.asked)


class UnmaskBody(Message):
    """Who answered the request with this ticket."""

    ticket: int
    answered: list[str]


class SumAnswer(Message):
    """An answer with masked words has none of these. Any other has no tensors.

    Attributes:
        new_key: The request did not have this site's key, so it has to be made again.
        summed_with: This reply has been in a sum of these sites, and it will be in no other.
        ciphertext: With `confirmations`, its `Disclosure`.
    """

    new_key: SessionKey | None = None
    summed_with: list[str] | None = None
    ciphertext: _Hex = ""
    confirmations: _Hex = ""
