"""A site's key for one session, and the secrets that it shares with the other sites."""

import json
from collections.abc import Mapping, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedkeel.core.phrases import some
from fedkeel.transports.sites import signatures
from fedkeel.transports.sites.messages import Refusal
from fedkeel.transports.sites.secure import primitives
from fedkeel.transports.sites.secure.messages import SessionKey
from fedkeel.transports.sites.signatures import SiteKeys

_PURPOSE = "session key"


class Session:
    """The private key is only ever in memory, so a site that starts again cannot repeat a mask.

    Args:
        session: The coordinator's name for it.
        sites: All of the run.
    """

    def __init__(self, name: str, keys: SiteKeys, run: str, session: str, sites: Sequence[str]) -> None:
        self._name = name
        self._roster = keys.roster
        self.scope = run, session, list(sites)
        if lacking := [site for site in sites if site != name and site not in keys.roster]:
            raise Refusal("no roster", f"This site's keys/ folder has no public key of {some(lacking)}.")
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw().hex()
        signature = signatures.sign(keys.own, _PURPOSE, self._statement(name, public))
        self.key = SessionKey(key=public, signature=signature.hex())
        self._shared: dict[str, tuple[SessionKey, bytes]] = {}

    def _statement(self, site: str, public: str) -> bytes:
        return json.dumps([*self.scope, site, public]).encode()

    def shared_with(self, cohort: Mapping[str, SessionKey]) -> dict[str, bytes]:
        return {site: self._secret(site, key) for site, key in cohort.items() if site != self._name}

    def _secret(self, site: str, key: SessionKey) -> bytes:
        if site not in self._shared or self._shared[site][0] != key:
            signer = self._roster.get(site) if site in self.scope[2] else None
            statement = self._statement(site, key.key)
            if signer is None or not signatures.is_signed(signer, _PURPOSE, statement, bytes.fromhex(key.signature)):
                raise Refusal("other roster", f"The session key of {site} is not signed with its key in keys/.")
            self._shared[site] = key, primitives.shared_secret(self._private, bytes.fromhex(key.key))
        return self._shared[site][1]
