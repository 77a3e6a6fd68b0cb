"""`[engine]` for Ray. This module does not import Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.core.options import OptionError
from fedkeel.core.workers import WorkerPool
from fedkeel.factory.setup import choose_device, read_data, set_up
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.local import LocalSettings
from fedkeel.transports.ray.session import is_address, is_private, require_ray

_stays_here = ContextVar("stays here", default=False)


@contextmanager
def in_this_process() -> Iterator[None]:
    """Runs that name Ray do without it, for the same result: they are short, or already on one of its workers."""
    token = _stays_here.set(True)
    try:
        yield
    finally:
        _stays_here.reset(token)


@dataclass(frozen=True, kw_only=True)
class RaySettings(LocalSettings):
    """Clients on the actors of a Ray cluster.

    Args:
        address: The head node's `host:port`, or `auto`. Without it, a private Ray starts on this machine.
        workers: Actors, each of which takes one CPU. By default the cluster's CPUs or GPUs, at most the cohort.
    """

    name = "ray"
    address: str | None = None

    def check(self) -> None:
        if self.address is not None and not is_address(self.address):
            raise OptionError("address", f'should be the head node\'s "host:port" or "auto", not {self.address!r}.')

    def _device_here(self, experiment: Experiment) -> torch.device:
        """A cluster's head often has no GPU. Whether its workers do is checked once it has been joined."""
        if experiment.general.device == "cuda" and not torch.cuda.is_available() and not is_private(self.address):
            return torch.device("cpu")
        return choose_device(experiment.general)

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder | None) -> Iterator[Connection]:
        device = self._device_here(experiment)
        if _stays_here.get():
            with self.connect_here(experiment, folder, device, workers=None) as connection:
                yield connection
            return
        require_ray()
        from fedkeel.transports.ray.transport import RayTransport

        with WorkerPool(None, device) as pool:
            data = read_data(experiment)
            setup = set_up(experiment, device, data)
            with (
                self.open_store(setup.problem, folder) as store,
                RayTransport(self, experiment, data, setup, store, pool) as transport,
            ):
                del data
                yield setup, transport
