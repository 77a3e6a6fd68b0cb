"""The run folder of a Flower app: what the server saw, in the files that `report` and `doctor` read."""

import platform
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import fedkeel
from fedkeel.core.phrases import some
from fedkeel.errors import RunFolderError
from fedkeel.storage.folder import FORMAT, RunFolder, experiment_text, strict, write_whole
from fedkeel.storage.records import Records
from fedkeel.storage.update_products import Probes
from fedkeel.transports.flower.arrays import Arrays
from fedkeel.transports.flower.server import Round, Server

_MOST_NAMED = 10


@contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        where = failure.filename or folder.path
        raise RunFolderError(f"Cannot write {where}: {failure.strerror or failure}.") from failure


@contextmanager
def open_journal(path: Path, server: Server, tables: Mapping[str, Any], initial: Arrays) -> Iterator["Journal"]:
    """Whatever ends the block, the folder is left whole."""
    folder = RunFolder(path)
    with ExitStack() as stack:
        with _writing(folder):
            if folder.is_empty:
                stack.enter_context(folder.locked())
            if not folder.is_empty:
                raise RunFolderError(f"{path} is not empty, and a Strategy does not resume. Choose a new folder.")
            write_whole(folder.experiment, experiment_text(tables).encode())
            folder.cut_history(0)
            journal = Journal(folder, server, initial)
        status = "interrupted"
        try:
            yield journal
            status = "finished"
        finally:
            journal.close(status)


class Journal:
    """A round's line waits for its scores, which Flower gathers after the step.

    Attributes:
        faults: How often each node's reply was set aside, by reason and node.
    """

    def __init__(self, folder: RunFolder, server: Server, initial: Arrays) -> None:
        self._folder, self._server, problem = folder, server, server.nodes.as_problem
        self._records, self._probes = Records(problem, folder.records), Probes(problem, folder.probes)
        self._totals: dict[str, float] = dict.fromkeys(
            ("rounds", "model_round", "seconds", "bytes_up", "bytes_down"), 0
        )
        self._line: dict[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._final: dict[str, float] = {}
        self._divergence = ""
        self.faults: dict[str, Counter[str]] = {}
        self._write_model(initial)
        self._write_summary("running")

    def add(self, round: Round, line: dict[str, Any]) -> None:
        number, ledger = round.context.round, round.ledger
        self._line = line
        if round.overflowed or (ledger.spoilt.any() and not (ledger.accepted | ledger.too_few).any()):
            cause = "the server's step overflowed" if round.overflowed else "no client's update was finite"
            self._divergence = self._divergence or f"The run diverged in round {number}: {cause}."
        with _writing(self._folder):
            self._records.add(number, ledger)
            self._records.flush()
            self._probes.add(number, ledger, round.uploads)
            if round.result is not None:
                self._write_model(round.result)
                self._totals["model_round"], self._final, self._divergence = number, {}, ""

    def score(self, scores: Mapping[str, float]) -> None:
        """The clients' come first. If the server's follow, they are of other rows, so the clients' are renamed."""
        if scores:
            self._scores = self._final = {**scores, **{f"clients_{key}": old for key, old in self._scores.items()}}

    def end_round(self, status: str = "running") -> None:
        line, self._line, self._scores = self._line | self._scores, {}, {}
        with _writing(self._folder):
            if "round" in line:
                self._folder.append_metrics(strict(line))
                self._totals |= {key: self._totals[key] + line[key] for key in ("seconds", "bytes_up", "bytes_down")}
                self._totals["rounds"] = line["round"]
            self._write_summary(status)

    def close(self, status: str) -> None:
        self.end_round("diverged" if self._divergence and status == "finished" else status)

    def _write_model(self, arrays: Arrays) -> None:
        self._folder.write_model({name: torch.tensor(array).contiguous() for name, array in arrays.items()})

    def _warnings(self) -> list[str]:
        notices = [self._divergence] if self._divergence else []
        for reason, nodes in self.faults.items():
            named = some((f"{node} ({count:,})" for node, count in nodes.most_common()), _MOST_NAMED)
            notices.append(f"Replies were set aside ({reason}), from these nodes so many times: {named}.")
        return notices

    def _write_summary(self, status: str) -> None:
        versions = {name: version(name) for name in ("torch", "numpy", "flwr")}
        facts = {
            "final": self._final,
            "warnings": self._warnings(),
            "algorithm": self._server.experiment.algorithm_name,
            "clients": len(self._server.nodes.ids),
            "parameters": self._server.form.layout.size,
            "code": {},
            "versions": {"fedkeel": fedkeel.__version__, **versions, "python": platform.python_version()},
        }
        unknown = dict.fromkeys(("shapes", "prediction", "data_sha256", "privacy", "attack"))
        self._folder.write_summary({"format": FORMAT, "status": status} | self._totals | facts | unknown)
