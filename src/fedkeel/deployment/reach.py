"""Reaching the sites from `fedkeel run`, through a ServerApp that lives as long as the run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from fedkeel.core import file_names
from fedkeel.core.phrases import some
from fedkeel.deployment.folders import CONNECTION, CoordinatorFolder
from fedkeel.deployment.programs import DeploymentError, flwr, is_listening, listening_at, require_flower
from fedkeel.transports.sites.rpc import Channel, log
from fedkeel.transports.sites.settings import FlowerSettings

_SECONDS_TO_START = 120


class _RelayChannel(Channel):
    def __init__(self, relay: "Connection[bytes, bytes]") -> None:
        self._relay = relay

    @contextmanager
    def _unbroken(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise DeploymentError("fedkeel deploy serve has stopped. Start it again, then resume the run.") from None

    def send(self, site: str, request: bytes, seconds: float) -> None:
        with self._unbroken():
            self._relay.send_bytes(json.dumps([site, seconds]).encode())
            self._relay.send_bytes(request)

    def receive(self, seconds: float) -> tuple[str, bytes] | None:
        with self._unbroken():
            return (self._relay.recv_bytes().decode(), self._relay.recv_bytes()) if self._relay.poll(seconds) else None


@contextmanager
def flower_channel(settings: FlowerSettings) -> Iterator[Channel]:
    require_flower()
    hub = CoordinatorFolder(settings.deployment)
    if not is_listening(hub.settings["link_port"]):
        raise DeploymentError(f"The sites cannot be reached until this runs: fedkeel deploy serve {hub.path}")
    if keyless := [site for site in settings.sites if not (hub.keys / file_names.on_disk(f"{site}.pub")).exists()]:
        log.warning("%s has no key yet for %s.", hub.keys, some(keyless))
    with hub.locked("run"), hub.flower_home() as home, listening_at(home / "relay", _SECONDS_TO_START) as listener:
        flwr(home, "run", hub.app, CONNECTION, "--run-config", f"socket={json.dumps(str(home / 'relay'))}")
        try:
            accepted = listener.accept()[0]
        except TimeoutError:
            raise DeploymentError("Flower did not start the app. See the output of fedkeel deploy serve.") from None
        with Connection(accepted.detach()) as relay:
            yield _RelayChannel(relay)
