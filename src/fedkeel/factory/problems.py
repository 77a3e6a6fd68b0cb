"""The factory of problems: affine operators, a module on rows, or a game."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.evaluation import Evaluator, Metric
from fedkeel.core.ids import Numbered
from fedkeel.core.model import ModelInfo
from fedkeel.core.options import OptionError, incompatible
from fedkeel.core.problem import Problem
from fedkeel.data.source import Loaded, RowSource
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.errors import Error, ModelError
from fedkeel.factory import modelling
from fedkeel.factory.class_weights import with_class_weights
from fedkeel.factory.final_scores import held_out_rows
from fedkeel.factory.further_scores import further_scores
from fedkeel.factory.poison import poison_for, victim_in
from fedkeel.factory.warm_start import started
from fedkeel.kernels.graph.worth import Schedule
from fedkeel.metrics.disparity import Disparity
from fedkeel.metrics.equilibrium import Equilibrium
from fedkeel.metrics.held_out import HELD_OUT
from fedkeel.metrics.solutions import Distance, linear_solution
from fedkeel.models.dense import Linear
from fedkeel.models.spec import BuiltIn
from fedkeel.prediction.predictor import Predictor
from fedkeel.prediction.training_inputs import TrainingInputs
from fedkeel.problems import fitting
from fedkeel.problems.access import model_access
from fedkeel.problems.affine import AffineScores, affine_problem, mean_operator
from fedkeel.problems.constraints import domain_of
from fedkeel.problems.games.players import TensorPlayer
from fedkeel.problems.games.problem import game_problem
from fedkeel.problems.games.spec import GameContext, PreparedGame
from fedkeel.problems.on_demand import on_demand
from fedkeel.problems.personal import with_personal_layers
from fedkeel.problems.row_trainer import RowTrainer
from fedkeel.problems.supervised import Supervised, Training, hashes


@dataclass(frozen=True)
class Built:
    """The parts of a `Setup` that depend on the kind of problem."""

    experiment: Experiment
    problem: Problem
    predictor: Predictor | None
    cells: Ints | None = None


def objective_weights(experiment: Experiment, mass: Floats) -> Floats:
    """The clients' weights in the objective. Sampling by size tilts a plain mean, unless drift is corrected."""
    tilted = experiment.clients.sampling == "size" and not experiment.algorithm.traits().increments
    return np.ones_like(mass) if experiment.clients.weighting == "uniform" and not tilted else mass


def _scored(experiment: Experiment, ids: Sequence[str]) -> Bools:
    """The clients that count in the scores: those that take part and are honest."""
    scored = experiment.clients.included(ids)
    if experiment.attack is not None:
        scored &= ~experiment.attack.among(ids)
    if not scored.any():
        raise OptionError("clients.exclude", "leaves only attackers.")
    return scored


def _measures_optimality(experiment: Experiment) -> bool:
    """That takes the training rows. And a regulariser moves the optimum away from that of the operator alone."""
    return experiment.round_settings.allowed.data_statistics and not experiment.algorithm.traits().regularised


def _constrained(experiment: Experiment, model: ModelInfo, game: PreparedGame | None = None) -> ModelInfo:
    """With the experiment's domain together with the game's own, and a start inside it."""
    constraints = {f"the game's {constraint.name}": constraint for constraint in (game.constraints if game else ())}
    constraints |= {f"constraints[{i}]": each for i, each in enumerate(experiment.minimax.constraints, 1)}
    rates = [*(game.rates if game else ()), *experiment.minimax.rates.items()]
    domain = domain_of(model.layout, model.initial.x, constraints, rates)
    return replace(model, domain=domain, initial=replace(model.initial, x=domain.project(model.initial.x)))


def on_operators(experiment: Experiment, operators: AffineOperators, like: Tensor) -> Problem:
    kernel = experiment.engine.kernel
    traits = experiment.algorithm.traits()
    rule = experiment.local.rule
    if kernel in ("compiled", "stack", "graph"):
        raise OptionError("engine.kernel", f'cannot be "{kernel}": affine clients have no layers.')
    if traits.needs_loss and not torch.allclose(operators.matrices, operators.matrices.mT):
        raise OptionError("algorithm", "minimises a loss, and an affine operator has one only if A is symmetric.")
    operators = replace(operators, weights=torch.from_numpy(objective_weights(experiment, operators.weights.numpy())))
    trained = mean_operator(operators) if traits.pooled else operators
    problem = affine_problem(trained, rule, like, 1 if kernel == "loop" else None, partial(_constrained, experiment))
    # Pooled operators include the attackers', who do not count in the scores.
    measured = operators if experiment.attack else trained
    scored = _scored(experiment, Numbered(len(measured.offsets)))
    if not _measures_optimality(experiment):
        return problem
    return replace(problem, evaluator=AffineScores(measured, scored, rule.weight_decay, problem.model.domain))


