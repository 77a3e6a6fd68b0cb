"""Telling causes apart. Each has a control that removes it alone, and the narrowest one that cures the run wins.

A lower rate, for one, calms almost any fault. So it is blamed early only if clients also fail when they train alone.
"""

from dataclasses import dataclass, replace

from fedkeel.diagnosis import remedies, symptoms, updates
from fedkeel.diagnosis.alone import Alone
from fedkeel.diagnosis.controls import Lab, Trial, excluded
from fedkeel.diagnosis.findings import Finding, sentences, two_digits
from fedkeel.diagnosis.inquiry import Inquiry
from fedkeel.diagnosis.remedies import Current
from fedkeel.diagnosis.rotation import skewness
from fedkeel.studies.settings import Settings, written

SLOW = ("local_lr_too_low", "server_lr_too_low", "over_regularised")
_ROTATES = 0.3
_FEW_ROUNDS = 5


@dataclass(frozen=True)
class Lead:
    """A possible cause with its control.

    Attributes:
        support: Evidence besides the control's score.
        share: How much of the best control's gain this one needs, to be preferred to those after it.
        how: What the control changed, if that is not a matter of settings.
    """

    cause: str
    trial: Trial | None
    support: str = ""
    share: float = 0.75
    how: str = ""


def expected_controls(lab: Lab, now: Current) -> list[Current]:
    """The settings of the controls that are likely to be run, so that the budget can be shared among them."""
    kinds = remedies.usual_penalty, remedies.steadier_moment, remedies.loosened, remedies.shorter_server_step
    faster = 0 if symptoms.blow_up(lab.past) else 1 + bool(remedies.longer_server_step(now))
    count = 4 + faster + sum(bool(kind(now)) for kind in kinds) + lab.past.averages_statistics
    cohort = remedies.larger_cohort(now, len(lab.problem.clients))
    return [now] * count + [{**now, **cohort}] * bool(cohort)


def own_statistics(inquiry: Inquiry) -> Trial | None:
    settings = {"model.buffers": "local"} if inquiry.lab.past.averages_statistics else {}
    return inquiry.control("each client's own statistics", settings)


def lower_rate(inquiry: Inquiry, alone: Alone | None) -> Trial | None:
    if (rate := inquiry.now.get("local.lr")) is None or (alone and alone.best_rate > 20 * rate and not _ails(inquiry)):
        return None
    start = {"local.lr": two_digits(min(rate / 4, alone.best_rate / 3 if alone else rate))}
    rungs = 3 if alone is None else 1 + (alone.overshoots and _ails(inquiry))
    return inquiry.ladder("a lower local rate", start, "local.lr", 1 / 5, rungs)


def _higher_rate(inquiry: Inquiry, alone: Alone | None) -> Trial | None:
    rate = inquiry.now.get("local.lr")
    if rate is None or _blew_up(inquiry) or (alone and alone.best_rate < 2 * rate):
        return None
    start = {"local.lr": two_digits(max(3 * rate, alone.best_rate / 3) if alone else 5 * rate)}
    return inquiry.ladder("a higher local rate", start, "local.lr", 5, 1 if alone else 5)


def _blew_up(inquiry: Inquiry) -> bool:
    """Once outliers have been left out, the run's own curves no longer describe the baseline."""
    is_the_run = inquiry.base.plan is inquiry.lab.original
    return inquiry.base.diverged or (is_the_run and bool(symptoms.blow_up(inquiry.lab.past)))


def _ails(inquiry: Inquiry) -> bool:
    return _blew_up(inquiry) or (inquiry.lab.past.is_operator and bool(inquiry.yardstick.failure(inquiry.base.marks)))


def leads(inquiry: Inquiry, alone: Alone | None) -> list[Lead]:
    """From the narrowest cause to the broadest."""
    now, past, control = inquiry.now, inquiry.lab.past, inquiry.control
    steps, apart = symptoms.step_sizes(past), symptoms.imbalance(past)
    narrow = [
        Lead("batchnorm_shift", own_statistics(inquiry), share=0.5),
        Lead("admm_penalty", control("a penalty that fits the steps", remedies.usual_penalty(now)), apart, 0.6),
        Lead("second_moment", control("a steadier second moment", remedies.steadier_moment(now)), steps),
    ]
    local = Lead("local_lr_too_high", lower_rate(inquiry, alone), str(alone or ""))
    shorter = inquiry.ladder("a shorter server step", remedies.shorter_server_step(now), "server.lr", 1 / 4, 1)
    server = Lead("server_lr_too_high", shorter, steps)
    overshoots = alone is not None and alone.overshoots
    first = [local] * overshoots + [server] * remedies.is_bold(now)
    longer = {} if _blew_up(inquiry) else remedies.longer_server_step(now)
    slow = [
        Lead("over_regularised", control("looser bounds and penalties", remedies.loosened(now))),
        Lead("server_lr_too_low", control("a longer server step", longer), steps),
        Lead("local_lr_too_low", _higher_rate(inquiry, alone), str(alone or "")),
    ]
    if alone is not None and alone.best_rate > 100 * alone.rate:
        slow[1:] = slow[2], slow[1]
    if past.is_operator:
        return narrow + first + _of_an_operator(inquiry, [*slow, local, server])
    return narrow + first + _of_heterogeneity(inquiry) + slow + [server, local]


