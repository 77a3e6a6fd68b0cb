"""The user's own metrics, each a function of the outputs and targets of a whole set of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fedkeel.core import trees
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.evaluation import Evaluation, Metric
from fedkeel.core.model import Model, Models
from fedkeel.core.own_code import PlugIn
from fedkeel.core.workers import Map
from fedkeel.data.examples import NO_TARGET, GivenLabels
from fedkeel.data.federation import Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.network import Network
from fedkeel.metrics.held_out import rows_in_a_chunk

MOST_NUMBERS = 1 << 28
"""In the outputs of one set, which are all in memory at once."""


def _joined(parts: Sequence[Any], padding: int) -> Any:
    """Trees of one structure as one. Sequences that were padded chunk by chunk are padded to the longest."""

    def join(*pieces: Any) -> Any:
        if not isinstance(pieces[0], Tensor):
            # One chunk's object, such as a transformer's cache, must not pass for that of all rows.
            return pieces[0] if isinstance(pieces[0], int | float | str) and len({*pieces}) == 1 else None
        if pieces[0].dim() == 0:
            return torch.stack(pieces)
        longest = np.max([piece.shape for piece in pieces], 0)[1:].tolist()
        whole = pieces[0].new_full((sum(map(len, pieces)), *longest), padding if pieces[0].dtype.is_signed else 0)
        for place, piece in zip(whole.split([len(piece) for piece in pieces]), pieces, strict=True):
            place[tuple(map(slice, piece.shape))] = piece
        return whole

    return pytree.tree_map(join, *parts)


@dataclass(frozen=True)
class OwnMetrics(Metric):
    """Every row goes through the model that its client would use.

    Attributes:
        splits: By the name that their scores start with.
        scored: The clients that count.
    """

    functions: Mapping[str, PlugIn]
    network: Network
    splits: Mapping[str, Split]
    scored: Bools
    given: GivenLabels

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        scores: dict[str, float] = {}
        for name, whole in self.splits.items():
            split = whole.only(self.scored)
            if not len(split.rows):
                continue
            clients = np.flatnonzero(self.scored).tolist()
            if models.shared is not None:
                sets = [[(0, split.rows)]]
            elif split.shared:
                sets = [[(client, split.rows)] for client in clients]
            else:
                sets = [[(client, split.of(client)) for client in clients if len(split.of(client))]]
            found = [self._on(split, parts, models, map_) for parts in sets]
            scores |= {f"{name}_{key}": sum(each[key] for each in found) / len(found) for key in self.functions}
        return Evaluation(scores)

    def _on(self, split: Split, parts: list[tuple[int, Ints]], models: Models, map_: Map) -> dict[str, float]:
        size = rows_in_a_chunk(split, self.network.activation_bytes)
        chunks = [(client, rows[i : i + size]) for client, rows in parts for i in range(0, len(rows), size)]
        first = next(iter(self.functions.values()))
        results = []
        numbers = 0
        for result in map_(lambda chunk: self._forward(split, chunk[1], models.of(chunk[0])), chunks):
            if (numbers := numbers + trees.count_numbers(result)) > MOST_NUMBERS:
                raise first.wrong(f"needs all of a set's outputs at once, and they are over {MOST_NUMBERS:,} numbers.")
            results.append(result)
        is_object = results[0][2]
        with blame(ModelError, f"{first} needs the outputs of all rows, and they cannot be joined"):
            outputs = _joined([outputs for outputs, _, _ in results], 0)
            targets = _joined([y for _, y, _ in results], NO_TARGET)
        targets = self.given.restored(targets) if isinstance(targets, Tensor) else targets
        scores = {}
        for key, function in self.functions.items():
            own = SimpleNamespace(**trees.clone(outputs)) if is_object else trees.clone(outputs)
            scores[key] = _number(function, function(own, trees.clone(targets)))
        return scores

    @torch.no_grad()
    def _forward(self, split: Split, rows: Ints, model: Model) -> tuple[Any, Any, bool]:
        """The outputs and targets, and whether those outputs are the attributes of an object that is no tree."""
        x, y = split.examples.take(rows)
        evaluating = self.network.evaluating(model, [len(rows)], int(rows[0]))
        with blame(ModelError, "Scoring the model failed"), evaluating as module:
            outputs = module(x)
        is_object = not isinstance(outputs, Tensor) and pytree.tree_is_leaf(outputs) and hasattr(outputs, "__dict__")
        return trees.apply(Tensor.cpu, vars(outputs) if is_object else outputs), trees.apply(Tensor.cpu, y), is_object


def _number(function: PlugIn, returned: Any) -> float:
    """One that is not finite is recorded as missing, as any score of a diverged model is."""
    found = function.tensor(returned, "one number")
    if found.numel() != 1:
        raise function.wrong(f"should return one number for all rows, not shape {list(found.shape)}.")
    return float(found)
