"""A whole deployment on this machine's loopback, with the commands that its parties would run."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from fedkeel.core import file_names
from fedkeel.deployment.bundle import write_deployment
from fedkeel.deployment.folders import FLAGS
from fedkeel.deployment.programs import LOOPBACK, DeploymentError, find_nginx, free_ports, running
from fedkeel.deployment.service import READY
from fedkeel.transports.sites.bundle import SiteBundle

MOST_SITES = 16
"""Each is a process that holds PyTorch."""

_POLL_SECONDS = 0.1
_LINES_SHOWN = 15
_SERVICE = "coordinator service"


class Rehearsal:
    """Making one writes the deployment in `out`, with every site's key. Each party's output goes to `out/logs`.

    Args:
        min_rows: Every site's, if not the default.
    """

    def __init__(self, bundle: SiteBundle, out: Path, min_rows: int | None = None) -> None:
        if not bundle.files:
            raise DeploymentError("To rehearse, give the experiment as it is simulated, with every site's files.")
        if len(bundle.sites) > MOST_SITES:
            raise DeploymentError(f"This has {len(bundle.sites):,} sites, and a rehearsal takes up to {MOST_SITES}.")
        find_nginx()
        self.port, link_port = free_ports(2)
        self.hub, self.sites = write_deployment(bundle, out, LOOPBACK, self.port, link_port)
        from fedkeel.deployment.keys import make_key

        for site in self.sites.values():
            shutil.copy(make_key(site), self.hub.keys)
            if min_rows is not None:
                with (site.path / site.file).open("a", encoding="utf-8") as settings:
                    settings.write(f"\nmin_rows = {min_rows}\n")
        for site in self.sites.values():
            shutil.copytree(self.hub.keys, site.keys)
        self._files, self.logs = bundle.files, out / "logs"
        # A site's log can quote its rows.
        self.logs.mkdir(0o700)
        self.parties: dict[str, subprocess.Popen[bytes]] = {}

    @contextmanager
    def _party(self, name: str, *arguments: object) -> Iterator["subprocess.Popen[bytes]"]:
        # In a session of its own, so that Ctrl-C leaves it to this process to stop the parties in order.
        with self._log(name).open("wb") as output:
            command = [sys.executable, "-m", "fedkeel", "deploy", *arguments]
            with running(command, stdout=output, stderr=output, start_new_session=True) as process:
                self.parties[name] = process
                yield process

    def service(self) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        return self._party(_SERVICE, "serve", self.hub.path)

    def site(self, name: str) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        files = [f"{FLAGS[key]}={path}" for key, path in self._files[name].items()]
        return self._party(f"site {name}", "site", self.sites[name].path, *files)

    def await_service(self) -> None:
        while READY not in self.output(_SERVICE):
            self._watch()

    def _log(self, party: str) -> Path:
        return self.logs / file_names.on_disk(f"{party}.log")

    def output(self, party: str) -> str:
        return self._log(party).read_text("utf-8", "replace")

    def _watch(self) -> None:
        time.sleep(_POLL_SECONDS)
        for name, process in self.parties.items():
            if process.poll() is not None:
                last = "\n".join(self.output(name).splitlines()[-_LINES_SHOWN:])
                raise DeploymentError(f"The {name} stopped. Its last words were:\n{last}")

    @contextmanager
    def everyone(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.service())
            for name in self.sites:
                stack.enter_context(self.site(name))
            try:
                self.await_service()
                yield
            finally:
                # All at once, and before the service, so that the sites can take their leave of it.
                for name, process in self.parties.items():
                    if name != _SERVICE:
                        process.terminate()

    def train(self, out: Path) -> int:
        """The exit status of `fedkeel run`, whose output is shown."""
        with running([sys.executable, "-m", "fedkeel", "run", self.hub.experiment, "--out", out]) as run:
            while run.poll() is None:
                self._watch()
            return run.returncode
