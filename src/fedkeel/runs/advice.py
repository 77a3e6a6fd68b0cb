"""What to tell the user about a run that went wrong."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedkeel.aggregation.fixed_point import ONE_WORD
from fedkeel.algorithms.presets import WithPreset
from fedkeel.config.experiment import Experiment
from fedkeel.core.model import Models
from fedkeel.core.options import as_table
from fedkeel.core.phrases import counted, some
from fedkeel.core.plan import TrainingPlan
from fedkeel.factory.setup import Setup
from fedkeel.server.server import Server

_MOST_CLIENTS_NAMED = 10
_OFTEN_ASKED = 5
_FAR_ABOVE = 30
_MOST_CLIENTS_FINE_TUNED_AGAIN = 1000
_WORRYING_RISE = 10
_ROUNDS_TO_SHOW_PROGRESS = 20
_LITTLE_PROGRESS = 0.8
_PRESET = 'algorithm.preset = "network", since the published rule often fails on a neural network'


def _lacks_its_preset(plan: TrainingPlan) -> bool:
    """Whether it is a published rule on a network, which is any model with more than one weight and one bias."""
    algorithm = plan.algorithm
    return isinstance(algorithm, WithPreset) and algorithm.preset is None and len(plan.model.layout.names) > 2


def on_divergence(experiment: Experiment, plan: TrainingPlan, round: int, reason: str) -> str:
    traits = experiment.algorithm.traits()
    remedies = [_PRESET] if _lacks_its_preset(plan) else []
    if "local.lr" not in traits.ignores:
        remedies.append(f"a smaller local.lr, such as {experiment.local.lr / 10:.3g}")
    if server_lr := as_table(experiment.algorithm).get("lr"):
        remedies.append(f"a smaller server.lr, such as {server_lr / 10:.3g}")
    if momentum := experiment.round_settings.momentum.momentum:
        remedies.append(f"a smaller server.momentum, such as {momentum / 2:.2g}")
    if experiment.local.clip is None and "local.clip" not in traits.ignores:
        remedies.append("local.clip = 1.0, which bounds each gradient")
    remedies.append("inputs and targets that are finite and scaled to about 1")
    return f"The run diverged in round {round}: {reason}. It keeps its last finite model. Try {'; or '.join(remedies)}."


def on_settings(setup: Setup[Any], server: Server) -> list[str]:
    warnings = [warning for plugin in setup.experiment.plugins.values() for warning in plugin.warnings(setup, server)]
    local, own = server.settings.local, server.plan.algorithm.local_defaults()
    if local.optimizer == own.get("optimizer") and local.lr > _FAR_ABOVE * float(own.get("lr", local.lr)):
        warnings.append(
            f"local.lr is {local.lr:g}, but {setup.experiment.algorithm_name} trains with {local.optimizer}, for which "
            f"its default is {own['lr']}. If that rate was meant for SGD, lower it."
        )
    algorithm = server.plan.algorithm
    if hasattr(algorithm, "personalize") and not algorithm.has_personalise:
        warnings.append(f"{type(algorithm).__name__}.personalize is never called by fedkeel. Did you mean personalise?")
    may_count_steps = server.plan.allowed.data_statistics or not server.settings.steps_follow_rows
    if (caution := server.plan.traits.caution_if_short) and may_count_steps:
        work, _ = server.assigner.assign(server.history.present, 1)
        return [caution, *warnings] if work.steps.max() < 3 else warnings
    return warnings


def on_personalising(server: Server, models: Models, scores: Mapping[str, Any]) -> list[str]:
    """The rounds drop a client's move that is not finite, but its fine-tuned model is scored as it is."""
    if server.plan.fine_tuning is None or all(math.isfinite(v) for v in scores.values() if isinstance(v, float)):
        return []
    if not (server.plan.allowed.client_statistics and len(server.history.present) <= _MOST_CLIENTS_FINE_TUNED_AGAIN):
        return ["Some scores are not finite. Fine-tuning may have diverged at some clients."]
    broken = [server.clients.ids[i] for i in server.history.present.tolist() if not models.of(i).x.isfinite().all()]
    who = f" at {counted(len(broken), 'client')} ({some(broken, _MOST_CLIENTS_NAMED)})" if broken else ""
    return [f"Some scores are not finite after fine-tuning{who}. Look for NaN in the rows, or lower fine_tuning.lr."]


