"""A request as it travels: a signature, and then the bytes that it covers, which are the header and the tensors.

A deployment that was written without a signing key signs with `server.key`. Its sites hold only `ca.crt`, so the
request also brings the certificate of that key.
"""

import getpass
import hashlib
import socket
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from fedkeel.transports.sites import signatures
from fedkeel.transports.sites.messages import Refusal, Sender
from fedkeel.transports.sites.signatures import PrivateKey, PublicKey

_MARK = b"fedkeel signed 1\0"
_PURPOSE = "request"
_LENGTH_BYTES = 2
_COORDINATOR, _AUTHORITY = "CN=fedkeel coordinator", "CN=fedkeel authority"


def digest(message: bytes) -> str:
    return hashlib.sha256(message).hexdigest()


def coordinator_fingerprint(key: PublicKey) -> str:
    return signatures.fingerprint({"coordinator": key})


def this_account() -> Sender:
    try:
        account = getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a number that has no name.
        account = "(no name)"
    return Sender(account=account[:100], host=socket.gethostname()[:255])


@dataclass(frozen=True)
class Signer:
    """The coordinator's key, and its certificate if the sites know it only by that."""

    key: PrivateKey
    certificate: x509.Certificate | None = None

    def signed(self, content: bytes) -> bytes:
        signature = signatures.sign(self.key, _PURPOSE, digest(content).encode())
        certificate = b"" if self.certificate is None else self.certificate.public_bytes(Encoding.DER)
        parts = [len(part).to_bytes(_LENGTH_BYTES) + part for part in (signature, certificate)]
        return b"".join([_MARK, *parts, content])


@dataclass(frozen=True)
class Opened:
    """What the coordinator signed, its SHA-256, and the key that signed it."""

    content: bytes
    digest: str
    key: PublicKey


def _parts(message: bytes) -> tuple[bytes, bytes, bytes]:
    """The signature, the certificate and the content."""
    parts = []
    start = len(_MARK)
    for _ in range(2):
        length = int.from_bytes(message[start : start + _LENGTH_BYTES])
        start += _LENGTH_BYTES
        parts.append(message[start : start + length])
        start += length
    return parts[0], parts[1], message[start:]


def unverified_content(message: bytes) -> bytes:
    return _parts(message)[2] if message.startswith(_MARK) else message


def opened(message: bytes, trusted: PublicKey | x509.Certificate) -> Opened:
    """`trusted` is the coordinator's key, or else the certificate of the deployment's own authority."""
    if not message.startswith(_MARK):
        raise Refusal("unsigned", "It has no signature. Has the coordinator an earlier fedkeel?")
    signature, certificate, content = _parts(message)
    key = _certified_key(certificate, trusted) if isinstance(trusted, x509.Certificate) else trusted
    content_digest = digest(content)
    if key is None or not signatures.is_signed(key, _PURPOSE, content_digest.encode(), signature):
        raise Refusal("bad signature", "It was not signed with the coordinator's key, or was altered afterwards.")
    return Opened(content, content_digest, key)


def _certified_key(encoded: bytes, authority: x509.Certificate) -> PublicKey | None:
    """Only fedkeel's own authority will do: it signed one certificate, and its key was then thrown away."""
    try:
        certificate = x509.load_der_x509_certificate(encoded)
        certificate.verify_directly_issued_by(authority)
        names = certificate.subject.rfc4514_string(), authority.subject.rfc4514_string()
        key = certificate.public_key()
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return None
    return key if names == (_COORDINATOR, _AUTHORITY) and isinstance(key, PublicKey) else None
