"""What to tell the user about a run that went wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkeel.config.experiment import Experiment
from fedkeel.core.options import as_table
from fedkeel.core.phrases import counted, some
from fedkeel.privacy import coverage
from fedkeel.server.server import Simulation

_MOST_CLIENTS_NAMED = 10
_WORRYING_RISE = 10


def on_divergence(experiment: Experiment, round: int, reason: str) -> str:
    traits, remedies = experiment.algorithm.traits(), []
    if "local.lr" not in traits.ignores:
        remedies.append(f"a smaller local.lr, such as {experiment.local.lr / 10:.3g}")
    if server_lr := as_table(experiment.algorithm).get("lr"):
        remedies.append(f"a smaller server.lr, such as {server_lr / 10:.3g}")
    if experiment.local.clip is None and "local.clip" not in traits.ignores:
        remedies.append("local.clip = 1.0, which bounds each gradient")
    remedies.append("inputs and targets that are finite and scaled to about 1")
    return f"The run diverged in round {round}: {reason}. It keeps its last finite model. Try {'; or '.join(remedies)}."


def on_settings(experiment: Experiment, simulation: Simulation) -> list[str]:
    roster, notices = simulation.roster, []
    caution = experiment.algorithm.traits().caution_if_short
    hides_steps = experiment.privacy is not None and experiment.round_settings.steps_follow_rows
    if caution and not hides_steps and roster.plan(roster.present, 1)[0].steps.max() < 3:
        notices.append(caution)
    if coverage.is_overheard(experiment):
        notices.append(
            "Epsilon does not hold against these attackers: they overhear the honest updates before the server adds "
            'its noise, and their own follow from those. With privacy.at = "client" it does.'
        )
    if (privacy := experiment.privacy) is not None and privacy.delta >= 1 / len(roster.present):
        notices.append(
            f"privacy.delta is {privacy.delta:g}, which with {len(roster.present):,} clients allows for disclosing one "
            "of them outright. It should be well under one over their number."
        )
    return notices


def on_finish(simulation: Simulation, history: Sequence[dict[str, Any]]) -> list[str]:
    notices = []
    roster, ids = simulation.roster, simulation.problem.ids
    if simulation.budget is not None:
        return []
    if len(spoilt := np.flatnonzero(roster.spoilt)):
        named = [
            f"client {ids[client]} ({roster.spoilt[client]} of {roster.asked[client]}, "
            f"first in round {roster.first_spoilt[client]})"
            for client in spoilt[:_MOST_CLIENTS_NAMED]
        ]
        more = f" and {len(spoilt) - len(named)} more" if len(spoilt) > len(named) else ""
        notices.append(f"Updates that were not finite were dropped, from {', '.join(named)}{more}.")
    if aside := Counter(pair for line in history for pair in line.get("set_aside", {}).items()):
        named = [f"{client} ({why}, in {counted(rounds, 'round')})" for (client, why), rounds in sorted(aside.items())]
        notices.append(f"Answers were set aside, from {some(named, _MOST_CLIENTS_NAMED)}.")
    if short := [line["round"] for line in history if "too_few" in line]:
        notices.append(
            f"{len(short)} of {len(history)} rounds were skipped, first round {short[0]}: after drop-outs they had "
            "fewer replies than the aggregator needs. Take more clients a round, or lower aggregator.faulty."
        )
    elif history and not roster.accepted.any() and not len(spoilt):
        notices.append("Every reply was lost, so the model is the initial one.")
    losses = [line["train_loss"] for line in history[-3:] if line.get("train_loss") is not None]
    if losses and min(losses) > _WORRYING_RISE * max(1.0, simulation.problem.initial_loss):
        notices.append(
            f"The training loss ended at {losses[-1]:.3g}, and the initial model's was about "
            f"{simulation.problem.initial_loss:.3g}. Try smaller learning rates, or inputs scaled to about 1."
        )
    return notices
