"""Starting an experiment's engine, and building on it the federation that a run steps through."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from fedkeel.client.store import ClientStore
from fedkeel.config.engine import FlowerSettings, RaySettings
from fedkeel.config.experiment import Experiment
from fedkeel.core.options import OptionError
from fedkeel.core.transport import Engine
from fedkeel.core.workers import LocalEngine
from fedkeel.factory.setup import Setup, choose_device, read_data, set_up
from fedkeel.server.server import Simulation
from fedkeel.transports.ray.session import is_private, require_ray, session

_stays_here = ContextVar("stays here", default=False)


@contextmanager
def in_this_process() -> Iterator[None]:
    """Runs that name Ray do without it, for the same result: they are short, or already on one of its workers."""
    token = _stays_here.set(True)
    try:
        yield
    finally:
        _stays_here.reset(token)


@contextmanager
def launch(experiment: Experiment, state_file: Path | None) -> Iterator[tuple[Setup, Simulation]]:
    """`state_file` is where the clients' state goes, if the run has a folder."""
    device, settings = _device_here(experiment), experiment.engine
    if isinstance(settings, FlowerSettings):
        raise OptionError('engine.name = "flower"', "leaves the rows at their sites, and this needs them all here.")
    with ExitStack() as stack:
        here = stack.enter_context(LocalEngine(None if isinstance(settings, RaySettings) else settings.workers, device))

        def simulation_of(setup: Setup, engine: Engine) -> Simulation:
            store = stack.enter_context(closing(ClientStore(setup.problem.ids, settings.state_memory_mb, state_file)))
            return Simulation(setup.problem, experiment.algorithm, experiment.round_settings, engine, store)

        if not isinstance(settings, RaySettings) or _stays_here.get():
            setup = set_up(experiment, device)
            yield setup, simulation_of(setup, here)
            return
        require_ray()
        from fedkeel.transports.ray import client
        from fedkeel.transports.ray.transport import RayEngine

        # Ray takes seconds to start, so whatever can be refused without it is refused first.
        data, engine = read_data(experiment), RayEngine(here, device)
        setup = set_up(experiment, device, data)
        simulation = simulation_of(setup, engine)
        recipe = client.recipe_for(experiment, data, simulation)
        room = stack.enter_context(session(settings.address, settings.workers or here.cores, experiment.general.device))
        client.start(stack.enter_context(engine), recipe, room, experiment, simulation)
        del data, recipe
        yield setup, simulation


def _device_here(experiment: Experiment) -> torch.device:
    """A cluster's head often has no GPU. Whether its workers do is checked once it has been joined."""
    settings, lacks_cuda = experiment.engine, experiment.general.device == "cuda" and not torch.cuda.is_available()
    if lacks_cuda and isinstance(settings, RaySettings) and not is_private(settings.address):
        return torch.device("cpu")
    return choose_device(experiment.general)
