"""Keeping the SuperLink's nodes in step with the coordinator's keys, and logging who comes and goes."""

import logging
from pathlib import Path

import httpx

from fedkeel.deployment import relay_app
from fedkeel.deployment.flower_internals import Control
from fedkeel.deployment.programs import DeploymentError
from fedkeel.deployment.roster import RosterFolder, read_public_key
from fedkeel.transports.sites import audit_log
from fedkeel.transports.sites.signatures import PublicKey, fingerprint

log = logging.getLogger("fedkeel.service")


class Registry:
    def __init__(self, roster: RosterFolder, control: Control, audit: Path) -> None:
        self._audit = audit
        self._roster = roster
        self._control = control
        self._registered: dict[str, PublicKey] = {}
        self._complaints: set[str] = set()
        self._online: dict[str, str] = {}
        self._runs: set[int] = set()

    def look(self) -> None:
        try:
            self._register_new()
            self._log_sites()
            self._log_apps()
        except httpx.HTTPError as failure:
            log.warning("The SuperLink did not answer: %s", failure)

    def _register_new(self) -> None:
        files, complaints = self._roster.files(), set[str]()
        for site, path in files.items():
            try:
                self._register(site, read_public_key(path))
            except DeploymentError as failure:
                complaints.add(str(failure))
        for site in self._registered.keys() - files.keys():
            complaints.add(f"The key of {site} is gone from {self._roster.path}. Restart this to revoke it.")
        for complaint in sorted(complaints - self._complaints):
            log.error("%s", complaint)
        self._complaints = complaints

    def _register(self, site: str, key: PublicKey) -> None:
        if site in self._registered:
            if key != self._registered[site]:
                raise DeploymentError(f"The key of {site} has changed. Restart this to use the new one.")
            return
        for other, known in self._registered.items():
            if key == known:
                raise DeploymentError(f"{site} was not registered: its key is that of {other}.")
        self._control.register(site, key)
        self._registered[site] = key
        log.info("Registered %s. Its fingerprint: %s", site, fingerprint({site: key}))

    def _log_sites(self) -> None:
        nodes = self._control.nodes()
        online = {site: node.last_activated_at for site, node in nodes.items() if node.status == "online"}
        for site in sorted(self._online.keys() - online.keys()):
            log.warning("%s is offline.", site)
        for site, _ in sorted(online.items() - self._online.items()):
            log.info("%s has connected.", site)
        self._online = online

    def _log_apps(self) -> None:
        for run in self._control.runs():
            if run.run_id not in self._runs and run.fab_hash != relay_app.HASH:
                why = f"The app {run.fab_id!r} was submitted on this machine. It is not fedkeel's, so sites refuse it."
                log.error("%s", why)
                audit_log.append(self._audit, "other app", app=run.fab_id, sha256=run.fab_hash, why=why)
            self._runs.add(run.run_id)
