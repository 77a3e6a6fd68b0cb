"""The top of a page: how a run ended, what is wrong with it, and its main figures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.filesize import decimal

from fedkeel.core.phrases import counted, duration
from fedkeel.diagnosis import screening
from fedkeel.diagnosis.findings import Diagnosis, Finding, sentences
from fedkeel.reports.metrics import TRAFFIC, capitalised, main_score, words
from fedkeel.reports.names import told_apart
from fedkeel.reports.oversized import Oversized
from fedkeel.reports.recorded import Recorded
from fedkeel.reports.rerun import Rerun, rerun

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


_LONGEST_IN_A_TILE = 40
_NO_KNOWN_REPAIR = "unexplained", "no_updates"


@dataclass(frozen=True)
class Point:
    """One thing that is wrong. `repair` is a sentence in the place of a `rerun`."""

    title: str
    evidence: str
    clients: list[str]
    confirmed: bool
    rerun: Rerun | None
    repair: str


@dataclass(frozen=True)
class Fix:
    """What `doctor --fix` ran. `link` leads from the page to that run's."""

    outcome: str
    rerun: Rerun | None
    link: str


@dataclass(frozen=True)
class Verdict:
    """How a run, or a comparison, came out.

    Attributes:
        basis: How far it can be trusted.
        tiles: The value and name of each main figure.
        first_step: Where to start, if there is a choice.
    """

    tone: str
    headline: str
    basis: str = ""
    points: list[Point] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tiles: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fix: Fix | None = None
    first_step: str = ""


def shown(value: Any) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if type(value) is int else f"{value:.4g}" if isinstance(value, float) else str(value)


def _short(run: Recorded, client: str) -> str:
    others = run.clients_table.ids if run.clients_table else ()
    return told_apart([str(client), *others], _LONGEST_IN_A_TILE)[0]


def _tiles(run: Recorded) -> list[tuple[str, str]]:
    final, tiles = run.final, []
    if (key := main_score(final)) is not None:
        tiles.append((shown(final[key]), words(key)))
        if f"{key}_worst" in final:
            who = final.get(f"{key.partition('_')[0]}_worst_client")
            name = f"worst client ({_short(run, who)})" if who else "worst client"
            tiles.append((shown(final[f"{key}_worst"]), name))
    if "residual" in final and key != "residual":
        tiles.append((shown(final["residual"]), "residual"))
    for key, caption in run.plugins.captions.items():
        if key in run.series:
            tiles.append((f"{run.series[key].values[-1]:.3g}", caption))
    if "clock" in run.series:
        tiles.append((duration(run.series["clock"].values[-1]), "simulated time"))
    of_attacks = "attack_success_rate", "defence_precision", "defence_recall"
    tiles += [(shown(final[key]), words(key)) for key in of_attacks if final.get(key) is not None]
    return [*tiles, (decimal(int(run.total(*TRAFFIC))), "traffic"), (duration(run.total("seconds")), "training time")]


def _ruling(run: Recorded, diagnosis: Diagnosis | None, outsize: Oversized | None) -> tuple[str, str]:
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
    tone = GOOD if diagnosis.controls else OPEN
    if outsize is None:
        return tone, ". The doctor found no fault." if diagnosis.controls else ". Its records show no fault."
    senders = f"oversized updates from {counted(len(outsize.clients), 'client')}"
    return (tone, f". Its defence holds off {senders}.") if outsize.defence else (OPEN, f", with {senders}.")


def diagnose(run: Recorded) -> Diagnosis | None:
    """The charts are worth having without it, whatever in a damaged or edited folder stands in its way."""
    try:
        return screening.verdict(run.path)
    except Exception:
        return None


def _fix(run: Recorded, diagnosis: Diagnosis, home: Path) -> Fix | None:
    if diagnosis.fix is None or diagnosis.fixed is None:
        return None
    before, after = diagnosis.fix["before"], diagnosis.fix["after"]
    said = f"Its experiment is {diagnosis.fixed.name}."
    if key := main_score(before.keys() & after.keys()):
        said = f"{capitalised(words(key))} went from {shown(before[key])} to {shown(after[key])}. {said}"
    # The folder may have moved since. A link that climbed out of the page's folder would tell where the run lies.
    page = run.path / diagnosis.fixed.stem / "report.html"
    link = quote(bytes(page.relative_to(home))) if page.is_file() and page.is_relative_to(home) else ""
    return Fix(said, rerun(run, diagnosis.fix["settings"]), link)


def _needs_repair(finding: Finding) -> bool:
    return not finding.remedy and finding.cause not in _NO_KNOWN_REPAIR


def _point(run: Recorded, finding: Finding, fix: Fix | None) -> Point:
    again = rerun(run, finding.remedy)
    repair = "The repair is in your code or files, and not in a setting." if _needs_repair(finding) else ""
    if fix and again and again == fix.rerun:
        again = None
    return Point(finding.title, finding.evidence, told_apart(finding.clients), finding.confirmed, again, repair)


def _first_step(points: list[Point], fix: Fix | None) -> str:
    choices = [number for number, point in enumerate(points, 1) if point.rerun or point.repair]
    if len(choices) + (fix is not None) < 2:
        return ""
    if repairs := [number for number, point in enumerate(points, 1) if point.repair]:
        return f"Start with the repair under {repairs[0]}, and run again. A changed setting could hide that fault."
    if fix:
        return "Take the doctor's fix, below. It did best of the remedies that were tried, and was run in full."
    return f"Start with the remedy under {choices[0]}, and run again. What is listed later may follow from that fault."


def judge(run: Recorded, diagnosis: Diagnosis | None, outsize: Oversized | None, home: Path) -> Verdict:
    """`home` is the folder that the page will lie in."""
    tone, ending = _ruling(run, diagnosis, outsize)
    headline = _ENDINGS.get(run.status, "Recorded {}").format(counted(run.rounds, "round"), budget=run.plugins.budget)
    headline += ending
    warnings = [str(warning) for warning in run.summary.get("warnings", ())]
    notes = [*run.plugins.notes]
    if diagnosis is None:
        return Verdict(tone, headline, "No diagnosis could be made from this folder.", [], warnings, _tiles(run), notes)
    if outsize and not set(outsize.clients) <= set(diagnosis.clients):
        notes.append(sentences(outsize.evidence, outsize.defence))
    fix = _fix(run, diagnosis, home)
    points = [_point(run, finding, fix) for finding in diagnosis.findings]
    basis = sentences(*diagnosis.notes)
    return Verdict(tone, headline, basis, points, warnings, _tiles(run), notes, fix, _first_step(points, fix))
