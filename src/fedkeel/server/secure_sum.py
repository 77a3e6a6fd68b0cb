"""A round's replies as words that add up, and the round's result from their sum. Sites and simulations share both."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import fixed_point, mean
from fedkeel.aggregation.fixed_point import FIVE_WORDS, ONE_WORD
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.state import State, unnest
from fedkeel.server.aggregators import Aggregate

FEWEST_CLIENTS = 3
"""In a sum of two, each could subtract its own part and have the other's."""


@dataclass(frozen=True)
class Weights:
    """What some clients multiply their replies by. The server knows all of it.

    Attributes:
        in_cohort: For updates, scalars and buffers, and `in_population` for increments.
        rows: For the loss.
    """

    in_cohort: Floats
    in_population: Floats
    rows: Floats

    def __getitem__(self, positions: Ints) -> "Weights":
        return Weights(self.in_cohort[positions], self.in_population[positions], self.rows[positions])


class SummingTransport(ABC):
    """A transport that gets only the sum of its clients' words."""

    @abstractmethod
    def fit_and_sum(self, requests: list[FitRequest], weights: Weights) -> tuple[State, list[int], Callable[[], None]]:
        """The sum, the clients that are in it, and what makes their new state count. Each request is for one client."""


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values).double() if values.is_complex() else values.double()


def words_of(result: ClientResult, weights: Weights, old_buffers: State, device: torch.device) -> State:
    """Every number of a block's reply that the server uses, as `[k, ...]` words."""
    in_cohort, in_population, rows = (torch.from_numpy(each).to(device) for each in vars(weights).values())
    ones = torch.ones_like(in_cohort)
    own = ones if result.weight is None else result.weight.double()
    usable = own >= 0
    summands = {
        "weight/of updates": (FIVE_WORDS, own, in_cohort),
        "weight/in cohort": (FIVE_WORDS, ones, in_cohort),
        "weight/in population": (FIVE_WORDS, ones, in_population),
    }
    for name, moves in result.updates.items():
        summands[f"update/{name}"] = ONE_WORD, moves.dense().double() * own[:, None], in_cohort
    for name, moves in result.increments.items():
        summands[f"increment/{name}"] = ONE_WORD, moves.dense(), in_population
    for name, values in result.scalars.items():
        summands[f"scalar/{name}"] = FIVE_WORDS, values.double(), in_cohort
    for name, new in result.buffers.items():
        old = old_buffers[name]
        if not mean.is_averaged(old):
            summands[f"counter/{name}"] = FIVE_WORDS, new.double() - old.double(), ones
            continue
        new, old = _real(new), _real(old)
        # A mask or a running minimum may stay infinite. Any other value that is not finite is in the change.
        change = mean.buffer_change(old, new)
        summands[f"buffer/{name}"] = FIVE_WORDS, torch.stack([change, new.nan_to_num(0, 0, 0)], 1), in_cohort
        if not old.isfinite().all():
            summands[f"infinite/{name}"] = FIVE_WORDS, new.isinf().double(), ones
    if (statistics := result.statistics) is not None:
        usable &= torch.from_numpy(statistics.state_is_finite).to(device)
        summands["statistic/calls"] = FIVE_WORDS, torch.from_numpy(statistics.calls).to(ones), ones
        if statistics.loss is not None:
            summands["statistic/loss"] = FIVE_WORDS, statistics.loss * rows, ones
            summands["statistic/rows"] = FIVE_WORDS, rows, ones
    return fixed_point.encode(summands, usable)


def aggregate_of(sums: State, old_buffers: State, steps: Ints, replies: int, dtype: torch.dtype) -> Aggregate:
    """What the weighted mean gives, from the decoded sums of `replies` clients that were given these `steps`."""
    weights = unnest(sums, "weight")
    in_cohort = float(weights["in cohort"])
    return Aggregate(
        updates={name: (each / weights["of updates"]).to(dtype) for name, each in unnest(sums, "update").items()},
        increments={name: each.to(dtype) for name, each in unnest(sums, "increment").items()},
        scalars={name: (each / in_cohort).to(dtype) for name, each in unnest(sums, "scalar").items()},
        buffers=_averaged_buffers(sums, old_buffers, in_cohort) | _counters(sums, old_buffers, steps, replies),
        share=float(weights["in population"]),
    )


def _averaged_buffers(sums: State, old: State, weight: float) -> dict[str, Tensor]:
    totals = unnest(sums, "buffer")
    before = State(**{name: _real(old[name]) for name in totals})
    means = dict(mean.finish_buffers(before, dict(totals), weight))
    for name, count in unnest(sums, "infinite").items():
        means[name] = torch.where(count > 0, before[name], means[name])
    typed = {name: torch.view_as_complex(each) if old[name].is_complex() else each for name, each in means.items()}
    return {name: each.to(old[name].dtype) for name, each in typed.items()}


def _counters(sums: State, old: State, steps: Ints, replies: int) -> dict[str, Tensor]:
    """A plain round takes the largest integer, which no sum gives.

    The mean change, rounded up, is the same for Booleans and wherever the clients agree. A count of steps, such as
    BatchNorm's, is known by its sum, and the server knows the most steps.
    """
    found = {}
    for name, total in unnest(sums, "counter").items():
        change = torch.where(total == int(steps.sum()), int(np.max(steps)), (total / replies).ceil())
        found[name] = (old[name].long() + change.long()).to(old[name].dtype)
    return found


def statistics_of(sums: State) -> dict[str, float | int | None]:
    """Under their names in `metrics.jsonl`."""
    told = unnest(sums, "statistic")
    found: dict[str, float | int | None] = {"operator_calls": int(told.calls)} if "calls" in told else {}
    if "loss" in told:
        found["train_loss"] = float(told.loss / told.rows) if told.rows else None
    return found