def on_rows(experiment: Experiment, loaded: Loaded, like: Tensor) -> Built:
    try:
        return _on_rows(experiment, loaded, like)
    except (ModelError, OptionError):
        # A program for the first release may count on a Dataset's tuple of arrays being stacked.
        stacking = {id(table): getattr(table, "as_arrays", None) for table in loaded.federation.tables}
        if all(stacking.values()):
            with suppress(Error):
                stacked = loaded.federation.converted(lambda table: stacking[id(table)]())  # type: ignore[misc]
                return _on_rows(experiment, replace(loaded, federation=stacked), like)
        raise


def _on_rows(experiment: Experiment, loaded: Loaded, like: Tensor) -> Built:
    ids = loaded.federation.ids
    population = loaded.population
    if population is not None:
        _check_on_demand(experiment)
        ids = Numbered(len(population.maker.sizes))
    scored = _scored(experiment, ids)
    is_replaced = any(plugin.replaces_trainer for plugin in experiment.plugins.values())
    training = Training(
        rule=experiment.local.rule,
        like=like,
        kernel="loop" if is_replaced else experiment.engine.kernel,
        pooled=experiment.algorithm.traits().pooled,
        scored=scored if population is None else scored[population.maker.panel],
        needs=experiment.algorithm.traits().needs,
        schedule=_schedule(experiment, len(ids)),
        may_use_rows=experiment.round_settings.allowed.data_statistics,
    )
    experiment = replace(experiment, partition=loaded.partition)
    if not loaded.federation.train.examples.is_plain:
        modelling.check_structured(experiment)
        loaded = replace(loaded, federation=loaded.federation.in_batches_of(experiment.local.batch_size))
    if experiment.minimax.supervises:
        return _supervised(experiment, loaded, ids, training)
    module, predictor = modelling.model_without_targets(experiment, loaded.federation, training.like)
    problem, cells = _game(experiment, loaded, training, module, None)
    return Built(experiment, problem, predictor, cells)


def _schedule(experiment: Experiment, clients: int) -> Schedule:
    local = experiment.local
    cohort = 1 if experiment.algorithm.traits().pooled else min(experiment.clients.per_round or clients, clients)
    # A site sets itself up anew for each round.
    rounds = 1 if experiment.engine.remote else experiment.round_settings.horizon
    return Schedule(rounds, cohort, local.epochs or 1, local.steps)


def _check_on_demand(experiment: Experiment) -> None:
    traits = experiment.algorithm.traits()
    algorithm = f"The algorithm {experiment.algorithm_name}"
    clients = "clients that are made on demand"
    if experiment.minimax.game is not None:
        raise incompatible("[game]", clients, "a game is set up from all clients' rows")
    if traits.pooled:
        raise incompatible(algorithm, clients, "it moves all rows to one place")
    if traits.peer_to_peer:
        raise incompatible(algorithm, clients, "it links and examines every client")


