"""What sites connect to: Flower's SuperLink on loopback, behind the proxy."""

import logging
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from fedkeel.deployment.folders import CONNECTION, CoordinatorFolder
from fedkeel.deployment.programs import (
    LOOPBACK,
    DeploymentError,
    environment,
    find_nginx,
    flwr,
    is_listening,
    nginx_command,
    require_flower,
    running,
)

log = logging.getLogger("fedkeel.service")

READY = "Serving"

_POLL_SECONDS = 0.5


def serve(hub: CoordinatorFolder) -> NoReturn:
    """Flower's state is in memory. Each start registers the keys afresh, and the sites connect again by themselves."""
    require_flower()
    nginx, port = find_nginx(), hub.settings["link_port"]
    command = ["flower-superlink", "--host", LOOPBACK, "--port", port, "--enable-supernode-auth"]
    command += ["--ssl-ca-certfile", hub.authority, "--ssl-certfile", hub.certificate, "--ssl-keyfile", hub.key]
    command += ["--disable-runtime-dependency-installation"]
    with hub.locked("deploy serve"), hub.flower_home() as home:
        if is_listening(port):
            raise DeploymentError(f"Port {port} is taken. Free it, or change it in {hub.file} and {hub.proxy.name}.")
        with running(command, env=environment(home) | {"FLWR_LOG_LEVEL": "WARNING"}) as link:
            while not is_listening(port):
                _pause(link)
            tried: dict[str, bytes | None] = {}
            # Before the proxy opens, so that no known site is turned away.
            _register_new(hub, home, tried)
            with running(nginx_command(nginx, home, hub.proxy)) as proxy:
                while not (home / "nginx.pid").exists():
                    _pause(link, proxy)
                log.info("%s the sites in %s. A key that is added there is registered at once.", READY, hub.keys)
                while True:
                    _pause(link, proxy)
                    _register_new(hub, home, tried)


def _pause(*programs: "subprocess.Popen[bytes]") -> None:
    time.sleep(_POLL_SECONDS)
    for program in programs:
        if program.poll() is not None:
            name = Path(str(program.args[0])).name  # type: ignore[index]
            raise DeploymentError(f"{name} stopped with status {program.returncode}. Its own words are above.")


def _register_new(hub: CoordinatorFolder, home: Path, tried: dict[str, bytes | None]) -> None:
    """`tried` has None for a site that is registered, and otherwise the content of the key that was refused."""

    def register(key: Path) -> None:
        try:
            if tried.get(key.stem) == (content := key.read_bytes()):
                return
        except OSError:
            # It is being moved, or is not yet this user's to read.
            return
        try:
            flwr(home, "supernode", "register", key, CONNECTION, f"--name={key.stem}")
        except DeploymentError as failure:
            tried[key.stem] = content
            log.error("%s was not registered: %s", key, failure)
        else:
            tried[key.stem] = None
            log.info("Registered %s.", key.stem)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(
            pool.map(register, [key for key in sorted(hub.keys.glob("*.pub")) if tried.get(key.stem, b"") is not None])
        )
