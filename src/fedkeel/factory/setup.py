"""Reading an experiment's data and building its problem."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fedkeel.config.algorithm_tables import without_own_algorithm
from fedkeel.config.engine import FlowerSettings
from fedkeel.config.experiment import Experiment, General
from fedkeel.config.parse import parse
from fedkeel.config.round_conflicts import check_combination
from fedkeel.config.tables import Tables
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.ids import Numbered, named
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Problem
from fedkeel.data.federation import Federation
from fedkeel.data.flipping import with_flipped_labels
from fedkeel.data.partitions import ByColumn
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.sources.affine import Operators, OperatorSource
from fedkeel.data.survey import survey, with_differences
from fedkeel.factory import games, modelling
from fedkeel.factory.model_remarks import remark_on
from fedkeel.factory.reuse import kept_or_loaded
from fedkeel.metrics.solutions import linear_solution
from fedkeel.models.dense import Linear
from fedkeel.models.spec import BuiltIn
from fedkeel.prediction.predictor import Predictor
from fedkeel.privacy import coverage
from fedkeel.privacy.shapes import Size, read_off_rows
from fedkeel.problems import fitting
from fedkeel.problems.affine import AffineProblem, mean_operator
from fedkeel.problems.on_demand import OnDemandProblem
from fedkeel.problems.personal import PersonalProblem
from fedkeel.problems.supervised import SupervisedProblem, Training


@dataclass(frozen=True)
class Setup:
    """`experiment` now has the defaults that depend on the data. `predictor` lets a model be used without it.

    Attributes:
        read_off_rows: In a private run, the sizes that its clients' rows decided.
    """

    experiment: Experiment
    problem: Problem
    predictor: Predictor | None
    remarks: Remarks = field(default_factory=Remarks)
    read_off_rows: Sequence[Size] = ()


def choose_device(general: General) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if general.device == "auto":
        # Apple's GPUs have no float64.
        mps = has_mps and general.dtype == "float32"
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    present = ["cpu", *["mps"] * has_mps, *["cuda"] * torch.cuda.is_available()]
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if general.device not in present:
        raise OptionError("device", f"cannot be {general.device!r}. This machine has: auto, {', '.join(present)}.")
    if general.device == "mps" and general.dtype == "float64":
        raise OptionError("dtype", 'cannot be "float64" on mps, which has no such type.')
    return torch.device(general.device)


def read_data(experiment: Experiment) -> Loaded | Operators:
    source = experiment.data
    return source.read(experiment.general.seed) if isinstance(source, OperatorSource) else load_rows(experiment)


def set_up(experiment: Experiment, device: torch.device, data: Loaded | Operators | None = None) -> Setup:
    """`data` is what `read_data` gave, if it has been called already."""
    data = read_data(experiment) if data is None else data
    if isinstance(data, Loaded):
        # Runs of one study share their data, and each adds remarks of its own.
        data = replace(data, remarks=Remarks([*data.remarks.notes], [*data.remarks.warnings]))
        if data.population is not None:
            _check_on_demand(experiment)
    like = torch.empty(0, dtype=getattr(torch, experiment.general.dtype), device=device)
    if isinstance(data, Operators):
        setup = Setup(experiment, _affine(experiment, data, like), None)
        games.constrain(experiment, setup.problem)
    elif not experiment.contest.supervises:
        problem, predictor = games.without_targets(experiment, data, like, counts_clients_alike(experiment))
        setup = Setup(replace(experiment, partition=data.partition), problem, predictor)
    else:
        setup = _supervised(experiment, data, like)
    traits = experiment.algorithm.traits()
    check_combination(experiment.algorithm_name, traits, experiment.round_settings, len(setup.problem.ids))
    coverage.check(experiment, setup.problem, setup.predictor.preprocessing if setup.predictor else None)
    if not isinstance(data, Loaded):
        return setup
    remark_on(experiment, setup.problem, data.remarks)
    return replace(setup, remarks=with_differences(data), read_off_rows=read_off_rows(experiment, data))


def _check_on_demand(experiment: Experiment) -> None:
    traits, name = experiment.algorithm.traits(), experiment.algorithm_name
    obstacles = {
        ("[game]", "a game is set up from all clients' rows"): experiment.contest.game is not None,
        (f"The algorithm {name}", "it moves all rows to one place"): traits.pooled,
        (f"The algorithm {name}", "it links and examines every client"): traits.peer_to_peer,
    }
    for (key, reason), applies in obstacles.items():
        if applies:
            raise OptionError(key, f"cannot be used with clients that are made on demand: {reason}.")


def counts_clients_alike(experiment: Experiment) -> bool:
    """Whether the objective is the plain mean over clients. Sampling by size tilts it, unless drift is corrected."""
    tilted = experiment.clients.sampling == "size" and not experiment.algorithm.traits().increments
    return experiment.clients.weighting == "uniform" and not tilted


def _affine(experiment: Experiment, operators: Operators, like: torch.Tensor) -> Problem:
    if (kernel := experiment.engine.kernel) in ("compiled", "stack", "graph"):
        raise OptionError("engine.kernel", f'cannot be "{kernel}": affine clients have no layers.')
    if counts_clients_alike(experiment):
        operators = replace(operators, weights=torch.ones_like(operators.weights))
    traits = experiment.algorithm.traits()
    if traits.needs_loss and not torch.allclose(operators.matrices, operators.matrices.mT):
        raise OptionError("algorithm", "minimises a loss, and an affine operator has one only if A is symmetric.")
    trained, block_size = mean_operator(operators) if traits.pooled else operators, 1 if kernel == "loop" else None
    problem = AffineProblem(trained, experiment.local.rule, like, block_size, not traits.regularised)
    # As with rows: nobody sends an update to corrupt, and the attackers do not count in the scores.
    if traits.pooled and experiment.attack is not None:
        problem.score_on(operators, ~experiment.attack.among(Numbered(len(operators.offsets))))
    return problem


def _supervised(experiment: Experiment, loaded: Loaded, like: torch.Tensor) -> Setup:
    source, spec = experiment.data, experiment.model
    assert isinstance(source, RowSource) and spec is not None
    federation, fitted = loaded.federation, loaded.federation.preprocessing
    if fitted is not None and fitted.symbols and isinstance(spec, BuiltIn) and not spec.takes_text:
        raise OptionError("model.name", f'= "{spec.name}" would take characters for quantities. Use "lstm" for text.')
    spec = replace(spec, loss=spec.loss or ("cross_entropy" if fitting.has_labels(federation) else "mse"))
    loss = modelling.loss_for(experiment, spec, federation, like)
    fitting.check_labels(federation, loss)
    shapes, traits = fitting.shapes_for(federation, loss), experiment.algorithm.traits()
    module = modelling.module_for(experiment, spec, shapes, like)
    ids = federation.ids if loaded.population is None else Numbered(len(loaded.population.maker.sizes))
    attackers, spoil = None if experiment.attack is None else experiment.attack.among(ids), None
    if experiment.attack is not None and attackers is not None and experiment.attack.flips_labels:
        spoil = partial(_flip, attackers, modelling.classes_to_flip(federation, loss, shapes))
    rule = experiment.local.rule
    training = Training(
        loss,
        rule,
        like,
        kernel=experiment.engine.kernel if experiment.contest.game is None else "loop",
        key=streams.key(experiment.general.seed, "set up"),
        private=experiment.privacy is not None,
        outputs=spec.outputs,
        unused_outputs=partial(modelling.unused_outputs, experiment, loaded),
    )
    problem: SupervisedProblem
    if loaded.population is not None:
        problem = OnDemandProblem(module, federation, training, loaded.population, spoil)
    else:
        federation = federation if spoil is None else spoil(federation, np.arange(len(ids)))
        loaded = replace(loaded, federation=federation)
        problem = SupervisedProblem(module, federation, training, traits.pooled)
    if attackers is not None and traits.pooled:
        problem.score_only(~attackers)
    if spec.buffers == "local" and not problem.initial.buffers:
        raise OptionError("model.buffers", "would be ignored: this model has none.")
    if source.solvable and isinstance(spec, Linear) and not traits.regularised:
        mass = np.ones_like(problem.mass) if counts_clients_alike(experiment) else problem.mass
        if not traits.pooled:
            mass = mass * ~named(ids, experiment.clients.exclude, "clients.exclude")
            mass = mass if attackers is None else mass * ~attackers
        if mass.any():
            problem.solution = linear_solution(problem.train, mass, loss.name, spec.bias, rule.weight_decay)
    if experiment.early_stopping is not None and federation.validation is None:
        raise OptionError("data.validation_fraction", "leaves no validation rows, which early stopping needs.")
    source = replace(source, test_fraction=loaded.test_fraction)
    experiment = replace(experiment, data=source, partition=loaded.partition, model=spec)
    played = games.around_model(experiment, problem, loaded, counts_clients_alike(experiment))
    if spec.personal:
        played = PersonalProblem(problem, spec.personal, experiment.local.rule)
    return Setup(experiment, played, modelling.predictor_for(experiment, problem, shapes))


def _flip(attackers: Bools, classes: int, federation: Federation, clients: Ints) -> Federation:
    return with_flipped_labels(federation, attackers[clients], classes)


def load_rows(experiment: Experiment) -> Loaded:
    return kept_or_loaded(experiment, _read_rows)


def _read_rows(experiment: Experiment) -> Loaded:
    if isinstance(experiment.engine, FlowerSettings):
        raise OptionError('engine.name = "flower"', "leaves the rows at their sites, and this needs them all here.")
    if not isinstance(experiment.data, RowSource):
        raise OptionError("data.name", f'is "{experiment.data.name}", whose clients are operators and hold no rows.')
    return experiment.data.load(Reading(experiment.general.seed, experiment.code, experiment.partition))


def describe_data(tables: Tables) -> dict[str, Any]:
    loaded = load_rows(parse(without_own_algorithm(tables)))
    return survey(loaded, dealt_out=loaded.partition is not None and not isinstance(loaded.partition, ByColumn))
