"""The run folder of a Flower app: what the server saw, in the files that `report` and `doctor` read."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from fedkeel.core.phrases import some
from fedkeel.errors import RunFolderError
from fedkeel.server.server import OVERFLOW
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.records import Records
from fedkeel.storage.schema import strict
from fedkeel.storage.summary import RunSummary
from fedkeel.storage.update_products import ProductRecorder
from fedkeel.storage.writer import RunWriter, experiment_text
from fedkeel.transports.flower.arrays import Arrays
from fedkeel.transports.flower.transport import AppServer, Step

_MOST_NAMED = 10


@contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        where = failure.filename or folder.path
        raise RunFolderError(f"Cannot write {where}: {failure.strerror or failure}.") from failure


@contextmanager
def recording(path: Path, server: AppServer, tables: Mapping[str, Any], initial: Arrays) -> Iterator["AppRecorder"]:
    """Whatever ends the block, the folder is left whole."""
    folder = RunWriter(path)
    with ExitStack() as stack:
        with _writing(folder):
            if folder.is_empty:
                stack.enter_context(folder.locked())
            if not folder.is_empty:
                raise RunFolderError(f"{path} is not empty, and a Strategy does not resume. Choose a new folder.")
            code = folder.begin(experiment_text(tables), server.experiment.code.sources, None)
            recorder = AppRecorder(folder, server, initial, code)
        status = "interrupted"
        try:
            yield recorder
            status = "finished"
        finally:
            recorder.close(status)


class AppRecorder:
    """A round's line waits for its scores, which Flower gathers after the step.

    Attributes:
        faults: How often each node's reply was set aside, by reason and node.
    """

    def __init__(self, folder: RunWriter, server: AppServer, initial: Arrays, code: dict[str, str]) -> None:
        self._folder = folder
        self._server = server
        self._records = Records(folder.records)
        self._products = ProductRecorder(server.form.layout, folder.update_products)
        facts = {"algorithm": server.experiment.algorithm_name, "parameters": server.form.layout.size, "code": code}
        self._summary = RunSummary(facts, libraries=("flwr",))
        self._model_round = 0
        self._line: dict[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._final: dict[str, float] = {}
        self._divergence = ""
        self.faults: dict[str, Counter[str]] = {}
        self._write_model(initial)
        self._write_summary("running")

    def add(self, step: Step, line: dict[str, Any]) -> None:
        log = step.result.log
        self._line = line
        if step.overflowed or (log.non_finite.any() and not (log.accepted | log.too_few).any()):
            cause = OVERFLOW if step.overflowed else "no client's update was finite"
            self._divergence = self._divergence or f"The run diverged in round {log.round}: {cause}."
        with _writing(self._folder):
            self._records.add(log)
            self._records.flush()
            self._products.add(log, step.result.first_uploads, torch.device("cpu"))
            if step.arrays is not None:
                self._write_model(step.arrays)
                self._model_round = log.round
                self._final = {}
                self._divergence = ""

    def score(self, scores: Mapping[str, float]) -> None:
        """The clients' come first. If the server's follow, they are of other rows, so the clients' are renamed."""
        if scores:
            self._scores = self._final = {**scores, **{f"clients_{key}": old for key, old in self._scores.items()}}

    def end_round(self, status: str = "running") -> None:
        line = self._line | self._scores
        self._line = {}
        self._scores = {}
        with _writing(self._folder):
            if "round" in line:
                self._folder.append_metrics(strict(line))
                self._summary.count(line)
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
        latest = {"final": self._final, "warnings": self._warnings(), "clients": len(self._server.rows)}
        self._folder.write_summary(self._summary.content(status, self._model_round, **latest))
