"""Keeping a run's folder in step with the run, and picking the run up from it again."""

from typing import Any

import numpy as np

from fedkeel.core.options import OptionError
from fedkeel.core.problem import Model
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.torch_settings import overrides_default_dtype
from fedkeel.errors import RunFolderError
from fedkeel.factory.setup import Setup
from fedkeel.runs.keeping import is_mostly_frozen
from fedkeel.runs.summary import Summariser
from fedkeel.server.server import Simulation
from fedkeel.storage import checkpoint
from fedkeel.storage.folder import RunFolder, write_whole
from fedkeel.storage.records import Records

Saved = tuple[State, dict[str, Any], list[dict[str, Any]]]
"""A checkpoint's tensors and notes, and the history up to it."""


class Journal:
    """`notices` tells of damage that did not prevent resuming."""

    def __init__(
        self, folder: RunFolder, setup: Setup, simulation: Simulation, records: Records, summariser: Summariser
    ) -> None:
        self.folder, self._setup, self._simulation = folder, setup, simulation
        self._records, self._summariser = records, summariser
        self._hashes = checkpoint.hashes_of(setup.experiment, setup.problem)
        self._identity = checkpoint.identity(setup.experiment.table(), self._hashes)
        self._writes_model = simulation.has_one_model and not is_mostly_frozen(setup.problem)
        self._model_round: int | None = None
        self.timer = checkpoint.Timer(setup.experiment.general.checkpoint_every)
        self.notices: list[str] = []
        summariser.data_hash = self._hashes.get("data")

    def restore(self, earlier: dict[str, Any] | None) -> Saved | None:
        """Put the simulation at the folder's checkpoint, if it has one. `earlier` is the folder's experiment."""
        folder, experiment, simulation = self.folder, self._setup.experiment, self._simulation
        # The summary is written after the first checkpoint. Without either, the run died before it began.
        if folder.summary.exists():
            self._model_round = folder.read_summary().get("model_round")
        elif not folder.checkpoint.exists():
            if earlier is not None:
                self._check_same(checkpoint.identity(earlier, self._hashes))
            return None
        state, notes = checkpoint.load(folder.checkpoint)
        # The first release started from a module that had been run, and built one in the caller's default type.
        started_otherwise = "start" not in notes and (simulation.problem.changes_when_run or overrides_default_dtype())
        if started_otherwise:
            notes["identity"]["hashes"]["initial model"] = self._hashes["initial model"]
            notes["signature"] = simulation.problem.signature
        self._check_same(notes["identity"])
        # Objects that were passed to `fit` have no text to compare, but they can be told by what they compute.
        if not np.allclose(notes["signature"], simulation.problem.signature, rtol=1e-3, atol=1e-6):
            raise RunFolderError(f"{folder.path} cannot be resumed: the model's forward pass or the loss has changed.")
        simulation.restore(unnest(state, "simulation"))
        if (done := simulation.round) > experiment.general.rounds:
            raise OptionError("rounds", f"is {experiment.general.rounds}, but {folder.path} has already run {done}.")
        history, self._records.files = folder.read_history(done) if done else [], notes.get("record_files", 0)
        for line in history:
            self._summariser.count(line)
        return state, notes, history

    def _check_same(self, earlier: dict[str, Any]) -> None:
        checkpoint.check_same(earlier, self._identity, self.folder.path, self._setup.experiment.defaults())

    def begin(self, experiment_text: str) -> None:
        """Write what stays the same, and drop what was written after the round that the run is at."""
        folder, predictor, round = self.folder, self._setup.predictor, self._simulation.round
        # Before the experiment, which marks the folder as a run's, so that a refusal leaves the folder free.
        folder.check_code(self._setup.experiment.code.sources)
        write_whole(folder.experiment, experiment_text.encode())
        self._summariser.code = folder.keep_code(self._setup.experiment.code.sources)
        if predictor is not None and predictor.preprocessing is not None:
            write_whole(folder.preprocessing, predictor.preprocessing.model_dump_json(indent=1).encode())
        folder.cut_history(round)
        found, written = self._records.cut(round), self._records.files
        if found < written:
            self.notices.append(
                f"{written - found:,} of the {written:,} files in records/ are missing, so the records and the report "
                "lack those rounds. The model is not affected."
            )
        self._records.files = max(found, written)

    def checkpoint(self, more: State, notes: dict[str, Any]) -> None:
        simulation = self._simulation
        secret = simulation.budget is not None
        self.folder.checkpoint.parent.mkdir(exist_ok=True)
        if secret:
            # It holds what the noise is drawn from, and the clients' state.
            self.folder.checkpoint.parent.chmod(0o700)
        self.folder.sync_metrics()
        self._records.flush()
        own = {"identity": self._identity, "signature": simulation.problem.signature, "start": "as given"}
        state = nest(simulation=simulation.snapshot()).replace(**more)
        checkpoint.save(self.folder.checkpoint, state, notes | own | {"record_files": self._records.files}, secret)
        simulation.store.snapshot_saved()

    def write_model(self) -> None:
        """Of a run that goes on. Clients' own models, and one that is mostly frozen, wait for its end."""
        if self._writes_model and isinstance(model := self._simulation.model, Model):
            self.folder.write_model(self._simulation.problem.weights(model))
            self._model_round = self._simulation.round

    def write_summary(self, latest_scores: dict[str, Any]) -> None:
        self.folder.write_summary(self._summariser.summary("running", self._model_round, latest_scores))