def on_finish(server: Server, history: Sequence[dict[str, Any]]) -> list[str]:
    if not server.plan.allowed.client_statistics:
        return []
    notices = []
    clients = server.history
    ids = server.clients.ids
    initial_loss = server.plan.model.trial.loss
    if len(non_finite := np.flatnonzero(clients.non_finite)):
        named = [
            f"client {ids[client]} ({clients.non_finite[client]} of {clients.asked[client]}, "
            f"first in round {clients.first_non_finite[client]})"
            for client in non_finite[:_MOST_CLIENTS_NAMED]
        ]
        more = f" and {len(non_finite) - len(named)} more" if len(non_finite) > len(named) else ""
        notices.append(f"Updates that were not finite were dropped, from {', '.join(named)}{more}.")
    if zeroed := [line["round"] for line in history if "unusable" in line]:
        notices.append(
            f"In {len(zeroed)} of {len(history)} rounds, first round {zeroed[0]}, the secure sum lacks replies that "
            f"were not finite or had a number beyond {ONE_WORD.limit:.2g}. A real site says so in its own log."
        )
    if aside := Counter(pair for line in history for pair in line.get("set_aside", {}).items()):
        named = [f"{client} ({why}, in {counted(rounds, 'round')})" for (client, why), rounds in sorted(aside.items())]
        notices.append(f"Answers were set aside, from {some(named, _MOST_CLIENTS_NAMED)}.")
    late = sum(line.get("late", 0) for line in history)
    if late and len(unheard := np.flatnonzero((clients.asked >= _OFTEN_ASKED) & (clients.accepted == 0))):
        notices.append(
            f"{late:,} replies were late, and the model has learnt nothing from {counted(len(unheard), 'client')} "
            f"that never made it: {some(server.clients.names(unheard))}. Allow more time, or give them fewer steps."
        )
    if short := [line["round"] for line in history if "too_few" in line]:
        remedy = ", or lower aggregator.faulty" if server.settings.rule else ""
        notices.append(
            f"{len(short)} of {len(history)} rounds were skipped, first round {short[0]}: after drop-outs they had "
            f"fewer replies than the aggregator needs, or than a quorum. Take more clients a round{remedy}."
        )
    elif history and not clients.accepted.any() and not len(non_finite):
        notices.append(f"Every reply was lost{' or late' if late else ''}, so the model is the initial one.")
    losses = [line["train_loss"] for line in history[-3:] if line.get("train_loss") is not None]
    if losses and min(losses) > _WORRYING_RISE * max(1.0, initial_loss):
        notices.append(
            f"The training loss ended at {losses[-1]:.3g}, and the initial model's was about "
            f"{initial_loss:.3g}. Try smaller learning rates, or inputs scaled to about 1."
        )
    if _lacks_its_preset(server.plan) and (loss := _stalled_loss(history, initial_loss)) is not None:
        notices.append(
            f"The held-out loss ended at {loss:.3g}, and the initial model's was about {initial_loss:.3g}. "
            f"Try {_PRESET}."
        )
    return notices


def _stalled_loss(history: Sequence[dict[str, Any]], initial_loss: float) -> float | None:
    """The last held-out loss, if the run was long enough to lower it and hardly did."""
    if len(history) < _ROUNDS_TO_SHOW_PROGRESS:
        return None
    loss = history[-1].get("validation_loss", history[-1].get("test_loss"))
    return loss if loss is not None and loss > _LITTLE_PROGRESS * initial_loss > 0 else None
