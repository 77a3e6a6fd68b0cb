"""Scoring models on held-out rows, overall and client by client."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.problem import Map, Model
from fedkeel.data.federation import Federation, Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.losses import BinaryCrossEntropy, CrossEntropy, Loss, RowLoss, classes_second
from fedkeel.kernels.replica import Network
from fedkeel.problems.measures import auroc, mean_overlap, overlap_counts

MOST_SCORES_RANKED = 20_000_000
"""AUROC keeps a score for each row and class, and is left out beyond this many."""

_INPUT_NUMBERS_IN_A_CHUNK = 1 << 18
_MOST_ROWS_IN_A_CHUNK = 1024
_ACTIVATION_BYTES_IN_A_CHUNK = 256 << 20

Sums = dict[str, Floats]
"""For each measure, its sum over each client's rows. Sums can be added across chunks, and across sites."""


@dataclass(frozen=True)
class _Chunk:
    """What some rows showed.

    Attributes:
        rows: Each measure, row by row.
        overlap: With one label a row, the counts for F1.
        ranked: With one label a row, the labels and each class's log-odds.
    """

    owners: Ints
    rows: dict[str, Floats]
    overlap: Floats | None = None
    ranked: tuple[Ints, NDArray[np.floating]] | None = None


def rows_in_a_chunk(split: Split, activation_bytes: int = 0) -> int:
    """How many go through the model at once. `activation_bytes` are those of one row."""
    width = split.examples.take(split.rows[:1])[0].numel()
    limits = _INPUT_NUMBERS_IN_A_CHUNK // max(width, 1), _ACTIVATION_BYTES_IN_A_CHUNK // max(activation_bytes, 1)
    return max(1, min(_MOST_ROWS_IN_A_CHUNK, *limits))


