"""A study's runs as tasks of a Ray cluster. Each is whole on one worker, which beats splitting its rounds."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import fedkeel
from fedkeel.config.experiment import Experiment
from fedkeel.errors import DataError, ExperimentError, RunFolderError
from fedkeel.studies.workers import Out, Workers, in_worker
from fedkeel.transports.ray.session import Resources, require_cuda, session
from fedkeel.transports.ray.settings import RaySettings, in_this_process

_ADVICE = "To compare or tune on a cluster, keep the data, the code and the folder on a disk that all nodes share."


@dataclass(frozen=True, kw_only=True)
class Cluster(Workers):
    resources: Resources
    folder: Path | None
    needs_cuda: bool = False
    version: str = fedkeel.__version__

    def run(self, jobs: Sequence[Callable[[], Out]]) -> Iterator[tuple[int, Out]]:
        from fedkeel.transports.ray.tasks import spread

        return spread([partial(self._on_a_node, *numbered) for numbered in enumerate(jobs)], self.resources)

    def _on_a_node(self, number: int, job: Callable[[], Out]) -> tuple[int, Out]:
        node = f"The Ray node {platform.node()}"
        if fedkeel.__version__ != self.version:
            raise ExperimentError(f"{node} has fedkeel {fedkeel.__version__}, and this machine has {self.version}.")
        if self.needs_cuda:
            require_cuda()
        # A run would make the folder anew, on a disk where nobody would look for it.
        if self.folder is not None and not self.folder.is_dir():
            raise RunFolderError(f"{node} cannot see {self.folder}. {_ADVICE}")
        try:
            with in_this_process():
                return in_worker(self._study, number, job)
        except DataError as failure:
            raise DataError(f"{node} failed on data that this machine can read: {failure} {_ADVICE}") from None


def names_ray(experiments: Sequence[Experiment]) -> bool:
    return any(isinstance(experiment.engine, RaySettings) for experiment in experiments)


@contextmanager
def cluster_for(experiments: Sequence[Experiment], workers: int | None, folder: Path | None) -> Iterator[Cluster]:
    """`workers` is how many runs may be under way, and by default `engine.workers`, or all that there is room for."""
    settings, device = experiments[0].engine, experiments[0].general.device
    places = {(e.engine.name, getattr(e.engine, "address", None), e.general.device) for e in experiments}
    if len(places) > 1 or not isinstance(settings, RaySettings):
        raise ExperimentError("On Ray, all variants need the same engine.name, engine.address and device.")
    workers = workers or settings.workers
    with session(settings.address, workers or torch.get_num_threads(), device) as resources:
        resources = replace(resources, count=workers or resources.count)
        yield Cluster(resources.count, resources=resources, folder=folder, needs_cuda=device.startswith("cuda"))
