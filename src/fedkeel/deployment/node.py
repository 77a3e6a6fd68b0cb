"""A site at work: its worker, which keeps PyTorch and the rows loaded, and the SuperNode that brings it requests."""

import json
import logging
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from fedkeel.config.parse import parse
from fedkeel.config.tables import read_tables
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.keys import read_private_key
from fedkeel.deployment.programs import (
    LOOPBACK,
    DeploymentError,
    environment,
    free_ports,
    listening_at,
    require_flower,
    running,
    scratch,
)
from fedkeel.transports.sites.signatures import SiteKeys
from fedkeel.transports.sites.worker import Worker

log = logging.getLogger("fedkeel.site")

_POLL_SECONDS = 0.5
_LONGEST_PAUSE = 15


def _worker(site: SiteFolder, data: Path | None, test_data: Path | None) -> Worker:
    name, tables = site.settings["name"], read_tables(site.experiment)
    source, files = parse(tables).data, dict[str, Path]()
    for flag, key, path in (("--data", "path", data), ("--test-data", "test_path", test_data)):
        if path is not None and not hasattr(source, key):
            raise DeploymentError(f"{flag} would be ignored: this experiment's data has no {key}.")
        files |= {} if path is None else {key: path.expanduser().absolute()}
    if data is None and hasattr(source, "path"):
        raise DeploymentError("Name this site's own file, folder or pattern with --data.")
    return Worker(name, tables, files, site.runs, site.limits, SiteKeys(read_private_key(site.key), site.roster))


def join(site: SiteFolder, data: Path | None, test_data: Path | None) -> NoReturn:
    """The SuperNode ends whenever the coordinator does not know it, so it is started again for as long as this runs."""
    require_flower()
    address = site.settings["coordinator"]
    if not site.key.exists():
        raise DeploymentError(f"This site has no key yet. Make one with: fedkeel deploy key {site.path}")
    with site.locked("deploy site"), scratch() as home, listening_at(home / "worker", _POLL_SECONDS) as listener:
        worker = _worker(site, data, test_data)
        log.info("This site's min_rows is %s.", site.limits.min_rows)
        worker.check()
        command: list[object] = ["flower-supernode", "--superlink", address, "--root-certificates", site.authority]
        command += ["--auth-supernode-private-key", site.key, "--host", LOOPBACK]
        command += ["--node-config", f"worker={json.dumps(str(home / 'worker'))}"]
        pause = 1
        while True:
            log.info("Connecting to %s as %s.", address, site.settings["name"])
            began, env = time.monotonic(), environment(home) | {"FLWR_LOG_LEVEL": "WARNING"}
            with running([*command, "--port", *free_ports(1)], env=env) as node:
                while node.poll() is None:
                    _answer_one(listener, worker)
            pause = 1 if time.monotonic() - began > 2 * _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            log.warning(
                "Not connected, and trying again in %s s. The coordinator may have restarted or may not have %s yet. "
                "After a crash here it takes up to a minute to let this site in again.",
                pause,
                site.public_key.name,
            )
            time.sleep(pause)


def _answer_one(listener: socket.socket, worker: Worker) -> None:
    """A ClientApp that has gone is asked again by the coordinator."""
    with suppress(TimeoutError, EOFError, ConnectionError), Connection(listener.accept()[0].detach()) as app:
        app.send_bytes(worker.answer(app.recv_bytes()))
