"""Linear layers whose clients never get a matrix of their own.

Plain SGD adds `steps^T inputs` to a weight, where steps are the deltas times minus the rate. Keeping those
two factors turns a forward pass into one large product with the start, plus a correction from each
client's earlier rows. That pays while a client has fewer rows than the layer is wide.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.arrays import Ints
from fedkeel.core.moves import FormedPiece, Piece
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.stack.weights import SelfStepping, front


def most_factored_rows(shape: tuple[int, ...]) -> int:
    """The most rows for which the two factors of a client's move are smaller than the matrix."""
    return math.prod(shape) // sum(shape)


@dataclass(frozen=True)
class FactoredPiece:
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
        return functional.linear(self.inputs, vector.view(self.steps.shape[2], -1)).mul_(self.steps).sum((1, 2))

    def combine(self, weights: Tensor, out: Tensor) -> None:
        steps = (self.steps * weights.view(-1, 1, 1)).flatten(0, 1)
        torch.mm(steps.T, self.inputs.flatten(0, 1), out=out.view(steps.shape[1], -1))

    def select(self, rows: Tensor) -> Piece:
        return FactoredPiece(self.steps[rows], self.inputs[rows], self.known_squares[rows])

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        line = self.inputs.shape[2]
        first, last = start // line, (stop - 1) // line
        # Within one line of the matrix, the rest of that line is not needed either.
        begin, end = (start % line, stop - first * line) if first == last else (0, line)
        lines = torch.bmm(self.steps[rows, :, first : last + 1].mT, self.inputs[rows, :, begin:end]).flatten(1)
        return lines.narrow(1, start - first * line - begin, stop - start)

    def form(self) -> Tensor:
        return torch.bmm(self.steps.mT, self.inputs).flatten(1)


class Factored(SelfStepping):
    """A factored weight for any layer, if clients share their start and only a pull to it acts beside the loss."""

    def __init__(self, descent: Descent, index: int, rows: int) -> None:
        super().__init__(descent, index)
        self._shared = self._start[0]
        out_width, in_width = self._shared.shape
        self._inputs = self._shared.new_zeros((descent.k, rows, in_width))
        self._steps = self._shared.new_zeros((descent.k, rows, out_width))
        self._squares = self._shared.new_zeros(descent.k)
        self._seen = 0

    def forward(self, inputs: Tensor) -> Tensor:
        batch, seen = inputs.shape[1], self._seen
        known = front(self._inputs, inputs)[:, : seen + batch]
        known[:, seen:] = inputs
        earlier, self._own_gram = torch.bmm(inputs, known.mT).split((seen, batch), 2)
        outputs = functional.linear(inputs, self._shared)
        if seen:
            self._earlier_steps = front(self._steps, inputs)[:, :seen]
            self._correction = torch.bmm(earlier, self._earlier_steps)
            outputs += self._correction
        return outputs

    def backward(self, deltas: Tensor) -> Tensor:
        gradient = deltas @ self._shared
        if self._seen:
            gradient.baddbmm_(torch.bmm(deltas, self._earlier_steps.mT), front(self._inputs, deltas)[:, : self._seen])
        return gradient

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        seen, end = self._seen, self._seen + inputs.shape[1]
        squares = front(self._squares, deltas)
        if seen and self._retained is not None:
            self._decay(self._earlier_steps)
            self._decay(self._correction)
            squares *= front(self._retained, deltas).view(-1).square()
        steps = self._steps_for(deltas, out=front(self._steps, deltas)[:, seen:end])
        # |old + new|^2 = |old|^2 + <2 old + new, new>, from products that the forward pass has made.
        reach = self._correction.baddbmm_(self._own_gram, steps, beta=2) if seen else torch.bmm(self._own_gram, steps)
        squares += reach.mul_(steps).sum((1, 2))
        self._seen = end

    def moved(self) -> Piece:
        return FactoredPiece(self._steps, self._inputs, self._squares.clamp_(min=0))


class FirstFactored(SelfStepping):
    """A factored weight for the first layer, whose inputs for all steps are known beforehand, under any objective.

    Apart from the loss, s steps move the weight by `1 + retained + ... + retained^(s - 1)` times what the
    first does. So each wide matrix is multiplied once, by all the rows together, and a step costs only
    its correction.

    Args:
        inputs: Each client's batches side by side, `[k, rows, in]`.
        sizes: Of those batches, `[steps, k]`.
    """

    def __init__(self, descent: Descent, index: int, inputs: Tensor, sizes: Ints) -> None:
        super().__init__(descent, index)
        shared = descent.objective.start.dim() == 1
        self._outputs = functional.linear(inputs, self._start[0]) if shared else torch.bmm(inputs, self._start.mT)
        subspace = descent.objective.subspace
        self._inputs = inputs if subspace is None else subspace.bases[index].project(inputs)
        self._gram = torch.bmm(self._inputs, self._inputs.mT)
        self._steps = torch.zeros_like(self._outputs)
        self._slope = descent.slope(index)
        if self._slope is not None:
            numbers = inputs.new_tensor(np.arange(len(sizes))).view(1, -1, 1)
            step_of_row = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes.max(1))).to(inputs.device)
            powers = (1 if self._retained is None else self._retained) ** numbers
            lengths = torch.where(inputs.new_tensor(sizes.T).unsqueeze(2) > 0, powers * self._negated_lr, 0)
            self._reach = lengths.sum(1, keepdim=True)
            self._outputs.addcmul_(
                torch.bmm(self._inputs, self._slope.mT), (lengths.cumsum(1) - lengths)[:, step_of_row]
            )
        self._seen = 0

    def forward(self, inputs: Tensor) -> Tensor:
        n, batch, _ = inputs.shape
        seen = self._seen
        outputs = self._outputs[:n, seen : seen + batch]
        if not seen:
            return outputs.clone(memory_format=torch.contiguous_format)
        return torch.baddbmm(outputs, self._gram[:n, seen : seen + batch, :seen], self._steps[:n, :seen])

    def backward(self, deltas: Tensor) -> Tensor:
        raise NotImplementedError("nothing lies below the first layer")

    def learn(self, inputs: Tensor, deltas: Tensor) -> None:
        n, batch, _ = deltas.shape
        seen = self._seen
        if seen and self._retained is not None:
            self._decay(self._steps[:n, :seen])
        self._steps_for(deltas, out=self._steps[:n, seen : seen + batch])
        self._seen += batch

    def moved(self) -> Piece:
        if self._slope is not None:
            return FormedPiece((self._slope * self._reach).baddbmm_(self._steps.mT, self._inputs).flatten(1))
        squares = torch.bmm(self._steps, self._steps.mT).mul_(self._gram).sum((1, 2))
        return FactoredPiece(self._steps, self._inputs, squares.clamp_(min=0))
