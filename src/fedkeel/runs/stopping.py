"""Early stopping: remember the best model on the validation rows, and say when to give up on a better one."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fedkeel.config.general import EarlyStopping
from fedkeel.core.model import Model, Models
from fedkeel.core.state import State, nest, unnest

_PARTIAL = "sites_unscored"
"""A score from only some of the sites cannot be compared with the others."""


class EarlyStopper:
    def __init__(self, settings: EarlyStopping) -> None:
        self._settings = settings
        self.key = f"validation_{settings.metric}"
        self.best: Models | None = None
        self.best_round = self._misses = 0
        self._best_cost = math.inf

    def improves(self, scores: Mapping[str, Any]) -> bool:
        return self._cost(scores) < self._best_cost - self._settings.min_delta

    def _cost(self, scores: Mapping[str, Any]) -> float:
        score = None if _PARTIAL in scores else scores.get(self.key)
        return math.inf if score is None else float(score if self._settings.metric == "loss" else -score)

    def should_stop(self, scores: Mapping[str, Any], models: Models, round: int) -> bool:
        if self.improves(scores):
            self.best = models
            self.best_round = round
            self._best_cost = self._cost(scores)
            self._misses = 0
        elif _PARTIAL not in scores:
            self._misses += 1
        return self._misses >= self._settings.patience

    def snapshot(self) -> State:
        counts = torch.tensor([self.best_round, self._misses, self._best_cost], dtype=torch.float64)
        best = {} if self.best is None else nest(buffer=self.best.of(0).buffers).replace(x=self.best.of(0).x)
        return State(**best, counts=counts)

    def restore(self, saved: State, device: torch.device) -> None:
        best_round, misses, self._best_cost = saved.counts.tolist()
        self.best_round = int(best_round)
        self._misses = int(misses)
        if "x" in saved:
            buffers = {name: buffer.to(device) for name, buffer in unnest(saved, "buffer").items()}
            self.best = Models(Model(saved.x.to(device), State(**buffers)))
