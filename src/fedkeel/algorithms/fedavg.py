"""Federated averaging, with and without momentum at the server."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Local, Reply
from fedkeel.core.options import Positive, Share
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedAvg(Algorithm):
    """Clients train from the global model, and the server takes their mean update.

    With D the weighted mean of `y_i - x`, the server sets `x += lr D`.

    Args:
        lr: The server's learning rate: the factor on its step.

    Reference: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
    Decentralized Data".
    """

    name = "fedavg"
    lr: Positive = 1.0

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x)})

    def round(self, server: State, cohort: Cohort) -> State:
        return State(x=server.x.add(cohort.aggregate(server).dx, alpha=cohort.scheduled(self.lr)))


@dataclass(frozen=True, kw_only=True)
class FedAvgM(Algorithm):
    """FedAvg with momentum at the server.

    `m = momentum m + D`, then `x += lr m`. The momentum is not damped.

    Args:
        lr: The server's learning rate: the factor on its step.
        momentum: The share of the last step that is kept.

    Reference: Hsu, Qi and Brown 2019, as given in Reddi et al. 2021, "Adaptive Federated Optimization".
    """

    name = "fedavgm"
    lr: Positive = 1.0
    momentum: Share = 0.9

    def init(self, x: Tensor) -> State:
        return State(x=x, m=torch.zeros_like(x))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x)})

    def round(self, server: State, cohort: Cohort) -> State:
        m = cohort.aggregate(State(x=server.x)).dx.add(server.m, alpha=self.momentum)
        cohort.note(first_moment_norm=m.norm())
        return State(x=server.x.add(m, alpha=cohort.scheduled(self.lr)), m=m)
