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
from fedkeel.client.runtime import Site
from fedkeel.client.store import ClientStore
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.core import usercode
from fedkeel.core.problem import Problem
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Delivery, Order
from fedkeel.data.source import Loaded
from fedkeel.data.sources.affine import Operators
from fedkeel.data.sources.own import GivenRows
from fedkeel.errors import Error, ModelError, blame
from fedkeel.factory.setup import set_up
from fedkeel.privacy.mechanisms import Budget
from fedkeel.privacy.settings import Privacy
from fedkeel.server.history import Roster
from fedkeel.server.server import Simulation
from fedkeel.transports.ray.actor import Recipe, Trainer
from fedkeel.transports.ray.payload import Parcel
from fedkeel.transports.ray.session import Room
from fedkeel.transports.ray.transport import RayEngine


@dataclass
class _SentCode(usercode.UserCode):
    """What the experiment's references stand for, on a node that need not have their files."""

    things: dict[str, Any] = field(default_factory=dict)

    def load(self, reference: str) -> Any:
        return self.things[reference]


@dataclass(frozen=True)
class _Recipe:
    """`version` and `kernel` are the driver's. `privacy` has the noise that it calibrated."""

    experiment: Experiment
    data: Loaded | Operators
    privacy: Privacy | None
    version: str
    kernel: tuple[str, str]

    def __call__(self, device: torch.device) -> Trainer:
        node = f"The Ray node {platform.node()}"
        if fedkeel.__version__ != self.version:
            raise Error(f"{node} has fedkeel {fedkeel.__version__}, and this machine {self.version}.")
        problem, settings = set_up(self.experiment, device, self.data).problem, self.experiment.round_settings
        # Kernels round differently, so the result would depend on which node took which block.
        if (kernel := _kernel_of(problem)) != self.kernel and kernel[0] == self.kernel[0]:
            raise Error(
                f"{node} would train with the {kernel[1]} kernel, and this machine with {self.kernel[1]}. "
                "Install fedkeel alike on both, or set engine.kernel."
            )
        budget = None if self.privacy is None else Budget(self.privacy, settings, Roster(problem, settings))
        site = Site(problem, self.experiment.algorithm, settings, ClientStore(()), budget)

        def train(order: Order, state: State) -> Delivery:
            if budget is not None and not budget.central:
                budget.restore(unnest(state, "secret"))
            return site.train(order, unnest(state, "held"))

        return train


def _kernel_of(problem: Problem) -> tuple[str, str]:
    return problem.device.type, problem.kernel.partition(":")[0]


def recipe_for(experiment: Experiment, data: Loaded | Operators, simulation: Simulation) -> Parcel[Recipe]:
    written = [(key, value) for key, value in flatten(experiment.table()).items() if isinstance(value, str)]
    references = [v for k, v in written if k.count(".") == 1 and not k.startswith("data.") and usercode.is_reference(v)]
    code = _SentCode(things={reference: experiment.code.load(reference) for reference in references})
    source, budget = experiment.data, simulation.budget
    # The rows go once, and without what only scoring or describing them needs.
    source = replace(source, clients=None, test=None) if isinstance(source, GivenRows) else source
    recipe = _Recipe(
        replace(experiment, data=source, code=code),
        replace(data, profile=None) if isinstance(data, Loaded) else data,
        None if budget is None else replace(budget.privacy, noise=budget.noise, epsilon=None),
        fedkeel.__version__,
        _kernel_of(simulation.problem),
    )
    with _by_value(experiment.code), blame(ModelError, "The model, loss, data and algorithm cannot all be sent to Ray"):
        return Parcel.of(recipe)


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


def start(
    engine: RayEngine, recipe: Parcel[Recipe], room: Room, experiment: Experiment, simulation: Simulation
) -> None:
    budget = simulation.budget
    site = Site(simulation.problem, experiment.algorithm, experiment.round_settings, simulation.store, budget)

    def state_of(order: Order) -> State:
        # A resumed run takes its secret from the checkpoint, after the actors have started.
        return nest(held=site.held(order), secret=budget.snapshot() if budget and not budget.central else {})

    cohort = 1 if site.algorithm.traits().pooled else experiment.clients.per_round or len(site.problem.ids)
    room = replace(room, count=experiment.engine.workers or min(room.count, cohort))
    engine.start(recipe, room, state_of, site.settings.rule is None and not site.algorithm.traits().peer_to_peer)
