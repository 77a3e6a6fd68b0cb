"""The devices that a run has met, each at a fixed position among its clients."""

import secrets
from collections.abc import Iterable

import numpy as np
import torch

from fedkeel.core import streams
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Participants
from fedkeel.core.state import State


class Roster:
    """A round's arrays have an entry for every client, so there is room for `size` from the start.

    Args:
        named: The ids that the experiment names, which must have their positions before the server is made.

    Attributes:
        run: Tells this run's messages and device states from those of any other, even with the same seed.
        accepted_round: The round of each device's last request whose reply went into the model.
    """

    def __init__(self, size: int, named: Iterable[str]) -> None:
        self._ids = [""] * size
        self.positions: dict[str, int] = {}
        # The rows are filled in as devices report them. With one step an epoch, a visit's steps are its epochs.
        self.clients = Participants(self._ids, np.zeros(size, np.int64), np.ones(size), np.ones(size, np.int64))
        # In place of the hashes of all the empty ids.
        vars(self.clients)["keys"] = np.zeros(size, np.uint64)
        self.accepted_round = np.zeros(size, np.int64)
        self.run = secrets.randbits(63)
        self._admit_all(list(dict.fromkeys(named)))

    def __len__(self) -> int:
        return len(self.positions)

    def admit(self, device: str) -> int | None:
        """Its position, unless it is new and there is no room."""
        if device not in self.positions and (position := len(self)) < len(self._ids):
            self.positions[device] = position
            self._ids[position] = device
            self.clients.keys[position] = streams.text_key(device)
        return self.positions.get(device)

    def _admit_all(self, devices: list[str]) -> None:
        if len(devices) > len(self._ids):
            raise OptionError("engine.most_devices", f"is {len(self._ids):,}, but the run has {len(devices):,}.")
        for device in devices:
            self.admit(device)

    def snapshot(self) -> State:
        known = len(self)
        # An id is printable, and so has no line break.
        ids = np.frombuffer("\n".join(self._ids[:known]).encode(), np.uint8)
        arrays = {"ids": ids, "rows": self.clients.rows[:known], "accepted_round": self.accepted_round[:known]}
        return State(run=torch.tensor(self.run), **{name: torch.tensor(array) for name, array in arrays.items()})

    def restore(self, saved: State) -> None:
        self._admit_all(saved.ids.numpy().tobytes().decode().split("\n") if len(saved.rows) else [])
        self.run = int(saved.run)
        self.clients.rows[: len(saved.rows)] = saved.rows.numpy()
        self.accepted_round[: len(saved.rows)] = saved.accepted_round.numpy()
