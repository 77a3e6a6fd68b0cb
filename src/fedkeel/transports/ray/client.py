"""What a Ray actor needs to be the clients' side of an experiment: the rows, the user's code, and the settings."""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from ray import cloudpickle

import fedkeel
from fedkeel.client.runtime import ClientRuntime
from fedkeel.config.experiment import Experiment
from fedkeel.config.plug_ins import ROLES, Listed
from fedkeel.config.tables import flatten
from fedkeel.core import usercode
from fedkeel.core.problem import Problem
from fedkeel.data.source import Loaded
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.data.sources.own import GivenRows
from fedkeel.errors import Error, ModelError, blame
from fedkeel.factory.setup import set_up
from fedkeel.transports.ray.actor import ClientFactory
from fedkeel.transports.ray.payload import Payload

_NOT_LOADED = "data", "partition", "clients", "aggregator", "attack", *ROLES
"""The tables whose code runs only on the driver, or which bring it along themselves."""


@dataclass
class _SentCode(usercode.UserCode):
    """What the experiment's references stand for, on a node that need not have their files."""

    things: dict[str, Any] = field(default_factory=dict)

    def load(self, reference: str) -> Any:
        return self.things[reference]


@dataclass(frozen=True)
class _ClientFactory:
    """`version` and `kernel` are the driver's."""

    experiment: Experiment
    data: Loaded | AffineOperators
    version: str
    kernel: tuple[str, str]

    def __call__(self, device: torch.device) -> ClientRuntime:
        node = f"The Ray node {platform.node()}"
        if fedkeel.__version__ != self.version:
            raise Error(f"{node} has fedkeel {fedkeel.__version__}, and this machine {self.version}.")
        setup = set_up(self.experiment, device, self.data)
        # Kernels round differently, so the result would depend on which node took which block.
        if (kernel := _kernel_of(setup.problem)) != self.kernel and kernel[0] == self.kernel[0]:
            raise Error(
                f"{node} would train with the {kernel[1]} kernel, and this machine with {self.kernel[1]}. "
                "Install fedkeel alike on both, or set engine.kernel."
            )
        return ClientRuntime(setup.plan, setup.problem.trainer, setup.problem.clients.ids)


def _kernel_of(problem: Problem) -> tuple[str, str]:
    return problem.model.device.type, problem.kernel.partition(":")[0]


def client_factory(experiment: Experiment, data: Loaded | AffineOperators, problem: Problem) -> Payload[ClientFactory]:
    written = [(key, value) for key, value in flatten(experiment.table()).items() if isinstance(value, str)]
    needed = [value for key, value in written if key.count(".") == 1 and key.partition(".")[0] not in _NOT_LOADED]
    references = [value for value in needed if usercode.is_reference(value)]
    code = _SentCode(things={reference: experiment.code.load(reference) for reference in references})
    source = experiment.data
    # The rows go once, and without what only scoring or describing them needs.
    source = replace(source, clients=None, test=None) if isinstance(source, GivenRows) else source
    factory = _ClientFactory(
        replace(experiment, data=source, code=code, listed=Listed()),
        replace(data, profile=None) if isinstance(data, Loaded) else data,
        fedkeel.__version__,
        _kernel_of(problem),
    )
    with _by_value(experiment.code), blame(ModelError, "The model, loss, data and algorithm cannot all be sent to Ray"):
        return Payload.of(factory)


@contextmanager
def _by_value(code: usercode.UserCode) -> Iterator[None]:
    """No node could import these modules by the names that they have here."""
    files = {str(path) for path in code.sources}
    modules = [
        module
        for name, module in sys.modules.copy().items()
        if name.startswith("fedkeel_user_") and module.__file__ in files
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)  # type: ignore[no-untyped-call]
