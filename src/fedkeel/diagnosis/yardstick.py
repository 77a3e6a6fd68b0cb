"""Scoring a control's models, and deciding when one score is really better than another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.core.model import Models
from fedkeel.core.problem import Problem
from fedkeel.diagnosis.past_run import Past

_DECADES = 5


@dataclass(frozen=True)
class Marks:
    """For each row that is scored: its merit, where more is better and 1 is perfect, and its loss."""

    merit: Floats
    loss: Floats

    @classmethod
    def mean(cls, several: Sequence["Marks"]) -> "Marks":
        return cls(np.mean([one.merit for one in several], 0), np.mean([one.loss for one in several], 0))


class Yardstick(ABC):
    @abstractmethod
    def marks(self, problem: Problem, models: Models) -> Marks: ...

    @abstractmethod
    def saved(self, past: Past, problem: Problem) -> Marks:
        """Those of the model that the run ended with. It has trained on the controls' validation rows."""

    @abstractmethod
    def standing(self, marks: Marks) -> float:
        """One number by which to rank controls, on about the scale of an accuracy."""

    @abstractmethod
    def beats(self, marks: Marks, other: Marks, strictness: float = 1.0) -> bool:
        """Whether `marks` is better by more than noise, and by enough to matter."""

    @abstractmethod
    def trains_better(self, marks: Marks, other: Marks, strictness: float = 1.0) -> bool:
        """The same of the objective that training minimises."""

    @abstractmethod
    def leaves_room(self, marks: Marks) -> bool:
        """Whether anything could train better."""

    @abstractmethod
    def score(self, marks: Marks) -> tuple[str, float]:
        """The name and value of the score to show."""

    @abstractmethod
    def failure(self, marks: Marks) -> str:
        """A sentence, if the model is no better than one that has not been trained."""

    def noise(self, marks: Marks, other: Marks) -> float:
        """The standard error of the difference between two standings."""
        return 0.0

    def without(self, clients: Collection[str]) -> Self:
        """The same, taking no account of these clients' rows."""
        return self

    def contrast(self, marks: Marks, other: Marks) -> str:
        name, value = self.score(marks)
        return f"a {name} of {value:.3g} against {self.score(other)[1]:.3g}"


@dataclass(frozen=True)
class ResidualYardstick(Yardstick):
    """For operators. The merit counts the powers of ten by which the residual has fallen from `initial`."""

    initial: float

    def marks(self, problem: Problem, models: Models) -> Marks:
        return self._marks(problem.evaluator.evaluate(models, map).scores.get("residual"))

    def saved(self, past: Past, problem: Problem) -> Marks:
        return self._marks(past.summary["final"].get("residual"))

    def _marks(self, value: float | None) -> Marks:
        residual = np.nan_to_num(np.array([value], float), nan=1e300, posinf=1e300)
        fallen = math.log10(self.initial) - np.log10(residual + 1e-300)
        return Marks(np.clip(fallen, -0.5, _DECADES) / _DECADES, residual)

    def standing(self, marks: Marks) -> float:
        return float(marks.merit[0])

    def beats(self, marks: Marks, other: Marks, strictness: float = 1.0) -> bool:
        # A residual that is already a hundredth of the first has to be beaten by more.
        decades = strictness * (1 if self.standing(other) * _DECADES < 2 else 2)
        return (self.standing(marks) - max(self.standing(other), 0)) * _DECADES >= decades

    trains_better = beats

    def leaves_room(self, marks: Marks) -> bool:
        return self.standing(marks) * _DECADES < _DECADES - 2

    def score(self, marks: Marks) -> tuple[str, float]:
        return "residual", float(marks.loss[0])

    def failure(self, marks: Marks) -> str:
        if marks.loss[0] < 0.9 * self.initial:
            return ""
        return f"The residual ended at {marks.loss[0]:.3g}, from {self.initial:.3g}."
