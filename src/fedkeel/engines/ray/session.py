"""Joining a Ray cluster, or starting a private one that calls nobody."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from fedkeel.core.extras import install_command
from fedkeel.core.options import OptionError
from fedkeel.errors import Error

NO_CALLS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node can post once to say that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # On any system. Otherwise Ray finds its own address by way of a public DNS server's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_SECONDS_TO_CONNECT = 5


@dataclass(frozen=True)
class Room:
    """How many workers the cluster has room for, and what each of them takes."""

    count: int
    gpu: bool

    @property
    def each(self) -> dict[str, Any]:
        return {"num_cpus": 1, "num_gpus": int(self.gpu)}


def require_ray() -> None:
    try:
        import ray.actor  # noqa: F401
    except ImportError:
        raise Error(f"The ray engine needs an extra: {install_command('ray')}") from None


@contextmanager
def session(address: str | None, cores: int, device: str) -> Iterator[Room]:
    """A Ray that the caller's program has started or joined already is used as it is, and left running.

    Args:
        cores: For a private Ray.
        device: As the experiment gives it. Unless it names another kind, workers take GPUs if there are any.
    """
    require_ray()
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_private(cores) if address is None else _joined(address))
        elif address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise OptionError("engine.address", f"is {address}, but this program is connected to {joined} already.")
        resources = ray.cluster_resources()
        gpu = resources.get("GPU", 0) >= 1 and device.startswith(("auto", "cuda"))
        yield Room(max(1, int(resources.get("GPU" if gpu else "CPU", 0))), gpu)


def private_home(folder: Path) -> dict[str, str]:
    """The environment for Ray's own processes. No flag stops their probes for cloud metadata, but this file does."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return NO_CALLS | {"HOME": str(folder), "USERPROFILE": str(folder)}


@contextmanager
def _private(cores: int) -> Iterator[None]:
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # The path of a socket is limited to about 100 bytes, and macOS's own folder would take half of them.
    parent = "/tmp" if sys.platform == "darwin" else None
    with tempfile.TemporaryDirectory(prefix="fedkeel-", dir=parent, ignore_cleanup_errors=True) as folder:
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        environment = private_home(Path(folder)) | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONPATH": paths}
        options = {
            "num_cpus": cores,
            # Ray would ask the cloud about a TPU that it found.
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "_temp_dir": folder,
            # The user's code runs in the workers, and should find the user's files.
            "runtime_env": {"env_vars": dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))},
        }
        # A process remembers the first token that it reads, and this one is for this Ray alone.
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            with _connected("local", "A private Ray could not start", environment, options):
                yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    failed = f"Cannot join the Ray cluster at {address}"
    if address != "auto":
        host, _, port = address.rpartition(":")
        # Ray would keep trying for minutes.
        try:
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        except (OSError, UnicodeError) as failure:
            raise Error(f"{failed}: {getattr(failure, 'strerror', None) or failure}.") from None
    with _connected(address, failed, NO_CALLS | {"RAY_gcs_server_port_wait_time_s": "2"}, {}):
        yield


@contextmanager
def _connected(address: str, failed: str, environment: dict[str, str], options: dict[str, Any]) -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    on_termination = signal.getsignal(signal.SIGTERM)
    # These are read on import, which may be long past. With the second, workers could install packages.
    switches = mock.patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)
    try:
        try:
            with mock.patch.dict(os.environ, environment), switches:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as failure:
            cause = str(failure.__cause__ or failure).strip().splitlines() or [type(failure).__name__]
            raise Error(f"{failed}: {cause[0 if len(cause) < 4 else -1]}") from failure
        finally:
            if on_termination is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_termination)
        yield
    finally:
        ray.shutdown()
