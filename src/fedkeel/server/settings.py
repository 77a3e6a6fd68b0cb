"""The tables of an experiment that shape a round."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.aggregation.rule import Rule
from fedkeel.attacks.attack import Attack
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.allow_list import EVERYTHING, AllowList
from fedkeel.core.fine_tuning import FineTuning
from fedkeel.core.model import ModelInfo
from fedkeel.core.options import (
    Count,
    File,
    IgnoredOption,
    NonNegative,
    Options,
    Positive,
    Ratio,
    Share,
    Steps,
    Whole,
)
from fedkeel.core.own_code import PlugIn
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.plugin import Plugin
from fedkeel.core.training import StepRule
from fedkeel.core.traits import Traits
from fedkeel.core.transform import Pipeline
from fedkeel.server.client_settings import Clients, check_one_length
from fedkeel.server.graphs import Complete, Graph
from fedkeel.server.momentum import USUAL_MOMENTUM, ServerMomentum
from fedkeel.transforms.updates import Updates

SERVER_KEYS = ("lr", "momentum", "beta1", "beta2", "tau")
"""An algorithm's fields of these names stand in `[server]`, and the rest in `[algorithm]`."""


def server_keys(kind: type[Options]) -> list[str]:
    """An algorithm's fields that stand in `[server]`. A field's metadata can keep it in `[algorithm]`."""
    own = {each.name: each.metadata.get("table") for each in fields(kind)}
    return [key for key in SERVER_KEYS if key in own and own[key] != "algorithm"]


@dataclass(frozen=True, kw_only=True)
class LocalTraining(Options):
    """How a client trains in a round.

    Args:
        lr: The local learning rate.
        lr_decay: A factor on every client's learning rate for each round, down to 1e-9 in all.
        lr_decay_every: Apply `lr_decay` only once in this many rounds, as `StepLR` does with its `gamma`.
        warmup: The rounds over which the rate rises linearly.
        schedule: `cosine` then lowers it towards zero at the `horizon`, as `CosineAnnealingLR` does.
        epochs: Passes over the client's rows, each shuffled afresh. By default 1, unless `steps` is given.
        steps: Steps, in place of `epochs`. They run on into further epochs.
        batch_size: Rows in a step. A client with fewer takes them all.
        accumulate: Batches whose gradients make one step, each weighted by its rows. `steps` counts those steps.
        optimizer: As in `torch.optim`.
        keep_state: Each client keeps its optimiser's momentum or moments. By default they start anew in each round.
        momentum: As in `torch.optim.SGD`.
        nesterov: As in `torch.optim.SGD`.
        betas: As in `torch.optim.Adam`, and by default `[0.9, 0.999]`.
        weight_decay: As in the optimiser's class. For `adamw` the default is 0.01.
        clip: A bound on the norm of each step's gradient, with weight decay and the algorithm's own terms.
        class_weight: A factor on each training row's loss, by its class. `balanced` is scikit-learn's, from all
            clients' training labels together. Or give a list, or a table by label. Held-out losses stay unweighted.
    """

    lr: Positive = 0.05
    lr_decay: Ratio = 1.0
    lr_decay_every: Count | None = None
    warmup: Whole | None = None
    schedule: Literal["constant", "cosine"] | None = None
    epochs: Steps | None = None
    steps: Steps | None = None
    batch_size: Count = 10
    accumulate: Annotated[int, Field(ge=1, le=10**6)] | None = None
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    keep_state: bool | None = None
    momentum: Share = 0.0
    nesterov: bool | None = None
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] | None = None
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None
    class_weight: Literal["balanced"] | list[Positive] | dict[str, Positive] | None = None

    def check(self) -> None:
        check_one_length(self.epochs, self.steps)
        if self.epochs is self.steps is None:
            object.__setattr__(self, "epochs", 1)

    def factor(self, round: int, horizon: int) -> float:
        """On every client's learning rate in this round."""
        decay = self.lr_decay ** ((round - 1) // (self.lr_decay_every or 1))
        return decay * Schedule(warmup=self.warmup or 0, schedule=self.schedule or "constant").factor(round, horizon)

    @property
    def rule(self) -> StepRule:
        is_decoupled = self.optimizer == "adamw"
        accumulate = self.accumulate or 1
        return StepRule(
            batch_size=self.batch_size * accumulate,
            optimizer="sgd" if self.optimizer == "sgd" else "adam",
            momentum=self.momentum,
            weight_decay=0.0 if is_decoupled else self.weight_decay,
            clip=self.clip,
            nesterov=bool(self.nesterov),
            betas=(self.betas[0], self.betas[1]) if self.betas else StepRule.betas,
            decoupled_decay=self.weight_decay if is_decoupled else 0.0,
            keeps_state=bool(self.keep_state) and "local.keep_state" not in self.ignored(),
            micro_batch=self.batch_size if accumulate > 1 else None,
        )

    def ignored(self) -> dict[str, str]:
        """The keys that its optimiser has no use for, and why."""
        if self.optimizer != "sgd":
            return dict.fromkeys(("local.momentum", "local.nesterov"), "Adam has its own")
        reasons = {"local.betas": "they are for adam and adamw"}
        if not self.momentum and self.nesterov:
            reasons["local.nesterov"] = "it needs local.momentum"
        if not self.momentum and self.keep_state:
            reasons["local.keep_state"] = "SGD without momentum has no state"
        return reasons


@dataclass(frozen=True, kw_only=True)
class Schedule(Options):
    """The server's momentum, and how its learning rate changes, for an algorithm that has one.

    Args:
        warmup: The rounds over which `server.lr` rises linearly.
        schedule: `cosine` then lowers it towards zero at the `horizon`.
        momentum: The share of the model's last move that is added to the algorithm's step. By default none, or with
            `lookahead` the same as that.
        lookahead: Clients start from the model plus this share of its last move. `true` stands for the momentum, or
            0.85 without one. An algorithm with a `momentum` or `beta1` of its own gets no more from this key.
        public_rows: For `feddf`, unlabelled rows at the server: any file or folder that `predict` takes. By default
            a simulation uses the inputs of the validation rows.
    """

    warmup: Whole = 0
    schedule: Literal["constant", "cosine"] = "constant"
    momentum: Share | None = None
    lookahead: Share | bool | None = None
    public_rows: File | None = None

    def check(self) -> None:
        if self.lookahead is True and self.momentum == 0:
            raise IgnoredOption("lookahead", "would be ignored: true stands for the momentum, which is 0.")

    def momentum_for(self, algorithm: Algorithm) -> ServerMomentum:
        own = getattr(algorithm, "momentum", getattr(algorithm, "beta1", None)) or None
        if self.lookahead is True:
            lookahead = next(value for value in (self.momentum, own, USUAL_MOMENTUM) if isinstance(value, int | float))
        else:
            lookahead = float(self.lookahead or 0)
        if self.momentum is not None:
            return ServerMomentum(self.momentum, lookahead)
        return ServerMomentum(lookahead if own is None else 0.0, lookahead)

    def factor(self, round: int, horizon: int) -> float:
        """It rises to 1 at round `warmup`. Past the horizon a cosine stays at its last value."""
        if round <= self.warmup:
            return round / self.warmup
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (min(round, horizon) - self.warmup - 1) / (horizon - self.warmup))) / 2


