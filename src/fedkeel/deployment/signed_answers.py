"""A site signs each answer with its `site.key`. Flower takes a registered node's word for whose reply it carries."""

from fedkeel.transports.sites import signatures
from fedkeel.transports.sites.envelope import digest
from fedkeel.transports.sites.signatures import PrivateKey, PublicKey

_PURPOSE = "answer"


def signed(answer: bytes, key: PrivateKey) -> bytes:
    signature = signatures.sign(key, _PURPOSE, digest(answer).encode())
    return len(signature).to_bytes(1) + signature + answer


def verified(message: bytes, key: PublicKey) -> bytes | None:
    """The answer, if this key signed it. One that is replayed has the ticket of an earlier request."""
    start = 1 + int.from_bytes(message[:1])
    answer = message[start:]
    return answer if signatures.is_signed(key, _PURPOSE, digest(answer).encode(), message[1:start]) else None
