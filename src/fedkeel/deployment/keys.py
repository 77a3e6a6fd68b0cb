"""The files of a site's key and of the coordinator's signing key."""

from pathlib import Path

from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.programs import DeploymentError
from fedkeel.transports.sites.signatures import PrivateKey, new_key


def write_new_key(path: Path) -> PrivateKey:
    key = new_key()
    path.touch(0o600, exist_ok=False)
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    return key


def write_public_half(path: Path, key: PrivateKey) -> None:
    path.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")


def read_private_key(path: Path) -> PrivateKey:
    try:
        key = load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, PrivateKey):
        raise DeploymentError(f"{path} is no OpenSSH ECDSA key without a password. Remove it to make another.")
    return key


def make_key(site: SiteFolder) -> Path:
    """The file of its public half. A key that is there already is kept."""
    if not site.key.exists():
        write_new_key(site.key)
    write_public_half(site.public_key, read_private_key(site.key))
    return site.public_key
