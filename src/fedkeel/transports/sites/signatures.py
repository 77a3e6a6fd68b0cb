"""The parties' long-term keys: signing with them, and their fingerprints."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

Roster = Mapping[str, PublicKey]
"""Each site's public key, by its name."""

_ECDSA = ec.ECDSA(hashes.SHA384())
_FINGERPRINT_DIGITS = 40


@dataclass(frozen=True)
class SiteKeys:
    """A site's `site.key`, and the public keys of all sites, which it got by another channel than a run's.

    `coordinator` is the key that signs requests. A folder that was written without one has its `ca.crt` instead.
    """

    own: PrivateKey
    roster: Roster
    coordinator: PublicKey | x509.Certificate


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _with_purpose(purpose: str, message: bytes) -> bytes:
    """A key serves several protocols, Flower's among them, and a signature for one must be worthless in another."""
    return f"fedkeel {purpose}\0".encode() + message


def sign(key: PrivateKey, purpose: str, message: bytes) -> bytes:
    return key.sign(_with_purpose(purpose, message), _ECDSA)


def is_signed(key: PublicKey, purpose: str, message: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, _with_purpose(purpose, message), _ECDSA)
    except InvalidSignature:
        return False
    return True


def fingerprint(keys: Roster) -> str:
    """160 bits of a hash of these names and keys, in groups that can be read aloud."""
    listed = {
        name: key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo).hex() for name, key in keys.items()
    }
    digits = hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()[:_FINGERPRINT_DIGITS]
    return " ".join(digits[start : start + 4] for start in range(0, len(digits), 4))
