"""SCAFFOLD."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply, Traits
from fedkeel.core.options import Positive
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class Scaffold(Algorithm):
    """Control variates cancel the difference between a client's gradient and the population's.

    A client steps along `F_i(y) - c_i + c`, then adds `dc_i = (x - y) / (K eta) - c` to its c_i. The server
    steps x as FedAvg does and adds `sum p_i dc_i` to c, which so stays the mean of all the c_i.

    Args:
        lr: The server's learning rate: the factor on its step.

    Reference: Karimireddy et al. 2020, "SCAFFOLD: Stochastic Controlled Averaging for Federated
    Learning", option II.
    """

    name = "scaffold"
    lr: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(increments=True, plain_sgd=True)

    def init(self, x: Tensor) -> State:
        return State(x=x, c=torch.zeros_like(x))

    def init_client(self, message: State, context: Context) -> State:
        return State(c=torch.zeros_like(message.x))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        shift = message.c - mine.c
        dx = local.descend(message.x, shift=shift).dense()
        dc = torch.addcdiv(-message.c, dx, local.steps * local.lr, value=-1, out=shift)
        return Reply(State(c=mine.c.add_(dc)), updates={"dx": dx}, increments={"dc": dc})

    def round(self, server: State, cohort: Cohort) -> State:
        got = cohort.aggregate(server)
        c = server.c + got.dc
        cohort.note(control_norm=c.norm())
        return State(x=server.x.add(got.dx, alpha=cohort.scheduled(self.lr)), c=c)
