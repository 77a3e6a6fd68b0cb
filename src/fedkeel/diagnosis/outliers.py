"""From suspects to a finding: the run without them, scored on the other clients' rows."""

from dataclasses import replace

from fedkeel.diagnosis import causes, remedies, suspects, updates
from fedkeel.diagnosis.alone import Alone
from fedkeel.diagnosis.audit import most_audited
from fedkeel.diagnosis.controls import Lab, Trial, excluded
from fedkeel.diagnosis.findings import Finding, named, sentences
from fedkeel.diagnosis.inquiry import Inquiry
from fedkeel.diagnosis.screening import is_defended
from fedkeel.diagnosis.updates import Suspicion, everyone_in

_HARM = 0.6
_GAP_IN_NORMS = 3.0


def certain(lab: Lab, audited: list[Suspicion]) -> list[Suspicion]:
    """Faults that deserve a finding even if they have cost the others little."""
    # With rates that are too high, the clients that take the most steps overflow first.
    broken = [] if lab.past.diverged else updates.never_finite(lab.past.visits)
    return broken + [found for found in audited if found.flagrant and not is_defended(lab.original.now)]


def try_without(
    inquiry: Inquiry, audited: list[Suspicion], alone: Alone | None
) -> tuple[Finding, Inquiry | None] | None:
    """The finding, and an inquiry into what remains once its clients are gone."""
    lab, past = inquiry.lab, inquiry.lab.past
    sure = certain(lab, audited)
    # Statistics that do not fit a client make its rows look faulty.
    own = causes.own_statistics(inquiry)
    fair = own if own is not None and inquiry.helps(own) else inquiry.base
    sent = list({found.reason: found for found in sure + audited}.values())
    held = suspects.unscaled(lab) if fair is inquiry.base else []
    conflicts = suspects.conflicting(lab, fair.marks, everyone_in(sent + held))
    recorded = updates.oversized(past.visits, _GAP_IN_NORMS) or updates.oversized(past.visits, _GAP_IN_NORMS, True)
    recorded += updates.identical(past.probes) + updates.never_finite(past.visits)
    if audited and most_audited(lab) < len(lab.problem.clients):
        sent += [found for found in recorded if found.flagrant]
    # Skewed labels also make clients pull opposite ways, so that only suggests whom to check for conflicts.
    firm, opposed = sent + held + conflicts, updates.opposed(past.probes)
    if not (clients := everyone_in(firm or recorded or opposed)):
        return None
    without = _without(inquiry, clients)
    if without is not None and fair is inquiry.base and lab.has_one_model:
        # A model that they have not spoilt is the better judge of whose rows conflict.
        conflicts = suspects.conflicting(lab, without.marks, clients)
    revised = everyone_in(sent + held + conflicts or ([] if firm else recorded))
    if not revised:
        return None
    if set(revised) != set(clients):
        clients, without = revised, _without(inquiry, revised)

    among_the_rest = replace(inquiry, yardstick=inquiry.yardstick.without(clients))
    harmful = without is not None and among_the_rest.helps(without, _HARM)
    if without is not None and harmful and not sent:
        # A rate that is too high fails some clients before others.
        lower = causes.lower_rate(inquiry, alone) if not firm or (alone and alone.overshoots) else None
        harmful = lower is None or among_the_rest.gain(without) > among_the_rest.gain(lower)
    flagrant = bool(sure) or (not is_defended(inquiry.now) and any(found.flagrant for found in conflicts))
    if not (harmful or flagrant):
        return None
    seen = sent + held + conflicts + recorded + opposed
    reasons = [found.reason for found in seen if set(found.clients) <= set(clients)]
    how = f"Without {named(clients) if len(clients) == 1 else 'them'}, and scored on the others' rows"
    outcome = among_the_rest.outcome(without, how) if without else ""
    outcome += "" if harmful or without is None else " The others lose little by them, but gain nothing."
    evidence = sentences(*dict.fromkeys(reasons), updates.layer_of(past.probes, clients), outcome)
    remedy = remedies.leaving_out(inquiry.now, clients, len(lab.problem.clients))
    order = {client: position for position, client in enumerate(lab.problem.clients.ids)}
    found = Finding("outlier_clients", sorted(clients, key=order.__getitem__), evidence, remedy, without is not None)
    return found, replace(among_the_rest, base=without, strictness=1.0) if without else None


def _without(inquiry: Inquiry, clients: list[str]) -> Trial | None:
    population = len(inquiry.lab.problem.clients)
    if not clients or len({*clients, *excluded(inquiry.base.plan)}) >= population:
        return None
    return inquiry.control(f"without {named(clients)}", remedies.leaving_out(inquiry.now, clients, population))