def _sampling(inquiry: Inquiry) -> Lead:
    now, clients = inquiry.now, len(inquiry.lab.problem.clients) - len(excluded(inquiry.base.plan))
    settings = remedies.larger_cohort(now, clients)
    # No setting makes lost replies arrive, but a control can show what they cost.
    settings |= {"clients.failure_rate": 0.0} if now.get("clients.failure_rate", 0) > 0.3 else {}
    replies = inquiry.lab.past.curve("accepted").values.mean()
    support = f"On average {replies:.3g} of {clients:,} clients reply in a round."
    return Lead("sampling_noise", inquiry.control("more clients in a round", settings), support, 0.35)


def _of_heterogeneity(inquiry: Inquiry) -> list[Lead]:
    sampling, lab = _sampling(inquiry), inquiry.lab
    # A client's own model gains from rows like its own, so for such runs reshuffling shows nothing.
    is_telling = len(lab.problem.clients) > 1 and (lab.has_one_model or lab.shares_test_rows)
    iid = inquiry.reshuffled() if is_telling else None
    support = updates.disagreement(lab.past.probes)
    if iid and iid.probes and inquiry.base.probes and (within := updates.spread(iid.probes[0])) > 0:
        ratio = updates.spread(inquiry.base.probes[0]) / within
        support += f" Their variance is {ratio:.2g} times that of reshuffled clients, which differ only by chance."
    drift = Lead("client_drift", iid, support, 0.7, "With the same rows dealt out at random")
    return [replace(sampling, support=sentences(sampling.support, support)), drift]


def _of_an_operator(inquiry: Inquiry, rates: list[Lead]) -> list[Lead]:
    now, lab = inquiry.now, inquiry.lab
    corrected = inquiry.control("drift corrected", next(iter(remedies.drift_corrections(now)), {}))
    found = [Lead("client_drift", corrected, updates.disagreement(lab.past.probes), 0.6), _sampling(inquiry)]
    solvers, skew = remedies.extrapolation(now), skewness(lab.problem, lab.seed)
    if not solvers or skew < _ROTATES:
        return found + rates
    support = f"The mean operator's Jacobian is {skew:.0%} skew-symmetric, where a gradient's would be 0%."
    start = solvers[0] | remedies.scaled(now, "local.lr", 1)
    same, name = inquiry.control("a solver that looks ahead", start), "a solver that looks ahead, at another rate"
    others = (inquiry.ladder(name, start | remedies.scaled(now, "local.lr", f), "local.lr", f, 3) for f in (3, 1 / 3))
    best = max(filter(None, others), key=inquiry.gain, default=None)
    return [*found, Lead("rotation", same, support, 0.4), *rates, Lead("rotation", best, support)]


def strictness(inquiry: Inquiry, lead: Lead) -> float:
    """Almost any run would be faster at some higher rate, and a very short one is bound to end unfinished."""
    if inquiry.now["rounds"] < _FEW_ROUNDS:
        return 6
    return 2 if lead.cause in SLOW else inquiry.strictness


def decide(inquiry: Inquiry, found: list[Lead]) -> Lead | None:
    """One control must show clearly that there is a fault. Its cause is then sought among all that gain."""
    tried = [(lead, lead.trial) for lead in found if lead.trial and not lead.trial.diverged]
    clear = [lead for lead, trial in tried if inquiry.helps(trial, strictness(inquiry, lead))]
    if not (clear or _ails(inquiry)):
        return None
    gains = [
        (lead, inquiry.gain(trial))
        for lead, trial in tried
        if any(lead is other for other in clear) or (lead.cause not in SLOW and inquiry.leans(trial))
    ]
    top = max((gain for _, gain in gains), default=0)
    return next((lead for lead, gain in gains if gain >= min(lead.share * top, top)), None)


def finding(inquiry: Inquiry, lead: Lead, symptom: str) -> Finding:
    assert lead.trial is not None
    remedy = inquiry.remedy(lead.trial)
    evidence = sentences(symptom, lead.support, inquiry.outcome(lead.trial, lead.how or f"With {written(remedy)}"))
    if lead.how or "clients.failure_rate" in remedy:
        answers = remedies.answers(lead.cause, inquiry.now, len(inquiry.lab.problem.clients))
        other, tried = _best_of(inquiry, answers, clearly=not lead.how)
        if other or lead.how:
            remedy, evidence = other, sentences(evidence, tried)
        else:
            evidence = sentences(evidence, "No other setting helps: the lost replies have to be put right.")
    return Finding(lead.cause, [], evidence, remedy, confirmed=True)


def _best_of(inquiry: Inquiry, choices: list[Settings], clearly: bool) -> tuple[Settings, str]:
    """A remedy for a cause whose control is none, since rows cannot really be moved."""
    plans = [plan for settings in choices if (plan := inquiry.lab.vary(inquiry.base.plan, settings))]
    tried = [inquiry.lab.trial("a remedy", plan, inquiry.base.rounds) for plan in plans[:3]]
    best = max(filter(None, tried), key=inquiry.gain, default=None)
    if best is not None and (inquiry.leans(best) if clearly else inquiry.gain(best) > 0):
        return inquiry.remedy(best), inquiry.outcome(best, f"With {written(inquiry.remedy(best))}")
    untried = [plan for plan, trial in zip(plans, [*tried, None], strict=False) if trial is None]
    return (untried[0].changes_from(inquiry.base.plan), "The remedy has not been tried.") if untried else ({}, "")
