"""What every kernel offers, and how a cohort is cut into blocks for it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Ints, offsets_of
from fedkeel.core.moves import Moves
from fedkeel.core.training import LocalResult, Work
from fedkeel.kernels.batches import Batches
from fedkeel.kernels.network import ClientReplicas
from fedkeel.kernels.optimizer import Descent

MOST_CLIENTS = {"cpu": 256, "accelerator": 1024}
BLOCK_BYTES = {"cpu": 10 << 20, "accelerator": 1 << 30}
"""What one block may touch in a step. On a CPU that is about a core's part of the last-level cache."""

_SHORTEST_PADDED = 0.6


@dataclass(frozen=True)
class Block:
    """Everything that a kernel needs to train k clients, which are sorted by falling step count.

    Attributes:
        failed: The position of the client in whose step the module raised an exception, where that is known.
    """

    work: Work
    batches: Batches
    descent: Descent
    buffers: dict[str, Tensor]
    replicas: ClientReplicas = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)

    def outcome(self, moves: Moves, loss_sums: Tensor) -> LocalResult:
        steps = np.count_nonzero(self.batches.sizes, axis=0)
        return LocalResult(moves, loss_sums / torch.from_numpy(steps).to(loss_sums), steps)


@dataclass(frozen=True)
class Capacity:
    """How many clients train well together.

    Attributes:
        padded: Whether each costs as much as the longest of them.
        step_cost: A step's fixed cost however few clients are left to take it, in one client's steps.
    """

    clients: int
    padded: bool = False
    step_cost: int = 5


class Unsupported(Exception):
    """A kernel cannot run this model. The message says why."""


class Kernel(ABC):
    """A way to take the local steps of a block of clients.

    Attributes:
        needs_lock: It holds the interpreter's lock for much of its time, so threads would not serve it well.
    """

    name: str
    needs_lock: bool = True

    @abstractmethod
    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        """The size of a block, for clients that each see `rows_seen` rows in batches of `batch`."""

    @abstractmethod
    def train(self, block: Block) -> LocalResult: ...


def clients_that_fit(bytes_each: float, like: Tensor) -> int:
    place = "cpu" if like.is_cpu else "accelerator"
    return max(1, min(MOST_CLIENTS[place], int(BLOCK_BYTES[place] / max(bytes_each, 1))))


def cut_into_blocks(kernel: Kernel, work: Work, rows: Ints, batch_size: int, dense_rows: bool) -> list[Ints]:
    """Positions in `work`, block by block, with the longest first so that workers finish together."""
    order = np.lexsort((work.keys, -rows, -work.steps))
    steps = work.steps[order]
    effort = offsets_of(steps - kernel.capacity(1, 1, dense_rows).step_cost * np.diff(steps, append=steps[-1]))
    blocks: list[Ints] = []
    begin = 0
    while begin < len(order):
        batch = min(batch_size, int(rows[order[begin]]))
        remaining = len(order) - begin
        capacity = kernel.capacity(batch, batch * int(steps[begin]), dense_rows)
        count = math.ceil(remaining / capacity.clients)
        # An even number of blocks, unless that would split a cohort too small to be worth it.
        if (len(blocks) + count) % 2 and 5 * remaining > capacity.clients and (not blocks or count > 1):
            count += 1
        # Among many blocks the workers even things out, so only the last few are cut to equal effort.
        end = int(np.searchsorted(effort, effort[begin] + (effort[-1] - effort[begin]) / min(count, 4)))
        if capacity.padded:
            end = min(end, int(np.searchsorted(-steps, -_SHORTEST_PADDED * steps[begin], side="right")))
        blocks.append(order[begin : min(end, begin + capacity.clients)])
        begin += len(blocks[-1])
    return blocks
