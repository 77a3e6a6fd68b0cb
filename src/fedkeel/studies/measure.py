"""The score by which runs are compared, and its twin by which they may be chosen."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedkeel.core.options import OptionError, nearest

_HIGHER_IS_BETTER = ("accuracy", "dice", "f1", "auroc", "precision", "recall")
_ON_ROWS = ("dice", "accuracy", "rmse", "loss")
_WITHOUT_ROWS = ("residual", "gap", "distance")


@dataclass(frozen=True)
class Measure:
    """`key` is that of a run's scores, such as `test_accuracy` or `residual`."""

    key: str

    def __str__(self) -> str:
        return self.key.replace("_", " ")

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        words = self.key.split("_")
        return -1 if words[-1] not in ("std", "gap") and any(word in _HIGHER_IS_BETTER for word in words) else 1

    @property
    def for_choosing(self) -> "Measure":
        """The same on validation rows, where this is on test rows."""
        return Measure(f"validation_{self.key.removeprefix('test_')}") if self.key.startswith("test_") else self

    def cost(self, scores: Mapping[str, Any]) -> float:
        """Lower is better, and a score that is missing or was not finite is worst."""
        score = scores.get(self.key)
        return math.inf if score is None else self.sign * float(score)

    def meets(self, scores: Mapping[str, Any], target: float | None) -> bool:
        return target is not None and self.cost(scores) <= self.sign * target

    def check_target(self, target: float | None) -> None:
        if target is not None and self.sign < 0 and target > 1:
            raise OptionError("target", f"is {target:g}, and {self} is at most 1. Give a fraction, not a percentage.")

    def first_round(self, history: Iterable[Mapping[str, Any]], target: float | None) -> int | None:
        """The first evaluated round that meets the target."""
        return next((line["round"] for line in history if self.meets(line, target)), None)


def find_measure(keys: Collection[str], metric: str | None) -> Measure | None:
    """Among the keys of some runs' scores. Test rows come first, and validation rows before an error of the solver."""
    names = _ON_ROWS if metric is None else (metric,)
    wanted = [f"{split}_{name}" for split in ("test", "validation") for name in names]
    wanted += _WITHOUT_ROWS if metric is None else (metric,)
    return next((Measure(key) for key in wanted if key in keys), None)


def no_measure(keys: Collection[str], metric: str | None) -> OptionError:
    if not keys:
        return OptionError("metric", "cannot be chosen: these runs report no score to compare them by.")
    names = list(dict.fromkeys(key.removeprefix("test_").removeprefix("validation_") for key in keys))
    complaint = "is required here." if metric is None else f"cannot be {metric!r}.{nearest(metric, names)}"
    return OptionError("metric", f"{complaint} These runs report: {', '.join(names)}.")
