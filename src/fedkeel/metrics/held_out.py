"""Scoring models on held-out rows, overall and client by client."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedkeel.core import trees
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.problem import Map, Model
from fedkeel.data.federation import Federation, Split
from fedkeel.kernels.network import Network
from fedkeel.metrics.chunk_scores import MOST_SCORES_RANKED, Chunk, ChunkScorer
from fedkeel.metrics.classification import auroc, mean_overlap
from fedkeel.metrics.set_loss import SetLoss
from fedkeel.tasks.outputs import Outputs

_INPUT_NUMBERS_IN_A_CHUNK = 1 << 18
_MOST_ROWS_IN_A_CHUNK = 1024
_ACTIVATION_BYTES_IN_A_CHUNK = 256 << 20
_OF_LABELS = "right", "labelled", "overlap"

Sums = dict[str, Floats]
"""For each measure, its sum over each client's rows. Sums can be added across chunks, and across sites."""


def rows_in_a_chunk(split: Split, activation_bytes: int = 0) -> int:
    """How many go through the model at once. `activation_bytes` are those of one row."""
    width = trees.count_numbers(split.examples.take(split.rows[:1])[0])
    limits = _INPUT_NUMBERS_IN_A_CHUNK // max(width, 1), _ACTIVATION_BYTES_IN_A_CHUNK // max(activation_bytes, 1)
    return max(1, min(_MOST_ROWS_IN_A_CHUNK, *limits))


def _has_labels(sums: Sums) -> bool:
    """Under the user's own loss or a binary one, only the targets themselves show whether they are all labels."""
    return "right" in sums and not np.any(sums.get("not_labels", 0))


