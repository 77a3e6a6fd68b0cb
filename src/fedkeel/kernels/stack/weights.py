"""The ways to hold a Linear layer's weight for k clients, each of which has its own matrix.

Inputs are `[n, batch, in]` and deltas, the gradients in the outputs, `[n, batch, out]`, for the first n
clients of the block: those that have not finished. The gradient of the weight is deltas^T inputs, and
all but `Formed` take their step without forming it.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.moves import FormedPiece, Piece
from fedkeel.kernels.optimizer import Descent


def front(block: Tensor, like: Tensor) -> Tensor:
    """The block's first clients, as many as `like` has. Even a view costs a hand-over of the interpreter's lock."""
    n = like.shape[0]
    return block if n == block.shape[0] else block[:n]


class Weight(ABC):
    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """inputs W^T, as a tensor that the caller may change."""

    @abstractmethod
    def backward(self, deltas: Tensor) -> Tensor:
        """deltas W."""

    def learn(self, inputs: Tensor, deltas: Tensor) -> Tensor | None:
        """Take a step, or return the gradient for the optimiser to take it."""
        return None


class Frozen(Weight):
    def __init__(self, shared: Tensor) -> None:
        self._shared = shared

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self._shared)

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas @ self._shared


class Formed(Weight):
    """A matrix for each client. It forms its gradient, as momentum, Adam and clipping need."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._transposed = values.mT

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, front(self._transposed, inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        return torch.bmm(deltas, front(self._values, deltas))

    def learn(self, inputs: Tensor, deltas: Tensor) -> Tensor | None:
        return torch.bmm(deltas.mT, inputs)


class SelfStepping(Weight):
    """A weight that takes plain SGD steps by itself."""

    def __init__(self, descent: Descent, index: int) -> None:
        self._start = descent.starts[index]
        self._negated_lr = (descent.lr * -descent.rate(index)).view(-1, 1, 1)
        # What a step leaves of the distance that the weight has come.
        self._retained = 1 + decay * self._negated_lr if (decay := descent.decay(index)) else None

    def _decay(self, earlier: Tensor) -> None:
        """Shrink in place what earlier steps have made."""
        if self._retained is not None:
            earlier.mul_(front(self._retained, earlier))

    def _steps_for(self, deltas: Tensor, out: Tensor | None = None) -> Tensor:
        """A step adds `steps^T inputs` to the weight."""
        return torch.mul(deltas, front(self._negated_lr, deltas), out=out)

    @abstractmethod
    def moved(self) -> Piece: ...


class Fused(SelfStepping, Formed):
    """A matrix for each client, where one product both computes the gradient and applies it."""

    def __init__(self, descent: Descent, index: int, values: Tensor | None = None) -> None:
        SelfStepping.__init__(self, descent, index)
        Formed.__init__(self, self._start.clone(memory_format=torch.contiguous_format) if values is None else values)
        self._offset = descent.offset(index)

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        values = front(self._values, inputs)
        self._decay(values)
        if self._offset is not None:
            values.addcmul_(front(self._offset, inputs), front(self._negated_lr, inputs))
        values.baddbmm_(self._steps_for(deltas).mT, inputs)

    def moved(self) -> Piece:
        return FormedPiece(self._values.sub_(self._start).flatten(1))


class Projected(Fused):
    """W = start + B Q^T for a shared start. Projecting the inputs on Q leaves only the narrow B to train."""

    def __init__(self, descent: Descent, index: int) -> None:
        subspace = descent.objective.subspace
        assert subspace is not None
        super().__init__(descent, index, descent.lr.new_zeros((descent.k, *subspace.narrow.shapes[index])))
        self._basis, self._shared = subspace.bases[index], self._start[0]

    def forward(self, inputs: Tensor) -> Tensor:
        self._narrow_inputs = self._basis.project(inputs)
        return functional.linear(inputs, self._shared).baddbmm_(self._narrow_inputs, front(self._transposed, inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        return (deltas @ self._shared).add_(self._basis.lift(super().backward(deltas)))

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        super().learn(self._narrow_inputs, deltas)

    def moved(self) -> Piece:
        return FormedPiece(self._values.flatten(1))
