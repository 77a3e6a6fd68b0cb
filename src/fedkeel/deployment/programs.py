"""Starting Flower's programs and the proxy, with every call home switched off."""

import ctypes
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedkeel.core.phrases import install_command
from fedkeel.errors import Error

LOOPBACK = "127.0.0.1"

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
_SET_PARENT_DEATH_SIGNAL = 1
_SECONDS_TO_STOP = 10


class DeploymentError(Error):
    """A deployment's files or programs are missing, or do not start."""


def require_flower() -> None:
    """Call it before importing Flower."""
    if importlib.util.find_spec("flwr") is None:
        raise DeploymentError(f"Running across sites needs Flower: {install_command('flower')}")
    # Flower reads these when it is imported.
    os.environ.update(_SWITCHES)


def find_nginx() -> str:
    # Debian puts it where only root's PATH looks.
    if (found := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")) is None:
        raise DeploymentError("The coordinator needs nginx in front of Flower. On Debian: apt install nginx-light")
    return found


def nginx_command(nginx: str, prefix: Path, configuration: Path) -> list[object]:
    """Before it reads its configuration, nginx opens the system's error log, unless `-e` names another.

    That flag came with 1.19.5. An older nginx may complain that it cannot open the log, and then goes on.
    """
    usage = subprocess.run([nginx, "-h"], stdin=subprocess.DEVNULL, capture_output=True)
    early_log = ["-e", "stderr"] if b"[-e " in usage.stdout + usage.stderr else []
    return [nginx, *early_log, "-p", prefix, "-c", configuration]


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that only this user can enter, whose path is short enough for a socket's."""
    with tempfile.TemporaryDirectory(prefix="fedkeel-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def environment(home: Path) -> dict[str, str]:
    """Flower starts its own programs by name, and they must be those of this Python."""
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return os.environ | _SWITCHES | {"FLWR_HOME": str(home), "PATH": path, "no_proxy": unproxied}


@contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """A program that ends with the block, and on Linux also if this process is killed."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    tie = prctl and (lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM))
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, preexec_fn=tie, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def listening_at(path: Path, seconds: float) -> Iterator[socket.socket]:
    """A local socket whose `accept` waits that long."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(seconds)
        yield listener
