"""The `[clients]` table: who takes part in a round, and how clients differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from fedkeel.core.arrays import Bools
from fedkeel.core.discovery import discover
from fedkeel.core.ids import named
from fedkeel.core.options import (
    Count,
    File,
    IgnoredOption,
    NonNegative,
    OptionError,
    Options,
    Positive,
    Ratio,
    Steps,
)
from fedkeel.sampling.sampler import Sampler, Uniform
from fedkeel.server.time.distributions import Distribution, number_or_distribution

if TYPE_CHECKING:
    Sampling = str
else:
    _BUILT_IN = Literal[tuple(sorted(discover("fedkeel.sampling", Sampler), key=lambda name: name != Uniform.name))]
    Sampling = _BUILT_IN | Annotated[str, Field(pattern=r"\.py:|^python:")]

Weighting = Literal["uniform", "size", "reliability", "quality"]
Probability = Annotated[float, Field(ge=0, le=1)]

DEVICE_KEYS = ("gradient_noise", "precision", "lam", "noise_prior")
"""The keys of a group that its clients are told. The last two stand in for the algorithm's keys of those names."""

_TIMING_KEYS = "seconds_per_step", "upload_mbps", "download_mbps", "hours", "hours_shift"


def check_one_length(epochs: int | None, steps: int | None) -> None:
    if epochs is not None and steps is not None:
        raise OptionError("steps", "and epochs both say how long a client trains. Give only one.")


@dataclass(frozen=True, kw_only=True)
class Group(Options):
    """Other settings for the clients that meet all of the conditions given. One without a condition holds for
    all clients. Later groups win.

    Args:
        ids: A condition: the client is one of these.
        fewer_rows_than: A condition: it has fewer training rows than this.
        agreement_below: A condition: the running mean of the cosine between its update and the others' is under
            this.
        fraction: A condition: it is among this share of those who meet the others, drawn from the seed.
        lr: In place of `local.lr`.
        epochs: In place of `local.epochs` or `local.steps`.
        steps: In place of `local.epochs` or `local.steps`.
        failure_rate: In place of `clients.failure_rate`.
        gradient_noise: The standard deviation of normal noise on each number of each gradient or operator value.
        precision: `float16` rounds the point and the value of each gradient. `full` undoes an earlier group's.
        lam: In place of `algorithm.lam`, for `lippax_adaptive`.
        noise_prior: In place of `algorithm.noise_prior`, for `lippax_adaptive`.
        seconds_per_step: The [simulated time](time.md) that a local step takes, or a
            [distribution](time.md#distributions) of it.
        upload_mbps: Its bandwidth to the server in megabits a second, or a distribution. By default no limit.
        download_mbps: Likewise, from the server.
        hours: The hours of the day from and until which it is available, such as `[22, 6]`. By default always.
        hours_shift: Hours to add to those, as for a time zone, or a distribution.
    """

    ids: list[str | int] | None = None
    fewer_rows_than: Count | None = None
    agreement_below: Annotated[float, Field(ge=-1, le=1)] | None = None
    fraction: Ratio | None = None
    lr: Positive | None = None
    epochs: Steps | None = None
    steps: Steps | None = None
    failure_rate: Probability | None = None
    gradient_noise: NonNegative | None = None
    precision: Literal["float16", "full"] | None = None
    lam: NonNegative | None = None
    noise_prior: NonNegative | None = None
    seconds_per_step: Annotated[float, Field(ge=0, le=1e9)] | dict[str, Any] | None = None
    upload_mbps: Annotated[float, Field(ge=1e-9)] | dict[str, Any] | None = None
    download_mbps: Annotated[float, Field(ge=1e-9)] | dict[str, Any] | None = None
    hours: Annotated[list[Annotated[float, Field(ge=0, le=24)]], Field(min_length=2, max_length=2)] | None = None
    hours_shift: Annotated[float, Field(ge=-24, le=24)] | dict[str, Any] | None = None

    @property
    def timing(self) -> dict[str, Any]:
        """Those of its keys that bear on simulated time."""
        return {key: value for key in _TIMING_KEYS if (value := getattr(self, key)) is not None}

    @property
    def device(self) -> dict[str, float]:
        """Its device class, in numbers. Precision is in bits."""
        given = {key: value for key in DEVICE_KEYS if (value := getattr(self, key)) is not None}
        return given | ({"precision": 16 if self.precision == "float16" else 64} if self.precision else {})

    def check(self) -> None:
        check_one_length(self.epochs, self.steps)
        if self.lr is self.epochs is self.steps is self.failure_rate is None and not (self.device or self.timing):
            others = ", ".join(["epochs", "steps", "failure_rate", *DEVICE_KEYS, *_TIMING_KEYS])
            raise OptionError("lr", f"is required, unless the group sets one of {others}.")
        if self.hours is not None and self.hours[0] == self.hours[1]:
            raise OptionError("hours", "should be two different hours. For the whole day, give [0, 24].")
        for key, value in self.timing.items():
            drawn = None if key == "hours" else number_or_distribution(value, key)
            if key == "hours_shift" and isinstance(drawn, Distribution) and drawn.per == "visit":
                raise OptionError("hours_shift.per", 'should be "client": each has the same hours every day.')
            if self.agreement_below is not None:
                raise OptionError(key, "cannot go by agreement_below: a device stays the same, whatever it sends.")


