"""Certificates as a consortium's own authority would issue them: RSA, by way of an intermediate, for one name."""

import datetime
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


@cache
def key_of(name):
    return rsa.generate_private_key(65537, 2048)


def certificate(name, issuer, host=None, days=(-1, 90), purpose=x509.oid.ExtendedKeyUsageOID.SERVER_AUTH):
    """An authority's, unless it has a host."""
    names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in (issuer, name)]
    span = [datetime.datetime.now(datetime.UTC) + datetime.timedelta(each) for each in days]
    builder = x509.CertificateBuilder(*names, key_of(name).public_key(), x509.random_serial_number(), *span)
    builder = builder.add_extension(x509.BasicConstraints(ca=host is None, path_length=None), True)
    if host is not None:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), False)
    return builder.sign(key_of(issuer), hashes.SHA256())


def pem(*certificates):
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def private(name, encoding=Encoding.PEM, encryption=None):
    return key_of(name).private_bytes(encoding, PrivateFormat.TraditionalOpenSSL, encryption or NoEncryption())


def issue(folder, host, **changes):
    """The files of the authority, the chain and the key. `changes` are other contents for any of those."""
    contents = {
        "authority": pem(certificate("root", "root")),
        "chain": pem(certificate("hub", "middle", host), certificate("middle", "root")),
        "key": private("hub"),
    } | changes
    for name, content in contents.items():
        (folder / f"{name}.pem").write_bytes(content)
    return tuple(folder / f"{name}.pem" for name in contents)