@dataclass(frozen=True, kw_only=True)
class RoundSettings:
    """All of an experiment that a server needs, besides the algorithm.

    Attributes:
        sampler: The user's own, if there is one.
        own_scores: A regular expression for the scores that the user's own metrics and test sets give.
    """

    seed: int = 0
    horizon: int = 1
    clients: Clients = field(default_factory=Clients)
    local: LocalTraining = field(default_factory=LocalTraining)
    schedule: Schedule = field(default_factory=Schedule)
    momentum: ServerMomentum = field(default_factory=ServerMomentum)
    updates: Updates = field(default_factory=Updates)
    rule: Rule | None = None
    attack: Attack | None = None
    graph: Graph = field(default_factory=Complete)
    plugins: Sequence[Plugin] = ()
    sampler: PlugIn | None = None
    own_scores: str = ""
    fine_tuning: FineTuning | None = None

    @property
    def allowed(self) -> AllowList:
        return reduce(operator.and_, (plugin.allow_list for plugin in self.plugins), EVERYTHING)

    def client_transforms(self) -> Pipeline:
        """For a site, which builds them from the experiment once it has checked that against its own copy."""
        pipeline = self.updates.pipeline()
        for plugin in self.plugins:
            pipeline = pipeline.including(*plugin.transforms())
        return pipeline

    def plan(self, model: ModelInfo, algorithm: Algorithm) -> TrainingPlan:
        tuning = self.fine_tuning and replace(self.fine_tuning, lr=self.fine_tuning.lr or self.local.lr)
        return TrainingPlan(model, algorithm, self.local.rule, self.seed, self.horizon, self.allowed, tuning)

    def obstacle_to_hours(self, traits: Traits) -> tuple[str, str] | None:
        """What cannot go with clients that are available only in some hours, and why."""
        if traits.full_participation:
            return "this algorithm", "it needs every client in every round"
        if self.sampler is not None:
            return "a sampler of your own", "that cannot see who is available"
        if not self.allowed.data_statistics:
            return self.allowed.table, "the accounting assumes that every client can be sampled in every round"
        return None

    @property
    def steps_follow_rows(self) -> bool:
        """Whether a client's number of local steps tells of its number of rows."""
        by_group = (group.epochs or (group.fewer_rows_than and group.steps) for group in self.clients.groups)
        return bool(self.local.epochs) or any(by_group)

    @property
    def rates_follow_rows(self) -> bool:
        return any(group.fewer_rows_than and group.lr for group in self.clients.groups)
