"""The made-up federation of Li et al. (2020), "Federated Optimization in Heterogeneous Networks"."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedkeel.core import streams
from fedkeel.core.options import NonNegative
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import Pool
from fedkeel.data.source import Reading, RowSource

FEATURES, CLASSES = 60, 10
MOST_ROWS_A_CLIENT = 100_000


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
    clients: Annotated[int, Field(ge=1, le=10_000)] = 30

    def read(self, reading: Reading) -> Pool:
        inputs, labels = [], []
        for client in range(self.clients):
            rng = streams.generator(reading.seed, "data", client)
            rows = min(50 + int(rng.lognormal(4, 2)), MOST_ROWS_A_CLIENT)
            model = self.alpha * rng.standard_normal() + rng.standard_normal((FEATURES + 1, CLASSES))
            centre = self.beta * rng.standard_normal() + rng.standard_normal(FEATURES)
            x = centre + rng.standard_normal((rows, FEATURES)) * np.arange(1, FEATURES + 1) ** -0.6
            inputs.append(x.astype(np.float32))
            labels.append((x @ model[:-1] + model[-1]).argmax(1))
        owner = np.repeat(np.arange(self.clients), [len(y) for y in labels])
        examples = tensor_examples(np.concatenate(inputs), np.concatenate(labels), self.name)
        return Pool(examples, owner, [str(client) for client in range(self.clients)])