class Scorer:
    """`by_client` has, under a key such as `test_accuracy`, who was in the latest scoring and what each scored.

    Attributes:
        scored: The clients whose rows and models count.
        sums: By split, those of the latest scoring. Its counts for F1 are under `classes`, in a single row.
    """

    def __init__(self, network: Network, federation: Federation, outputs: Outputs, set_loss: SetLoss) -> None:
        self._federation, self._set_loss = federation, set_loss
        self._measure = ChunkScorer(network, outputs, set_loss)
        self.scored = np.ones(len(federation.ids), np.bool_)
        self.by_client: dict[str, tuple[Ints, Floats]] = {}
        self.sums: dict[str, Sums] = {}
        self._chunk = rows_in_a_chunk(federation.train, network.activation_bytes)
        self._target_scale = federation.preprocessing.target_scale if federation.preprocessing else 1.0

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for name, split in self._federation.splits.items():
            if name != "train":
                found = self._scores(name, split.only(self.scored), model, map_)
                self.by_client |= {f"{name}_{key}": each for key, each in found.pop("by_client", {}).items()}
                scores |= {f"{name}_{key}": value for key, value in found.items()}
        return scores

    def _scores(self, name: str, split: Split, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        clients, one_model = len(self._federation.ids), isinstance(model, Model)
        scored = len(split.rows) * (clients if split.shared and not one_model else 1)

        def shared_model(begin: int) -> list[Chunk]:
            assert isinstance(model, Model)
            positions = np.arange(begin, min(begin + self._chunk, len(split.rows)))
            owners = np.searchsorted(split.offsets, positions, side="right") - 1
            return [self._measure(split, split.rows[positions], owners, model, scored)]

        def own_model(client: int) -> list[Chunk]:
            assert not isinstance(model, Model)
            rows, own = split.of(client), model(client)
            parts = (rows[i : i + self._chunk] for i in range(0, len(rows), self._chunk))
            return [self._measure(split, part, np.full(len(part), client), own, scored) for part in parts]

        if one_model:
            results = map_(shared_model, range(0, len(split.rows), self._chunk))
        else:
            results = map_(
                own_model, [client for client in np.flatnonzero(self.scored).tolist() if len(split.of(client))]
            )
        sums: Sums = {}
        overlap, ranked = None, []
        for chunk in self._with_set_losses((chunk for chunks in results for chunk in chunks), one_model):
            for key, values in chunk.rows.items():
                if key not in sums:
                    sums[key] = np.zeros((clients, *values.shape[1:]))
                np.add.at(sums[key], chunk.owners, values)
            overlap = chunk.overlap if overlap is None or chunk.overlap is None else overlap + chunk.overlap
            ranked += [] if chunk.ranked is None else [chunk.ranked]
        self.sums[name] = sums if overlap is None else sums | {"classes": overlap[None]}
        summary = self.summary(sums, not (split.shared and one_model), self._federation.ids)
        if "accuracy" in summary and overlap is not None:
            summary["f1"] = mean_overlap(overlap)
        if (
            "accuracy" in summary
            and ranked
            and (area := auroc(*(np.concatenate(side) for side in zip(*ranked, strict=True)))) is not None
        ):
            summary["auroc"] = area
        return summary

    def _with_set_losses(self, chunks: Iterable[Chunk], one_model: bool) -> Iterator[Chunk]:
        """The same chunks, each with the loss of all the rows around it that the same model scored."""
        waiting: list[Chunk] = []

        def settled() -> list[Chunk]:
            parts = [chunk.part for chunk in waiting if chunk.part is not None]
            whole = self._set_loss(parts) if len(parts) > 1 else None
            losses = [{} if whole is None else {"loss": whole * chunk.rows["rows"]} for chunk in waiting]
            return [replace(chunk, rows=chunk.rows | loss) for chunk, loss in zip(waiting, losses, strict=True)]

        for chunk in chunks:
            is_full = (len(waiting) + 1) * self._chunk > self._set_loss.most_rows
            if waiting and (is_full or not (one_model or waiting[0].owners[0] == chunk.owners[0])):
                yield from settled()
                waiting.clear()
            waiting.append(chunk)
        yield from settled()

    def by_row(self, split: Split, rows: Ints, model: Model) -> dict[str, Floats]:
        """Each measure for each of some rows of `split.examples`, whoever holds them."""
        parts = np.array_split(rows, math.ceil(len(rows) / self._chunk))
        chunks = [self._measure(split, part, part, model, MOST_SCORES_RANKED).rows for part in parts]
        found = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
        return found if _has_labels(found) else {key: each for key, each in found.items() if key not in _OF_LABELS}

    def summary(self, sums: Sums, by_client: bool, ids: Sequence[str]) -> dict[str, Any]:
        if not sums:
            return {}
        counts = sums["labelled"] if _has_labels(sums) else sums.get("targets", sums["rows"])
        if not len(held := np.flatnonzero(counts)):
            return {}
        rows = counts[held]
        summary: dict[str, Any] = {"loss": float(sums["loss"].sum() / sums["rows"].sum())}
        if _has_labels(sums):
            name, each = "accuracy", sums["right"][held] / sums["labelled"][held]
            summary[name] = float(sums["right"].sum() / sums["labelled"].sum())
            if "overlap" in sums:
                name, each = "dice", np.array([mean_overlap(counts) for counts in sums["overlap"][held]])
                summary[name] = mean_overlap(sums["overlap"].sum(0))
            worst = each.argmin()
        elif "squared_error" in sums and not np.any(sums.get("unclear_targets", 0)):
            name, each = "rmse", np.sqrt(sums["squared_error"][held] / rows) * self._target_scale
            summary[name], worst = (
                math.sqrt(sums["squared_error"].sum() / rows.sum()) * self._target_scale,
                each.argmax(),
            )
        else:
            return summary
        if by_client:
            summary["by_client"] = {name: (held, each)}
            with np.errstate(invalid="ignore", over="ignore"):
                summary |= {f"{name}_mean": float(each.mean()), f"{name}_std": float(each.std())}
            summary |= {f"{name}_worst": float(each[worst]), "worst_client": ids[held[worst]]}
        return summary
