"""Joining a Ray cluster, or starting a private one that calls nobody."""

import logging
import os
import platform
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedkeel.core.options import OptionError
from fedkeel.core.phrases import install_command
from fedkeel.errors import Error

NO_CALLS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node can post once to say that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # On any system. Otherwise Ray finds its own address by way of a public DNS server's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_SECONDS_TO_CONNECT = 5
_PLAINER = {
    "AF_UNIX path length": "the paths of its sockets would be too long. Set RAY_TMPDIR to a shorter path.",
    "resolve node to connect to": "this machine is not one of its nodes. Start the run on one that is.",
}


@dataclass(frozen=True)
class Resources:
    """How many workers the cluster has room for, and what each of them takes."""

    count: int
    gpu: bool

    @property
    def each(self) -> dict[str, Any]:
        return {"num_cpus": 1, "num_gpus": int(self.gpu)}

    @staticmethod
    def on_cluster(gpu: bool) -> "Resources":
        """Node by node, since a GPU is of no use without a CPU beside it."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        kinds = ("CPU", "GPU") if gpu else ("CPU",)
        return Resources(sum(int(min(node.get(kind, 0) for kind in kinds)) for node in nodes), gpu)

    def lacking(self, seconds: int) -> Error:
        return Error(f"For {seconds} s the Ray cluster has had no node with a free CPU{' and GPU' * self.gpu}.")


def is_address(text: str) -> bool:
    found = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text, re.ASCII)
    return found is not None and 0 < int(found[1] or 1) < 2**16


def is_private(address: str | None) -> bool:
    """Whether a session would start a Ray of its own."""
    ray = sys.modules.get("ray")
    return address is None and not (ray and ray.is_initialized())


def require_ray() -> None:
    try:
        import ray.actor  # noqa: F401
    except ImportError:
        raise Error(f"The ray engine needs an extra: {install_command('ray')}") from None


def require_cuda() -> None:
    """For a worker that Ray has given a GPU."""
    if not torch.cuda.is_available():
        node = f"The Ray node {platform.node()}"
        raise Error(f'{node} has a GPU that its PyTorch cannot use. Put that right, or set device = "cpu".')


@contextmanager
def session(address: str | None, cores: int, device: str) -> Iterator[Resources]:
    """A Ray that the caller's program has started or joined already is used as it is, and left running.

    Args:
        cores: For a private Ray.
        device: As the experiment gives it. With `cuda` the workers need GPUs, and with `auto` they take any there are.
    """
    require_ray()
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_private(cores, device) if address is None else _joined(address))
        elif address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise OptionError("engine.address", f"is {address}, but this program is connected to {joined} already.")
        yield _room_for(device)


def _room_for(device: str) -> Resources:
    # Ray counts Apple's GPU as a GPU too, and an actor trains only with CUDA.
    if device.startswith("cuda") or (device == "auto" and sys.platform != "darwin"):
        if (resources := Resources.on_cluster(gpu=True)).count:
            return resources
        if device != "auto":
            raise OptionError("device", f"cannot be {device!r}: no node of the Ray cluster offers a GPU and a CPU.")
    # An autoscaler adds nodes only once something waits for them.
    resources = Resources.on_cluster(gpu=False)
    return replace(resources, count=max(1, resources.count))


def private_home(folder: Path) -> dict[str, str]:
    """The environment for Ray's own processes. No flag stops their probes for cloud metadata, but this file does."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return NO_CALLS | {"HOME": str(folder), "USERPROFILE": str(folder)}


@contextmanager
def _private(cores: int, device: str) -> Iterator[None]:
    from fedkeel.transports.ray.internals import forget_token

    with _temporary_folder() as folder:
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        environment = private_home(Path(folder)) | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONPATH": paths}
        # Left to itself, Ray would offer GPUs that this PyTorch cannot use, or that the experiment did not name.
        gpus = torch.cuda.device_count() if device.startswith(("auto", "cuda")) and torch.cuda.is_available() else 0
        if gpus and (index := device.partition(":")[2]):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = 1
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
        options = {
            "num_cpus": cores,
            "num_gpus": gpus,
            # Ray would ask the cloud about a TPU that it found.
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "_temp_dir": folder,
            # The user's code runs in the workers, and should find the user's files.
            "runtime_env": {"env_vars": dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))},
        }
        forget_token()
        try:
            with _connected("local", "A private Ray could not start", environment, options):
                yield
        finally:
            forget_token()


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """For logs, sockets and spilled objects. Its name is short, because a socket's path is limited to 100 bytes."""
    # For the same reason Ray itself passes over macOS's own folder.
    parent = os.environ.get("RAY_TMPDIR") or ("/tmp" if sys.platform == "darwin" else tempfile.gettempdir())
    try:
        (place := Path(parent).absolute()).mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="fk-", dir=place, ignore_cleanup_errors=True)
    except OSError as failure:
        raise Error(f"A private Ray cannot write in {parent}: {failure.strerror}. Name another RAY_TMPDIR.") from None


@contextmanager
def _joined(address: str) -> Iterator[None]:
    # Ray would take any address from there, even one that starts a new Ray with all its calls switched on.
    if address == "auto" and not is_address(address := os.environ.get("RAY_ADDRESS") or "auto"):
        raise OptionError("engine.address", f'is "auto", so RAY_ADDRESS should be a "host:port", not {address!r}.')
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

    from fedkeel.transports.ray.internals import check_loopback, switched_off

    try:
        with _restoring_the_process(), switched_off():
            os.environ.update(environment)
            if address == "local":
                check_loopback()
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except Exception as failure:
                raise Error(f"{failed}: {_cause_of(failure)}") from failure
        yield
    finally:
        # Otherwise they would still be writing to their folder while it is removed.
        ray.shutdown(wait_for_processes=True)


@contextmanager
def _restoring_the_process() -> Iterator[None]:
    """`ray.init` sets variables of its own, and a handler for SIGTERM."""
    environment = dict(os.environ)
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)


def _cause_of(failure: Exception) -> str:
    text = str(failure.__cause__ or failure).strip()
    for words, plainer in _PLAINER.items():
        if words in text:
            return plainer
    lines = text.splitlines() or [type(failure).__name__]
    return lines[0 if len(lines) < 4 else -1]