@dataclass(frozen=True, kw_only=True)
class Clients(Options):
    """Who takes part in a round, and how much each counts.

    Args:
        per_round: Distinct clients asked in a round, or under `fedbuff` at work at once. By default all.
        failure_rate: The chance that a reply is lost. The client's state is then as before.
        sampling: What the odds of being asked follow, or [your own sampler](plug-ins.md#samplers) as `file.py:thing`.
        sampling_args: Keyword arguments for your own sampler.
        weighting: What a reply's weight follows: `reliability` and `quality` are times size. By default `size`, but
            `uniform` under a robust aggregator, or when sampling by size without control variates or duals.
        exclude: Ids to leave out: they are never asked, weighted or scored. Preprocessing is still fitted on all.
        deadline: The [simulated seconds](time.md) after which a reply is too late, counted from its request.
        over_selection: Ask this many times `per_round`, such as 1.3, and keep the first `per_round` replies.
        profiles: A [table](time.md#from-a-table) of the clients' speeds, bandwidths and hours. Groups override it.
        groups: Other settings for some clients, each headed `[[clients.groups]]`.
    """

    per_round: Count | None = None
    failure_rate: Probability = 0.0
    sampling: Sampling = "uniform"
    sampling_args: dict[str, Any] | None = None
    weighting: Weighting | None = None
    exclude: list[str | int] = field(default_factory=list)
    deadline: Annotated[float, Field(gt=0, le=1e15)] | None = None
    over_selection: Annotated[float, Field(gt=1, le=1000)] | None = None
    profiles: File | None = None
    groups: list[Group] = field(default_factory=list)

    def check(self) -> None:
        if self.sampling_args is not None and ":" not in self.sampling:
            raise IgnoredOption("sampling_args", "would be ignored: it is for a sampler of your own.")
        if self.weighting is None:
            # Sampling by size already favours the large; weighting by it too would count rows twice.
            object.__setattr__(self, "weighting", "uniform" if self.sampling == "size" else "size")

    def asked(self, population: int) -> int | None:
        """How many are asked in a round, if not all."""
        if self.per_round is None or self.over_selection is None:
            return self.per_round
        # Rounded first, or 1.1 times 100 would be 111.
        return min(population, math.ceil(round(self.per_round * self.over_selection, 6)))

    def timing_keys(self) -> list[str]:
        """Those that are set and bear on simulated time, as dotted keys."""
        own = [f"clients.{key}" for key in ("deadline", "over_selection", "profiles") if getattr(self, key)]
        return own + [f"clients.groups[{n}].{key}" for n, group in enumerate(self.groups, 1) for key in group.timing]

    def included(self, ids: Sequence[str]) -> Bools:
        included = ~named(ids, self.exclude, "clients.exclude")
        if self.exclude and not included.any():
            raise OptionError("clients.exclude", "leaves no client.")
        return included
