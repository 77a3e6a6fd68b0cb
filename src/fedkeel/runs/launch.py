"""Starting an experiment's engine, and building on it the federation that a run steps through."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedkeel.engines.local import LocalEngine
from fedkeel.rounds.simulation import Simulation
from fedkeel.rounds.store import ClientStore
from fedkeel.runs.experiment import Experiment
from fedkeel.runs.setup import Setup, choose_device, set_up


@contextmanager
def launch(experiment: Experiment, state_file: Path | None) -> Iterator[tuple[Setup, Simulation]]:
    """`state_file` is where the clients' state goes, if the run has a folder."""
    device, settings = choose_device(experiment.general), experiment.engine
    with LocalEngine(settings.workers, device) as engine:
        setup = set_up(experiment, device)
        with closing(ClientStore(setup.problem.ids, settings.state_memory_mb, state_file)) as store:
            yield setup, Simulation(setup.problem, experiment.algorithm, experiment.round_settings, engine, store)
