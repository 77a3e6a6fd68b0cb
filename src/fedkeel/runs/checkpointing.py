"""Saving a run to its folder's checkpoint, and picking it up from there again."""

import time
from typing import Any

import numpy as np

from fedkeel.core.options import OptionError
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.torch_settings import overrides_default_dtype
from fedkeel.errors import RunFolderError
from fedkeel.factory.setup import Setup
from fedkeel.server.server import Server
from fedkeel.storage.identity import check_same, hashes_of, identity_of
from fedkeel.storage.reader import RunReader
from fedkeel.storage.writer import RunWriter

_ASSUMED_DISK_SPEED = 300e6
_TRAINING_PER_CHECKPOINT_SECOND = 25


class Checkpointer:
    def __init__(self, writer: RunWriter, setup: Setup[Any], server: Server) -> None:
        self.writer = writer
        self.reader = RunReader(writer.path)
        self._experiment = setup.experiment
        self._server = server
        self.hashes = hashes_of(setup.experiment, setup.problem) | server.scheduler.hashes()
        if server.public_rows is not None:
            self.hashes["set of public rows"] = server.public_rows.digest
        self._identity = identity_of(setup.experiment.table(), self.hashes)
        # A real round costs far more than saving it, and one that is run again may need the same sites or more privacy.
        self.timer = Timer(setup.experiment.general.checkpoint_every or (1 if setup.experiment.engine.remote else None))

    def restore(self, earlier: dict[str, Any] | None) -> tuple[State, dict[str, Any]] | None:
        """Put the server at the folder's checkpoint, if it has one, and return that. `earlier` is its experiment."""
        reader = self.reader
        trial = self._server.plan.model.trial
        rounds = self._experiment.general.rounds
        # The summary is written after the first checkpoint. Without either, the run died before it began.
        if not (reader.summary.exists() or reader.checkpoint.exists()):
            if earlier is not None:
                self._check_same(identity_of(earlier, self.hashes))
            return None
        state, notes = reader.read_checkpoint()
        # A checkpoint without the note "start" is from a release that started from a module that had been run, and
        # built one in the caller's default type. So their initial model cannot be compared with this one.
        if "start" not in notes and (trial.changes_when_run or overrides_default_dtype()):
            notes["identity"]["hashes"]["initial model"] = self.hashes["initial model"]
            notes["signature"] = trial.signature
        self._check_same(notes["identity"])
        # Objects that were passed to `fit` have no text to compare, but they can be told by what they compute.
        if not np.allclose(notes["signature"], trial.signature, rtol=1e-3, atol=1e-6):
            raise RunFolderError(f"{reader.path} cannot be resumed: the model's forward pass or the loss has changed.")
        self._server.restore(unnest(state, "server"))
        if (done := self._server.round) > rounds:
            raise OptionError("rounds", f"is {rounds}, but {reader.path} has already run {done}.")
        return state, notes

    def _check_same(self, earlier: dict[str, Any]) -> None:
        check_same(earlier, self._identity, self.reader.path, self._experiment.defaults())

    def save(self, more: State, notes: dict[str, Any]) -> None:
        server = self._server
        own = {"identity": self._identity, "signature": server.plan.model.trial.signature, "start": "as given"}
        # It holds the clients' state and the history of their replies.
        secret = not server.plan.allowed.client_statistics
        self.writer.write_checkpoint(nest(server=server.snapshot()).replace(**more), notes | own, secret)
        server.transport.store.snapshot_saved()


class Timer:
    """Unless told how many rounds apart, it keeps checkpoints under a twentieth of the run's time."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._started = self._last = time.monotonic()
        self._cost = 0.0

    def is_due(self, round: int, unwritten_bytes: int) -> bool:
        if self._every is not None:
            return round % self._every == 0
        now = time.monotonic()
        # A long run can afford to lose more, and should not fill its folder with tiny record files.
        least = min(max(2.0, (now - self._started) / 20), 300.0)
        cost = max(self._cost, unwritten_bytes / _ASSUMED_DISK_SPEED)
        return now - self._last >= max(least, _TRAINING_PER_CHECKPOINT_SECOND * cost)

    def saved(self, began: float) -> None:
        self._last = time.monotonic()
        self._cost = self._last - began
