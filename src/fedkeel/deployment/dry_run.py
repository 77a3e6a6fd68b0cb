"""What would leave a site: a run of one round in this process, through the site's own worker and a real coordinator.

The other sites are played by workers that read this site's files. Every party has new keys and a temporary folder.
"""

import json
import logging
import math
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, flatten, with_values
from fedkeel.core.options import as_table
from fedkeel.core.phrases import quoted
from fedkeel.data.local import LocalData
from fedkeel.errors import Error, RunWarning
from fedkeel.runs.opening import open_run
from fedkeel.runs.progress import run_with_progress
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.sites import envelope, policy
from fedkeel.transports.sites.coordinator import compare_sites_through, coordinate
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, Request, refusals
from fedkeel.transports.sites.rpc import Channel
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.signatures import SiteKeys, new_key
from fedkeel.transports.sites.wire import header_of, tensors_of
from fedkeel.transports.sites.worker import Worker

MOST_NUMBERS_SHOWN = 16

_COULD_SKIP_THE_SITE = "per_round", "sampling", "sampling_args", "failure_rate", "groups"


@dataclass(frozen=True)
class Site:
    """As its worker is made. `runs` is only read, for the privacy that it has spent."""

    name: str
    tables: Tables
    files: dict[str, Path]
    runs: Path
    limits: Limits
    hashes: dict[Path, str] | None = None


class _StandIn(Worker):
    rows_of: str

    def _read(self, experiment: Experiment, site: str) -> LocalData[Any]:
        return super()._read(experiment, self.rows_of)


