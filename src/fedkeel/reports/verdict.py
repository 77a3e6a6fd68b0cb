"""The top of a page: how a run ended, what is wrong with it, and its main figures."""

from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from fedkeel.core.phrases import counted
from fedkeel.diagnosis import screening
from fedkeel.diagnosis.findings import Diagnosis
from fedkeel.reports.metrics import TRAFFIC, capitalised, main_score, words
from fedkeel.reports.recorded import Recorded
from fedkeel.studies.settings import as_flags

GOOD, DOUBTFUL, BAD, OPEN = "good", "doubtful", "bad", "open"

_ENDINGS = {
    "finished": "Finished {}",
    "converged": "Converged after {}",
    "early_stopped": "Stopped early after {}",
    "budget_spent": "Spent its {budget} in {}",
    "diverged": "Diverged after {}",
    "interrupted": "Interrupted after {}",
    "running": "Still running, or killed, after {}",
}


@dataclass(frozen=True)
class Point:
    """One thing that is wrong. `remedy` has flags for `fedkeel run`."""

    title: str
    evidence: str
    clients: list[str]
    remedy: list[str]
    confirmed: bool


@dataclass(frozen=True)
class Verdict:
    """`basis` says how far it can be trusted, and `tiles` has the value and name of each main figure."""

    tone: str
    headline: str
    basis: str = ""
    points: list[Point] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tiles: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fix: Point | None = None


def shown(value: Any) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if type(value) is int else f"{value:.4g}" if isinstance(value, float) else str(value)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _tiles(run: Recorded) -> list[tuple[str, str]]:
    final, tiles = run.final, []
    if (key := main_score(final)) is not None:
        tiles.append((shown(final[key]), words(key)))
        if f"{key}_worst" in final:
            who = final.get(f"{key.partition('_')[0]}_worst_client")
            tiles.append((shown(final[f"{key}_worst"]), "worst client" + (f" ({who})" if who else "")))
    if "residual" in final and key != "residual":
        tiles.append((shown(final["residual"]), "residual"))
    for key, caption in run.plugins.captions.items():
        if key in run.series:
            tiles.append((f"{run.series[key].values[-1]:.3g}", caption))
    of_attacks = "attack_success_rate", "defence_precision", "defence_recall"
    tiles += [(shown(final[key]), words(key)) for key in of_attacks if final.get(key) is not None]
    return [*tiles, (decimal(int(run.total(*TRAFFIC))), "traffic"), (_duration(run.total("seconds")), "training time")]


def _ruling(run: Recorded, diagnosis: Diagnosis | None) -> tuple[str, str]:
    """The tone, and how the headline ends."""
    if run.status == "diverged":
        return BAD, "."
    if diagnosis is not None and diagnosis.findings:
        return DOUBTFUL, f", but something {'is' if diagnosis.findings[0].confirmed else 'looks'} wrong."
    if run.damage:
        return DOUBTFUL, ", but its folder is damaged."
    if run.summary.get("warnings"):
        return DOUBTFUL, ", with warnings."
    if diagnosis is None or run.plugins.no_records or not run.rounds:
        return OPEN, "."
    # Records alone can miss a fault, so only control runs earn a clean bill.
    return (GOOD, ". The doctor found no fault.") if diagnosis.controls else (OPEN, ". Its records show no fault.")


def diagnose(run: Recorded) -> Diagnosis | None:
    """The charts are worth having without it, whatever in a damaged or edited folder stands in its way."""
    try:
        return screening.verdict(run.path)
    except Exception:
        return None


def _fix(diagnosis: Diagnosis) -> Point | None:
    if diagnosis.fix is None or diagnosis.fixed is None:
        return None
    before, after = diagnosis.fix["before"], diagnosis.fix["after"]
    said = f"Its experiment is {diagnosis.fixed.name}."
    if key := main_score(before.keys() & after.keys()):
        said = f"{capitalised(words(key))} went from {shown(before[key])} to {shown(after[key])}. {said}"
    return Point("The doctor's fix", said, [], as_flags(diagnosis.fix["settings"]), True)


def judge(run: Recorded, diagnosis: Diagnosis | None) -> Verdict:
    tone, ending = _ruling(run, diagnosis)
    headline = _ENDINGS.get(run.status, "Recorded {}").format(counted(run.rounds, "round"), budget=run.plugins.budget)
    headline += ending
    warnings = [str(warning) for warning in run.summary.get("warnings", ())]
    notes = [*run.plugins.notes]
    if diagnosis is None:
        return Verdict(tone, headline, "No diagnosis could be made from this folder.", [], warnings, _tiles(run), notes)
    points = [
        Point(found.title, found.evidence, found.clients, as_flags(found.remedy), found.confirmed)
        for found in diagnosis.findings
    ]
    return Verdict(tone, headline, " ".join(diagnosis.notes), points, warnings, _tiles(run), notes, _fix(diagnosis))
