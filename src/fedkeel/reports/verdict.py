"""The top of a page: how a run ended, what is wrong with it, and its main figures."""

from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from fedkeel.reports.metrics import TRAFFIC, main_score, words
from fedkeel.reports.recorded import Recorded

GOOD, DOUBTFUL, BAD, OPEN = "good", "doubtful", "bad", "open"

_ENDINGS = {
    "finished": "Finished {}",
    "converged": "Converged after {}",
    "early_stopped": "Stopped early after {}",
    "budget_spent": "Spent its privacy budget in {}",
    "diverged": "Diverged after {}",
    "interrupted": "Interrupted after {}",
    "running": "Still running, or killed, after {}",
}


@dataclass(frozen=True)
class Point:
    """One thing that is wrong. `remedy` has settings, as `--set` takes them."""

    title: str
    evidence: str
    clients: list[str]
    remedy: list[str]


@dataclass(frozen=True)
class Verdict:
    """`basis` says how far it can be trusted, and `tiles` has the value and name of each main figure."""

    tone: str
    headline: str
    basis: str = ""
    points: list[Point] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tiles: list[tuple[str, str]] = field(default_factory=list)


def shown(value: Any) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if type(value) is int else f"{value:.4g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    if "epsilon" in run.series:
        delta = run.settings.get("privacy.delta")
        tiles.append((f"{run.series['epsilon'].values[-1]:.3g}", f"epsilon at delta {shown(delta)}"))
    tiles += [
        (shown(final[key]), words(key)) for key in ("defence_precision", "defence_recall") if final.get(key) is not None
    ]
    return [*tiles, (decimal(int(run.total(*TRAFFIC))), "traffic"), (_duration(run.total("seconds")), "training time")]


def judge(run: Recorded) -> Verdict:
    headline = _ENDINGS.get(run.status, "Recorded {}").format(counted(run.rounds, "round"))
    warnings = [str(warning) for warning in run.summary.get("warnings", ())]
    tone = BAD if run.status == "diverged" else DOUBTFUL if warnings else OPEN
    return Verdict(tone, f"{headline}.", "", [], warnings, _tiles(run))
