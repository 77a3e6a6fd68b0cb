"""What cannot go with simulated time, or cannot be right with stale updates."""

from collections.abc import Iterator

from fedkeel.config.experiment import Experiment
from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.options import IgnoredOption, OptionError, incompatible
from fedkeel.core.traits import NEEDS_EVERYONE

MOST_BUFFERED = 1_000_000


def conflicts(experiment: Experiment) -> Iterator[OptionError]:
    if isinstance(experiment.algorithm, BufferedAlgorithm):
        yield from _with_stale_updates(experiment, experiment.algorithm)
    elif not experiment.engine.keeps_time:
        yield from _without_speeds(experiment)
    if (keys := experiment.clients.timing_keys()) and not experiment.engine.keeps_time:
        yield from _with_a_clock(experiment, keys)


def _named(keys: list[str], *endings: str) -> list[str]:
    return [key for key in keys if key.endswith(endings)]


def _without_speeds(experiment: Experiment) -> Iterator[OptionError]:
    keys = experiment.clients.timing_keys()
    if keys and not _named(keys, "seconds_per_step", "_mbps", "profiles"):
        reason = "no client takes any time. Set seconds_per_step in [[clients.groups]], or clients.profiles"
        yield IgnoredOption(keys[0], f"would be ignored: {reason}.")


def _with_a_clock(experiment: Experiment, keys: list[str]) -> Iterator[OptionError]:
    clients = experiment.clients
    settings = experiment.round_settings
    traits = experiment.algorithm.traits()
    name = experiment.algorithm_name
    allowed = settings.allowed
    if experiment.engine.remote:
        yield IgnoredOption(keys[0], "would be ignored: these clients are real, and so is their time.")
    if traits.pooled:
        yield incompatible(keys[0], name, "it moves all rows to one place, and no device trains")
    if traits.peer_to_peer:
        for key in _named(keys, "_mbps"):
            yield incompatible(key, name, "the traffic between peers is not timed")
    if obstacle := settings.obstacle_to_hours(traits):
        for key in _named(keys, "hours"):
            yield incompatible(key, *obstacle)
    if traits.full_participation:
        for key in _named(keys, "deadline", "over_selection"):
            yield incompatible(key, name, NEEDS_EVERYONE)
    if clients.over_selection and clients.per_round is None:
        yield IgnoredOption("clients.over_selection", "would be ignored: all clients are asked. Set clients.per_round.")
    if allowed.data_statistics:
        return
    if clients.over_selection:
        reason = "one client's speed would decide whether another counts, and more are asked than are accounted for"
        yield incompatible("clients.over_selection", allowed.table, reason)
    by_rows = any(group.fewer_rows_than for group in clients.groups if group.timing)
    if (settings.steps_follow_rows or by_rows) and not allowed.row_counts:
        reason = "the clock would tell of the clients' row counts. Set local.steps, and group by ids or fraction"
        yield incompatible(keys[0], allowed.table, reason)
    if not allowed.cohort and clients.deadline is None:
        reason = "the clock would tell who was sampled. Set clients.deadline, which every round then lasts"
        yield incompatible(keys[0], allowed.table, reason)


def _with_stale_updates(experiment: Experiment, algorithm: BufferedAlgorithm) -> Iterator[OptionError]:
    name = experiment.algorithm_name
    settings = experiment.round_settings
    if algorithm.buffer > MOST_BUFFERED:
        yield OptionError("algorithm.buffer", f"is {algorithm.buffer:,}, and the limit is {MOST_BUFFERED:,}.")
    if experiment.engine.remote and not experiment.engine.keeps_time:
        yield incompatible(name, "real clients", "its arrivals are simulated, and their rounds are synchronous")
    if settings.rule is not None:
        reason = "it would compare moves from different models, and a fast client could fill the buffer and outvote all"
        yield incompatible(f'aggregator.name = "{settings.rule.name}"', name, reason)
    if experiment.updates.secure:
        yield incompatible("updates.secure", name, "masks cancel only in a cohort that is fixed and has one model")
    if not settings.allowed.data_statistics:
        reason = "speed decides who arrives and how often, and the accounting assumes that sampling does"
        yield incompatible(settings.allowed.table, name, reason)
    if settings.attack is not None and settings.attack.colludes:
        reason = "its attackers wait for a round's honest updates, and here nobody knows who will share a buffer"
        yield incompatible(f'attack.name = "{settings.attack.name}"', name, reason)
    if experiment.sampler is not None:
        yield incompatible("clients.sampling", name, "a sampler of your own picks cohorts, and cannot see who is busy")
    by_agreement = "a stale move disagrees with the others for its age alone"
    if experiment.clients.sampling == "quality":
        yield incompatible('clients.sampling = "quality"', name, by_agreement)
    for number, group in enumerate(experiment.clients.groups, 1):
        if group.agreement_below is not None:
            yield incompatible(f"clients.groups[{number}].agreement_below", name, by_agreement)
