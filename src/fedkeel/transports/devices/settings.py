"""`engine.name = "device"`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.core.options import OptionError, incompatible
from fedkeel.core.workers import WorkerPool
from fedkeel.factory.setup import set_up
from fedkeel.ondevice.library import NOT_BUILT, library
from fedkeel.storage.folder import RunFolder
from fedkeel.transports import local
from fedkeel.transports.devices.obstacles import algorithm_obstacles, obstacles


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(local.LocalSettings):
    """All clients in this process, with each visit in the [device runtime](on-device.md), through its byte format."""

    name = "device"
    ignored: ClassVar[Mapping[str, str]] = {"engine.kernel": "the device runtime trains the clients"}

    def conflicts(self, experiment: Experiment) -> Iterator[OptionError]:
        setting = f'engine.name = "{self.name}"'
        yield from algorithm_obstacles(experiment.algorithm, experiment.algorithm_name, setting)
        yield from obstacles(flatten(experiment.table()), setting)
        if experiment.model is None:
            yield incompatible(f'data.name = "{experiment.data.name}"', setting, "devices train a model on rows")
        if (device := experiment.general.device) not in ("auto", "cpu"):
            yield incompatible(f'device = "{device}"', setting, "the runtime runs on the CPU")
        for number, group in enumerate(experiment.clients.groups, 1):
            if group.gradient_noise:
                yield incompatible(f"clients.groups[{number}].gradient_noise", setting, "devices simulate no faults")

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder | None) -> Iterator[Connection]:
        from fedkeel.transports.devices.transport import DeviceTransport

        if library() is None:
            raise OptionError('engine.name = "device"', f"cannot be used: {NOT_BUILT}.")
        cpu = torch.device("cpu")
        with WorkerPool(self.workers, cpu) as pool:
            # No kernel will train, so none is tried.
            setup = set_up(replace(experiment, engine=replace(self, kernel="loop")), cpu)
            setup = replace(setup, problem=replace(setup.problem, kernel="device: each visit runs in the C runtime"))
            with self.open_store(setup.problem, folder) as store:
                yield setup, DeviceTransport(setup.problem, setup.plan, setup.predictor, store, pool)
