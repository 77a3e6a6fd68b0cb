"""A partition from the user's own code."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints
from fedkeel.core.options import Count
from fedkeel.core.own_code import Own, Role
from fedkeel.data.federation import RawData
from fedkeel.data.partitions import Partition

_EXPECTED = "each row's client, or a list with each client's rows"


@dataclass(frozen=True, kw_only=True)
class OwnPartition(Own, Partition):
    """[A function](plug-ins.md#partitions) from all rows' labels to their clients.

    Args:
        clients: How many clients it has to give rows to. By default 10 if it asks for this, and otherwise any number.
    """

    role = Role("partition", ("labels",), ("clients", "inputs", "rng"))

    clients: Count | None = None  # type: ignore[assignment]

    def apply(self, raw: RawData, seed: int) -> RawData:
        owner = self.owners(raw, streams.generator(seed, "partition"))
        return replace(raw, owner=owner, ids=[str(i) for i in range(owner.max() + 1)], test_owner=None)

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        plug_in = self.plug_in
        rows = len(raw.examples)
        clients = self.clients or (Partition.clients if "clients" in plug_in.asks_for() else None)
        offers = {
            "clients": lambda: clients,
            "inputs": lambda: _arrays((raw.examples if raw.inputs is None else raw.inputs()).take(np.arange(rows))[0]),
            "rng": lambda: rng,
        }
        returned = plug_in(_arrays(raw.examples.y), offers=offers)
        returned = list(returned.values()) if isinstance(returned, Mapping) else returned
        if isinstance(returned, list | tuple) and any(isinstance(part, set) or np.ndim(part) for part in returned[:1]):
            owner = self._from_parts([self._numbers(part, rows) for part in returned], rows)
            clients = clients or len(returned)
        elif len(owner := self._numbers(returned, rows)) != rows:
            raise plug_in.wrong(f"should return {_EXPECTED}. It gave {len(owner):,} numbers for {rows:,} rows.")
        counts = np.bincount(owner, minlength=clients or 0)
        if clients is not None and len(counts) > clients:
            raise plug_in.wrong(f"gave rows to client {len(counts) - 1}, and partition.clients is {clients}.")
        if not counts.all():
            raise plug_in.wrong(f"gave no rows to client {counts.argmin()}, of {len(counts)}.")
        return owner

    def _numbers(self, returned: Any, rows: int) -> Ints:
        """Of rows or of clients, and there are no more clients than rows."""
        found = self.plug_in.tensor(sorted(returned) if isinstance(returned, set) else returned, _EXPECTED)
        if found.dim() != 1 or (len(found) and found.is_floating_point()):
            raise self.plug_in.wrong(f"should return {_EXPECTED}, not {found.dtype} of shape {list(found.shape)}.")
        numbers: Ints = found.long().cpu().numpy()
        if len(strays := numbers[(numbers < 0) | (numbers >= rows)]):
            raise self.plug_in.wrong(f"returned {strays[0]}, and there are {rows:,} rows, numbered from 0.")
        return numbers

    def _from_parts(self, parts: list[Ints], rows: int) -> Ints:
        dealt = np.concatenate(parts)
        times = np.bincount(dealt, minlength=rows)
        if len(wrong := np.flatnonzero(times != 1)):
            raise self.plug_in.wrong(f"dealt row {wrong[0]} out {times[wrong[0]]} times. Each row needs one client.")
        owner = np.empty(rows, np.int64)
        owner[dealt] = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return owner


def _arrays(tree: trees.Tree) -> Any:
    def array(tensor: torch.Tensor) -> Any:
        return tensor.numpy().copy()

    return trees.apply(array, tree.content if isinstance(tree, trees.BatchInputs) else tree)
