"""The whole examination of a run: its records, then control runs where they are possible."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedkeel.config.choices import GIVEN
from fedkeel.core.torch_settings import plain_modes
from fedkeel.diagnosis import causes, costs, fixing, outliers, remedies, suspects, symptoms
from fedkeel.diagnosis.ablation_study import AblationStudy
from fedkeel.diagnosis.alone import USUAL_STEPS, LearningRateSweep, train_alone
from fedkeel.diagnosis.audit import audit
from fedkeel.diagnosis.controls import AblationRunner, ControlRun, NoControls
from fedkeel.diagnosis.findings import Diagnosis, Finding, sentences
from fedkeel.diagnosis.past_run import PastRun
from fedkeel.diagnosis.repeating import Objects, reopen
from fedkeel.diagnosis.screening import screen
from fedkeel.diagnosis.updates import Suspicion
from fedkeel.errors import Error, RunFolderError, blame
from fedkeel.studies.settings import written
from fedkeel.transports.ray.settings import in_this_process

BUDGET = 4200.0
"""In the units of `costs`. A run that cost more than this may have its own cost spent on it again."""

_SHORTEST_CONTROL = 5
_NEARLY_WHOLE = 0.8


@in_this_process()
@plain_modes()
def examine(
    run: Path, fix: bool = False, objects: Objects | None = None, tell: Callable[[str], None] = lambda line: None
) -> Diagnosis:
    """`tell` is given a line of progress before each control."""
    # Valid JSON or TOML of the wrong shape can only come from editing, and is not checked key by key.
    with blame(RunFolderError, f"Cannot examine {run}"):
        past = PastRun(run)
        suspected, rounds = screen(past), len(past.history)
    if objects is not None and past.settings.get("data.name") != GIVEN:
        raise Error("model and clients would be ignored: this run's experiment names its own.")
    unfixed = ["Nothing was fixed, since remedies are chosen by control runs."] if fix else []
    if past.no_controls:
        return Diagnosis(suspected, rounds, [past.no_controls, *unfixed])
    if [finding.cause for finding in suspected] == ["no_updates"]:
        return Diagnosis(suspected, rounds, ["No control was run, since there is no training to repeat.", *unfixed])
    try:
        with blame(RunFolderError, "Its folder does not fit its experiment"):
            ablations = AblationRunner(past, *reopen(past, objects), tell)
    except Error as obstacle:
        reason = str(obstacle) if isinstance(obstacle, NoControls) else f"The run cannot be repeated: {obstacle}"
        note = f"Controls were not possible, so this rests on the records alone and is weak evidence. {reason}"
        return Diagnosis(suspected, rounds, [note, *unfixed])
    notes: list[str] = []
    length, audited = _plan_budget(ablations), audit(ablations)
    findings = _with_controls(ablations, length, audited, suspected, notes)
    if "partition.name" not in past.settings and not any(finding.clients for finding in findings):
        findings = [*suspects.in_other_units(ablations.loaded), *findings]
    if audited and not findings:
        notes.append(f"{audited[0].reason} The run copes with them.")
    if untried := list(dict.fromkeys(name for name in ablations.untried if name != "a remedy")):
        notes.append(f"The budget did not allow these controls: {'; '.join(untried)}.")
    diagnosis = Diagnosis(findings, rounds, notes)
    if fix:
        diagnosis = fixing.fix(ablations, diagnosis, tell)
    return replace(
        diagnosis, notes=[*diagnosis.notes, *_lost_defence(past, diagnosis)], controls=ablations.log(diagnosis.clients)
    )


def _lost_defence(past: PastRun, diagnosis: Diagnosis) -> list[str]:
    advice = [*(finding.remedy for finding in diagnosis.findings), diagnosis.fix["settings"] if diagnosis.fix else {}]
    if (rule := past.settings.get("aggregator.name", "mean")) == "mean":
        return []
    if not any(settings.get("aggregator.name", rule) in (None, "mean") for settings in advice):
        return []
    return [f"The advice gives up the {rule} aggregator, and so its defence against faulty clients."]


def _with_controls(
    ablations: AblationRunner, length: int, audited: list[Suspicion], suspected: list[Finding], notes: list[str]
) -> list[Finding]:
    past, whole = ablations.past, ablations.original.now["rounds"]
    symptom = symptoms.chief(past)
    has_curve = len(past.held_out("loss")[1]) or past.is_operator
    in_doubt = (
        suspected or symptom or outliers.certain(ablations, audited) or suspects.conflicting(ablations, ablations.saved)
    )
    is_done = past.summary["status"] == "converged" or not ablations.metric.leaves_room(ablations.saved)
    if has_curve and is_done and not in_doubt:
        notes.append("Training has little left to gain and its curves are steady, so the run was not repeated.")
        return []
    if (base := ablations.trial("the run as it was", ablations.original, length, curve=True)) is None:
        notes.append("The run could not be repeated with validation rows set aside, so no control was run.")
        return suspected
    first = AblationStudy(ablations, base, ablations.metric, 0.7 if symptoms.unsteady(past) else 1.0)
    study: AblationStudy | None = first
    alone, findings = train_alone(ablations, ablations.original), []
    if verdict := outliers.try_without(first, audited, alone):
        # What short controls would find behind the outliers could be mere want of rounds.
        findings = [verdict[0]]
        study = verdict[1] if length == whole else None
        symptom = ""
        alone = train_alone(ablations, study.base.plan) if study else None
    if study is not None and study.metric.leaves_room(study.base.row_scores):
        findings += _cause(study, alone, symptom, notes)
    if not findings and study is not None:
        findings = _slow_consensus(study)
    # Other faults lift a held-out loss too, but they lift the model's loss on its training rows with it.
    held = past.held_out("loss")[1].values
    if not findings or (len(held) and np.mean(ablations.saved.loss) < 0.8 * held[-1]):
        findings += _overfitting(ablations, base)
    if length < whole:
        notes.append(f"The budget kept the controls to {length:,} of the run's {whole:,} rounds.")
    return findings or _left_over(ablations, base, suspected, notes)


def _plan_budget(ablations: AblationRunner) -> int:
    """Set the budget, and give the rounds that each control can have."""
    now = ablations.original.now
    expected = causes.expected_controls(ablations, now)
    whole, each = now["rounds"], sum(ablations.prices.round(other) for other in expected)
    budget = max(BUDGET, whole * ablations.prices.round(now))
    length = max(_SHORTEST_CONTROL, math.floor(_NEARLY_WHOLE * budget / each))
    length = whole if length >= _NEARLY_WHOLE * whole else length
    # With a large model and few rounds, scoring the controls costs more than training them.
    overheads = len(expected) * (costs.SETTING_UP + ablations.scoring) + USUAL_STEPS * ablations.prices.step
    ablations.budget = max(budget, length * each / _NEARLY_WHOLE, length * each + overheads)
    return int(length)


def _cause(study: AblationStudy, alone: LearningRateSweep | None, symptom: str, notes: list[str]) -> list[Finding]:
    hypotheses = causes.hypotheses(study, alone)
    hypothesis, is_short = causes.decide(study, hypotheses), study.base.rounds < study.now["rounds"]
    if is_short and hypothesis is not None and not _outdoes_the_run(study, hypothesis):
        # Short controls flatter a higher rate, which may have hidden the real cause.
        rest = [other for other in hypotheses if other.cause not in causes.SLOW]
        hypothesis = causes.decide(study, rest) if hypothesis.cause in causes.SLOW else None
        hypothesis = hypothesis if hypothesis is not None and _outdoes_the_run(study, hypothesis) else None
    if hypothesis is not None:
        return [causes.finding(study, hypothesis, symptom)]
    for trial in (other.trial for other in hypotheses if other.cause in causes.SLOW):
        if trial is not None and study.helps(trial):
            notes.append(study.outcome(trial, f"It could train faster. With {written(study.remedy(trial))}"))
    return []


def _outdoes_the_run(study: AblationStudy, hypothesis: causes.Hypothesis) -> bool:
    """A short control that is ahead may only be getting sooner to where the run ended."""
    ablations, trial = study.ablations, hypothesis.trial
    assert trial is not None
    strictness = causes.strictness(study, hypothesis)
    explains_unsteadiness = hypothesis.cause not in causes.SLOW and symptoms.unsteady(ablations.past)
    if explains_unsteadiness or study.metric.trains_better(trial.row_scores, ablations.saved, strictness):
        return True
    if (rounds := int(min(ablations.affordable(trial.plan), study.now["rounds"]))) <= trial.rounds:
        return False
    longer = ablations.trial(trial.name, trial.plan, rounds, iid=bool(hypothesis.how))
    return longer is not None and study.metric.trains_better(longer.row_scores, ablations.saved, strictness)


def _slow_consensus(study: AblationStudy) -> list[Finding]:
    """ADMM can score well long before its clients agree, or its consensus settles."""
    if not (apart := symptoms.imbalance(study.ablations.past)) or study.ablations.past.summary["status"] == "converged":
        return []
    if (trial := study.control("a penalty that fits the steps", remedies.usual_penalty(study.now))) is None:
        return []
    settled = symptoms.settles_better(trial.course, study.base.course)
    if not settled or study.metric.beats(study.base.row_scores, trial.row_scores, 0.5):
        return []
    outcome = f"In a control with a balanced penalty, {settled}."
    return [Finding("admm_penalty", [], sentences(apart, outcome), study.remedy(trial), confirmed=True)]


def _overfitting(ablations: AblationRunner, base: ControlRun) -> list[Finding]:
    own, again = symptoms.overfitting(ablations.past), symptoms.overfitting(base.course)
    remedy = (
        remedies.stopping_early(ablations.original.now)
        if ablations.has_one_model
        else remedies.decay(ablations.original.now)
    )
    if not remedy or not (own or (again and not len(ablations.past.held_out("loss")[1]))):
        return []
    evidence = sentences(own, again and f"In a control with validation rows set aside, {again[0].lower()}{again[1:]}")
    return [Finding("overfitting", [], evidence, remedy, confirmed=bool(again))]


def _left_over(
    ablations: AblationRunner, base: ControlRun, suspected: list[Finding], notes: list[str]
) -> list[Finding]:
    """The controls found nothing. That clears the run only if they could have seen what its records show."""
    past = ablations.past
    # An unsteady run is chaotic, and its repeat on fewer rows can be luckier.
    is_luckier = ablations.metric.trains_better(base.row_scores, ablations.saved, 1 if symptoms.unsteady(past) else 2)
    did_not_recur = is_luckier or (past.diverged and not base.diverged)
    came_late = base.rounds < ablations.original.now["rounds"] and symptoms.unsteady(past)
    if suspected and (did_not_recur or came_late):
        notes.append("The fault did not show in the controls, so its cause rests on the records and is weak evidence.")
        return suspected
    if failure := symptoms.blow_up(past) or ablations.metric.failure(ablations.saved):
        return [Finding("unexplained", [], f"{failure} No control did clearly better.", {})]
    return []
