"""An operation that is left to PyTorch: one that draws random numbers, or that has no lowering."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from fedkeel.core.dispatch import Operation
from fedkeel.kernels.graph.formulas import Expression
from fedkeel.kernels.graph.instructions import Instructions, PythonCall
from fedkeel.kernels.graph.nodes import Node
from fedkeel.kernels.graph.views import Array, order_of


class Call(Node):
    """Its tensors are laid out as they were in the trace, since the order of random draws follows the memory.

    Args:
        arguments: The positional and the keyword ones, as they were traced.
        inputs: A node for each tensor among those.
        results: The tensors that it gave.
        rows: Those of the batch, if it draws random numbers.

    Attributes:
        batch_axis: If it only fills a tensor with random numbers, the axis along which that seems to be padded.
    """

    reads_arrays = True

    def __init__(
        self, operation: Operation, arguments: Any, inputs: Sequence[Node], results: Sequence[Tensor], rows: int | None
    ) -> None:
        super().__init__(results[0].shape, results[0].dtype, inputs, object())
        self.is_constant = False
        self.operation, self.draws = operation, rows is not None
        self._in_place = operation._schema.is_mutable
        leaves, self._structure = pytree.tree_flatten(arguments)
        self._orders = [order_of(Array.holding(leaf).strides) for leaf in leaves if isinstance(leaf, Tensor)]
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.batch_axis = _batch_axis(self.shape, rows) if rows and self._in_place and len(inputs) == 1 else None
        self.results = [
            Array.new(tuple(each.shape), each.dtype, order_of(Array.holding(each).strides)) for each in results
        ]

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        def passed(position: int, value: Expression) -> Array:
            if position == 0 and self._in_place:
                code.assign(self.results[0], value)
                return self.results[0]
            is_constant = isinstance(value, Array) and value.buffer.constant is not None
            if isinstance(value, Array) and is_constant and min(value.strides, default=0) >= 0:
                return value
            return code.copy(value, self._orders[position])

        operands = [passed(position, value) for position, value in enumerate(inputs)]
        code.steps.append(PythonCall(self._call, [*operands, *(() if self._in_place else self.results)]))
        for result in self.results:
            result.buffer.is_seen_by_python = True
        return self.results[0]

    def _call(self, tensors: list[Tensor], filled: Fraction) -> None:
        if filled < 1 and self.batch_axis is not None:
            # It draws as many numbers as it would without padding, so that later draws are the same too.
            real = tensors[0].zero_().narrow(self.batch_axis, 0, int(tensors[0].shape[self.batch_axis] * filled))
            real.copy_(self._apply([real.clone(), *tensors[1:]])[0])
        elif self._in_place:
            self._apply(tensors)
        else:
            for target, result in zip(tensors[len(self.inputs) :], self._apply(tensors), strict=True):
                target.copy_(result)

    def _apply(self, tensors: list[Tensor]) -> list[Tensor]:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return [each for each in pytree.tree_leaves(self.operation(*args, **kwargs)) if isinstance(each, Tensor)]


def _batch_axis(shape: tuple[int, ...], rows: int) -> int | None:
    """A guess, which `padding.py` checks."""
    return shape.index(rows) if rows in shape else 0 if shape and shape[0] % rows == 0 else None


class Result(Node):
    """One of the tensors that a call gives."""

    def __init__(self, call: Call, position: int) -> None:
        self._array = call.results[position]
        super().__init__(self._array.shape, self._array.dtype, [call], position)

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return self._array
