"""The page of one run."""

from pathlib import Path

from fedkeel.config.choices import GIVEN
from fedkeel.core.phrases import counted
from fedkeel.diagnosis.findings import Diagnosis
from fedkeel.reports import client_charts, final_scores, update_charts
from fedkeel.reports.content import Content, PageTable, placed, setting, shown_settings
from fedkeel.reports.curves import curves_of_one
from fedkeel.reports.digest import Digest
from fedkeel.reports.metrics import CLIENTS, PAIRS, PROGRESS, SCORES, words
from fedkeel.reports.oversized import oversized
from fedkeel.reports.recorded import Recorded
from fedkeel.reports.verdict import diagnose, judge, shown
from fedkeel.storage.marks import marked
from fedkeel.studies.settings import as_flags

_IN_THE_SUBTITLE = "algorithm", "data", "model", "game", "graph", "aggregator", "attack"


def _subtitle(run: Recorded) -> str:
    names = {table: run.settings.get(f"{table}.name") for table in _IN_THE_SUBTITLE}
    said = {table: setting(name) for table, name in names.items() if name not in (None, GIVEN, "mean")}
    parts = [said.pop("algorithm", ""), *(f"{table} {name}" for table, name in said.items())]
    parts += [counted(run.summary[f"{noun}s"], noun) for noun in ("client", "parameter") if f"{noun}s" in run.summary]
    return " · ".join(part for part in parts if part)


def _details(run: Recorded) -> list[PageTable]:
    summary = run.summary
    facts: dict[str, object] = {
        key: summary[key] for key in ("model_round", "device", "kernel") if summary.get(key) is not None
    }
    if isinstance(device := facts.get("device"), dict):
        del facts["device"]
        facts |= {f"device: {key}": value for key, value in device.items()}
    facts |= run.plugins.details
    facts |= summary.get("versions", {})
    return [
        PageTable("Scores of the saved model", [[words(key), shown(v)] for key, v in summary.get("final", {}).items()]),
        PageTable("Settings", [list(pair) for pair in shown_settings(run, run.plugins.hides_seed).items()]),
        PageTable("How it ran", [[words(key), shown(value)] for key, value in facts.items()]),
    ]


def _controls(diagnosis: Diagnosis | None) -> list[PageTable]:
    rows = [
        [
            control["name"],
            " ".join(as_flags(control["settings"])),
            *("" if control[key] is None else shown(control[key]) for key in ("rounds", "score")),
        ]
        for control in (diagnosis.controls if diagnosis else ())
    ]
    return [PageTable("The doctor's control runs", rows, ["control", "changes", "rounds", "score"])]


def of_one(run: Recorded, home: Path) -> Content:
    """`home` is the folder that the page will lie in."""
    diagnosis, digest = diagnose(run), Digest(run)
    outsize = oversized(run)
    suspects = list(dict.fromkeys([*(diagnosis.clients if diagnosis else ()), *(outsize.clients if outsize else ())]))
    charts = placed(
        CLIENTS,
        client_charts.label_mix(run),
        client_charts.scores_by_client(run, digest.loss),
        update_charts.norms(run, digest, suspects),
        update_charts.agreement(run, digest, outsize),
        update_charts.refusals(run, digest),
    )
    charts += placed(PAIRS, update_charts.trust(run), update_charts.cosine_maps(run)) + curves_of_one(run)
    remarks = {}
    if run.plugins.no_records:
        remarks[CLIENTS] = run.plugins.no_records
    elif run.status == "running":
        remarks[CLIENTS] = "The clients' records go as far as the last checkpoint."
    if not run.rounds:
        remarks[PROGRESS] = "No round has been recorded."
    tables, long_tables = {}, []
    if scores := run.summary.get("scores"):
        remarks[SCORES] = final_scores.remark(scores)
        tables[SCORES] = list(final_scores.tables(scores))
        long_tables = list(final_scores.details(scores))
        charts += placed(SCORES, final_scores.charts(scores))
    # Last, when all damage has been met.
    verdict = judge(run, diagnosis, outsize, home)
    details = [*_controls(diagnosis), *_details(run), *long_tables]
    title = marked(run.name, run.mark)
    return Content(
        title, _subtitle(run), verdict, charts, details, run.damage, None, remarks, run.plugins.hides_seed, tables
    )
