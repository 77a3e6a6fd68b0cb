"""A batch of rows with the user's module, as an algorithm's own loss sees them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Forward:
    """One forward pass.

    Attributes:
        outputs: What the module returned.
        logits: Those, or their `logits` if the batch is one mapping, as for a Hugging Face model.
    """

    outputs: Any
    logits: Any
    _features: Any

    @property
    def features(self) -> Any:
        """The input of its head. It needs `"features"`."""
        if self._features is None:
            raise ValueError('it reads features, so its traits() should have "features" in Traits(needs=...)')
        return self._features


class Batch(ABC):
    """Some rows of one client, or of the server's public rows.

    Attributes:
        client: The client's position in its block, which is its row in `mine` and in every other `[k, ...]` tensor.
        inputs: As the module takes them.
        targets: As its loss takes them. Public rows have none.
        generator: For any random draw, so that the run repeats. It is on the CPU.
    """

    client: int
    inputs: Any
    targets: Any
    generator: torch.Generator

    @abstractmethod
    def forward(self, inputs: Any = None) -> Forward:
        """Run the model that is being trained or measured, on these rows or on other `inputs`."""

    @abstractmethod
    def frozen(self, x: Tensor, buffers: Mapping[str, Tensor] | None = None) -> Forward:
        """Run the model with the weights `x`, `[d]`, on these rows, in evaluation mode and without gradients.

        Args:
            buffers: By default those from before the descent. So are the client's personal layers.
        """

    @abstractmethod
    def loss(self, outputs: Any, targets: Any = None) -> Tensor:
        """The run's own loss of these outputs, on the batch's targets or on others.

        If a classifier returns its own cross-entropy, logits may stand for its outputs. That needs `"labels"`.
        """


BatchFunction = Callable[[Batch], Tensor]
