"""`engine.name = "device"`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.core.options import OptionError
from fedkeel.core.workers import WorkerPool
from fedkeel.factory.setup import set_up
from fedkeel.ondevice.library import NOT_BUILT, library
from fedkeel.storage.folder import RunFolder
from fedkeel.transports import local

_SETTING = 'engine.name = "device"'


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(local.LocalSettings):
    """All clients in this process, with each visit in the [device runtime](on-device.md), through its byte format."""

    name = "device"
    ignored: ClassVar[Mapping[str, str]] = {"engine.kernel": "the device runtime trains the clients"}

    def conflicts(self, experiment: Experiment) -> Iterator[OptionError]:
        from fedkeel.transports.devices.exchange import conflicts

        return conflicts(experiment, _SETTING)

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder | None) -> Iterator[Connection]:
        from fedkeel.transports.devices.transport import DeviceTransport

        if library() is None:
            raise OptionError(_SETTING, f"cannot be used: {NOT_BUILT}.")
        cpu = torch.device("cpu")
        with WorkerPool(self.workers, cpu) as pool:
            # No kernel will train, so none is tried.
            setup = set_up(replace(experiment, engine=replace(self, kernel="loop")), cpu)
            with self.open_store(setup.problem, folder) as store:
                yield setup, DeviceTransport(setup.problem, setup.plan, store, pool)
