"""The key with which a coordinator signs its requests, and the hashes of a site's code, in the parties' folders."""

import logging
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedkeel.config.tables import read_tables
from fedkeel.deployment.folders import CoordinatorFolder, SiteFolder
from fedkeel.deployment.keys import read_private_key, write_new_key, write_public_half
from fedkeel.deployment.programs import DeploymentError
from fedkeel.deployment.roster import read_public_key
from fedkeel.transports.sites import held_code
from fedkeel.transports.sites.envelope import Signer
from fedkeel.transports.sites.run_config import references_by_key
from fedkeel.transports.sites.signatures import PrivateKey, PublicKey

log = logging.getLogger("fedkeel.site")


def write_signing_key(hub: CoordinatorFolder, sites: Iterable[SiteFolder]) -> None:
    key = write_new_key(hub.signing_key)
    for site in sites:
        write_public_half(site.coordinator_key, key)


def signer_of(hub: CoordinatorFolder) -> Signer:
    """A folder that was written without a signing key signs with that of its certificate."""
    if hub.signing_key.exists():
        return Signer(read_private_key(hub.signing_key))
    try:
        key = load_pem_private_key(hub.key.read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, PrivateKey):
        raise DeploymentError(f"{hub.path} has no {hub.signing_key.name}, and {hub.key.name} cannot sign in its place.")
    return Signer(key, _certificate(hub.certificate))


def trusted_by(site: SiteFolder) -> PublicKey | x509.Certificate:
    return read_public_key(site.coordinator_key) if site.coordinator_key.exists() else _certificate(site.authority)


def _certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise DeploymentError(f"{path} is missing, or is no certificate.") from None


def hold_code(site: SiteFolder) -> None:
    """Take the files that the site's experiment names as they are now."""
    held_code.write_hashes(site.code_hashes, held_code.hashes_of(references_by_key(read_tables(site.experiment))))


def held_hashes(site: SiteFolder) -> dict[Path, str]:
    """A folder that was written without them gets them at its first start."""
    if not site.code_hashes.exists():
        hold_code(site)
        log.info("Wrote %s. From now on this site runs its .py files only as they are now.", site.code_hashes)
    return held_code.read_hashes(site.code_hashes)
