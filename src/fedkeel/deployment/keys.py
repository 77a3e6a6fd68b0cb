"""Each site's own key."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.programs import DeploymentError


def write_secret(path: Path, content: bytes) -> None:
    path.touch(0o600, exist_ok=False)
    path.write_bytes(content)


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise DeploymentError(f"{path} is no OpenSSH ECDSA key without a password. Remove it to make another.")
    return key


def make_key(site: SiteFolder) -> Path:
    """The file of its public half. A key that is there already is kept."""
    if not site.key.exists():
        new = ec.generate_private_key(ec.SECP384R1())
        write_secret(site.key, new.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    key = read_private_key(site.key)
    site.public_key.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")
    return site.public_key