class _Heard(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


@contextmanager
def _hearing() -> Iterator[list[str]]:
    """The parties' warnings, which Python would otherwise print, the stand-ins' too."""
    heard = _Heard()
    logger = logging.getLogger("fedkeel")
    logger.addHandler(heard)
    try:
        yield heard.lines
    finally:
        logger.removeHandler(heard)


@dataclass
class _Findings:
    sent: list[dict[str, Any]] = field(default_factory=list)
    refused: list[dict[str, Any]] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    stopped: str | None = None


class _Parties(Channel):
    """It notes each of the site's answers, from the bytes that would be sent."""

    def __init__(self, site: Site, names: list[str], folder: Path, others_min_rows: int) -> None:
        self.signer = envelope.Signer(new_key())
        self.audit_log = folder / "coordinator.jsonl"
        self.findings = _Findings()
        self._site = site.name
        self._answers: deque[tuple[str, bytes]] = deque()
        self._workers: dict[str, Worker] = {}
        keys = {name: new_key() for name in [site.name, *names]}
        roster = {name: key.public_key() for name, key in keys.items()}
        for number, name in enumerate(keys):
            places = folder / f"runs-{number}", folder / f"records-{number}"
            own_keys = SiteKeys(keys[name], roster, self.signer.key.public_key())
            if name == site.name:
                _copy_accounts(site.runs, places[0])
                limits = replace(site.limits, approve_runs=False)
                self._workers[name] = Worker(name, site.tables, site.files, *places, limits, own_keys, site.hashes)
            else:
                limits = Limits(min_rows=others_min_rows)
                stand_in = _StandIn(name, site.tables, site.files, *places, limits, own_keys, site.hashes)
                stand_in.rows_of = site.name
                self._workers[name] = stand_in

    def send(self, site: str, request: bytes, seconds: float) -> None:
        with _hearing() as logged:
            answer = self._workers[site].answer(request)
        self._answers.append((site, answer))
        if site != self._site:
            return
        asked = header_of(Request, envelope.unverified_content(request))
        self.findings.log += [line for line in logged if line not in self.findings.log]
        if (reason := header_of(Answer, answer).refusal) is None:
            self.findings.sent.append(_described(asked, answer))
        elif all(each["reason"] != reason for each in self.findings.refused):
            self.findings.refused.append({"topic": asked.topic, "reason": reason, "why": refusals()[reason]})

    def receive(self, seconds: float) -> tuple[str, bytes] | None:
        return self._answers.popleft() if self._answers else None


def _copy_accounts(runs: Path, copy: Path) -> None:
    """They lie beside the runs' folders. With a copy, the dry run is refused where the next run would be."""
    copy.mkdir()
    for path in runs.glob("*.json"):
        shutil.copy(path, copy)


def _tensor(tensor: Tensor, is_masked: bool) -> dict[str, Any]:
    values = None
    if tensor.numel() <= MOST_NUMBERS_SHOWN and not is_masked:
        # JSON has no NaN, which stands for a score that the site does not have.
        values = [value if math.isfinite(value) else str(value) for value in tensor.flatten().tolist()]
    kind = str(tensor.dtype).removeprefix("torch.")
    return {"type": kind, "shape": list(tensor.shape), "bytes": tensor.nbytes, "masked": is_masked, "values": values}


def _remarks(summary: dict[str, Any]) -> dict[str, str]:
    """By their place in the summary, what those counts mean in which rare values are hidden."""
    if not (withheld := summary.get("withheld")):
        return {}
    levels = summary.get("levels", {})
    # A table's summary names the columns, of which only the target has no levels. That of images has just a flag.
    columns = withheld if isinstance(withheld, list) else ["target"]
    remarks = {}
    for column in columns:
        place = f"levels.{column}" if column in levels else "labels"
        if counts := levels.get(column, summary.get("labels")):
            commonest = max(counts, key=counts.__getitem__)
            remarks[place] = (
                f"Not a true count: the one for {quoted(commonest)} includes every row with a value that fewer than "
                "min_rows rows have. Those values are not sent."
            )
    return remarks


def _described(request: Request, answer: bytes) -> dict[str, Any]:
    is_masked = request.secure_sum is not None
    summary = json.loads(header_of(Answer, answer).body)
    return {
        "command": request.command,
        "topic": request.topic,
        "step": json.loads(request.body).get("step"),
        "bytes": len(answer),
        "summary": {key: value for key, value in summary.items() if value} if is_masked else summary,
        "remarks": _remarks(summary),
        "tensors": {name: _tensor(tensor, is_masked) for name, tensor in sorted(tensors_of(answer).items())},
    }


def _without_coordinators_files(site: Site, asked: Tables) -> Tables:
    changes: dict[str, Any] = {"callbacks": None}
    if "server.public_rows" in flatten(asked.values):
        if "path" not in site.files:
            raise Error("A dry run needs rows in place of server.public_rows, and a loader's cannot stand in.")
        changes["server.public_rows"] = str(site.files["path"])
    return with_values(asked, changes)


def _one_round(tables: Tables) -> Tables:
    """Budgets and schedules keep their span, and the site is sure to be asked."""
    settings = flatten(tables.values)
    changes = {"rounds": 1, "horizon": settings.get("horizon", settings.get("rounds"))}
    return with_values(tables, changes | dict.fromkeys(f"clients.{key}" for key in _COULD_SKIP_THE_SITE))


def _attempt(site: Site, tables: Tables, others_min_rows: int, trains: bool = True) -> tuple[_Findings, Experiment]:
    with tempfile.TemporaryDirectory() as folder, _hearing(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RunWarning)
        # First, since the site's worker checks the hashes of the code that the coordinator runs too.
        parties = _Parties(site, list(flatten(tables.values).get("engine.sites", ())), Path(folder), others_min_rows)
        experiment = parse(tables)
        settings = experiment.engine
        assert isinstance(settings, FlowerSettings)
        if site.name not in settings.sites:
            raise Error(f"The experiment's engine.sites does not have this site, {site.name}.")

        def connect(experiment: Experiment, run: RunFolder | None) -> AbstractContextManager[Connection]:
            return coordinate(experiment, settings, run, parties)

        try:
            with open_run(tables, None, resume=False, may_be_remote=True, connect=connect) as run:
                if not trains:
                    return parties.findings, experiment
                run_with_progress(run, show=False, catch_signals=False)
            compare_sites_through(parties, experiment, settings)
        except Error as failure:
            parties.findings.stopped = str(failure)
    return parties.findings, experiment


def dry_run(site: Site, asked: Tables) -> dict[str, Any]:
    """The object that `fedkeel deploy dry-run --json` prints. `asked` is the experiment as a coordinator has it."""
    planned = _without_coordinators_files(site, asked)
    tables = _one_round(planned)
    findings, experiment = _attempt(site, tables, site.limits.min_rows)
    notes = ["The other sites were played with this site's rows. The real ones may add categories, and so inputs."]
    reasons = [each["reason"] for each in findings.refused]
    if findings.stopped and reasons in ([], ["rare value"]) and site.limits.min_rows > 1:
        # The real sites may well name what this one withholds.
        again, _ = _attempt(site, tables, 1)
        if again.stopped is None:
            findings = again
            notes.append(
                "This site withholds a label, group or value that fewer than min_rows of its rows have. A run can "
                "begin only if another site names it, which was assumed here."
            )
    if site.limits.total_epsilon is not None:
        # A site holds all of a run's rounds to that budget as it is set up.
        set_up, _ = _attempt(site, planned, site.limits.min_rows, trains=False)
        if any(each["reason"] == "total_epsilon" for each in set_up.refused):
            findings = set_up
    if site.limits.approve_runs:
        notes.append("Nothing would leave until you have approved the run, since site.toml has approve_runs = true.")
    breaches = [
        {"topic": "survey", "reason": breach.reason, "why": str(breach)}
        for breach in policy.breaches(experiment, site.limits)
    ]
    return {
        "site": site.name,
        "policy": as_table(site.limits),
        "rounds": flatten(asked.values)["rounds"],
        "sent": _without_repeats(findings.sent),
        "refused": breaches or findings.refused,
        "stopped": None if breaches or findings.refused else findings.stopped,
        "log": findings.log,
        "notes": notes,
    }


def _without_repeats(sent: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`fedkeel data` begins as a run does."""
    in_the_run = [each["summary"] for each in sent if each["command"] == "run"]
    return [each for each in sent if each["command"] == "run" or each["summary"] not in in_the_run]
