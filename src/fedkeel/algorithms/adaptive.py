"""FedAvg with an adaptive optimiser at the server (Reddi et al. 2021, "Adaptive Federated Optimization").

With D the mean update, all three set `m = beta1 m + (1 - beta1) D` and `x += lr m / (sqrt(v) + tau)`,
from `m = 0` and `v = tau^2`, without bias correction. They differ only in how v follows D^2.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Local, Reply
from fedkeel.core.options import Positive, Share
from fedkeel.core.state import State

_MEDIAN_SAMPLE = 4096


@dataclass(frozen=True, kw_only=True)
class _AdaptiveServer(Algorithm):
    """What the three share.

    Args:
        lr: The server's learning rate: the factor on its step.
        beta1: The memory of the first moment m.
        tau: Added to the root of v. The smaller it is, the more the steps adapt.
    """

    lr: Positive = 0.01
    beta1: Share = 0.9
    tau: Positive = 1e-3

    @abstractmethod
    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor: ...

    def init(self, x: Tensor) -> State:
        return State(x=x, m=torch.zeros_like(x), v=torch.full_like(x, self.tau**2))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x)})

    def round(self, server: State, cohort: Cohort) -> State:
        dx, lr = cohort.aggregate(State(x=server.x)).dx, cohort.scheduled(self.lr)
        m = server.m.lerp(dx, 1 - self.beta1)
        v = self.second_moment(server.v, dx.square())
        self._record(cohort, m, v, lr)
        return State(x=server.x.addcdiv(m, v.sqrt().add_(self.tau), value=lr), m=m, v=v)

    def _record(self, cohort: Cohort, m: Tensor, v: Tensor, lr: float) -> None:
        # An odd stride, so that the sample does not follow one column of a layer of even width.
        median = v[:: len(v) // _MEDIAN_SAMPLE | 1].median()
        least, typical, most = torch.stack([v.min(), median, v.max()]).tolist()
        cohort.note(
            first_moment_norm=m.norm(),
            second_moment_min=least,
            second_moment_median=typical,
            second_moment_max=most,
            effective_lr_min=lr / (most**0.5 + self.tau),
            effective_lr_median=lr / (typical**0.5 + self.tau),
            effective_lr_max=lr / (least**0.5 + self.tau),
        )


@dataclass(frozen=True, kw_only=True)
class FedAdam(_AdaptiveServer):
    """Adam at the server: v is a running mean of the squared updates.

    Args:
        beta2: The memory of the second moment v.
    """

    name = "fedadam"
    beta2: Share = 0.99

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v.lerp(squared, 1 - self.beta2)


@dataclass(frozen=True, kw_only=True)
class FedYogi(_AdaptiveServer):
    """Yogi at the server: like Adam, but v falls slowly, so the step size cannot jump.

    Args:
        beta2: The memory of the second moment v.
    """

    name = "fedyogi"
    beta2: Share = 0.99

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v.addcmul(squared, (v - squared).sign_(), value=self.beta2 - 1)


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(_AdaptiveServer):
    """Adagrad at the server: v is the sum of all squared updates."""

    name = "fedadagrad"
    lr: Positive = 0.03
    beta1: Share = 0.0

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v + squared
