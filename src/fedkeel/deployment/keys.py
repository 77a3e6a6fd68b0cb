"""The coordinator's certificate, and each site's own key."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.programs import LOOPBACK, DeploymentError

VALID_DAYS = 825


def write_secret(path: Path, content: bytes) -> None:
    path.touch(0o600, exist_ok=False)
    path.write_bytes(content)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, and the server's with its key. The authority's key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def signed(name: str, key: ec.EllipticCurvePrivateKey, *extensions: tuple[x509.ExtensionType, bool]) -> bytes:
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN=fedkeel {each}") for each in (name, "authority"))
        # A day's grace, for sites whose clocks are behind.
        span = now - datetime.timedelta(1), now + datetime.timedelta(VALID_DAYS)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *span)
        for extension, critical in (
            *extensions,
            (x509.BasicConstraints(ca=key is authority, path_length=None), True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False),
        ):
            builder = builder.add_extension(extension, critical)
        return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    names = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys([host, LOOPBACK])))
    serves = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        signed("authority", authority, (signs_certificates, True)),
        signed("coordinator", server, (names, False), (serves, False)),
        server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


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
