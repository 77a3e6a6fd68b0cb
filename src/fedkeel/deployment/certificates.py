"""The coordinator's TLS certificate: one that fedkeel makes, or the consortium's own."""

import datetime
import ipaddress
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedkeel.core.phrases import some
from fedkeel.deployment.programs import LOOPBACK, DeploymentError, scratch

VALID_DAYS = 825

_PEM = b"-----BEGIN"


@dataclass(frozen=True)
class Certificates:
    """`chain` is the server's certificate, and then any between it and an authority."""

    authorities: list[x509.Certificate]
    chain: list[x509.Certificate]
    key: PrivateKeyTypes

    @property
    def names(self) -> list[str]:
        """The hosts for which it is valid."""
        found = [each.value for each in self.chain[0].extensions if isinstance(each.value, x509.SubjectAlternativeName)]
        return [str(name.value) for names in found for name in names]

    @property
    def expiry(self) -> datetime.datetime:
        last_authority = max(each.not_valid_after_utc for each in self.authorities)
        return min(last_authority, *(each.not_valid_after_utc for each in self.chain))

    def write_authorities(self, path: Path) -> None:
        path.write_bytes(_as_pem(self.authorities))

    def write_server(self, chain: Path, key: Path) -> None:
        chain.write_bytes(_as_pem(self.chain))
        key.touch(0o600, exist_ok=False)
        key.write_bytes(self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def _as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def new_certificates(host: str) -> Certificates:
    """For the host and for loopback. The authority's key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def signed(
        name: str, key: ec.EllipticCurvePrivateKey, *extensions: tuple[x509.ExtensionType, bool]
    ) -> x509.Certificate:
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
        return builder.sign(authority, hashes.SHA384())

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    names = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys([host, LOOPBACK])))
    serves = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
    return Certificates(
        [signed("authority", authority, (signs_certificates, True))],
        [signed("coordinator", server, (names, False), (serves, False))],
        server,
    )


def _content(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as failure:
        raise DeploymentError(f"Cannot read {path}: {failure.strerror}.") from None


def certificates_in(path: Path) -> list[x509.Certificate]:
    """Nothing else of the file is kept, since a private key may be in it too."""
    content = _content(path)
    try:
        if _PEM in content:
            return x509.load_pem_x509_certificates(content)
        return [x509.load_der_x509_certificate(content)]
    except ValueError:
        raise DeploymentError(f"{path} holds no certificate in PEM or DER form.") from None


def _key_in(path: Path) -> PrivateKeyTypes:
    content = _content(path)
    load = serialization.load_pem_private_key if _PEM in content else serialization.load_der_private_key
    try:
        return load(content, None)
    except TypeError:
        raise DeploymentError(
            f"{path} has a password, which a service cannot type. Give a copy without one: openssl pkey -in FILE"
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise DeploymentError(f"{path} holds no private key in PEM or DER form.") from None


def client_context(authorities: list[x509.Certificate]) -> ssl.SSLContext:
    """It trusts these alone, even if they are not roots."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=_as_pem(authorities).decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def read_certificates(authority: Path, certificate: Path, key: Path, host: str | None) -> Certificates:
    """Only such as a site would accept today, under the name `host` if that is known."""
    authorities, chain, private = certificates_in(authority), certificates_in(certificate), _key_in(key)
    # The server's own must come first, and authorities deliver a chain in either order.
    chain.sort(key=lambda each: each.public_key() != private.public_key())
    if chain[0].public_key() != private.public_key():
        raise DeploymentError(f"{key} is not the key of any certificate in {certificate}.")
    start, end = chain[0].not_valid_before_utc, chain[0].not_valid_after_utc
    if not start <= (now := datetime.datetime.now(datetime.UTC)) <= end:
        raise DeploymentError(
            f"{certificate} is valid from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC, and it is now "
            f"{now:%Y-%m-%d %H:%M}."
        )
    found = Certificates(authorities, chain, private)
    try:
        _shake_hands(found, host)
    except ssl.SSLCertVerificationError as failure:
        if "mismatch" in failure.verify_message:
            raise DeploymentError(f"{certificate} is for {some(found.names) or 'no host'}, not for {host}.") from None
        raise DeploymentError(
            f"A site that trusts {authority} would not accept {certificate}: {failure.verify_message}. That file must "
            "also hold any certificates between the server's and the authority's."
        ) from None
    except ssl.SSLError as failure:
        raise DeploymentError(f"TLS cannot use {certificate} and {key}: {failure.reason}.") from None
    return found


def _shake_hands(certificates: Certificates, host: str | None) -> None:
    """In memory, so that the judge is the very code that judges at a site."""
    client, server = client_context(certificates.authorities), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client.check_hostname = host is not None
    with scratch() as folder:
        certificates.write_server(folder / "chain", folder / "key")
        server.load_cert_chain(folder / "chain", folder / "key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)
    for end in 3 * ends:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()
