"""Made-up games of two players with affine operators, whose equilibrium is known."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedkeel.core import streams
from fedkeel.core.arrays import Floats
from fedkeel.core.options import Count, NonNegative, OptionError, Positive
from fedkeel.data.sources.affine import AffineOperators, OperatorSource
from fedkeel.data.sources.convex import MOST_NUMBERS


@dataclass(frozen=True, kw_only=True)
class _TwoPlayers(OperatorSource):
    """Client i's game is min over u and max over v of `u'P u / 2 + u'B v - v'Q v / 2 + <b, (u, -v)>`, for x = (u, v).

    The clients' differences sum to zero, so `heterogeneity` changes neither the mean game nor its equilibrium.

    Args:
        clients: How many clients there are.
        size: How many numbers each player has.
        heterogeneity: The size of the clients' differences from the mean game.
    """

    clients: Count = 20
    size: Annotated[int, Field(ge=1, le=1000)] = 10
    heterogeneity: Annotated[NonNegative, Field(le=1e6)] = 0.5

    def check(self) -> None:
        if (numbers := self.clients * (2 * self.size) ** 2) > MOST_NUMBERS:
            raise OptionError("clients", f"would make {numbers:,} numbers in all; the limit is {MOST_NUMBERS:,}.")

    def _operators(self, seed: int, curvature: float) -> AffineOperators:
        normal = streams.generator(seed, "data").standard_normal
        n = self.clients
        m = self.size
        left, right = (np.linalg.qr(normal((m, m)))[0] for _ in range(2))
        coupling, solution = (left * np.linspace(1, 0.5, m)) @ right, normal(2 * m)
        rng = streams.generator(seed, "clients")

        def differences(*shape: int) -> Floats:
            drawn = rng.standard_normal((n, *shape))
            centred: Floats = drawn - drawn.mean(0)
            return self.heterogeneity * centred

        matrices = np.zeros((n, 2 * m, 2 * m))
        matrices[:, :m, m:] = coupling + differences(m, m) / np.sqrt(m)
        matrices[:, m:, :m] = -matrices[:, :m, m:].mT
        at_solution = differences(2 * m)
        # Positive for every client, so that each one's own game is strongly monotone too.
        spread = np.exp(np.tanh(differences(2 * m)))
        matrices += curvature * (spread / spread.mean(0))[:, :, None] * np.eye(2 * m)
        arrays = matrices, at_solution - matrices @ solution, np.zeros(2 * m), np.ones(n)
        return AffineOperators(*map(torch.from_numpy, arrays))


@dataclass(frozen=True, kw_only=True)
class Bilinear(_TwoPlayers):
    """A bilinear game, on which plain gradient steps spiral outwards."""

    name = "bilinear"

    def read(self, seed: int = 0) -> AffineOperators:
        return self._operators(seed, 0.0)


@dataclass(frozen=True, kw_only=True)
class StronglyMonotone(_TwoPlayers):
    """The bilinear game with a quadratic cost for each player.

    Args:
        curvature: The mean second derivative of that cost.
    """

    name = "strongly_monotone"
    curvature: Annotated[Positive, Field(le=1e6)] = 0.1

    def read(self, seed: int = 0) -> AffineOperators:
        return self._operators(seed, self.curvature)
