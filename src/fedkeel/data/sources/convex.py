"""Made-up convex problems whose exact solution is known, so that runs report their distance from it."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedkeel.core import streams
from fedkeel.core.options import Count, NonNegative, OptionError, Share
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import RawData
from fedkeel.data.source import Reading, RowSource

MOST_NUMBERS = 10**8
HETEROGENEITY = {"low": 0.1, "medium": 0.5, "high": 2.0}

Features = Annotated[int, Field(ge=1, le=2000)]
Spread = Annotated[NonNegative, Field(le=1e6)]


def _check_size(numbers: int) -> None:
    if numbers > MOST_NUMBERS:
        raise OptionError("rows", f"would make {numbers:,} numbers in all; the limit is {MOST_NUMBERS:,}.")


@dataclass(frozen=True, kw_only=True)
class MatrixRegression(RowSource):
    """Least squares with several outputs, in which each client has its own inputs and its own true matrix.

    Client i has `rows` inputs `a ~ N(h m_i, I)`, for a random m_i of norm about 1, and targets
    `(W + h W_i) a + noise`. The heterogeneity h is 0.1, 0.5 or 2.

    Args:
        heterogeneity: How far the clients' inputs and true matrices lie apart.
        clients: How many clients there are.
        rows: How many rows each client has.
        features: The inputs in a row.
        outputs: The targets in a row.
        noise: The deviation of the noise in the targets.
    """

    name = "matrix_regression"
    default_model = {"name": "linear", "bias": False}  # noqa: RUF012
    solvable = True

    heterogeneity: Literal["low", "medium", "high"] = "medium"
    clients: Count = 20
    rows: Count = 50
    features: Features = 100
    outputs: Features = 10
    noise: Spread = 0.01
    test_fraction: Share | None = 0.0

    def check(self) -> None:
        _check_size(self.clients * (self.rows * (self.features + self.outputs) + self.features * self.outputs))

    def read(self, reading: Reading) -> RawData:
        normal, h = streams.generator(reading.seed, "data").standard_normal, HETEROGENEITY[self.heterogeneity]
        n = self.clients
        d = self.features
        unit = self.features**-0.5
        x = normal((n, self.rows, d)) + h * unit * normal((n, 1, d))
        truths = unit * (normal((d, self.outputs)) + h * normal((n, d, self.outputs)))
        y = x @ truths + self.noise * normal((n, self.rows, self.outputs))
        examples = tensor_examples(x.reshape(-1, d), y.reshape(-1, self.outputs), self.name)
        return RawData(examples, np.repeat(np.arange(n), self.rows), [str(i) for i in range(n)])


@dataclass(frozen=True, kw_only=True)
class TwoGaussians(RowSource):
    """Logistic regression on two Gaussian classes, with some labels flipped.

    Every feature has mean `separation` in one class and minus that in the other, and variance 1.

    Args:
        rows: How many rows there are in all.
        features: The inputs in a row.
        separation: The distance of a class's mean from 0, in each feature.
        flipped: The share of labels that are wrong.
    """

    name = "two_gaussians"
    default_model = {"name": "linear", "loss": "bce"}  # noqa: RUF012
    solvable = True

    rows: Count = 500
    features: Features = 20
    separation: Spread = 0.8
    flipped: Share = 0.1
    test_fraction: Share | None = 0.0

    def check(self) -> None:
        _check_size(self.rows * self.features)

    def read(self, reading: Reading) -> RawData:
        rng = streams.generator(reading.seed, "data")
        y = rng.permutation(self.rows) % 2
        x = rng.standard_normal((self.rows, self.features)) + self.separation * (2 * y - 1)[:, None]
        flipped = rng.permutation(self.rows) < round(self.flipped * self.rows)
        return RawData(tensor_examples(x, y ^ flipped, self.name))
