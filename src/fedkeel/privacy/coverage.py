"""Under differential privacy: refusing what would leave a client without noise, and naming what is not covered."""

from collections.abc import Sequence
from typing import Any

from fedkeel.config.engine import FlowerSettings
from fedkeel.config.experiment import Experiment
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Problem
from fedkeel.data.preprocessing import Preprocessing
from fedkeel.privacy.shapes import Size
from fedkeel.server.server import Simulation


def buffers_not_kept(experiment: Experiment, problem: Problem) -> set[str]:
    """Those whose changes a private run loses, since they are neither sent nor left with the client."""
    if (
        experiment.privacy is None
        or experiment.round_settings.local_buffers
        or experiment.algorithm.traits().own_models
    ):
        return set()
    return problem.initial.buffers.keys() - problem.private


def check(experiment: Experiment, problem: Problem, fitted: Preprocessing | None) -> None:
    if (privacy := experiment.privacy) is None:
        return
    if fitted is not None and not privacy.public_summaries:
        raise OptionError(
            "privacy",
            "does not cover this data's preprocessing: its means, scales, categories and label names are computed from "
            "the clients' rows without noise, and are kept with the model. If they may be disclosed, set "
            "privacy.public_summaries = true. Otherwise prepare arrays yourself, from public figures.",
        )
    if fitted is None and privacy.public_summaries:
        raise OptionError("privacy.public_summaries", "would be ignored: this data has no fitted preprocessing.")
    if problem.shared_state is not None:
        raise OptionError(
            "privacy",
            f"does not cover {problem.shared_state}, which is outside the model and which one client's training leaves "
            "to the next. Keep it in a buffer.",
        )
    if problem.learns_buffers and buffers_not_kept(experiment, problem):
        raise OptionError(
            "privacy",
            "does not cover buffers that follow the data, such as BatchNorm's statistics. Keep them with their clients "
            'by model.buffers = "local", or use GroupNorm or LayerNorm.',
        )


def is_overheard(experiment: Experiment) -> bool:
    """Whether attackers see the honest updates before any noise is added."""
    privacy, attack = experiment.privacy, experiment.attack
    return privacy is not None and privacy.at == "server" and attack is not None and attack.colludes


def facts(
    experiment: Experiment, simulation: Simulation, scores: dict[str, Any], sizes: Sequence[Size]
) -> dict[str, Any]:
    assert simulation.budget is not None and experiment.privacy is not None
    at_sites = isinstance(experiment.engine, FlowerSettings)
    outside = {
        "the noise, which anyone who knows the seed can compute and remove": not experiment.privacy.secret,
        "the scores on held-out rows": any(key.startswith(("test_", "validation_")) for key in scores),
        "the fitted preprocessing": experiment.privacy.public_summaries,
        "each client's own model": not simulation.has_one_model,
        "the scores of those models, even on public rows": not (simulation.has_one_model or at_sites),
        "each site's number of rows, its highest label and token, and the names of its groups": at_sites,
        "how long each site takes, and whether it refuses or fails outside training": at_sites,
        "the updates that colluding attackers overhear, and pass on in their own": is_overheard(experiment),
        "the checkpoint": True,
        "the notes and warnings on the data, which are printed but not saved": True,
        "the seconds that each round took": True,
        "the number of clients and the shape of a row": True,
        **{f"{size.what}, which the model's shape follows": True for size in sizes},
    }
    return simulation.budget.facts(simulation.round) | {"not_covered": [what for what, so in outside.items() if so]}
