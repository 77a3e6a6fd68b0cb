"""Settings that are each valid and do not go together.

A conflict is an `OptionError` that has not been raised: its `key` is the setting at fault, and its class says whether
that is merely ignored. Plugins and engines add conflicts of their own.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedkeel.config import registry, time_conflicts
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.core.options import IgnoredOption, OptionError, as_table, incompatible
from fedkeel.core.traits import NEEDS_EVERYONE
from fedkeel.data.source import RowSource

Conflicts = Iterator[OptionError]


def refuse(found: Iterable[OptionError]) -> None:
    """Raise the first, if there is one."""
    for conflict in found:
        raise conflict


def conflicts(experiment: Experiment, values: Mapping[str, Any]) -> Conflicts:
    """All that show before any data is read. `values` are the tables as they were written."""
    written = [*flatten(values), *filter(registry.is_optional, values)]
    for ignored, reason in experiment.ignored().items():
        if found := [key for key in written if f"{key}.".startswith(f"{ignored}.")]:
            yield IgnoredOption(found[0], f"would be ignored: {reason}. Remove it.")
    yield from _of_the_algorithm(experiment)
    yield from _of_its_needs(experiment)
    yield from _of_the_aggregator(experiment)
    yield from _with_too_few_replies(experiment, experiment.clients.per_round)
    for plugin in experiment.plugins.values():
        yield from plugin.conflicts(experiment)
    yield from _of_the_schedule(experiment)
    yield from time_conflicts.conflicts(experiment)
    yield from _of_class_weights(experiment)
    yield from _of_the_scores(experiment)
    yield from _of_minimax(experiment)
    yield from _of_early_stopping(experiment)
    yield from experiment.engine.conflicts(experiment)


def conflicts_with_population(experiment: Experiment, population: int) -> Conflicts:
    """Those that show once the number of clients is known."""
    clients = experiment.clients
    population = max(0, population - len(set(map(str, clients.exclude))))
    yield from _with_too_few_replies(experiment, clients.per_round or population)
    if clients.per_round in (None, population):
        yield from _with_everyone(experiment)
        if clients.over_selection:
            yield IgnoredOption("clients.over_selection", "would be ignored: there are no further clients to ask.")
    elif experiment.algorithm.traits().full_participation:
        yield incompatible("clients.per_round", experiment.algorithm_name, NEEDS_EVERYONE)
    if (clients.per_round or 0) > population > 0:
        yield OptionError("clients.per_round", f"is {clients.per_round}, but there are only {population} clients.")


def _of_the_algorithm(experiment: Experiment) -> Conflicts:
    name = experiment.algorithm_name
    traits = experiment.algorithm.traits()
    clients = experiment.clients
    local = experiment.local
    updates = experiment.updates
    serverless = "aggregator" in traits.ignores
    if traits.plain_sgd and (local.optimizer != "sgd" or local.momentum):
        key = "local.momentum" if local.momentum else f'local.optimizer = "{local.optimizer}"'
        reason = "its rule is written for plain SGD, in which a client moves by the rate times its operator"
        yield incompatible(key, name, reason)
    if traits.sgd and local.optimizer != "sgd":
        reason = "its rule is written for SGD, in which a client's move is a weighted sum of its gradients"
        yield incompatible(f'local.optimizer = "{local.optimizer}"', name, reason)
    if traits.sgd and local.rule.keeps_state:
        reason = "its rule takes a client's move for a weighted sum of this round's gradients alone"
        yield incompatible("local.keep_state", name, reason)
    if traits.no_momentum and experiment.round_settings.momentum.is_on:
        key = "server.momentum" if experiment.server.momentum else "server.lookahead"
        yield incompatible(key, name, traits.no_momentum)
    if traits.increments and updates.normalize:
        reason = "its increments must shrink to zero for the server's sum to settle"
        yield incompatible("updates.normalize", name, reason)
    if traits.increments and clients.weighting in ("reliability", "quality"):
        reason = "the server keeps a weighted sum over all clients, which is wrong once weights change"
        key = f'clients.weighting = "{clients.weighting}"'
        yield incompatible(key, name, f"{reason}. clients.sampling can use it instead")
    if traits.prompt_increments and (updates.clip or updates.compress == "topk"):
        reason = "its clients' state would run ahead of what the server has been sent, and it would not converge"
        key = "updates.clip" if updates.clip else 'updates.compress = "topk"'
        others = "local.clip and float16 work, and so does scaffold with algorithm.single_upload = false"
        yield incompatible(key, name, f"{reason}. {others}")
    if traits.exact_uploads and updates.pipeline().transforms:
        key = "clip" if updates.clip else "normalize" if updates.normalize else "compress"
        yield incompatible(f"updates.{key}", name, f"{traits.exact_uploads}. local.clip bounds the gradients instead")
    for number, group in enumerate(clients.groups, 1):
        unused = [key for key in as_table(group) if {f"local.{key}", f"clients.{key}"} & {*traits.ignores}]
        unused += [key for key in group.device if key in ("lam", "noise_prior") and key not in traits.by_group]
        if traits.needs_loss:
            unused += group.device
        if serverless and group.agreement_below is not None:
            unused.append("agreement_below")
        if unused:
            yield incompatible(f"clients.groups[{number}].{unused[0]}", name, "it would be ignored")
    if traits.full_participation and experiment.sampler is not None:
        yield incompatible("clients.sampling", name, NEEDS_EVERYONE)
    if serverless and clients.sampling in ("reliability", "quality"):
        key = f'clients.sampling = "{clients.sampling}"'
        yield incompatible(key, name, "its clients send nothing to judge them by")


def _of_its_needs(experiment: Experiment) -> Conflicts:
    """Of an algorithm that uses the module itself, and of fine-tuning."""
    name = experiment.algorithm_name
    traits = experiment.algorithm.traits()
    minimax = experiment.minimax
    if traits.uses_model and (minimax.game or not isinstance(experiment.data, RowSource)):
        problem = "in a game" if minimax.game else "with affine clients"
        yield OptionError("algorithm", f"cannot be {name} {problem}: it needs one module that is trained on a loss.")
    if (minimax.constraints or minimax.rates) and (traits.personal or {"loss", "phases"} & {*traits.needs}):
        reason = "they take the gradient of the run's own loss in one model that all clients share"
        yield OptionError("algorithm", f"cannot be {name} with constraints or rates: {reason}.")
    for number, group in enumerate(experiment.clients.groups, 1):
        if {"loss", "phases"} & {*traits.needs} and (keys := sorted({"gradient_noise", "precision"} & {*group.device})):
            reason = "it acts on the gradient of the run's own loss in all parameters"
            yield incompatible(f"clients.groups[{number}].{keys[0]}", name, reason)
    if experiment.fine_tuning is not None and traits.pooled:
        yield incompatible("fine_tuning", name, "it moves all rows to one place, and leaves the clients none")
    if experiment.fine_tuning is not None and minimax.game:
        yield incompatible("fine_tuning", "a game", "it lowers one loss, and a game has two players")


def _of_the_aggregator(experiment: Experiment) -> Conflicts:
    if (rule := experiment.round_settings.rule) is None:
        return
    name = experiment.algorithm_name
    traits = experiment.algorithm.traits()
    clients = experiment.clients
    key = f'aggregator.name = "{rule.name}"'
    is_its_own = rule.name == traits.aggregator
    if traits.increments and not is_its_own:
        reason = (
            "it keeps a sum over all clients' increments. Filtering those would leave the sum wrong for ever, and "
            "exempting them would let an attacker through. Use an averaging algorithm"
        )
        yield incompatible(key, name, reason)
    if traits.discloses:
        yield incompatible(key, name, f"{traits.discloses}, and a client could lie about those")
    if "replies" in traits.needs and not is_its_own:
        yield incompatible(key, name, "it reads the single replies, which would get past the rule")
    if clients.weighting != "uniform" and not is_its_own:
        reason = "a robust rule counts every client alike, so that claiming many rows buys nothing"
        yield incompatible(f'clients.weighting = "{clients.weighting}"', key, reason)
    if clients.sampling == "size" and not is_its_own:
        reason = "a client could claim many rows, and so be asked in every round"
        yield incompatible('clients.sampling = "size"', key, reason)


def _with_too_few_replies(experiment: Experiment, cohort: int | None) -> Conflicts:
    if (rule := experiment.round_settings.rule) is not None and cohort and cohort < rule.fewest_replies():
        remedy = "Lower aggregator.faulty, or take more clients." if hasattr(rule, "faulty") else "Take more clients."
        complaint = f"needs {rule.fewest_replies()} replies a round, and there are {cohort}. {remedy}"
        yield OptionError(f'aggregator.name = "{rule.name}"', complaint)


def _with_everyone(experiment: Experiment) -> Conflicts:
    if experiment.sampler is None and experiment.clients.sampling != "uniform":
        yield IgnoredOption("clients.sampling", "would be ignored: all clients take part. Set clients.per_round lower.")


def _of_the_schedule(experiment: Experiment) -> Conflicts:
    """Of who takes part in a round, and of the learning rates."""
    clients = experiment.clients
    horizon = experiment.round_settings.horizon
    may_fail = clients.failure_rate or any(group.failure_rate for group in clients.groups)
    if may_fail and experiment.algorithm.traits().full_participation:
        yield incompatible("clients.failure_rate", experiment.algorithm_name, NEEDS_EVERYONE)
    if clients.per_round is None:
        yield from _with_everyone(experiment)
    for name, table in (("server", experiment.server), ("local", experiment.local)):
        if table.schedule == "cosine" and (table.warmup or 0) >= horizon:
            yield OptionError(f"{name}.warmup", f"leaves no rounds for the cosine: the horizon is {horizon}.")
    if experiment.local.lr_decay_every and experiment.local.lr_decay == 1:
        yield IgnoredOption("local.lr_decay_every", "would be ignored: local.lr_decay is 1. Set that too.")


def _of_class_weights(experiment: Experiment) -> Conflicts:
    if experiment.local.class_weight is None:
        return
    if not (isinstance(experiment.data, RowSource) and experiment.minimax.supervises):
        yield IgnoredOption("local.class_weight", "would be ignored: this problem has no targets with classes.")
    allowed = experiment.round_settings.allowed
    if experiment.local.class_weight == "balanced" and not allowed.data_statistics:
        reason = "it counts the clients' labels, which no noise hides. Give the weights as a list, from public figures"
        yield incompatible('local.class_weight = "balanced"', allowed.table, reason)


def _of_the_scores(experiment: Experiment) -> Conflicts:
    data = experiment.data
    for key in as_table(experiment.scores):
        if not (isinstance(data, RowSource) and experiment.minimax.supervises):
            yield IgnoredOption(f"scores.{key}", "would be ignored: this problem has no targets with classes.")
    if experiment.scores.sensitivity is None:
        return
    if not (allowed := experiment.round_settings.allowed).final_scores:
        reason = "the threshold is all but one validation row's own score, which no noise hides"
        yield incompatible("scores.sensitivity", allowed.table, reason)
    if isinstance(data, RowSource) and not data.validation_fraction:
        yield OptionError("data.validation_fraction", "leaves no validation rows, which scores.sensitivity needs.")


def _of_minimax(experiment: Experiment) -> Conflicts:
    minimax = experiment.minimax
    attack = experiment.attack
    traits = experiment.algorithm.traits()
    name = experiment.algorithm_name
    personal = experiment.model is not None and experiment.model.personal
    if personal and (minimax.game or minimax.constraints or minimax.rates):
        reason = "games, constraints and rates span one model that all clients share"
        yield OptionError("model.personal", f"cannot be used with a game, constraints or rates: {reason}.")
    if not (isinstance(experiment.data, RowSource) and minimax.supervises):
        problem = "this game uses" if minimax.game else "affine clients have"
        if attack and attack.poisons:
            what = "shifts class labels" if attack.flips_labels else "poisons rows with targets"
            yield OptionError(f'attack.name = "{attack.name}"', f"{what}, and {problem} none.")
        for table in ("metrics", "extra_tests"):
            if getattr(experiment.listed, table):
                yield IgnoredOption(table, f"would be ignored: they need rows with targets, and {problem} none.")
    if experiment.local.rule.micro_batch and minimax.game:
        yield incompatible("local.accumulate", "a game", "its operator is evaluated on one batch at a time")
    if traits.needs_loss and minimax.game:
        yield OptionError("algorithm", f"cannot be {name} with this solver: it minimises a loss, and a game has none.")
    if traits.examines and minimax.game:
        reason = "it judges each peer's model by one loss on validation rows, and a game has two players"
        yield OptionError("algorithm", f"cannot be {name} in a game: {reason}.")
    if traits.examines and isinstance(experiment.data, RowSource) and not experiment.data.validation_fraction:
        yield OptionError("data.validation_fraction", "leaves no validation rows, on which clients judge their peers.")
    if traits.unconstrained and (minimax.constraints or (minimax.game and minimax.game.constrained)):
        problem = "on a problem" if minimax.constraints else "in a game"
        yield OptionError("algorithm", f"cannot be {name} {problem} with constraints: {traits.unconstrained}.")
    if traits.needs_loss and (personal or minimax.rates):
        reason = "it minimises one loss over all parameters at once, so it has no place for rates or personal layers"
        yield OptionError("algorithm", f"cannot be {name} with this solver: {reason}.")


def _of_early_stopping(experiment: Experiment) -> Conflicts:
    if experiment.early_stopping is None:
        return
    if experiment.minimax.game is not None:
        reason = "it would keep the model from a round in which its adversary lagged behind"
        yield OptionError("early_stopping", f"cannot be used with a game: {reason}.")
    traits = experiment.algorithm.traits()
    causes = {
        experiment.algorithm_name: traits.own_models or traits.personal or experiment.algorithm.has_personalise,
        "fine_tuning": experiment.fine_tuning is not None,
        "model.personal": experiment.model is not None and experiment.model.personal,
        'model.buffers = "local"': experiment.model is not None and experiment.model.buffers == "local",
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        reason = "it keeps the best global model, and this run has one for each client"
        yield OptionError("early_stopping", f"cannot be used with {cause}: {reason}.")
