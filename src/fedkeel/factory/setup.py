"""From an experiment to all that a run is made of, but for its server and its transport."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

from fedkeel.checks.batch import faults_in
from fedkeel.checks.fault import Fault
from fedkeel.config.algorithm_tables import without_own_algorithm
from fedkeel.config.conflicts import conflicts_with_population, refuse
from fedkeel.config.experiment import Experiment
from fedkeel.config.general import General
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables
from fedkeel.core.arrays import Ints
from fedkeel.core.options import IgnoredOption, OptionError
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.problem import Problem, ProblemInfo
from fedkeel.data.description import describe, with_differences
from fedkeel.data.partitions import ByColumn
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, RowSource
from fedkeel.data.sources.affine import AffineOperators, OperatorSource
from fedkeel.factory import problems
from fedkeel.factory.model_remarks import remark_on
from fedkeel.factory.reuse import kept_or_loaded
from fedkeel.factory.warm_start import simulation_reading
from fedkeel.prediction.predictor import Predictor

ProblemT = TypeVar("ProblemT", bound=ProblemInfo, covariant=True)


@dataclass(frozen=True)
class Setup(Generic[ProblemT]):
    """`experiment` now has the defaults that depend on the data. `predictor` lets a model be used without it.

    Attributes:
        loaded: The rows, if there are any in this process.
        cells: Those of the game, if it has a term for each group of rows.
        faults: The mistakes in the model or its loss that one batch shows for certain.
    """

    experiment: Experiment
    problem: ProblemT
    predictor: Predictor | None = None
    remarks: Remarks = field(default_factory=Remarks)
    loaded: Loaded | None = None
    cells: Ints | None = None
    faults: Sequence[Fault] = ()

    @cached_property
    def plan(self) -> TrainingPlan:
        return self.experiment.round_settings.plan(self.problem.model, self.experiment.algorithm)


def choose_device(general: General) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if general.device == "auto":
        # Apple's GPUs have no float64.
        mps = has_mps and general.dtype == "float32"
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    present = [name for name, has in {"cpu": True, "mps": has_mps, "cuda": torch.cuda.is_available()}.items() if has]
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if general.device not in present:
        raise OptionError("device", f"cannot be {general.device!r}. This machine has: auto, {', '.join(present)}.")
    if general.device == "mps" and general.dtype == "float64":
        raise OptionError("dtype", 'cannot be "float64" on mps, which has no such type.')
    return torch.device(general.device)


def read_data(experiment: Experiment) -> Loaded | AffineOperators:
    source = experiment.data
    return source.read(experiment.general.seed) if isinstance(source, OperatorSource) else load_rows(experiment)


def set_up(
    experiment: Experiment, device: torch.device, data: Loaded | AffineOperators | None = None
) -> Setup[Problem]:
    """`data` is what `read_data` gave, if it has been called already."""
    data = read_data(experiment) if data is None else data
    like = torch.empty(0, dtype=getattr(torch, experiment.general.dtype), device=device)
    if isinstance(data, AffineOperators):
        return _checked(experiment, Setup(experiment, problems.on_operators(experiment, data, like)))
    # Runs of one study share their data, and each adds remarks of its own.
    data = replace(data, remarks=Remarks([*data.remarks.notes], [*data.remarks.warnings]))
    built = problems.on_rows(experiment, data, like)
    problem = _with_local_buffers(experiment, built.problem)
    setup = Setup(built.experiment, problem, built.predictor, data.remarks, replace(data, profile=None), built.cells)
    _checked(experiment, setup)
    if data.is_examined:
        return setup
    faults = _certain_faults(problem)
    data.remarks.warnings += [fault.evidence for fault in faults]
    remark_on(experiment, problem, data.remarks)
    return replace(setup, remarks=with_differences(data), faults=faults)


def _certain_faults(problem: Problem) -> list[Fault]:
    if (supervised := problem.supervised) is None:
        return []
    # A target that fedkeel has standardised gets a warning of its own, which names the key.
    fitted = supervised.federation.preprocessing
    is_standardised = fitted is not None and (fitted.target_mean, fitted.target_scale) != (0, 1)
    return [fault for fault in faults_in(supervised, with_range=not is_standardised) if fault.certain]


def _checked(experiment: Experiment, setup: Setup[Problem]) -> Setup[Problem]:
    refuse(conflicts_with_population(experiment, len(setup.problem.clients)))
    for plugin in experiment.plugins.values():
        plugin.check_setup(setup)
    return setup


def _with_local_buffers(experiment: Experiment, problem: Problem) -> Problem:
    if experiment.model is None or experiment.model.buffers != "local":
        return problem
    if not (problem.supervised or problem).model.initial.buffers:
        raise IgnoredOption("model.buffers", "would be ignored: this model has none.")
    return replace(problem, model=replace(problem.model, local_buffers=frozenset(problem.model.initial.buffers)))


def load_rows(experiment: Experiment) -> Loaded:
    rows = kept_or_loaded(experiment, _read_rows)
    for plugin in experiment.plugins.values():
        rows = plugin.loaded(experiment, rows)
    return rows


def _read_rows(experiment: Experiment) -> Loaded:
    experiment.engine.require_rows_here()
    if not isinstance(experiment.data, RowSource):
        raise OptionError("data.name", f'is "{experiment.data.name}", whose clients are operators and hold no rows.')
    return experiment.data.load(simulation_reading(experiment))


def describe_data(tables: Tables) -> dict[str, Any]:
    experiment = parse(without_own_algorithm(tables))
    if experiment.engine.remote:
        return experiment.engine.compare_sites(experiment)
    loaded = load_rows(experiment)
    return describe(loaded, partitioned=loaded.partition is not None and not isinstance(loaded.partition, ByColumn))
