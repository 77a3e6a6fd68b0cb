"""DiLoCo."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Cohort
from fedkeel.core.options import Positive, Share
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class DiLoCo(FedAvg):
    """AdamW at the clients, whose state carries over from round to round, and Nesterov's momentum at the server.

    `m = momentum m + D`, then `x += lr (D + momentum m)`. Unless `[local]` says otherwise, its `optimizer` is `adamw`
    with `keep_state`, and its `lr` is 0.001.

    Args:
        lr: The server's learning rate: the factor on its step.
        momentum: The share of the last step that is kept.

    Reference: Douillard et al. 2023, "DiLoCo: Distributed Low-Communication Training of Language Models".
    """

    name = "diloco"

    lr: Positive = 0.7
    momentum: Share = 0.9

    def local_defaults(self) -> dict[str, float | bool | str]:
        return {"optimizer": "adamw", "keep_state": True, "lr": 1e-3}

    def init(self, x: Tensor) -> State:
        return State(x=x, m=torch.zeros_like(x))

    def round(self, server: State, cohort: Cohort) -> State:
        dx = cohort.aggregate(State(x=server.x)).dx
        m = dx + self.momentum * server.m
        return State(x=server.x + cohort.scheduled(self.lr) * (dx + self.momentum * m), m=m)
