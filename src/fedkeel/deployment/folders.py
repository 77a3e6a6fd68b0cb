"""The files of a coordinator's folder and of a site's."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from fedkeel.core import file_names
from fedkeel.core.options import OptionError, keys_of
from fedkeel.deployment.programs import LOOPBACK, DeploymentError, scratch
from fedkeel.deployment.roster import RosterFolder
from fedkeel.transports.sites.limits import Limits

CONNECTION = "fedkeel"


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

    @property
    def settings(self) -> dict[str, Any]:
        try:
            settings = tomllib.loads((path := self.path / self.file).read_text("utf-8"))
        except OSError:
            whose = self.file.removesuffix(".toml")
            raise DeploymentError(
                f"{self.path} has no {self.file}, so it is not a {whose}'s folder from fedkeel deploy write."
            ) from None
        except ValueError as failure:
            raise DeploymentError(f"{path} is not valid TOML: {failure}.") from None
        if {key: type(value) for key, value in settings.items() if key not in self.optional} != self.kinds:
            keys = ", ".join(f"{key} ({kind.__name__})" for key, kind in self.kinds.items())
            keys += f", and optionally {', '.join(self.optional)}" if self.optional else ""
            raise DeploymentError(f"{path} should have just these keys: {keys}.")
        return settings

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

    @property
    def limits(self) -> Limits:
        try:
            return Limits(**{key: value for key, value in self.settings.items() if key in self.optional})
        except OptionError as failure:
            raise DeploymentError(f"{self.path / self.file}: {failure}") from None

    @property
    def public_key(self) -> Path:
        return self.path / file_names.on_disk(f"{self.settings['name']}.pub")


class CoordinatorFolder(PartyFolder):
    file, kinds = "coordinator.toml", {"link_port": int}

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.certificate, self.key = self.path / "server.crt", self.path / "server.key"
        self.proxy, self.app = self.path / "nginx.conf", self.path / "app"

    @contextmanager
    def flower_home(self) -> Iterator[Path]:
        """A temporary one, from which Flower's commands reach the control API on loopback."""
        link = {"address": f"{LOOPBACK}:{self.settings['link_port']}", "root-certificates": str(self.authority)}
        with scratch() as home:
            (home / "config.toml").write_text(
                tomli_w.dumps({"superlink": {"default": CONNECTION, CONNECTION: link}}), "utf-8"
            )
            yield home
