"""The files of a coordinator's folder and of a site's."""

import logging
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedkeel.core import file_names
from fedkeel.core.options import OptionError, keys_of, nearest
from fedkeel.deployment.certificates import certificates_in, client_context
from fedkeel.deployment.logs import logged_to
from fedkeel.deployment.programs import DeploymentError
from fedkeel.deployment.roster import RosterFolder
from fedkeel.transports.sites.audit_log import AUDIT_FILE
from fedkeel.transports.sites.limits import Limits

if TYPE_CHECKING:
    from fedkeel.deployment.flower_internals import Control

FLAGS = {"path": "--data", "test_path": "--test-data"}
"""Those by which a site names its own files, for each key of `[data]`."""


class PartyFolder:
    """`settings` are the keys of the party's own small file, which `fedkeel deploy write` wrote."""

    file: str
    kinds: dict[str, type]
    optional: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.experiment, self.authority = self.path / "experiment.toml", self.path / "ca.crt"
        self.keys = self.path / "keys"
        self.roster = RosterFolder(self.keys)
        self.logs = self.path / "logs"

    @property
    def settings(self) -> dict[str, Any]:
        try:
            settings = tomllib.loads((path := self.path / self.file).read_text("utf-8-sig"))
        except OSError:
            whose = self.file.removesuffix(".toml")
            raise DeploymentError(
                f"{self.path} has no {self.file}, so it is not a {whose}'s folder from fedkeel deploy write."
            ) from None
        except ValueError as failure:
            raise DeploymentError(f"{path} is not valid TOML: {failure}.") from None
        known = [*self.kinds, *self.optional]
        for key in settings:
            if key not in known and (suggestion := nearest(key, known)):
                raise DeploymentError(f"{path}: {key} is not a known key.{suggestion}")
        if {key: type(value) for key, value in settings.items() if key not in self.optional} != self.kinds:
            keys = ", ".join(f"{key} ({kind.__name__})" for key, kind in self.kinds.items())
            keys += f", and optionally {', '.join(self.optional)}" if self.optional else ""
            raise DeploymentError(f"{path} should have just these keys: {keys}.")
        return settings

    def logging(self, command: str) -> AbstractContextManager[None]:
        return logged_to(self.logs / f"{command}.log", logging.getLogger("fedkeel"))

    @contextmanager
    def locked(self, what: str) -> Iterator[None]:
        try:
            lock = FileLock(self.path / f".{what}.lock").acquire(blocking=False)
        except Timeout:
            raise DeploymentError(f"{self.path} is in use by another fedkeel {what}.") from None
        with lock:
            yield


class SiteFolder(PartyFolder):
    file, kinds = "site.toml", {"name": str, "coordinator": str}
    optional = keys_of(Limits)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.key, self.runs = self.path / "site.key", self.path / "runs"
        # Not NAME.pub, which a site that is called coordinator would overwrite.
        self.coordinator_key = self.path / "coordinator-key.txt"
        self.records = self.path / "records"
        self.audit_log = self.records / AUDIT_FILE

    @property
    def limits(self) -> Limits:
        try:
            return Limits(**{key: value for key, value in self.settings.items() if key in self.optional})
        except OptionError as failure:
            raise DeploymentError(f"{self.path / self.file}: {failure}") from None

    @property
    def code_hashes(self) -> Path:
        # It brings PyTorch, which the coordinator's service does without.
        from fedkeel.transports.sites.held_code import HASHES_FILE

        return self.path / HASHES_FILE

    @property
    def session(self) -> Path:
        """Which node this site was when it last connected."""
        return self.path / ".session.json"

    @property
    def public_key(self) -> Path:
        return self.path / file_names.on_disk(f"{self.settings['name']}.pub")


class CoordinatorFolder(PartyFolder):
    file, kinds = "coordinator.toml", {"link_port": int}
    optional = ("host",)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.certificate, self.key = self.path / "server.crt", self.path / "server.key"
        self.signing_key, self.audit_log = self.path / "signing.key", self.path / AUDIT_FILE
        self.proxy = self.path / "nginx.conf"
        # Written by each start of the service, for the programs that reach it on loopback.
        self.link_authority = self.path / ".link.crt"

    def control(self) -> "Control":
        from fedkeel.deployment.flower_internals import Control

        return Control(self.settings["link_port"], client_context(certificates_in(self.link_authority)))


def party_at(path: Path) -> SiteFolder | CoordinatorFolder:
    for party in (SiteFolder(path), CoordinatorFolder(path)):
        if (party.path / party.file).exists():
            return party
    raise DeploymentError(f"{path} is neither a site's folder nor the coordinator's, from fedkeel deploy write.")
