"""Everything that a page says, for one run or for several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fedkeel.analysis.doctor.findings import Diagnosis
from fedkeel.reports import holdings, updates
from fedkeel.reports.chart import Chart
from fedkeel.reports.curves import Placed, curves_of_one
from fedkeel.reports.digest import Digest
from fedkeel.reports.metrics import CLIENTS, PAIRS, PROGRESS, SECTIONS, words
from fedkeel.reports.recorded import Recorded
from fedkeel.reports.verdict import Verdict, as_flags, counted, diagnose, judge, shown
from fedkeel.runs.experiment import GIVEN

_IN_THE_SUBTITLE = "algorithm", "data", "model", "game", "graph", "aggregator", "attack"
_WITHHELD = "This run is private, so nothing about single clients was recorded."


@dataclass(frozen=True)
class Table:
    """Without a `header`, each row is a name and its value."""

    title: str
    rows: list[list[str]]
    header: Sequence[str] = ()


@dataclass(frozen=True)
class Content:
    """`standings` stands above the charts and `details` below them. `remarks` has a sentence for some sections."""

    title: str
    subtitle: str
    verdict: Verdict
    charts: list[Placed]
    details: list[Table]
    damage: list[str]
    standings: Table | None = None
    remarks: dict[str, str] = field(default_factory=dict)

    def sections(self) -> dict[str, list[Chart]]:
        found = {name: [chart for at, chart in self.charts if at == name] for name in SECTIONS}
        return {name: charts for name, charts in found.items() if charts or name in self.remarks}


def placed(section: str, *groups: Iterable[Chart]) -> list[Placed]:
    return [(section, chart) for charts in groups for chart in charts]


def setting(value: object) -> str:
    """A page gets passed around, so of a path it shows only the end."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(value, list):
        return f"[{', '.join(setting(item) for item in value)}]"
    parts = text.replace("\\", "/").split("/")
    is_path = text.startswith("/") or text[1:3] == ":\\"
    return f"…/{'/'.join(parts[-2 if '*' in parts[-1] else -1 :])}" if is_path else text


def _subtitle(run: Recorded) -> str:
    names = {table: run.settings.get(f"{table}.name") for table in _IN_THE_SUBTITLE}
    said = {table: setting(name) for table, name in names.items() if name not in (None, GIVEN, "mean")}
    parts = [said.pop("algorithm", ""), *(f"{table} {name}" for table, name in said.items())]
    parts += [counted(run.summary[f"{noun}s"], noun) for noun in ("client", "parameter") if f"{noun}s" in run.summary]
    return " · ".join(part for part in parts if part)


def _details(run: Recorded) -> list[Table]:
    summary = run.summary
    facts: dict[str, object] = {key: summary[key] for key in ("model_round", "device", "kernel") if key in summary}
    facts |= {f"privacy: {key}": value for key, value in (summary.get("privacy") or {}).items() if key != "not_covered"}
    facts |= summary.get("versions", {})
    return [
        Table("Scores of the saved model", [[words(key), shown(v)] for key, v in summary.get("final", {}).items()]),
        Table("Settings", [[key, setting(value)] for key, value in run.settings.items()]),
        Table("How it ran", [[words(key), shown(value)] for key, value in facts.items()]),
    ]


def _controls(diagnosis: Diagnosis | None) -> list[Table]:
    rows = [
        [
            control["name"],
            " ".join(as_flags(control["settings"])),
            *("" if control[key] is None else shown(control[key]) for key in ("rounds", "score")),
        ]
        for control in (diagnosis.controls if diagnosis else ())
    ]
    return [Table("The doctor's control runs", rows, ["control", "changes", "rounds", "score"])]


def of_one(run: Recorded) -> Content:
    diagnosis, digest = diagnose(run), Digest(run)
    suspects = list(dict.fromkeys(one for found in diagnosis.findings for one in found.clients)) if diagnosis else []
    charts = placed(
        CLIENTS,
        holdings.label_mix(run),
        holdings.scores_by_client(run, digest.loss),
        updates.norms(run, digest, suspects),
        updates.agreement(run, digest),
        updates.refusals(run, digest),
    )
    charts += placed(PAIRS, updates.trust(run), updates.cosine_maps(run)) + curves_of_one(run)
    remarks = {}
    if run.is_private:
        remarks[CLIENTS] = _WITHHELD
    elif run.status == "running":
        remarks[CLIENTS] = "The clients' records go as far as the last checkpoint."
    if not run.rounds:
        remarks[PROGRESS] = "No round has been recorded."
    # Last, when all damage has been met.
    verdict = judge(run, diagnosis)
    details = [*_controls(diagnosis), *_details(run)]
    return Content(run.name, _subtitle(run), verdict, charts, details, run.damage, remarks=remarks)
