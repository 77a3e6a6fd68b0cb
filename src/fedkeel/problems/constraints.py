"""The tables `[[constraints]]` and `[rates]`, and the domain that they make of a problem's parameters."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedkeel.core.domain import EVERYWHERE, Domain
from fedkeel.core.layout import Layout
from fedkeel.core.options import OptionError, Options, Positive, nearest
from fedkeel.core.phrases import some
from fedkeel.problems.projections import Blocks, CutBall, CutSimplex

ADVERSARY = "adversary"
"""The name of the maximising player, and what the names of its parameters start with."""

_RANGE = re.compile(r"(.+)\[(\d{0,12}):(\d{0,12})\]")
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Constraint(Options):
    """A set that every local step and the server's model are projected on.

    Args:
        on: A pattern or a list of them, such as `"*.weight"`, `"head"` or `"x[0:5]"`, for the numbers that it binds
            together. By default all but the adversary's.
    """

    on: str | Annotated[list[str], Field(min_length=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class Box(Constraint):
    """Each number lies between `lower` and `upper`, which are one bound for all or a list with one for each.

    Args:
        lower: One bound for all, or a list with one for each number picked.
        upper: Likewise.
    """

    name = "box"
    lower: float | list[float] | None = None
    upper: float | list[float] | None = None

    def check(self) -> None:
        if self.lower is self.upper is None:
            raise OptionError("lower", "is required, unless upper is given.")


@dataclass(frozen=True, kw_only=True)
class Orthant(Constraint):
    """No number is below 0."""

    name = "nonnegative"


@dataclass(frozen=True, kw_only=True)
class Ball(Constraint):
    """The Euclidean norm is at most `radius`.

    Args:
        radius: The bound on the norm of all that is picked.
    """

    name = "ball"
    radius: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Simplex(Constraint):
    """No number is below 0, and they sum to `total`.

    Args:
        total: The sum of all that is picked.
    """

    name = "simplex"
    total: Positive = 1.0


CONSTRAINTS: dict[str, type[Constraint]] = {kind.name: kind for kind in (Ball, Box, Orthant, Simplex)}


def select(layout: Layout, on: str | Sequence[str] | None, key: str) -> Tensor:
    """Which of the d numbers some patterns pick.

    A pattern matches a parameter's name or the name of a module above it, and may end in a range: `x[2:5]`.
    """
    picked = torch.zeros(layout.size, dtype=torch.bool)
    if on is None:
        for name, part in zip(layout.names, picked.split(layout.sizes), strict=True):
            part.fill_(name.partition(".")[0] != ADVERSARY)
        return picked
    for written in [on] if isinstance(on, str) else on:
        pattern, start, stop = ranged.groups() if (ranged := _RANGE.fullmatch(written)) else (written, "", "")
        parts = zip(layout.names, picked.split(layout.sizes), strict=True)
        found = {name: part for name, part in parts if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            known = f"{nearest(pattern, layout.names)} The trained parameters are: {some(layout.names, 20)}."
            raise OptionError(key, f"has {written!r}, which matches no parameter.{known}")
        for name, part in found.items():
            begin, end = int(start or 0), int(stop or len(part))
            if ranged and not begin < end <= len(part):
                raise OptionError(key, f"has {written!r}, which is no range within the {len(part)} numbers of {name}.")
            part[begin:end] = True
    return picked


def domain_of(
    layout: Layout,
    like: Tensor,
    constraints: Mapping[str, Constraint],
    rates: Sequence[tuple[str, float]],
) -> Domain:
    """Refuses a set that is empty, or that has no exact projection.

    Args:
        constraints: By what a message should call each.
        rates: Patterns and their factors, which multiply where patterns overlap.
    """
    if not constraints and not rates:
        return EVERYWHERE
    factors = torch.ones(layout.size, dtype=like.dtype)
    for pattern, factor in rates:
        factors[select(layout, pattern, "rates")] *= factor
    picks = {key: select(layout, constraint.on, f"{key}.on") for key, constraint in constraints.items()}
    lower, upper = torch.full_like(factors, -math.inf), torch.full_like(factors, math.inf)
    for key, constraint in constraints.items():
        picked = picks[key]
        if isinstance(constraint, Box):
            lower[picked] = lower[picked].maximum(_side(constraint.lower, -math.inf, lower[picked], f"{key}.lower"))
            upper[picked] = upper[picked].minimum(_side(constraint.upper, math.inf, upper[picked], f"{key}.upper"))
        elif not isinstance(constraint, Ball):
            lower[picked] = lower[picked].clamp(min=0)
        if len(crossed := ((lower > upper) | lower.isposinf() | upper.isneginf()).nonzero()):
            at = int(crossed[0])
            bounds = f"at least {float(lower[at]):g} and at most {float(upper[at]):g}"
            raise OptionError(key, f"leaves an empty set: {_name(layout, at)} would have to be {bounds}.")

    parts: dict[str, CutBall | CutSimplex] = {}
    for key, constraint in constraints.items():
        if isinstance(constraint, Ball | Simplex):
            picked = picks[key]
            if others := [other for other in parts if (picks[other] & picked).any()]:
                raise OptionError(key, f"overlaps {others[0]}. Only a box can share numbers with a ball or a simplex.")
            if factors[picked].min() != factors[picked].max():
                raise OptionError("rates", f"differ within {key}, which would move its solution. Give it one rate.")
            parts[key] = _part(key, constraint, picked, lower[picked].to(like), upper[picked].to(like))
    return Blocks(lower.to(like), upper.to(like), list(parts.values()), factors.to(like) if rates else None)


def _side(bound: float | list[float] | None, otherwise: float, like: Tensor, key: str) -> Tensor:
    if isinstance(bound, list) and len(bound) != len(like):
        raise OptionError(key, f"has {len(bound)} bounds for {len(like)} numbers.")
    return torch.tensor(otherwise if bound is None else bound, dtype=torch.float64).to(like)


def _name(layout: Layout, at: int) -> str:
    for name, size in zip(layout.names, layout.sizes, strict=True):
        if at < size:
            return f"number {at} of {name}"
        at -= size
    raise IndexError(at)


def _part(key: str, constraint: Ball | Simplex, picked: Tensor, lower: Tensor, upper: Tensor) -> CutBall | CutSimplex:
    positions = picked.nonzero()[:, 0]
    first, last = int(positions[0]), int(positions[-1])
    at = slice(first, last + 1) if last - first + 1 == len(positions) else positions
    if isinstance(constraint, Ball):
        if (least := float(torch.zeros_like(lower).clamp(lower, upper).norm())) > constraint.radius * (1 + _ROUNDING):
            raise OptionError(key, f"leaves an empty set: within the bounds the norm is at least {least:g}.")
        return CutBall(at, constraint.radius, lower, upper)
    least, most = float(lower.sum()), float(upper.sum())
    if not least * (1 - _ROUNDING) <= constraint.total <= most * (1 + _ROUNDING):
        raise OptionError(key, f"leaves an empty set: within the bounds the sum runs from {least:g} to {most:g}.")
    return CutSimplex(at, constraint.total, lower, upper)
