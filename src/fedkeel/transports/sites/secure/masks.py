"""The masks of one sum: how a site adds them, and how the coordinator removes those that do not cancel."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fedkeel.transports.sites.secure import primitives
from fedkeel.transports.sites.secure.primitives import KEY_BYTES, Words


@dataclass(frozen=True)
class Disclosure:
    """What a site sends in the second exchange, once it is told who answered.

    Its seed and its keys with the absent are encrypted under a key that takes a confirmation from every other site on
    its list. So nothing is disclosed unless all of them were told the same list, and that takes no third exchange.

    Attributes:
        confirmations: Its part of the key of each other site on the list, in the list's order.
    """

    ciphertext: bytes
    confirmations: bytes


class Masks:
    """One site's masks for one sum.

    Args:
        shared: By each other site of the cohort, the secret of the two.
        label: All that the sites have to agree on. If one saw anything else, the masks do not cancel.
        with_self_mask: Whether the sum may go on without some of the cohort.
    """

    def __init__(self, name: str, shared: Mapping[str, bytes], label: str, with_self_mask: bool) -> None:
        self._name = name
        self._shared = shared
        self._label = label
        self._seed = secrets.token_bytes(KEY_BYTES) if with_self_mask else None

    def _key(self, other: str, *purpose: object) -> bytes:
        return primitives.derived_key(self._shared[other], json.dumps([self._label, *purpose]).encode())

    def _round_key(self, other: str) -> bytes:
        return self._key(other, "mask", sorted([self._name, other]))

    def added_to(self, words: Words) -> Words:
        masked = words.copy()
        for other in self._shared:
            _add_pair_mask(masked, self._round_key(other), adds=self._name < other)
        if self._seed is not None:
            masked += primitives.stream(self._seed, len(words))
        return masked

    def disclosure(self, answered: Collection[str]) -> Disclosure:
        """It must be given for one list only."""
        assert self._seed is not None
        listed = sorted(answered)
        others = [name for name in listed if name != self._name]
        absent = sorted(self._shared.keys() - answered)

        def confirmation(other: str, receiver: str) -> bytes:
            return self._key(other, "confirmation", listed, sorted([self._name, other]), receiver)

        key = _key_from([confirmation(other, self._name) for other in others])
        ciphertext = primitives.encrypted(key, b"".join([self._seed, *map(self._round_key, absent)]))
        return Disclosure(ciphertext, b"".join(confirmation(other, other) for other in others))


def _add_pair_mask(words: Words, key: bytes, adds: bool) -> None:
    if adds:
        words += primitives.stream(key, len(words))
    else:
        words -= primitives.stream(key, len(words))


def _key_from(confirmations: Sequence[bytes]) -> bytes:
    return primitives.derived_key(b"".join(confirmations), b"disclosure")


def _keys_in(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]


def unmasked(total: Words, cohort: Collection[str], disclosures: Mapping[str, Disclosure]) -> Words:
    """The sum of the words of those who answered. It raises `ValueError` if their disclosures do not fit together."""
    listed = sorted(disclosures)
    absent = sorted({*cohort} - {*listed})
    confirmations = {}
    for name in listed:
        others = [other for other in listed if other != name]
        confirmations[name] = dict(zip(others, _keys_in(disclosures[name].confirmations), strict=True))
    total = total.copy()
    for name in listed:
        key = _key_from([confirmations[other][name] for other in listed if other != name])
        secret = primitives.decrypted(key, disclosures[name].ciphertext)
        if secret is None or len(secret) != KEY_BYTES * (1 + len(absent)):
            raise ValueError(f"the disclosure of {name} cannot be read")
        seed, *round_keys = _keys_in(secret)
        total -= primitives.stream(seed, len(total))
        for other, round_key in zip(absent, round_keys, strict=True):
            _add_pair_mask(total, round_key, adds=other < name)
    return total
