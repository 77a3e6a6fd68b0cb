"""The made-up federation of Li et al. (2020), "Federated Optimization in Heterogeneous Networks"."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedkeel.core import streams
from fedkeel.core.options import NonNegative
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import RawData
from fedkeel.data.population import MOST_CLIENTS, Population, panel_of
from fedkeel.data.source import Reading, RowSource

FEATURES, CLASSES = 60, 10
MOST_ROWS_A_CLIENT = 100_000
MOST_CLIENTS_HELD = 1000


@dataclass(frozen=True, kw_only=True)
class Synthetic(RowSource):
    """FedProx's synthetic(alpha, beta): alpha sets how far clients' true models differ, and beta their inputs.

    Client k has 50 + lognormal(4, 2) rows `x ~ N(v, diag(j^-1.2))` with labels `argmax(W x + b)`. The
    entries of W and b are N(u, 1) and those of v are N(B, 1), with u and B of deviation alpha and beta.

    Args:
        alpha: The deviation of the means of the clients' true models.
        beta: The deviation of the means of their inputs.
        clients: How many there are.
    """

    name = "synthetic"
    default_model = {"name": "linear"}  # noqa: RUF012

    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    clients: Annotated[int, Field(ge=1, le=MOST_CLIENTS)] = 30

    def _rows(self, rng: np.random.Generator, count: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        model = self.alpha * rng.standard_normal() + rng.standard_normal((FEATURES + 1, CLASSES))
        centre = self.beta * rng.standard_normal() + rng.standard_normal(FEATURES)
        x = centre + rng.standard_normal((count, FEATURES)) * np.arange(1, FEATURES + 1) ** -0.6
        return x.astype(np.float32), (x @ model[:-1] + model[-1]).argmax(1)

    def read(self, reading: Reading) -> RawData:
        seed = reading.seed
        if self.clients > MOST_CLIENTS_HELD:
            sizes = _sizes(streams.generator(seed, "sizes"), self.clients)
            population = Population(lambda i: self._rows(streams.generator(seed, "data", i), sizes[i]), sizes)
            return panel_of(population, None, seed)
        generators = (streams.generator(seed, "data", client) for client in range(self.clients))
        inputs, labels = zip(*(self._rows(rng, _sizes(rng, 1)[0]) for rng in generators), strict=True)
        owner = np.repeat(np.arange(self.clients), [len(y) for y in labels])
        examples = tensor_examples(np.concatenate(inputs), np.concatenate(labels), self.name)
        return RawData(examples, owner, [str(client) for client in range(self.clients)])


def _sizes(rng: np.random.Generator, clients: int) -> NDArray[np.int64]:
    return np.minimum(50 + rng.lognormal(4, 2, clients), MOST_ROWS_A_CLIENT).astype(np.int64)
