"""Combinations of an algorithm and settings that would give a wrong answer, and why."""

from fedkeel.core.algorithm import Traits
from fedkeel.core.options import OptionError, as_table
from fedkeel.server.settings import RoundSettings

MOST_ROUNDS_FORESEEN = 10_000


def check_combination(name: str, traits: Traits, settings: RoundSettings, population: int | None = None) -> None:
    """Without `population`, only what can be told before the data is read is checked."""
    clients, local, uplink = settings.clients, settings.local, settings.uplink
    serverless = "aggregator" in traits.ignores

    def refuse(key: str, reason: str) -> None:
        raise OptionError(key, f"cannot be used with {name}: {reason}.")

    if traits.plain_sgd and (local.optimizer != "sgd" or local.momentum):
        key = "local.momentum" if local.momentum else f'local.optimizer = "{local.optimizer}"'
        refuse(key, "its rule is written for plain SGD, in which a client moves by the rate times its operator")
    if traits.increments:
        if uplink.normalize:
            reason = "its increments must shrink to zero for the server's sum to settle"
            refuse("updates.normalize", reason)
        if clients.weighting in ("reliability", "quality"):
            reason = "the server keeps a weighted sum over all clients, which is wrong once weights change"
            refuse(f'clients.weighting = "{clients.weighting}"', f"{reason}. clients.sampling can use it instead")
    if traits.prompt_increments and (uplink.clip or uplink.compress == "topk"):
        reason = "its duals would run ahead of what the server has been sent, and it would not converge"
        refuse("updates.clip" if uplink.clip else 'updates.compress = "topk"', f"{reason}. local.clip and float16 work")
    if traits.exact_uploads and uplink.lossy:
        key = "clip" if uplink.clip else "normalize" if uplink.normalize else "compress"
        refuse(f"updates.{key}", f"{traits.exact_uploads}. local.clip bounds the gradients instead")
    for number, group in enumerate(clients.groups, 1):
        unused = [key for key in as_table(group) if {f"local.{key}", f"clients.{key}"} & {*traits.ignores}]
        unused += [key for key in group.device if key in ("lam", "noise_prior") and key not in traits.by_group]
        unused += [*group.device] * traits.needs_loss
        if unused or (serverless and group.agreement_below is not None):
            refuse(f"clients.groups[{number}].{(unused or ['agreement_below'])[0]}", "it would be ignored")
    if serverless and clients.sampling in ("reliability", "quality"):
        refuse(f'clients.sampling = "{clients.sampling}"', "its clients send nothing to judge them by")
    population = population and max(0, population - len(set(map(str, clients.exclude))))
    _check_aggregator(name, traits, settings, clients.per_round or population)
    _check_privacy(name, traits, settings)
    everyone = clients.per_round is None or clients.per_round == population
    if traits.full_participation:
        reason = "its duals sum to zero only while every client takes part in every round"
        if clients.failure_rate or any(group.failure_rate for group in clients.groups):
            refuse("clients.failure_rate", reason)
        if population is not None and not everyone:
            refuse("clients.per_round", reason)
    if everyone and clients.sampling != "uniform":
        raise OptionError("clients.sampling", "would be ignored: all clients take part. Set clients.per_round lower.")
    if population is not None and (clients.per_round or 0) > population > 0:
        raise OptionError("clients.per_round", f"is {clients.per_round}, but there are only {population} clients.")
    if settings.schedule.schedule == "cosine" and settings.schedule.warmup >= settings.horizon:
        raise OptionError("server.warmup", f"leaves no rounds for the cosine: the horizon is {settings.horizon}.")


def _check_aggregator(name: str, traits: Traits, settings: RoundSettings, cohort: int | None) -> None:
    if (rule := settings.rule) is None:
        return
    key, is_its_own = f'aggregator.name = "{rule.name}"', rule.name == traits.aggregator
    if traits.increments and not is_its_own:
        raise OptionError(
            key,
            f"cannot be used with {name}: it keeps a sum over all clients' increments. Filtering those would leave the "
            "sum wrong for ever, and exempting them would let an attacker through. Use an averaging algorithm.",
        )
    if traits.discloses:
        raise OptionError(key, f"cannot be used with {name}: {traits.discloses}, and a client could lie about those.")
    if settings.clients.weighting != "uniform" and not is_its_own:
        reason = "a robust rule counts every client alike, so that claiming many rows buys nothing"
        raise OptionError(
            f'clients.weighting = "{settings.clients.weighting}"', f"cannot be used with {key}: {reason}."
        )
    if settings.clients.sampling == "size" and not is_its_own:
        reason = "a client could claim many rows, and so be asked in every round"
        raise OptionError('clients.sampling = "size"', f"cannot be used with {key}: {reason}.")
    if cohort and cohort < rule.fewest_replies():
        remedy = "Lower aggregator.faulty, or take more clients." if hasattr(rule, "faulty") else "Take more clients."
        raise OptionError(key, f"needs {rule.fewest_replies()} replies a round, and there are {cohort}. {remedy}")


def _check_privacy(name: str, traits: Traits, settings: RoundSettings) -> None:
    if (privacy := settings.privacy) is None:
        return
    clients = settings.clients
    reasons = {
        "it sends no updates to a server, so there is nothing to clip and add noise to": "aggregator" in traits.ignores,
        "noise on its increments would leave the server's sum wrong for ever, and without noise they would disclose "
        "each client's gradient": traits.increments,
        traits.discloses: bool(traits.discloses),
        "with local.epochs its model depends on the clients' row counts. Set local.steps": traits.regularised
        and (settings.local.epochs or any(group.epochs for group in clients.groups)),
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise OptionError("privacy", f"cannot be used with {name}: {reason}.")
    for key in ("sampling", "weighting"):
        if (basis := getattr(clients, key)) != "uniform":
            reason = "it depends on clients' data, which the noise would not hide"
            raise OptionError(f'clients.{key} = "{basis}"', f"cannot be used with privacy: {reason}.")
    for number, group in enumerate(clients.groups, 1):
        if group.agreement_below is not None or (group.fewer_rows_than and traits.regularised):
            raise OptionError(f"clients.groups[{number}]", "must go by ids: under privacy the server knows no more.")
    if settings.rule is not None and privacy.at == "server":
        reason = 'the noise is scaled for a sum. With privacy.at = "client" any rule will do'
        raise OptionError(f'aggregator.name = "{settings.rule.name}"', f"cannot be used with privacy: {reason}.")
    draws_ahead = privacy.at == "client" and privacy.noise is None and clients.per_round
    if draws_ahead and settings.horizon > MOST_ROUNDS_FORESEEN:
        reason = f"every cohort is drawn ahead to find it, for a horizon of at most {MOST_ROUNDS_FORESEEN:,} rounds"
        raise OptionError("privacy.noise", f'is required with privacy.at = "client" and clients.per_round: {reason}.')
