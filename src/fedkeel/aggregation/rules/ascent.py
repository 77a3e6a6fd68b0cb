"""Telling clients that climb a loss from those that descend one, whatever their data.

The gradient of a convex loss is monotone. So when the model moves by dx, an honest client's update changes by a du
with <du, dx> <= 0: it pulls back. That holds on average for networks too. A negated update, or a negated mean of
honest updates, changes the other way. Each client is compared only with its own past, so skew does not count against
it.
"""

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.rule import Replies
from fedkeel.aggregation.sketch import fold
from fedkeel.core.arrays import Bools
from fedkeel.core.state import State

_BUCKETS = 1024
"""The width of a sketch. A cosine is then off by about 0.03, and an honest client's is typically -0.1 to -0.4."""

_MOMENTUM = 0.9
"""Of a client's score. With minibatches, about one honest cosine in ten is positive."""

_MOST_REMEMBERED = 5000
"""Clients, of whom those that replied longest ago are forgotten first. In float32 that is 41 MB."""

_ROUNDING_STEPS = 100
"""A model that moved by fewer rounding errors than this has stood still."""


def find_ascending(replies: Replies, memory: State) -> tuple[Bools, State]:
    """Which replies come from clients that ascend, and the memory for the next round.

    The memory has a row for each client, latest first: its position, its score, and sketches of its last update and
    of the model that it was sent. A score is a moving average of the cosine between du and dx.
    """
    clients = torch.tensor(replies.clients, dtype=torch.int64)
    updates = torch.stack(list(replies.map(_sketch, replies.rows.unbind())))
    models = _sketch(replies.base).expand_as(updates)
    now = State(clients=clients, scores=updates.new_zeros(len(clients)), updates=updates, models=models)
    past = {name: memory.get(name, rows[:0]).cpu() for name, rows in now.items()}

    _, here, there = np.intersect1d(replies.clients, past["clients"].numpy(), return_indices=True)
    now.scores[here] = _next_scores(
        past["scores"][there],
        du=updates[here].double() - past["updates"][there],
        dx=models[here].double() - past["models"][there],
        x=models[0],
    )
    absent = ~torch.isin(past["clients"], clients)
    memory = State(**{name: torch.cat([rows, past[name][absent]])[:_MOST_REMEMBERED] for name, rows in now.items()})

    # Where the loss curves downwards, as on leaving a plateau, honest clients seem to ascend too.
    most_descend = (memory.scores < 0).sum() > (memory.scores > 0).sum()
    return ((now.scores > 0) & most_descend).numpy(), memory


def _sketch(vector: Tensor) -> Tensor:
    return fold(vector.cpu(), _BUCKETS)


def _next_scores(scores: Tensor, du: Tensor, dx: Tensor, x: Tensor) -> Tensor:
    distances = dx.norm(dim=1)
    # An update that did not change, or one so long that it overflows, says nothing either way.
    cosines = ((du * dx).sum(1) / du.norm(dim=1) / distances).nan_to_num(0, 0, 0)
    averaged = _MOMENTUM * scores + (1 - _MOMENTUM) * cosines.to(scores)
    # Once a run has converged, the cosines are those of rounding errors, and would soon accuse someone.
    moved = distances > _ROUNDING_STEPS * torch.finfo(x.dtype).eps * x.double().norm()
    return torch.where(moved, averaged, scores)
