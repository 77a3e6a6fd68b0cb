"""SCAFFOLD, and the control variates that it shares with SSF."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedkeel.algorithms.damping import Damping, damping_for
from fedkeel.algorithms.presets import WithPreset
from fedkeel.core.algorithm import Cohort, Context, Local, Reply
from fedkeel.core.moves import Moves
from fedkeel.core.options import Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class ControlVariates(WithPreset):
    """What is done with a client's move, in whatever coordinates it was made.

    Args:
        lr: The server's learning rate: the factor on its step.
        damping: A factor on each change of a control variate. By default 1. `auto` is 0.02 times the cohort's mean
            number of rounds since its last visit, and at most 0.1.
        single_upload: Send only the move over `K eta`, from which the server derives both the step and the change of
            its control variate. That halves the upload. Where `K eta` differs, the step is normalised as in FedNova.
    """

    upload_names: ClassVar[tuple[str, str]]

    lr: Positive = 1.0
    damping: Damping | None = None
    single_upload: bool | None = None

    def traits(self) -> Traits:
        return Traits(increments=True, prompt_increments=bool(self.single_upload), sgd=True)

    def init(self, x: Tensor) -> State:
        return State(x=x, c=torch.zeros_like(x))

    def init_client(self, message: State, context: Context) -> State:
        return State(c=torch.zeros_like(message.x))

    def _message(self, cohort: Cohort, **entries: Tensor) -> State:
        if self.damping is None:
            return State(**entries)
        return State(**entries, damping=entries["x"].new_tensor(damping_for(cohort, self.damping)))

    def _change(self, local: Local, move: Moves, c: Tensor, message: State, out: Tensor) -> Tensor:
        """Of each client's control variate. It is written over `out`, which is still in the cache."""
        change = torch.addcdiv(-c, move.dense(), local.effective_steps * local.lr, value=-1, out=out)
        return change.mul_(message.damping) if self.damping else change

    def _reply(self, local: Local, state: State, move: Moves, change: Tensor) -> Reply:
        of_move, of_change = self.upload_names
        if not self.single_upload:
            return Reply(state, updates={of_move: move}, increments={of_change: change})
        K_eta = local.effective_steps * local.lr
        return Reply(state, increments={of_move: move.scaled(1 / K_eta)}, scalars={"K_eta": K_eta})

    def _received(self, got: State, c: Tensor, message: State) -> tuple[Tensor, Tensor]:
        """The mean move, and the change of the server's control variate."""
        of_move, of_change = self.upload_names
        if not self.single_upload:
            return got[of_move], got[of_change]
        total = got[of_move]
        return total * (got.K_eta / got.share), (total + got.share * c) * -(message.damping if self.damping else 1)


@dataclass(frozen=True, kw_only=True)
class Scaffold(ControlVariates):
    """Control variates cancel the difference between a client's gradient and the population's.

    A client steps along `F_i(y) - c_i + c`, then adds `dc_i = (x - y) / (K eta) - c` to its c_i. The server
    steps x as FedAvg does and adds `sum p_i dc_i` to c, which so stays the mean of all the c_i. Under local momentum,
    K is the sum of the weights of the client's gradients.

    Reference: Karimireddy et al. 2020, "SCAFFOLD: Stochastic Controlled Averaging for Federated
    Learning", option II.
    """

    name = "scaffold"
    upload_names = "dx", "dc"
    network_keys: ClassVar[Mapping[str, Any]] = {"damping": "auto", "single_upload": True}

    def client(self, local: Local, mine: State, message: State) -> Reply:
        correction = message.c - mine.c
        dx = local.descend(message.x, shift=correction).joined()
        dc = self._change(local, dx, message.c, message, out=correction)
        return self._reply(local, State(c=mine.c.add_(dc)), dx, dc)

    def round(self, server: State, cohort: Cohort) -> State:
        message = self._message(cohort, x=server.x, c=server.c)
        dx, dc = self._received(cohort.aggregate(message), server.c, message)
        c = server.c + dc
        cohort.note(control_norm=c.norm())
        return State(x=server.x.add(dx, alpha=cohort.scheduled(self.lr)), c=c)