def _supervised(experiment: Experiment, loaded: Loaded, ids: Sequence[str], training: Training) -> Built:
    source = experiment.data
    spec = experiment.model
    game = experiment.minimax.game
    assert isinstance(source, RowSource) and spec is not None
    federation = loaded.federation
    fitted = loaded.federation.preprocessing
    if fitted is not None and fitted.symbols and isinstance(spec, BuiltIn) and not spec.takes_text:
        raise OptionError("model.name", f'= "{spec.name}" would take characters for quantities. Use "lstm" for text.')
    spec = modelling.with_default_loss(spec, federation)
    loss = modelling.loss_for(experiment, spec, federation, training.like)
    fitting.check_labels(federation, loss)
    shapes = fitting.shapes_for(federation, loss)
    loss = with_class_weights(experiment, loss, loaded, shapes.outputs[0], training.like)
    module = modelling.module_for(experiment, spec, shapes, training.like)
    module = started(module, experiment.start, fitted, training.like)
    victim = victim_in(federation, loss, shapes)
    poison = poison_for(experiment, ids, victim, federation.train.examples.has_targets)
    if poison is not None and loaded.population is None:
        loaded = replace(loaded, federation=poison(federation, np.arange(len(ids))))
    supervised = Supervised(
        module,
        loss,
        loaded.federation,
        # A game chooses a kernel of its own, and has its own domain.
        training if game is None else replace(training, kernel="loop"),
        key=streams.key(experiment.general.seed, "set up"),
        stated_outputs=spec.outputs,
        unused_outputs=partial(modelling.unused_outputs, experiment, replace(loaded, federation=federation)),
        constrain=partial(_constrained, experiment) if game is None else lambda model: model,
    )
    if experiment.early_stopping is not None and federation.validation is None:
        raise OptionError("data.validation_fraction", "leaves no validation rows, which early stopping needs.")
    experiment = replace(experiment, data=replace(source, test_fraction=loaded.test_fraction), model=spec)
    predictor = modelling.predictor_for(experiment, supervised, shapes)
    # A coordinator's rows are made up, and a site's are its own affair.
    if training.may_use_rows and not experiment.engine.remote:
        predictor = replace(predictor, seen=TrainingInputs.of(loaded))
    further = further_scores(experiment, supervised, victim, loaded.remarks)
    held_out = held_out_rows(experiment, supervised, loaded)
    further.append(held_out)
    positive = 1
    if held_out.positive is not None and held_out.scoring is not None:
        predictor = replace(predictor, choices=held_out.scoring.choices)
        positive = 0 if predictor.choices.positive == 0 else 1
    if game is not None:
        problem, cells = _game(experiment, loaded, training, supervised.network.template, supervised, further, positive)
        return Built(experiment, problem, predictor, cells)

    traits = experiment.algorithm.traits()
    name = experiment.algorithm_name
    problem = Problem(
        clients=supervised.clients,
        model=replace(supervised.model, access=model_access(supervised, traits, name) if traits.uses_model else None),
        kernel=supervised.kernel_choice,
        fingerprint=partial(hashes, supervised.given_data, supervised.model),
        supervised=supervised,
        trainer=RowTrainer(supervised, supervised.clients),
        evaluator=Evaluator(
            [supervised.scorer, *_distance(experiment, supervised), *_disparity(supervised, loaded, positive), *further]
        ),
    )
    if loaded.population is not None:
        problem = on_demand(problem, loaded.population, poison)
    for plugin in experiment.plugins.values():
        problem = plugin.with_trainer(experiment, problem)
    if traits.solves_games or experiment.minimax.constraints:
        scored = training.scored
        if loaded.population is not None:
            scored = np.zeros(len(ids), np.bool_)
            scored[loaded.population.maker.panel] = training.scored
        problem = _with_equilibrium(experiment, problem, scored)
    if spec.personal or traits.personal:
        problem = with_personal_layers(problem, spec.personal, traits, name)
    return Built(experiment, problem, predictor)


def _disparity(supervised: Supervised, loaded: Loaded, positive: int, splits: Sequence[str] = HELD_OUT) -> list[Metric]:
    return [] if loaded.groups is None else [Disparity(supervised, loaded.groups, splits, positive=positive)]


def _distance(experiment: Experiment, supervised: Supervised) -> list[Metric]:
    """To the exact minimiser, for the few problems that know theirs."""
    source = experiment.data
    spec = experiment.model
    training = supervised.training
    is_solvable = isinstance(source, RowSource) and source.solvable and not experiment.minimax.constraints
    is_solvable &= experiment.local.class_weight is None
    if not (is_solvable and isinstance(spec, Linear) and _measures_optimality(experiment)):
        return []
    mass = objective_weights(experiment, supervised.clients.mass)
    mass = mass if training.pooled else mass * training.scored
    loss = supervised.network.loss.name
    decay = training.rule.weight_decay
    solution = linear_solution(supervised.train, mass, loss, spec.bias, decay)
    return [] if solution is None else [Distance(solution, is_given=False)]


def _game(
    experiment: Experiment,
    loaded: Loaded,
    training: Training,
    model: nn.Module | None,
    supervised: Supervised | None,
    further: Sequence[Metric] = (),
    positive: int = 1,
) -> tuple[Problem, Ints | None]:
    """The problem, and the game's cells."""
    game = experiment.minimax.game
    rows = loaded.federation.train.counts.astype(np.float64)
    assert game is not None
    mass = rows if training.pooled else objective_weights(experiment, rows)
    context = GameContext(
        loaded.federation, loaded.groups, model, supervised, mass, training, experiment.code, loaded.remarks, positive
    )
    with game.randomness.seeded(streams.key(experiment.general.seed, "set up"), training.like.device):
        prepared = game.prepare(context)
    splits = "train", *HELD_OUT
    metrics = [] if supervised is None else [supervised.scorer, *_disparity(supervised, loaded, positive, splits)]
    problem = game_problem(prepared, context, [*metrics, *further], partial(_constrained, experiment, game=prepared))
    with_gap = isinstance(prepared.players.model, TensorPlayer)
    return _with_equilibrium(experiment, problem, training.scored, with_gap), prepared.cells


def _with_equilibrium(experiment: Experiment, problem: Problem, scored: Bools, with_gap: bool = False) -> Problem:
    if not _measures_optimality(experiment):
        return problem
    # Pooled rows are one client, whoever they came from.
    scored = scored if len(problem.clients) > 1 else np.ones(1, np.bool_)
    equilibrium = Equilibrium.of(problem, objective_weights(experiment, problem.clients.mass), scored, with_gap)
    return replace(problem, evaluator=Evaluator([problem.evaluator, equilibrium]))
