"""Scoring controls row by row, so that clients can be left out afterwards and differences tested against noise."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.model import Model, Models
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.data.federation import Split
from fedkeel.diagnosis.control_metric import ControlMetric, RowScores
from fedkeel.diagnosis.past_run import PastRun
from fedkeel.diagnosis.rows import owners
from fedkeel.metrics.classification import mean_overlap
from fedkeel.problems.supervised import Supervised

MATERIAL = 0.05
"""A difference in accuracy, Dice or explained variance that is worth a finding."""

_LEAST_MATERIAL = 0.025
_MATERIAL_LOSS = 0.2
_STANDARD_ERRORS = 2.0
_WORST_LOSS = 1e4
_MODELS_SCORED_ON_SHARED_ROWS = 6


def _with_weights(problem: Supervised, weights: dict[str, Tensor]) -> Model:
    buffers = {name: weights.get(name, first).to(first) for name, first in problem.model.initial.buffers.items()}
    x = problem.model.layout.join(weights[name] for name in problem.model.layout.names)
    return Model(x.to(problem.model.initial.x), State(**buffers))


@dataclass(frozen=True)
class RowMetric(ControlMetric):
    """Scores are for the validation rows, and after them a sample of the training rows.

    Attributes:
        table: Its examples are the ones that `rows` picks from.
        held: Which are the validation rows, and `counted` which belong to clients that are trusted.
        labels: Each row's class, or all 0 if rows have no single class.
        shared: The test rows belong to no client, so a client's own model is scored on everyone's rows.
        trivial_merit: Of the best constant answer, and `trivial_loss` its loss.
    """

    ids: Sequence[str]
    table: Split
    rows: Ints
    owner: Ints
    held: Bools
    counted: Bools
    labels: Ints
    shared: bool
    measure: str
    trivial_merit: float
    trivial_loss: float

    @classmethod
    def on(cls, problem: Supervised, ids: Sequence[str], held: Split, seen: Split, shared: bool) -> Self:
        rows, owner = np.concatenate([held.rows, seen.rows]), np.concatenate([owners(held), owners(seen)])
        first, y = (
            problem.scorer.by_row(problem.train, rows, problem.model.initial),
            problem.train.examples.y[rows].cpu(),
        )
        labels = np.zeros(len(rows), np.int64)
        measure = "loss"
        merit = 0.0
        loss = abs(float(first["loss"].mean()))
        if "right" in first:
            measure = "Dice" if "overlap" in first else "accuracy"
            if y.numel() == len(y) and problem.train.examples.has_targets:
                labels = np.unique(y.reshape(-1).nan_to_num().round().numpy(), return_inverse=True)[1]
                shares = np.bincount(labels) / len(labels)
                merit, loss = float(shares.max()), float(np.sum(-shares * np.log(shares)))
        elif (
            "squared_error" in first
            and problem.train.examples.has_targets
            and np.allclose(first["squared_error"], first["loss"], rtol=1e-3)
        ):
            loss = float(y.double().nan_to_num().var(0).mean())
        is_held = np.arange(len(rows)) < len(held.rows)
        usable = first["rows"] > 0
        return cls(
            ids, problem.train, rows, owner, is_held, usable, labels, shared, measure, merit, loss if loss > 0 else 1.0
        )

    def without(self, clients: Collection[str]) -> Self:
        counted = self.counted & ~np.isin(self.ids, list(clients))[self.owner]
        return replace(self, counted=counted) if (counted & self.held).any() and (counted & ~self.held).any() else self

    def row_scores(self, problem: Problem, models: Models) -> RowScores:
        whole = problem.supervised
        assert whole is not None

        def complete(model: Model) -> Model:
            return model if whole.model is problem.model else _with_weights(whole, problem.model.weights(model))

        return self._of(whole, models.map(complete))

    def saved(self, past: PastRun, problem: Problem) -> RowScores:
        whole, read = problem.supervised, past.folder.read_model
        assert whole is not None
        if not past.folder.models.is_dir():
            return self._of(whole, Models(_with_weights(whole, read())))
        return self._of(whole, Models(None, lambda client: _with_weights(whole, read(problem.clients.ids[client]))))

    def _of(self, problem: Supervised, models: Models) -> RowScores:
        if models.shared is not None:
            return self._row_scores(problem, self.rows, models.shared)
        clients = np.unique(self.owner[self.counted])
        if self.shared:
            some = clients[:: math.ceil(len(clients) / _MODELS_SCORED_ON_SHARED_ROWS)]
            return RowScores.mean([self._row_scores(problem, self.rows, models.of(int(client))) for client in some])
        merit, loss = np.zeros((2, len(self.rows)))
        for client in clients.tolist():
            theirs = self.owner == client
            found = self._row_scores(problem, self.rows[theirs], models.of(client))
            merit[theirs], loss[theirs] = found.merit, found.loss
        return RowScores(merit, loss)

    @torch.no_grad()
    def _row_scores(self, problem: Supervised, rows: Ints, model: Model) -> RowScores:
        found, worst = problem.scorer.by_row(self.table, rows, model), _WORST_LOSS * self.trivial_loss
        loss = np.minimum(np.nan_to_num(found["loss"], nan=worst), worst)
        if self.measure == "Dice":
            return RowScores(np.nan_to_num([mean_overlap(counts) for counts in found["overlap"]]), loss)
        if self.measure == "accuracy":
            return RowScores(found["right"] / np.maximum(found["labelled"], 1), loss)
        return RowScores(1 - np.minimum(loss / self.trivial_loss, 10), loss)

    def _means(self, row_scores: RowScores, held: bool) -> tuple[float, float]:
        """The merit, and the loss over that of a constant answer. Past twice that, one bad model is like another."""
        rows = self.counted & (self.held == held)
        return max(float(row_scores.merit[rows].mean()), 0), min(
            float(row_scores.loss[rows].mean()) / self.trivial_loss, 2
        )

    def overall(self, row_scores: RowScores) -> float:
        merit, loss = self._means(row_scores, held=True)
        return merit - 0.1 * loss

    def _material(self, merit: float) -> float:
        """Less where one class is so common that little can be won over always naming it."""
        return float(np.clip(0.3 * (merit - self.trivial_merit), _LEAST_MATERIAL, MATERIAL))

    def noise(self, row_scores: RowScores, other: RowScores) -> float:
        gains = (row_scores.merit - other.merit)[self.counted & self.held]
        return float(gains.std() / math.sqrt(len(gains)))

    def beats(self, row_scores: RowScores, other: RowScores, strictness: float = 1.0) -> bool:
        (merit, loss), (other_merit, other_loss) = self._means(row_scores, True), self._means(other, True)
        noise = _STANDARD_ERRORS * self.noise(row_scores, other)
        if merit - other_merit >= max(strictness * self._material(merit), noise):
            return True
        return self._loss_tells(loss, other_loss, strictness) and merit > other_merit - noise / 2

    def trains_better(self, row_scores: RowScores, other: RowScores, strictness: float = 1.0) -> bool:
        (merit, loss), (other_merit, other_loss) = self._means(row_scores, False), self._means(other, False)
        gained = merit - other_merit >= 0.7 * strictness * self._material(merit)
        return gained or self._loss_tells(loss, other_loss, strictness)

    @staticmethod
    def _loss_tells(loss: float, other: float, strictness: float) -> bool:
        """A model can rank the classes well and still be far too unsure, or far too sure."""
        return other > 0.5 and loss < 1 and other - loss >= _MATERIAL_LOSS * min(strictness, 1)

    def leaves_room(self, row_scores: RowScores) -> bool:
        merit, loss = self._means(row_scores, held=False)
        return 1 - merit >= 0.7 * self._material(1) or loss > 0.5

    def score(self, row_scores: RowScores) -> tuple[str, float]:
        values = row_scores.loss if self.measure == "loss" else row_scores.merit
        return f"validation {self.measure}", float(values[self.counted & self.held].mean())

    def failure(self, row_scores: RowScores) -> str:
        merit, loss = self._means(row_scores, held=False)
        if loss < 0.97 or merit > self.trivial_merit + MATERIAL:
            return ""
        return "Even on its training rows, the model does no better than a constant answer."

    def contrast(self, row_scores: RowScores, other: RowScores) -> str:
        text = super().contrast(row_scores, other)
        if self.measure == "loss" or abs(self.score(row_scores)[1] - self.score(other)[1]) >= MATERIAL:
            return text
        new, old = (side.loss[self.counted & self.held].mean() for side in (row_scores, other))
        return f"{text}, and a loss of {new:.3g} against {old:.3g}"
