"""Setting up games, and giving any problem its constraints, rates and measures of equilibrium."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.arrays import Bools
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Problem
from fedkeel.data.source import Loaded
from fedkeel.metrics import equilibrium
from fedkeel.metrics.disparity import Disparity
from fedkeel.models.spec import BuiltIn
from fedkeel.prediction.predictor import Predictor
from fedkeel.problems import fitting
from fedkeel.problems.constraints import Constraint, domain_of
from fedkeel.problems.games.play import Point
from fedkeel.problems.games.problem import GameProblem
from fedkeel.problems.games.spec import Stage
from fedkeel.problems.supervised import SupervisedProblem
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.outputs import Outputs


def constrain(
    experiment: Experiment,
    problem: Problem,
    constraints: Sequence[Constraint] = (),
    rates: Sequence[tuple[str, float]] = (),
) -> None:
    """Give the problem the experiment's domain together with the game's own, and a start inside it."""
    named = {f"the game's {constraint.name}": constraint for constraint in constraints}
    named |= {f"constraints[{i}]": constraint for i, constraint in enumerate(experiment.contest.constraints, 1)}
    problem.domain = domain_of(problem.layout, problem.initial.x, named, [*rates, *experiment.contest.rates.items()])
    problem.initial = replace(problem.initial, x=problem.domain.project(problem.initial.x))


def around_model(experiment: Experiment, supervised: SupervisedProblem, loaded: Loaded, alike: bool) -> Problem:
    """The problem itself, or the game that its model plays.

    Args:
        alike: The objective counts clients alike, and not by their rows.
    """
    contest = experiment.contest
    if contest.game is not None or contest.constraints:
        supervised.solution = None
    if loaded.groups is not None:
        splits = [name for name in loaded.federation.splits if contest.game is not None or name != "train"]
        supervised.measures = [Disparity(supervised, loaded.groups, splits)]
    if contest.game is not None:
        return _game(experiment, loaded, supervised.network.template, supervised, supervised.initial.x[:0], alike)
    constrain(experiment, supervised)
    if experiment.algorithm.traits().solves_games or contest.constraints:
        _measure(experiment, supervised, alike, lambda: supervised.scored)
    return supervised


def without_targets(
    experiment: Experiment, loaded: Loaded, like: Tensor, alike: bool
) -> tuple[Problem, Predictor | None]:
    """A game whose first player predicts no targets. If that is a model, `predict` gives its plain outputs."""
    game, federation = experiment.contest.game, loaded.federation
    assert game is not None
    if experiment.model is None:
        return _game(experiment, loaded, None, None, like, alike), None
    usual = fitting.shapes_for(federation, Loss(lambda outputs, targets: outputs))
    shapes, fitted = game.shapes(usual), federation.preprocessing
    if experiment.privacy is not None and fitted is None and not isinstance(experiment.model, BuiltIn):
        shapes = replace(shapes, outputs=shapes.outputs if shapes is not usual else (1,), symbols=0)
    model = experiment.model.seeded(shapes, experiment.code, experiment.general.seed)
    plain = fitted.model_copy(update={"target_mean": 0.0, "target_scale": 1.0}) if fitted and shapes is usual else None
    return _game(experiment, loaded, model, None, like, alike), Predictor(shapes, Outputs(), False, plain)


def _game(
    experiment: Experiment,
    loaded: Loaded,
    model: nn.Module | None,
    supervised: SupervisedProblem | None,
    like: Tensor,
    alike: bool,
) -> GameProblem:
    game, traits, rows = experiment.contest.game, experiment.algorithm.traits(), loaded.federation.train.counts
    assert game is not None
    mass = np.ones(len(rows)) if alike and not traits.pooled else rows.astype(np.float64)
    private = experiment.privacy is not None
    stage = Stage(
        loaded.federation, loaded.groups, model, supervised, mass, private, like, experiment.code, loaded.remarks
    )
    with game.randomness.seeded(streams.key(experiment.general.seed, "set up"), like.device):
        staged, rule, kernel = game.staged(stage), experiment.local.rule, experiment.engine.kernel
    problem = GameProblem(staged, supervised, loaded.groups, rule, kernel, traits.pooled, private)
    if supervised is None and experiment.round_settings.local_buffers and not problem.initial.buffers:
        raise OptionError("model.buffers", "would be ignored: this model has none.")
    if traits.pooled and experiment.attack is not None:
        staged.score_only(~experiment.attack.among(loaded.federation.ids))
    constrain(experiment, problem, staged.constraints, staged.rates)
    _measure(experiment, problem, alike, lambda: problem.scored, with_gap=isinstance(staged.play.model, Point))
    for measure in (*staged.measures, *(supervised.measures if supervised else ())):
        problem.measures_training_rows |= measure.training_keys if isinstance(measure, Disparity) else frozenset()
    return problem


def _measure(
    experiment: Experiment, problem: Problem, alike: bool, scored: Callable[[], Bools], with_gap: bool = False
) -> None:
    # A regulariser moves the equilibrium away from where the operator alone would put it.
    if not experiment.algorithm.traits().regularised and experiment.privacy is None:
        mass = np.ones_like(problem.mass) if alike else problem.mass
        problem.measures = [*problem.measures, equilibrium.Equilibrium(problem, mass, scored, with_gap)]
        problem.measures_training_rows |= equilibrium.MEASURES
