"""The ways to hold a Linear layer's weight for k clients.

Inputs are `[n, batch, in]` and deltas, the gradients in the outputs, `[n, batch, out]`, for the first n
clients of the block: those that have not finished. The gradient of the weight is deltas^T inputs, and
all but `Formed` take their step without forming it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.moves import FormedPiece, Piece
from fedkeel.kernels.optimizer import Descent


class Weight(ABC):
    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """inputs W^T, as a new tensor."""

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
        return inputs @ self._shared.T

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas @ self._shared


class Formed(Weight):
    """For optimisers that need the gradient itself: momentum, Adam and clipping."""

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, self._values[: len(inputs)].mT)

    def backward(self, deltas: Tensor) -> Tensor:
        return torch.bmm(deltas, self._values[: len(deltas)])

    def learn(self, inputs: Tensor, deltas: Tensor) -> Tensor:
        return torch.bmm(deltas.mT, inputs)


class SelfStepping(Weight):
    """A weight that takes plain SGD steps by itself."""

    def __init__(self, descent: Descent, index: int) -> None:
        self._start = descent.starts[index]
        self._offset = None if descent.offsets is None else descent.offsets[index]
        self._negated_lr = (descent.lr * -descent.rate(index)).view(-1, 1, 1)
        decay = descent.rule.weight_decay + descent.objective.pull
        self._retained = 1 + decay * self._negated_lr if decay else None

    @abstractmethod
    def moved(self) -> Piece: ...

    def _step(self, values: Tensor, inputs: Tensor, deltas: Tensor) -> None:
        n = len(inputs)
        values, negated_lr = values[:n], self._negated_lr[:n]
        if self._retained is not None:
            values.mul_(self._retained[:n])
        if self._offset is not None:
            values.addcmul_(self._offset[:n], negated_lr)
        values.baddbmm_((deltas * negated_lr).mT, inputs)


class Fused(SelfStepping):
    """Each client has its own matrix, and one matrix product both computes the gradient and applies it."""

    def __init__(self, descent: Descent, index: int) -> None:
        super().__init__(descent, index)
        self._values = self._start.clone(memory_format=torch.contiguous_format)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, self._values[: len(inputs)].mT)

    def backward(self, deltas: Tensor) -> Tensor:
        return torch.bmm(deltas, self._values[: len(deltas)])

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        self._step(self._values, inputs, deltas)

    def moved(self) -> Piece:
        return FormedPiece(self._values.sub_(self._start).flatten(1))


class Projected(SelfStepping):
    """W = start + B Q^T for a shared start. Projecting the inputs on Q leaves only the narrow B to train."""

    def __init__(self, descent: Descent, index: int) -> None:
        super().__init__(descent, index)
        subspace = descent.objective.subspace
        assert subspace is not None
        self._basis, self._shared = subspace.bases[index], self._start[0]
        self._values = self._start.new_zeros((descent.k, *subspace.narrow.shapes[index]))

    def forward(self, inputs: Tensor) -> Tensor:
        self._narrow_inputs = self._basis.project(inputs)
        return (inputs @ self._shared.T).baddbmm_(self._narrow_inputs, self._values[: len(inputs)].mT)

    def backward(self, deltas: Tensor) -> Tensor:
        return (deltas @ self._shared).add_(self._basis.lift(torch.bmm(deltas, self._values[: len(deltas)])))

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        self._step(self._values, self._narrow_inputs, deltas)

    def moved(self) -> Piece:
        return FormedPiece(self._values.flatten(1))


class Factored(SelfStepping):
    """W = start + S^T A, where A holds every input seen so far and S the scaled deltas that went with them.

    No client's matrix ever exists. All share one large product with `start`, and each adds a correction
    whose cost grows with its rows, so this pays while those are fewer than the layer is wide.
    """

    def __init__(self, descent: Descent, index: int, rows: int) -> None:
        super().__init__(descent, index)
        self._shared = self._start[0]
        out_width, in_width = self._shared.shape
        self._inputs = self._shared.new_empty((descent.k, rows, in_width))
        self._steps = self._shared.new_empty((descent.k, rows, out_width))
        self._squares = self._shared.new_zeros(descent.k)
        self._seen = 0

    def forward(self, inputs: Tensor) -> Tensor:
        n, seen, end = len(inputs), self._seen, self._seen + inputs.shape[1]
        self._inputs[:n, seen:end] = inputs
        self._gram = torch.bmm(inputs, self._inputs[:n, :end].mT)
        outputs = inputs @ self._shared.T
        if seen:
            self._correction = torch.bmm(self._gram[:, :, :seen], self._steps[:n, :seen])
            outputs += self._correction
        return outputs

    def backward(self, deltas: Tensor) -> Tensor:
        n, seen = len(deltas), self._seen
        gradient = deltas @ self._shared
        if seen:
            gradient.baddbmm_(torch.bmm(deltas, self._steps[:n, :seen].mT), self._inputs[:n, :seen])
        return gradient

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        n, seen, end = len(inputs), self._seen, self._seen + inputs.shape[1]
        steps, squares = deltas * self._negated_lr[:n], self._squares[:n]
        if seen and self._retained is not None:
            # A pull towards the start shrinks all that has been added to it.
            retained = self._retained[:n]
            self._steps[:n, :seen] *= retained
            self._correction *= retained
            squares *= retained.view(-1).square()
        self._steps[:n, seen:end] = steps
        if n < len(self._steps):
            self._steps[n:, seen:end] = 0
            self._inputs[n:, seen:end] = 0
        # |old + new|^2 = |old|^2 + <2 old + new, new>, from products that the forward pass has made.
        own = self._gram[:, :, seen:]
        reach = self._correction.baddbmm_(own, steps, beta=2) if seen else torch.bmm(own, steps)
        squares += reach.mul_(steps).sum((1, 2))
        self._seen = end

    def moved(self) -> Piece:
        return _FactoredPiece(self._steps, self._inputs, self._squares.clamp_(min=0))


@dataclass(frozen=True)
class _FactoredPiece:
    steps: Tensor
    inputs: Tensor
    known_squares: Tensor

    @property
    def width(self) -> int:
        return self.steps.shape[2] * self.inputs.shape[2]

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes + self.inputs.nbytes

    def squares(self) -> Tensor:
        return self.known_squares

    def dots(self, vector: Tensor) -> Tensor:
        return (self.inputs @ vector.view(self.steps.shape[2], -1).T).mul_(self.steps).sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        return ((self.steps * weights.view(-1, 1, 1)).flatten(0, 1).T @ self.inputs.flatten(0, 1)).view(-1)

    def select(self, rows: Tensor) -> Piece:
        return _FactoredPiece(self.steps[rows], self.inputs[rows], self.known_squares[rows])

    def form(self) -> Tensor:
        return torch.bmm(self.steps.mT, self.inputs).flatten(1)
