"""What a site keeps of one run: versions of its state, its latest noisy updates, and in the end its model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedkeel.config.experiment import Experiment
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.model import Model
from fedkeel.core.options import keys_of
from fedkeel.core.state import State, nest, unnest
from fedkeel.data.sources.table import Table
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.data.tables.format import FileKeys
from fedkeel.errors import RunFolderError
from fedkeel.factory.setup import Setup
from fedkeel.storage import checkpoint
from fedkeel.storage.summary import prediction_facts
from fedkeel.storage.writer import RunWriter, experiment_text
from fedkeel.transports.sites.messages import Refusal, Request

_GROUP_AND_OTHERS = 0o077


@contextmanager
def owner_only() -> Iterator[None]:
    """Whatever this process creates in the block is its owner's alone from the start, temporary files included."""
    before = os.umask(_GROUP_AND_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def restrict_to_owner(folder: Path) -> None:
    """For a folder that is there already, and may have been written or restored with wider permissions."""
    for path in (folder, *folder.rglob("*")) if folder.is_dir() else ():
        if not path.is_symlink() and (mode := path.stat().st_mode) & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)


def lost_state(path: Path, fault: str) -> Refusal:
    return Refusal("lost state", f"THIS SITE HAS LOST ITS STATE: {path} {fault}.")


class Disk:
    """A request names the version to start from, and leaves another under its own ticket.

    So new state counts only once a later request names it, and a coordinator can go back to its last checkpoint.
    """

    def __init__(self, path: Path) -> None:
        self.folder = RunWriter(path)
        self._versions = path / "state"
        self.books = self._versions / "books.json"
        self.sums = self._versions / "sums"
        self._releases = self._versions / "releases"

    def _path(self, version: int) -> Path:
        return self._versions / f"{version}.safetensors"

    def _kept(self) -> list[int]:
        return [int(path.stem) for path in self._versions.glob("*.safetensors") if path.stem.isdecimal()]

    def load(self, version: int) -> State:
        """One client's, `[1, ...]`. Version 0 is empty."""
        try:
            return unnest(checkpoint.load(self._path(version))[0], "state") if version else State()
        except RunFolderError:
            found = "is damaged" if self._path(version).exists() else "is missing"
            raise lost_state(self._path(version), found) from None

    def answered(self, request: Request) -> bytes | None:
        """The answer that went with this request's state, which a second attempt might not repeat to the bit."""
        if any(version > request.ticket for version in self._kept()):
            raise Refusal("overtaken")
        if not self._path(request.ticket).exists():
            return None
        return checkpoint.load(self._path(request.ticket))[0].answer.numpy().tobytes()

    def save(self, request: Request, state: State, answer: bytes) -> None:
        checkpoint.save(
            self._path(request.ticket), nest(state=state).replace(answer=checkpoint.byte_tensor(answer)), {}
        )
        for version in set(self._kept()) - {request.ticket, request.base, request.saved}:
            self._path(version).unlink()

    def read_books(self) -> dict[str, Any]:
        try:
            books: dict[str, Any] = json.loads(self.books.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            raise lost_state(self.books, "is damaged") from None
        return books

    def check_rows(self, fingerprint: str, begins: bool) -> None:
        """The hash stays here, since with it anyone could confirm a guess at the rows."""
        if (books := self.read_books()) and not begins and books["data"] != fingerprint:
            raise Refusal("changed data", f"This site's rows have changed since the run in {self.folder.path} began.")

    def note_rows(self, fingerprint: str) -> None:
        if self.read_books().get("data") != fingerprint:
            write_whole(self.books, json.dumps({"data": fingerprint}).encode())

    @property
    def has_released(self) -> bool:
        return self._releases.is_dir()

    def keep_release(self, round: int, sent: State, state: State, question: str | None = None) -> None:
        """A round's noisy update and the state that went with it, for a coordinator that has to run it again."""
        checkpoint.save(self._releases / f"{round}.safetensors", nest(sent=sent, state=state), {"question": question})

    def released(self, round: int, question: str | None = None) -> tuple[State, State] | None:
        try:
            kept, notes = checkpoint.load(self._releases / f"{round}.safetensors")
        except RunFolderError:
            return None
        return (unnest(kept, "sent"), unnest(kept, "state")) if notes.get("question") == question else None

    def forget_releases(self, up_to_round: int) -> None:
        for path in self._releases.glob("*.safetensors"):
            if path.stem.isdecimal() and int(path.stem) <= up_to_round:
                path.unlink()

    def write_model(self, experiment: Experiment, setup: Setup[Any], model: Model, scores: dict[str, Any]) -> None:
        """With as much of a run folder as `fedkeel predict` needs."""
        fitted = setup.predictor.preprocessing if setup.predictor else None
        if isinstance(experiment.data, Table) and isinstance(fitted, TableEncoding):
            own = {key: value for key in keys_of(FileKeys) if (value := getattr(experiment.data, key)) is not None}
            shown = {key: getattr(fitted.format, key) for key in ("day_first", "decimal_by_separator")}
            fitted = fitted.model_copy(update={"format": experiment.data.format().model_copy(update=shown | own)})
        code = self.folder.begin(experiment_text(experiment.table()), experiment.code.sources, fitted)
        self.folder.write_model(setup.problem.model.weights(model), setup.problem.model.adversary(model))
        self.folder.write_split(setup.loaded)
        summary = {"status": "finished", "final": scores, "code": code}
        self.folder.write_summary(summary | prediction_facts(setup.predictor))
