"""What sites connect to: Flower's SuperLink on loopback, behind the proxy."""

import datetime
import logging
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NoReturn

from fedkeel.deployment.certificates import Certificates, new_certificates, read_certificates
from fedkeel.deployment.folders import CoordinatorFolder
from fedkeel.deployment.logs import logged_to, pass_on
from fedkeel.deployment.programs import (
    LOOPBACK,
    DeploymentError,
    environment,
    find_nginx,
    is_listening,
    nginx_command,
    require_flower,
    running,
    scratch,
)

log = logging.getLogger("fedkeel.service")

READY = "Serving"

_SECONDS_WHILE_STARTING = 0.05
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_REMINDERS = 86_400
_NOTICE_OF_EXPIRY = datetime.timedelta(days=30)
_SECONDS_BETWEEN_WORDS_OF_KEYS = 300


class _TurnedAway(logging.Filter):
    """Flower writes out the whole key each time that a site which it does not know tries again."""

    _next = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if "[/v1/fleet/activate-node]" not in record.getMessage():
            return True
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + _SECONDS_BETWEEN_WORDS_OF_KEYS
        record.args = ("Turned away a key that is not in keys/, or is connected already. access.log has its address.",)
        return True


_programs_log = log.getChild("programs")
_programs_log.addFilter(_TurnedAway())


def serve(hub: CoordinatorFolder) -> NoReturn:
    """Flower's state is in memory. Each start registers the keys afresh, and the sites connect again by themselves."""
    require_flower()
    nginx, port = find_nginx(), hub.settings["link_port"]
    with hub.locked("deploy serve"), hub.logging("serve"), scratch() as home, ExitStack() as stack:
        certificates = read_certificates(hub.authority, hub.certificate, hub.key, hub.settings.get("host"))
        if is_listening(port):
            raise DeploymentError(f"Port {port} is taken. Free it, or change it in {hub.file} and {hub.proxy.name}.")
        link = stack.enter_context(_logged(_link_command(hub, home, certificates), home, log))
        from fedkeel.deployment.registry import Registry

        while not is_listening(port):
            _pause(_SECONDS_WHILE_STARTING, link)
        registry = Registry(hub.roster, stack.enter_context(closing(hub.control())), hub.audit_log)
        # Before the proxy opens, so that no known site is turned away.
        registry.look()
        requests = logging.Logger("requests")
        requests.addHandler(logging.NullHandler())
        stack.enter_context(logged_to(hub.logs / "access.log", requests))
        proxy = stack.enter_context(_logged(nginx_command(nginx, home, hub.proxy), home, requests))
        while not (home / "nginx.pid").exists():
            _pause(_SECONDS_WHILE_STARTING, link, proxy)
        log.info("%s the sites in %s. A key that is added there is registered at once.", READY, hub.keys)
        while True:
            if certificates.expiry - datetime.datetime.now(datetime.UTC) < _NOTICE_OF_EXPIRY:
                log.warning("Renew the certificate: sites refuse it from %s.", f"{certificates.expiry:%Y-%m-%d}")
            next_reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS
            while time.monotonic() < next_reminder:
                _pause(_SECONDS_BETWEEN_LOOKS, link, proxy)
                registry.look()


def _link_command(hub: CoordinatorFolder, home: Path, certificates: Certificates) -> list[object]:
    """Flower's own programs reach the SuperLink as 127.0.0.1, which no consortium's authority would certify."""
    own = certificates if LOOPBACK in certificates.names else new_certificates(LOOPBACK)
    own.write_authorities(hub.link_authority)
    own.write_server(chain := home / "link.crt", key := home / "link.key")
    return [
        *("flower-superlink", "--host", LOOPBACK, "--port", hub.settings["link_port"], "--enable-supernode-auth"),
        *("--ssl-ca-certfile", hub.link_authority, "--ssl-certfile", chain, "--ssl-keyfile", key),
        "--disable-runtime-dependency-installation",
    ]


@contextmanager
def _logged(command: Sequence[object], home: Path, stdout: logging.Logger) -> Iterator["subprocess.Popen[bytes]"]:
    env = environment(home) | {"FLWR_LOG_LEVEL": "WARNING"}
    with (
        ExitStack() as last_words,
        running(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program,
    ):
        for copying in (pass_on(program.stdout, stdout), pass_on(program.stderr, _programs_log)):
            last_words.callback(copying.join, 0.5)
        yield program


def _pause(seconds: float, *programs: "subprocess.Popen[bytes]") -> None:
    time.sleep(seconds)
    for program in programs:
        if program.poll() is not None:
            name = Path(str(program.args[0])).name  # type: ignore[index]
            raise DeploymentError(f"{name} stopped with status {program.returncode}. Its own words are above.")
