"""Reaching the sites from `fedkeel run`, through a ServerApp that lives as long as the run."""

import datetime
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from fedkeel.core.phrases import some
from fedkeel.deployment import relay_app, signed_answers
from fedkeel.deployment.folders import CoordinatorFolder
from fedkeel.deployment.logs import logged_to
from fedkeel.deployment.programs import DeploymentError, is_listening, listening_at, require_flower, scratch
from fedkeel.deployment.signing import signer_of
from fedkeel.transports.sites.audit import CoordinatorAudit
from fedkeel.transports.sites.rpc import Channel, log
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.signatures import PublicKey

if TYPE_CHECKING:
    from fedkeel.deployment.flower_internals import Control, NodeInfo

_SECONDS_TO_START = 120


@contextmanager
def _unbroken() -> Iterator[None]:
    import httpx

    try:
        yield
    except (EOFError, OSError, httpx.TransportError):
        raise DeploymentError("fedkeel deploy serve has stopped. Start it again, then resume the run.") from None


class _RelayChannel(Channel):
    def __init__(self, relay: "Connection[bytes, bytes]", control: "Control", hub: CoordinatorFolder) -> None:
        self.signer = signer_of(hub)
        self.audit_log = hub.audit_log
        self._relay = relay
        self._control = control
        self._roster = hub.roster
        self._keys: dict[str, PublicKey] = {}
        self._sent_at: dict[str, float] = {}
        self._nodes: dict[str, NodeInfo] = {}
        self._listed_at = 0.0

    def send(self, site: str, request: bytes, seconds: float) -> None:
        self._sent_at[site] = time.time()
        with _unbroken():
            self._relay.send_bytes(json.dumps([site, seconds]).encode())
            self._relay.send_bytes(request)

    def receive(self, seconds: float) -> tuple[str, bytes] | None:
        with _unbroken():
            if not self._relay.poll(seconds):
                return None
            site = self._relay.recv_bytes().decode()
            message = self._relay.recv_bytes()
        return site, message and self._verified(site, message)

    def _verified(self, site: str, message: bytes) -> bytes:
        """Empty, as a failure is, unless the site signed it."""
        if site not in self._keys and site in self._roster:
            self._keys[site] = self._roster[site]
        if site in self._keys and (answer := signed_answers.verified(message, self._keys[site])) is not None:
            return answer
        why = "it is not signed with that site's key in keys/"
        log.warning("Refused an answer under the name of %s: %s.", site, why)
        CoordinatorAudit(self.audit_log, self.signer).unasked(site, "bad signature", why)
        return b""

    def why_silent(self, site: str) -> str:
        # One list serves all the sites that are named together.
        if abs(time.time() - self._listed_at) > 1:
            with _unbroken():
                self._nodes = self._control.nodes()
            self._listed_at = time.time()
        return why_silent(self._nodes.get(site), site in self._roster, self._sent_at[site], self._listed_at)


def why_silent(node: "NodeInfo | None", has_key: bool, sent_at: float, now: float) -> str:
    if node is None:
        if has_key:
            return "its file in keys/ is not registered, and the log of fedkeel deploy serve says why"
        return "keys/ has no key for it yet"
    if not node.last_activated_at:
        return (
            "it has not connected since fedkeel deploy serve started. If it is running, its own log says why: the "
            "network, the certificate, its clock or another key"
        )
    if node.status != "online":
        since = datetime.datetime.fromisoformat(node.last_deactivated_at).astimezone()
        return f"it has been offline since {since:%Y-%m-%d %H:%M:%S}"
    connected_at = datetime.datetime.fromisoformat(node.last_activated_at).timestamp()
    return f"it is connected, and has had the request for {now - max(sent_at, connected_at):.0f} s"


@contextmanager
def flower_channel(settings: FlowerSettings) -> Iterator[Channel]:
    require_flower()
    hub = CoordinatorFolder(settings.deployment)
    if not (is_listening(hub.settings["link_port"]) and hub.link_authority.exists()):
        raise DeploymentError(f"The sites cannot be reached until this runs: fedkeel deploy serve {hub.path}")
    with (
        hub.locked("run"),
        logged_to(hub.logs / "run.log", log),
        closing(hub.control()) as control,
        scratch() as home,
        listening_at(home / "relay", _SECONDS_TO_START) as listener,
    ):
        if keyless := sorted(set(settings.sites) - set(hub.roster)):
            log.warning("%s has no key yet for %s.", hub.keys, some(keyless))
        with _unbroken():
            control.start(relay_app.BUNDLE, {"socket": str(home / "relay")})
        try:
            accepted = listener.accept()[0]
        except TimeoutError:
            raise DeploymentError("Flower did not start the app. See the output of fedkeel deploy serve.") from None
        with Connection(accepted.detach()) as relay:
            yield _RelayChannel(relay, control, hub)
