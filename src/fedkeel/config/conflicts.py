"""Tables that are each valid and do not go together. `rounds/rules.py` has those that concern a round alone."""

from collections.abc import Mapping
from typing import Any

from fedkeel.config.experiment import Experiment
from fedkeel.config.round_conflicts import check_combination
from fedkeel.config.tables import flatten
from fedkeel.core.options import OptionError
from fedkeel.data.source import RowSource

_ON_WHEN_EMPTY = ("early_stopping", "partition")


def check_conflicts(experiment: Experiment, values: Mapping[str, Any]) -> None:
    """All that can be refused before any data is read. `values` are the tables as they were written."""
    written = [*flatten(values), *(table for table in _ON_WHEN_EMPTY if table in values)]
    for ignored, reason in experiment.ignored().items():
        if found := [key for key in written if f"{key}.".startswith(f"{ignored}.")]:
            raise OptionError(found[0], f"would be ignored: {reason}. Remove it.")
    check_combination(experiment.algorithm_name, experiment.algorithm.traits(), experiment.round_settings)
    _check_contest(experiment)
    _check_early_stopping(experiment)


def _check_contest(experiment: Experiment) -> None:
    contest, attack, traits = experiment.contest, experiment.attack, experiment.algorithm.traits()
    name, personal = experiment.algorithm_name, experiment.model is not None and experiment.model.personal
    if personal and (contest.game or contest.constraints or contest.rates):
        reason = "games, constraints and rates span one model that all clients share"
        raise OptionError("model.personal", f"cannot be used with a game, constraints or rates: {reason}.")
    if attack and attack.flips_labels and not (isinstance(experiment.data, RowSource) and contest.supervises):
        problem = "this game uses" if contest.game else "affine clients have"
        raise OptionError(f'attack.name = "{attack.name}"', f"shifts class labels, and {problem} none.")
    if traits.needs_loss and contest.game:
        raise OptionError("algorithm", f"cannot be {name} with this solver: it minimises a loss, and a game has none.")
    if traits.examines and contest.game:
        reason = "it judges each peer's model by one loss on validation rows, and a game has two players"
        raise OptionError("algorithm", f"cannot be {name} in a game: {reason}.")
    if traits.unconstrained and (contest.constraints or (contest.game and contest.game.constrained)):
        problem = "on a problem" if contest.constraints else "in a game"
        raise OptionError("algorithm", f"cannot be {name} {problem} with constraints: {traits.unconstrained}.")
    if traits.needs_loss and (personal or contest.rates):
        reason = "it minimises one loss over all parameters at once, so it has no place for rates or personal layers"
        raise OptionError("algorithm", f"cannot be {name} with this solver: {reason}.")


def _check_early_stopping(experiment: Experiment) -> None:
    if experiment.early_stopping is None:
        return
    if experiment.contest.game is not None:
        reason = "it would keep the model from a round in which its adversary lagged behind"
        raise OptionError("early_stopping", f"cannot be used with a game: {reason}.")
    if experiment.privacy is not None:
        reason = "it would choose by scores that have no noise"
        raise OptionError("early_stopping", f"cannot be used with privacy: {reason}.")
    causes = {
        experiment.algorithm_name: experiment.algorithm.traits().own_models,
        "model.personal": experiment.model is not None and experiment.model.personal,
        'model.buffers = "local"': experiment.round_settings.local_buffers,
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        reason = "it keeps the best global model, and this run has one for each client"
        raise OptionError("early_stopping", f"cannot be used with {cause}: {reason}.")