def as_classes(loss: Loss, outputs: Any, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """Logits as `[rows, classes, ...]` and labels as `[rows, ...]`, if the model is a classifier."""
    if not isinstance(outputs, Tensor):
        return None
    if isinstance(loss, BinaryCrossEntropy):
        y = y.squeeze(1) if y.dim() > 1 else y
        logit = outputs.reshape(y.shape)
        return torch.stack([torch.zeros_like(logit), logit], 1), (y > 0.5).long()
    if isinstance(loss, CrossEntropy) or (not y.is_floating_point() and outputs.dim() == y.dim() + 1):
        labels = y.argmax(1) if y.is_floating_point() else y
        return classes_second(outputs, labels), labels
    return None


def _log_odds(logits: Tensor) -> Tensor:
    """They rank rows as probabilities do, without the ties of those that round to 1."""
    shifted = logits.double() - logits.amax(1, keepdim=True)
    powers, best = shifted.exp(), logits.argmax(1, keepdim=True)
    others = powers.scatter(1, best, 0).sum(1, keepdim=True)
    return (shifted - (others + 1 - powers).scatter_(1, best, others).log_()).to(logits.dtype)


class Scorer:
    """`by_client` has, under a key such as `test_accuracy`, who was in the latest scoring and what each scored.

    Attributes:
        scored: The clients whose rows and models count.
        sums: By split, those of the latest scoring. Its counts for F1 are under `classes`, in a single row.
    """

    def __init__(self, network: Network, federation: Federation) -> None:
        self._network, self._federation = network, federation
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

        def shared_model(begin: int) -> list[_Chunk]:
            assert isinstance(model, Model)
            positions = np.arange(begin, min(begin + self._chunk, len(split.rows)))
            owners = np.searchsorted(split.offsets, positions, side="right") - 1
            return [self._measure(split, split.rows[positions], owners, model, scored)]

        def own_model(client: int) -> list[_Chunk]:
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
        for chunk in (chunk for chunks in results for chunk in chunks):
            for key, values in chunk.rows.items():
                if key not in sums:
                    sums[key] = np.zeros((clients, *values.shape[1:]))
                np.add.at(sums[key], chunk.owners, values)
            overlap = chunk.overlap if overlap is None or chunk.overlap is None else overlap + chunk.overlap
            ranked += [] if chunk.ranked is None else [chunk.ranked]
        self.sums[name] = sums if overlap is None else sums | {"classes": overlap[None]}
        summary = self.summary(sums, not (split.shared and one_model), self._federation.ids)
        if summary and overlap is not None:
            summary["f1"] = mean_overlap(overlap)
        if ranked and (area := auroc(*(np.concatenate(side) for side in zip(*ranked, strict=True)))) is not None:
            summary["auroc"] = area
        return summary

    def by_row(self, split: Split, rows: Ints, model: Model) -> dict[str, Floats]:
        """Each measure for each of some rows of `split.examples`, whoever holds them."""
        parts = np.array_split(rows, math.ceil(len(rows) / self._chunk))
        found = [self._measure(split, part, part, model, MOST_SCORES_RANKED).rows for part in parts]
        return {key: np.concatenate([part[key] for part in found]) for key in found[0]}

    def _measure(self, split: Split, rows: Ints, owners: Ints, model: Model, scored: int) -> _Chunk:
        """`scored` is how many rows are scored in all."""
        network, (x, y) = self._network, split.examples.take(rows)
        # A row that holds NaN says nothing about the model, and would turn every mean into NaN.
        usable = x.reshape(len(x), -1).sum(1).isfinite() & y.reshape(len(y), -1).sum(1).isfinite()
        if not usable.all():
            x[~usable], y[~usable] = 0, 0
        # Copies, because a module may change its own weights or buffers as it runs.
        buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        network.replica.bind(network.layout.split(model.x.clone()), buffers)
        seeded, loss = network.seeded(streams.derive(int(rows[0])), 0, x.device), network.loss
        with blame(ModelError, "Scoring the model failed"), torch.no_grad(), seeded:
            outputs = network.replica.in_mode(training=False)(x)
            losses = loss.rows(outputs, y) if isinstance(loss, RowLoss) else loss(outputs, y).expand(len(y))
            classified = as_classes(loss, outputs, y)
        kept, measures = usable.cpu().numpy(), {"loss": losses, "rows": usable}
        if classified is None and isinstance(outputs, Tensor) and outputs.numel() == y.numel():
            measures["squared_error"] = (outputs.reshape(y.shape) - y).square().reshape(len(y), -1).mean(1)
        by_row = {key: np.where(kept, value.cpu().double().numpy(), 0) for key, value in measures.items()}
        if classified is None:
            return _Chunk(owners, by_row)

        logits, classes = classified[0], classified[0].shape[1]
        best, guesses = logits.max(1)
        predicted, labels = guesses.masked_fill_(best.isnan(), -1).cpu().numpy(), classified[1].cpu().numpy()
        # A negative label marks a position that has no target, such as padding.
        true = np.where(kept[:, None], labels.reshape(len(y), -1), -1)
        by_row["right"] = ((predicted.reshape(true.shape) == true) & (true >= 0)).sum(1).astype(np.float64)
        by_row["labelled"] = (true >= 0).sum(1).astype(np.float64)
        if labels.ndim > 2:
            by_row["overlap"] = overlap_counts(true, predicted, max(classes, int(true.max()) + 1))[:, :, 1:classes]
        if labels.ndim > 1:
            return _Chunk(owners, by_row)
        counted = true[:, 0] >= 0
        overlap = overlap_counts(true.T, predicted[None], max(classes, int(true.max()) + 1))[0, :, :classes]
        if scored * classes > MOST_SCORES_RANKED:
            return _Chunk(owners, by_row, overlap)
        return _Chunk(owners, by_row, overlap, (labels[counted], _log_odds(logits.cpu()).numpy()[counted]))

    def summary(self, sums: Sums, by_client: bool, ids: Sequence[str]) -> dict[str, Any]:
        if not sums or not len(held := np.flatnonzero(sums["rows"] * sums.get("labelled", 1))):
            return {}
        rows = sums["rows"][held]
        summary: dict[str, Any] = {"loss": float(sums["loss"].sum() / rows.sum())}
        if "right" in sums:
            name, each = "accuracy", sums["right"][held] / sums["labelled"][held]
            summary[name] = float(sums["right"].sum() / sums["labelled"].sum())
            if "overlap" in sums:
                name, each = "dice", np.array([mean_overlap(counts) for counts in sums["overlap"][held]])
                summary[name] = mean_overlap(sums["overlap"].sum(0))
            worst = each.argmin()
        elif "squared_error" in sums:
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
