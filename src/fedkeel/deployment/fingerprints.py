"""What two parties read to each other, to know that their files arrived unchanged."""

from cryptography.hazmat.primitives import hashes

from fedkeel.deployment.certificates import certificates_in
from fedkeel.deployment.folders import CoordinatorFolder, SiteFolder
from fedkeel.deployment.keys import read_private_key
from fedkeel.deployment.roster import read_public_key
from fedkeel.transports.sites.envelope import coordinator_fingerprint
from fedkeel.transports.sites.signatures import fingerprint


def own_fingerprint(site: SiteFolder) -> str:
    """From the private key, since that is the one with which the site signs."""
    return fingerprint({site.settings["name"]: read_private_key(site.key).public_key()})


def _of_signing_key(party: SiteFolder | CoordinatorFolder) -> str:
    if isinstance(party, SiteFolder) and party.coordinator_key.exists():
        return coordinator_fingerprint(read_public_key(party.coordinator_key))
    if isinstance(party, CoordinatorFolder) and party.signing_key.exists():
        return coordinator_fingerprint(read_private_key(party.signing_key).public_key())
    return "none: requests are signed with the key that the authority certified"


def fingerprints(party: SiteFolder | CoordinatorFolder) -> list[tuple[str, str]]:
    """What each is of, and its digits. An authority's is the SHA-256 of its certificate, as other tools show it."""
    found = [("Authority", each.fingerprint(hashes.SHA256()).hex(" ", 2)) for each in certificates_in(party.authority)]
    found.append(("Signing key", _of_signing_key(party)))
    roster = dict(party.roster)
    of_sites = {site: fingerprint({site: key}) for site, key in roster.items()}
    if isinstance(party, SiteFolder):
        name = party.settings["name"]
        own = own_fingerprint(party) if party.key.exists() else "none: there is no site.key yet"
        found.append((f"This site, {name}", own))
        if roster and of_sites.get(name) != own:
            of_sites[name] = f"{of_sites.get(name, 'none')}: NOT THIS SITE'S KEY"
    found += [(f"Site {site}", digits) for site, digits in of_sites.items()]
    return [*found, ("Roster", fingerprint(roster) if roster else "none: keys/ has no keys")]
