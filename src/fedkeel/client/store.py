"""Every client's state: in memory up to a limit, and past it in one file of fixed-size slots.

A slot that the last checkpoint refers to is never written, so a run can die at any moment. That is also
why a checkpoint has to write only the clients that changed.
"""

import os
import tempfile
import threading
import zlib
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.core.allocation import Recycler
from fedkeel.core.arrays import Ints, offsets_of
from fedkeel.core.sparse import positions_of, sparse_state
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import StateStore
from fedkeel.errors import ModelError, RunFolderError

Bytes = NDArray[np.uint8]

DEFAULT_MEMORY_MB = 2000
_SLAB_BYTES = 32 << 20
"""Rows are allocated about this much at a time, so that the system can give them large pages."""


def _bytes_by_client(rows: Tensor) -> Bytes:
    return rows.reshape(len(rows), -1).view(torch.uint8).numpy()


def _checksum(parts: Sequence[Bytes]) -> int:
    return reduce(lambda running, part: zlib.crc32(part.data, running), parts, 0)


class ClientStore(StateStore):
    """Safe for threads that work on different clients.

    Args:
        path: The file of slots. Without one, a temporary file is made if it is ever needed.
    """

    def __init__(self, ids: Sequence[str], memory_mb: float = DEFAULT_MEMORY_MB, path: Path | None = None) -> None:
        self._ids = ids
        self._most_bytes = int(memory_mb * 1e6)
        self._path = path
        self._lock = threading.RLock()
        self._file: BinaryIO | None = None
        self._template = State()
        self._edges = offsets_of(np.zeros(0, np.int64))
        self._memory: list[Bytes] = []
        self._unused_rows: list[Bytes] = []
        self._recycler = Recycler()
        self._most_rows = self._slots_used = 0
        self._free_slots: list[int] = []
        # For each client: where its state is in memory and on disk, and where the last checkpoint has it.
        self._row, self._slot, self._saved_slot = np.full((3, len(ids)), -1)
        self._checksum = np.zeros(len(ids), np.int64)
        self._unwritten = np.zeros(len(ids), np.bool_)

    @property
    def unwritten_bytes(self) -> int:
        return int(np.count_nonzero(self._unwritten) * self._edges[-1]) if self._template else 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _adopt(self, template: State) -> None:
        self._template = template
        self._edges = offsets_of(np.array([tensor.nbytes for tensor in template.values()], np.int64))
        self._most_rows = self._most_bytes // max(1, int(self._edges[-1]))

    def load(self, clients: Ints, fresh: Mapping[str, Tensor], device: torch.device) -> State:
        """New `[k, ...]` tensors. A client without state gets `fresh`, and zeros for what that lacks."""
        with self._lock:
            template = self._template or fresh
        block = {name: self._recycler.empty((len(clients), *t.shape), t.dtype, name) for name, t in template.items()}
        fields = [_bytes_by_client(rows) for rows in block.values()]
        for i, client in enumerate(clients.tolist() if block else []):
            if self._row[client] < 0 and self._slot[client] < 0:
                for name, rows in block.items():
                    rows[i] = fresh.get(name, 0)
                continue
            if self._row[client] < 0:
                self._read(client, [field[i] for field in fields])
                continue
            for field, begin, end in zip(fields, self._edges, self._edges[1:], strict=False):
                field[i] = self._memory[self._row[client]][begin:end]
        return State(**{name: rows.to(device) for name, rows in block.items()})

    def commit(self, clients: Ints, block: State, positions: Ints) -> None:
        if not block:
            return
        with self._lock:
            if not self._template:
                self._adopt(State(**{n: torch.empty(t.shape[1:], dtype=t.dtype) for n, t in block.items()}))
        if (found := _describe(block, 1)) != (expected := _describe(self._template, 0)):
            raise ModelError(f"A client's state must keep its form, but it went from {expected} to {found}.")
        fields = [_bytes_by_client(block[name].cpu().contiguous()) for name in self._template]
        for i, client in zip(positions.tolist(), clients[positions].tolist(), strict=True):
            with self._lock:
                if self._row[client] < 0 and len(self._memory) < self._most_rows:
                    self._row[client] = len(self._memory)
                    self._memory.append(self._new_row())
            if self._row[client] >= 0:
                np.concatenate([field[i] for field in fields], out=self._memory[self._row[client]])
                self._unwritten[client] = True
            else:
                self._write(client, [field[i] for field in fields])

    def _new_row(self) -> Bytes:
        if not self._unused_rows:
            width, held = int(self._edges[-1]), len(self._memory)
            # No more than doubling, so that a small run takes little.
            count = min(min(self._most_rows, len(self._ids)) - held, held, _SLAB_BYTES // max(1, width))
            self._unused_rows = [*np.empty((max(1, count), width), np.uint8)[::-1]]
        return self._unused_rows.pop()

    def _open(self) -> BinaryIO:
        if self._file is None:
            if self._path is None:
                self._file = tempfile.TemporaryFile(prefix="fedkeel-")  # noqa: SIM115
            else:
                self._file = self._path.open("r+b" if self._path.exists() else "w+b")
        return self._file

    def _read(self, client: int, parts: Sequence[Bytes]) -> None:
        with self._lock:
            file = self._open()
            file.seek(self._slot[client] * self._edges[-1])
            complete = all(file.readinto(part.data) == len(part) for part in parts)  # type: ignore[attr-defined]
        if not complete or _checksum(parts) != self._checksum[client]:
            raise RunFolderError(f"{self._path} is corrupt: client {self._ids[client]}'s state fails its checksum.")

    def _write(self, client: int, parts: Sequence[Bytes]) -> None:
        self._checksum[client] = _checksum(parts)
        with self._lock:
            if self._slot[client] == self._saved_slot[client]:
                self._slot[client] = self._free_slots.pop() if self._free_slots else self._slots_used
                self._slots_used = max(self._slots_used, int(self._slot[client]) + 1)
            file = self._open()
            file.seek(self._slot[client] * self._edges[-1])
            file.writelines(part.data for part in parts)
        self._unwritten[client] = False

    def snapshot(self) -> State:
        """Bring the file up to date, and return the index that a checkpoint needs to read it."""
        for client in np.flatnonzero(self._unwritten).tolist():
            self._write(client, [self._memory[self._row[client]]])
        if self._file is not None:
            self._file.flush()
            os.fsync(self._file.fileno())
        # The form of each field, as an empty block, under a name that keeps their order.
        forms = {f"{i:06}/{name}": t.new_empty((0, *t.shape)) for i, (name, t) in enumerate(self._template.items())}
        return nest(form=forms).replace(**sparse_state(self._slot >= 0, slot=self._slot, checksum=self._checksum))

    def snapshot_saved(self) -> None:
        """The slots of the snapshot before can now be reused."""
        self._saved_slot[:] = self._slot
        in_use = np.zeros(self._slots_used, np.bool_)
        in_use[self._slot[self._slot >= 0]] = True
        self._free_slots = np.flatnonzero(~in_use)[::-1].tolist()

    def restore(self, saved: State) -> None:
        if forms := sorted(unnest(saved, "form").items()):
            self._adopt(State(**{name.partition("/")[2]: t.new_empty(t.shape[1:]) for name, t in forms}))
        at = positions_of(saved)
        self._slot[at], self._checksum[at] = saved.slot.numpy(), saved.checksum.numpy()
        self._slots_used = int(self._slot.max()) + 1
        self.snapshot_saved()
        if self._slots_used and not (self._path and self._path.exists()):
            raise RunFolderError(f"{self._path} is missing. It held the clients' state.")
        # Find damage now, and not hours into the run.
        record = np.empty(self._edges[-1], np.uint8)
        for client in np.flatnonzero(self._slot >= 0).tolist():
            self._read(client, [record])


def _describe(state: State, leading: int) -> dict[str, str]:
    return {name: f"{tensor.dtype}{list(tensor.shape[leading:])}" for name, tensor in state.items()}
