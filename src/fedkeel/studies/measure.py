"""The score by which runs are compared, and its twin by which they may be chosen."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedkeel.core.options import OptionError, nearest

_HIGHER_IS_BETTER = ("accuracy", "dice", "f1", "auroc", "precision", "recall")
_LOWER_IS_BETTER = ("loss", "rmse", "perplexity", "error", "std", "residual", "gap", "distance", "epsilon", "success")
GLOBAL = "global_"
_ON_ROWS = ("perplexity", "dice", "accuracy", "rmse", "loss")
_WITHOUT_ROWS = ("residual", "gap", "distance")


@dataclass(frozen=True)
class Measure:
    """`key` is that of a run's scores, such as `test_accuracy`. `better` is `max` or `min`, if the user said which."""

    key: str
    better: str | None = None

    def __str__(self) -> str:
        return self.key.replace("_", " ")

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.better == "max" or (self.better is None and self.is_share) else 1

    @property
    def is_share(self) -> bool:
        """Whether it is a score of at most 1."""
        words = self.key.split("_")
        return words[-1] not in ("std", "gap") and any(word in _HIGHER_IS_BETTER for word in words)

    @property
    def has_direction(self) -> bool:
        """Whether `sign` is more than a guess."""
        return bool(self.better) or self.is_share or any(word in _LOWER_IS_BETTER for word in self.key.split("_"))

    @property
    def for_choosing(self) -> "Measure":
        """The same on validation rows, where this is on test rows."""
        return replace(self, key=re.sub(r"^(global_)?test_", r"\1validation_", self.key))

    @property
    def of_one_model(self) -> "Measure":
        """The same in a run that has only a global model, whose scores need no prefix."""
        return replace(self, key=self.key.removeprefix(GLOBAL))

    def cost(self, scores: Mapping[str, Any]) -> float:
        """Lower is better, and a score that is missing or was not finite is worst."""
        score = scores.get(self.key)
        return math.inf if score is None else self.sign * float(score)

    def meets(self, scores: Mapping[str, Any], target: float | None) -> bool:
        return target is not None and self.cost(scores) <= self.sign * target

    def check_target(self, target: float | None) -> None:
        if target is not None and self.is_share and target > 1:
            raise OptionError("target", f"is {target:g}, and {self} is at most 1. Give a fraction, not a percentage.")

    def first_round(self, history: Iterable[Mapping[str, Any]], target: float | None) -> int | None:
        """The first evaluated round that meets the target."""
        return next((line["round"] for line in history if self.meets(line, target)), None)


def with_global(scores: Mapping[str, Any], measures: Iterable[Measure]) -> dict[str, Any]:
    """The scores of a run that has only a global model, under the names of these measures too."""
    found = {each.key: scores[each.of_one_model.key] for each in measures if each.of_one_model.key in scores}
    return {**scores, **found}


def _directed(metric: str | None) -> tuple[str | None, str | None]:
    """The two parts of `max:top2`."""
    better, colon, name = (metric or "").partition(":")
    return (better, name) if colon and better in ("max", "min") else (None, metric)


def find_measure(keys: Collection[str], metric: str | None) -> Measure | None:
    """Among the keys of some runs' scores. Test rows come first, and validation rows before an error of the solver."""
    better, metric = _directed(metric)
    names = _ON_ROWS if metric is None else (metric,)
    wanted = [f"{split}_{name}" for split in ("test", "validation") for name in names]
    wanted += _WITHOUT_ROWS if metric is None else (metric,)
    if metric is not None and metric.startswith(GLOBAL) and metric.removeprefix(GLOBAL) in keys:
        return Measure(metric, better)
    return next((Measure(key, better) for key in wanted if key in keys), None)


def no_measure(keys: Collection[str], metric: str | None) -> OptionError:
    if not keys:
        return OptionError("metric", "cannot be chosen: these runs report no score to compare them by.")
    names = list(dict.fromkeys(key.removeprefix("test_").removeprefix("validation_") for key in keys))
    complaint = "is required here." if metric is None else f"cannot be {metric!r}.{nearest(metric, names)}"
    return OptionError("metric", f"{complaint} These runs report: {', '.join(names)}.")
