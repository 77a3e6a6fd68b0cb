"""In place of the sites' state, the coordinator keeps which version of it counts, and what was agreed with them."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.state import State
from fedkeel.core.transport import StateStore
from fedkeel.data.agreement import Agreement
from fedkeel.storage.checkpoint import byte_tensor
from fedkeel.transports.sites.messages import Readiness
from fedkeel.transports.sites.wire import Message

MANIFEST_KEY = "charter"
"""The manifest's name in a checkpoint, which format 1 fixes."""


class Manifest(Message):
    """All that setting up has to ask the sites. With it a run resumes while some of them are away."""

    run: str
    agreement: Agreement
    sites: dict[str, Readiness]
    warnings: list[str]


class Versions(StateStore):
    """Which version of each site's state the coordinator has accepted.

    A reply's pending state is just its `version`. `load` gives the state of a client that is new.

    Attributes:
        accepted: By site, the version that its next request starts from.
        saved: Those of the last checkpoint, which the sites must keep too.
        round: The latest that the sites were asked to train in, and `saved_round` the latest before that checkpoint.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        self.accepted = np.zeros(len(ids), np.int64)
        self.saved = np.zeros(len(ids), np.int64)
        self.manifest: Manifest | None = None
        self.round = self.saved_round = self._ticket = 0

    def next_ticket(self) -> int:
        """By the clock, so that it is also above those that were given out after the last checkpoint."""
        self._ticket = max(self._ticket + 1, time.time_ns())
        return self._ticket

    def commit(self, clients: Ints, block: State, positions: Ints) -> None:
        if "version" in block:
            self.accepted[clients[positions]] = block.version.numpy()[positions]

    def snapshot(self) -> State:
        assert self.manifest is not None
        manifest = byte_tensor(self.manifest.model_dump_json().encode())
        return State(
            accepted=torch.tensor(self.accepted), ticket=torch.tensor(self._ticket), **{MANIFEST_KEY: manifest}
        )

    def snapshot_saved(self) -> None:
        self.saved, self.saved_round = self.accepted.copy(), self.round

    def restore(self, saved: State) -> None:
        self.manifest = Manifest.model_validate_json(saved[MANIFEST_KEY].numpy().tobytes())
        self.accepted = saved.accepted.numpy().copy()
        self._ticket = max(self._ticket, int(saved.ticket))
        self.snapshot_saved()
