"""The primitives of the protocol, each one call to `cryptography`."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

Words = NDArray[np.uint64]

KEY_BYTES = 32

_WORD = np.dtype("<u8")
_ONLY_NONCE = bytes(12)


def shared_secret(own: X25519PrivateKey, other: bytes) -> bytes:
    """X25519. It raises `ValueError` for a point of low order."""
    return own.exchange(X25519PublicKey.from_public_bytes(other))


def derived_key(secret: bytes, label: bytes) -> bytes:
    """HKDF-SHA256, without a salt."""
    return HKDF(hashes.SHA256(), KEY_BYTES, None, label).derive(secret)


def stream(key: bytes, words: int, first_counter: bytes = bytes(16)) -> Words:
    """The key stream of AES-256 in counter mode. A key must be used for one message only."""
    encryptor = Cipher(algorithms.AES(key), modes.CTR(first_counter)).encryptor()
    return np.frombuffer(encryptor.update(bytes(words * _WORD.itemsize)), _WORD)


def encrypted(key: bytes, secret: bytes) -> bytes:
    """AES-256-GCM. The nonce is fixed, so a key must be used for one secret only."""
    return AESGCM(key).encrypt(_ONLY_NONCE, secret, None)


def decrypted(key: bytes, ciphertext: bytes) -> bytes | None:
    try:
        return AESGCM(key).decrypt(_ONLY_NONCE, ciphertext, None)
    except InvalidTag:
        return None
