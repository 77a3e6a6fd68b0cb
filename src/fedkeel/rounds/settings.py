"""The tables of an experiment that shape a round."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.aggregation.attack import Attack
from fedkeel.aggregation.privacy import Privacy
from fedkeel.aggregation.rule import Rule
from fedkeel.aggregation.uplink import Uplink
from fedkeel.core.options import Count, NonNegative, OptionError, Options, Positive, Ratio, Share, Steps, Whole
from fedkeel.core.problem import StepRule
from fedkeel.rounds.graph import Complete, Graph

Basis = Literal["uniform", "size", "reliability", "quality"]
Probability = Annotated[float, Field(ge=0, le=1)]

DEVICE_KEYS = ("gradient_noise", "precision", "lam", "noise_prior")
"""The keys of a group that its clients are told. The last two stand in for the algorithm's keys of those names."""


def _check_one_length(epochs: int | None, steps: int | None) -> None:
    if epochs is not None and steps is not None:
        raise OptionError("steps", "and epochs both say how long a client trains. Give only one.")


@dataclass(frozen=True, kw_only=True)
class Group(Options):
    """Other settings for the clients that meet all of the conditions given. Later groups win."""

    ids: list[str | int] | None = None
    fewer_rows_than: Count | None = None
    agreement_below: Annotated[float, Field(ge=-1, le=1)] | None = None
    lr: Positive | None = None
    epochs: Steps | None = None
    steps: Steps | None = None
    failure_rate: Probability | None = None
    gradient_noise: NonNegative | None = None
    precision: Literal["float16", "full"] | None = None
    lam: NonNegative | None = None
    noise_prior: NonNegative | None = None

    @property
    def device(self) -> dict[str, float]:
        """Its device class, in numbers. Precision is in bits."""
        given = {key: value for key in DEVICE_KEYS if (value := getattr(self, key)) is not None}
        return given | ({"precision": 16 if self.precision == "float16" else 64} if self.precision else {})

    def check(self) -> None:
        _check_one_length(self.epochs, self.steps)
        if (self.ids, self.fewer_rows_than, self.agreement_below) == (None, None, None):
            raise OptionError("ids", "is required, unless fewer_rows_than or agreement_below picks the clients.")
        if self.lr is self.epochs is self.steps is self.failure_rate is None and not self.device:
            others = f"epochs, steps, failure_rate, {', '.join(DEVICE_KEYS)}"
            raise OptionError("lr", f"is required, unless the group sets one of {others}.")


@dataclass(frozen=True, kw_only=True)
class Clients(Options):
    per_round: Count | None = None
    failure_rate: Probability = 0.0
    sampling: Basis = "uniform"
    weighting: Basis | None = None
    exclude: list[str | int] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)

    def check(self) -> None:
        if self.weighting is None:
            # Sampling by size already favours the large; weighting by it too would count rows twice.
            object.__setattr__(self, "weighting", "uniform" if self.sampling == "size" else "size")


@dataclass(frozen=True, kw_only=True)
class LocalTraining(Options):
    lr: Positive = 0.05
    lr_decay: Ratio = 1.0
    epochs: Steps | None = None
    steps: Steps | None = None
    batch_size: Count = 10
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Share = 0.0
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None

    def check(self) -> None:
        _check_one_length(self.epochs, self.steps)
        if self.epochs is self.steps is None:
            object.__setattr__(self, "epochs", 1)

    @property
    def rule(self) -> StepRule:
        return StepRule(self.batch_size, self.optimizer, self.momentum, self.weight_decay, self.clip)


@dataclass(frozen=True, kw_only=True)
class Schedule(Options):
    """The keys of `[server]` that do not belong to the algorithm."""

    warmup: Whole = 0
    schedule: Literal["constant", "cosine"] = "constant"

    def factor(self, round: int, horizon: int) -> float:
        """It rises to 1 at round `warmup`. Past the horizon a cosine stays at its last value."""
        if round <= self.warmup:
            return round / self.warmup
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (min(round, horizon) - self.warmup - 1) / (horizon - self.warmup))) / 2


@dataclass(frozen=True, kw_only=True)
class RoundSettings:
    seed: int = 0
    horizon: int = 1
    clients: Clients = field(default_factory=Clients)
    local: LocalTraining = field(default_factory=LocalTraining)
    schedule: Schedule = field(default_factory=Schedule)
    uplink: Uplink = field(default_factory=Uplink)
    local_buffers: bool = False
    rule: Rule | None = None
    attack: Attack | None = None
    privacy: Privacy | None = None
    graph: Graph = field(default_factory=Complete)
