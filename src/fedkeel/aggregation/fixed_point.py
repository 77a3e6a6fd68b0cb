"""Numbers as 64-bit words whose sums are exact, so that masks which are added to them cancel."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.state import State

MOST_SUMMANDS = 1 << 22

UNUSABLE = "unusable"
"""The name of the word that is 1 for a client which had to send zeros."""

_BITS_IN_A_WORD = 40
"""The other 24 are for the sign and for the carries of a sum."""


@dataclass(frozen=True)
class FixedPoint:
    """A number as a multiple of `2 ** -fraction_bits`, in `words` digits of base `2 ** 40`, the highest first.

    Attributes:
        limit: What a number must stay under, in absolute value, before it is weighted.
    """

    words: int
    fraction_bits: int
    limit: float

    def encode(self, values: Tensor) -> Tensor:
        """With one more dimension, for the words. Only the last word is rounded."""
        rest = values.double() * 2.0**self.fraction_bits
        digits = []
        for place in self._places[:-1]:
            digits.append((rest / place).trunc())
            rest = rest - digits[-1] * place
        return torch.stack([*digits, rest.round()], -1).long()

    def decode(self, words: Tensor) -> Tensor:
        total = torch.zeros_like(words[..., 0], dtype=torch.float64)
        for digit, place in zip(words.unbind(-1), self._places, strict=True):
            total += digit.double() * place
        return total * 2.0**-self.fraction_bits

    @property
    def _places(self) -> list[float]:
        return [2.0 ** (_BITS_IN_A_WORD * place) for place in reversed(range(self.words))]


ONE_WORD = FixedPoint(words=1, fraction_bits=40, limit=2.0**22)
"""For updates, which are many. Their weights add up to 1 at most, so their sum stays under the limit too."""

FIVE_WORDS = FixedPoint(words=5, fraction_bits=70, limit=2.0**130)
"""For losses, buffers and scores, which are few and may be of any size. It holds every float32."""


def encode(summands: Mapping[str, tuple[FixedPoint, Tensor, Tensor]], usable: Tensor) -> State:
    """The words of k clients. One with a number that is out of range or not finite has zeros, and a 1 in `UNUSABLE`.

    Args:
        summands: By name, an encoding, values `[k, ...]`, and the weights `[k]` to multiply them by.
        usable: `[k]`, and false for a client that is to send zeros in any case.
    """
    k = len(usable)
    for encoding, values, _ in summands.values():
        usable = usable & (values.abs().double() < encoding.limit).reshape(k, values[0].numel()).all(1)
    words = {}
    for name, (encoding, values, weights) in summands.items():
        by_client = (k, *[1] * (values.dim() - 1))
        weighted = values.double() * weights.reshape(by_client)
        words[name] = encoding.encode(weighted.masked_fill_(~usable.reshape(by_client), 0))
    return State(**words, **{UNUSABLE: (~usable).long()})


def decode(words: Mapping[str, Tensor]) -> tuple[State, int]:
    """From the sum of some clients' words: the sums in float64, and how many of those clients sent zeros."""
    by_length = {encoding.words: encoding for encoding in (ONE_WORD, FIVE_WORDS)}
    sums = {name: by_length[each.shape[-1]].decode(each) for name, each in words.items() if name != UNUSABLE}
    return State(**sums), int(words[UNUSABLE])
