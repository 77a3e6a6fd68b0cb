"""Combinations of an algorithm and settings that would give a wrong answer, and why."""

from fedkeel.core.algorithm import Traits
from fedkeel.core.options import OptionError, as_table
from fedkeel.rounds.settings import RoundSettings


def check_combination(name: str, traits: Traits, settings: RoundSettings, population: int | None = None) -> None:
    """Without `population`, only what can be told before the data is read is checked."""
    clients, local, uplink = settings.clients, settings.local, settings.uplink

    def refuse(key: str, reason: str) -> None:
        raise OptionError(key, f"cannot be used with {name}: {reason}.")

    if traits.plain_sgd and (local.optimizer != "sgd" or local.momentum):
        key = "local.momentum" if local.momentum else f'local.optimizer = "{local.optimizer}"'
        refuse(key, "its rule takes a client's move to be the rate times a sum of gradients, as only plain SGD's is")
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
        if unused or (traits.own_models and group.agreement_below is not None):
            refuse(f"clients.groups[{number}].{(unused or ['agreement_below'])[0]}", "it would be ignored")
    if traits.own_models and clients.sampling in ("reliability", "quality"):
        refuse(f'clients.sampling = "{clients.sampling}"', "its clients send nothing to judge them by")
    everyone = clients.per_round is None or clients.per_round == population
    if traits.full_participation:
        reason = "its duals sum to zero only while every client takes part in every round"
        if clients.failure_rate or any(group.failure_rate for group in clients.groups):
            refuse("clients.failure_rate", reason)
        if population is not None and not everyone:
            refuse("clients.per_round", reason)
    if everyone and clients.sampling != "uniform":
        raise OptionError("clients.sampling", "would be ignored: all clients take part. Set clients.per_round lower.")
    if population is not None and (clients.per_round or 0) > population:
        raise OptionError("clients.per_round", f"is {clients.per_round}, but there are only {population} clients.")
    if settings.schedule.schedule == "cosine" and settings.schedule.warmup >= settings.horizon:
        raise OptionError("server.warmup", f"leaves no rounds for the cosine: the horizon is {settings.horizon}.")
