"""One client's large products and convolutions on several threads, with the bits that one thread gives.

PyTorch's own threads would not do: MKL and oneDNN then cut some sums into a part for each thread. Here only an
operation's outputs are cut, and each part runs on one thread. A library may still choose another routine for a part
than for the whole, so a way of cutting is used only at shapes where it gave the same bits on random numbers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.core.dispatch import Operation, ThreadMode
from fedkeel.core.workers import side_by_side, spare_threads
from fedkeel.kernels.watching import graph_of

_LEAST_MULTIPLICATIONS = 12_000_000
"""In a part. With fewer, handing it to another thread would take much of the time that it saves."""
_USES_BEFORE_A_CHECK = 3
"""A check costs as much as a few calls, which a shape that is rare would not repay."""
_CHANNELS_IN_A_VECTOR = 16
_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d

aten = torch.ops.aten
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class _Part:
    """A call of the same operation on less.

    Attributes:
        cuts: By an argument's position, the dimension in which it is cut to `span`.
        places: The same for each output that it gives.
        changed: Arguments that it replaces.
    """

    span: slice
    cuts: dict[int, int]
    places: dict[int, int]
    changed: dict[int, Any]

    def of(self, tensor: Tensor | None, dimension: int | None) -> Any:
        return tensor if tensor is None or dimension is None else tensor[(*[slice(None)] * dimension, self.span)]

    def run(self, operation: Operation, arguments: Arguments, outputs: list[Tensor | None]) -> None:
        own = [self.changed.get(i, self.of(each, self.cuts.get(i))) for i, each in enumerate(arguments)]
        found = _listed(operation(*own))
        for index, dimension in self.places.items():
            if outputs[index] is not None:
                self.of(outputs[index], dimension).copy_(found[index])


def _listed(outputs: Any) -> list[Any]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _parts(
    length: int, count: int, cuts: dict[int, int], places: dict[int, int], unit: int = 1, changed: Any = None
) -> list[_Part]:
    size = unit * math.ceil(length / count / unit)
    return [_Part(slice(at, at + size), cuts, places, changed or {}) for at in range(0, length, size)]


def _product(arguments: Arguments, threads: int) -> Iterator[list[_Part]]:
    *added, left, right = arguments
    if all(term.shape == right.shape[1:] for term in added):
        count = min(threads, left.numel() * right.shape[1] // _LEAST_MULTIPLICATIONS) or 1
        of_columns = {len(added) + 1: 1} | ({0: 0} if added else {})
        by_rows = _parts(len(left), count, {len(added): 0}, {0: 0}, 4)
        by_columns = _parts(right.shape[1], count, of_columns, {0: 1}, _CHANNELS_IN_A_VECTOR)
        yield from (by_rows, by_columns) if len(left) > right.shape[1] else (by_columns, by_rows)


def _batch_of_products(arguments: Arguments, threads: int) -> Iterator[list[_Part]]:
    left, right = arguments
    count = min(threads, left.numel() * right.shape[2] // _LEAST_MULTIPLICATIONS) or 1
    yield _parts(len(left), count, {0: 0, 1: 0}, {0: 0})


def _convolution(arguments: Arguments, threads: int) -> Iterator[list[_Part]]:
    x, weight, _, stride, _, _, transposed, _, groups = arguments
    count = min(threads, x.numel() // x.shape[1] * weight.numel() // math.prod(stride) // _LEAST_MULTIPLICATIONS) or 1
    # Each part lays out again whatever it is given whole.
    if groups == 1 and not transposed and weight.numel() > x.numel():
        yield _parts(len(weight), count, {1: 0, 2: 0}, {0: 1}, _CHANNELS_IN_A_VECTOR)
    yield _parts(len(x), count, {0: 0}, {0: 0})


def _convolution_backward(arguments: Arguments, threads: int) -> Iterator[list[_Part]]:
    """The inputs' gradient is cut by rows. The weights' is a sum over rows, and so is cut by output channels."""
    gradient, x, weight, _, _, _, _, transposed, _, groups, (to_inputs, *to_weights) = arguments
    each = gradient.numel() // gradient.shape[1] * weight.numel() // _LEAST_MULTIPLICATIONS
    if min(threads, each * (to_inputs + any(to_weights))) < 2:
        return
    count = min(each or 1, math.ceil(threads / 2) if to_inputs and any(to_weights) else threads)
    by_channels = min(each or 1, threads) if weight.numel() > x.numel() else count

    def of_inputs(count: int) -> list[_Part]:
        return _parts(len(x), count, {0: 0, 1: 0}, {0: 0}, changed={10: [True, False, False]}) if to_inputs else []

    def of_weights(count: int) -> list[_Part]:
        changed: dict[int, Any] = {10: [False, *to_weights]}
        if count == 1 or groups > 1 or transposed:
            return [_Part(slice(None), {}, {1: 0, 2: 0}, changed)] * any(to_weights)
        parts = _parts(len(weight), count, {0: 1, 2: 0}, {1: 0, 2: 0}, _CHANNELS_IN_A_VECTOR, changed | {3: None})
        return parts * any(to_weights)

    yield of_weights(by_channels) + of_inputs(count)
    yield of_weights(1) + of_inputs(count)
    yield of_weights(1) + of_inputs(1)


_WAYS: dict[Operation, Callable[[Arguments, int], Iterator[list[_Part]]]] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.bmm.default: _batch_of_products,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
"""For each operation, the ways to cut it for some threads, with the best first."""


@dataclass(frozen=True)
class _Cut:
    """`like` has the whole operation's outputs on the meta device, since their strides decide what follows them."""

    parts: list[_Part]
    like: list[Tensor | None]

    def run(self, operation: Operation, arguments: Arguments) -> list[Tensor | None]:
        outputs = [None if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in self.like]
        side_by_side([partial(part.run, operation, arguments, outputs) for part in self.parts])
        return outputs


def _form(value: Any) -> Any:
    """All that a library's choice of routine could follow from."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.data_ptr() % 64
    return tuple(value) if isinstance(value, list) else value


def _made_up(value: Any, generator: np.random.Generator) -> Any:
    """Real numbers, with their many zeros, could hide a change in the order of a sum."""
    if not isinstance(value, Tensor):
        return value
    offset = value.data_ptr() % 64 // value.element_size()
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    numbers = generator.random(length, np.float32 if value.dtype == torch.float32 else np.float64)
    return torch.from_numpy(numbers).sub(0.5).as_strided(value.shape, value.stride(), offset)


def _checked_cut(operation: Operation, arguments: Arguments, threads: int) -> _Cut | None:
    if not (ways := [parts for parts in _WAYS[operation](arguments, threads) if len(parts) > 1]):
        return None
    generator = np.random.default_rng(0)
    made_up = tuple(_made_up(each, generator) for each in arguments)
    expected = _listed(operation(*made_up))
    like = [
        None if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in expected
    ]
    for cut in (_Cut(parts, like) for parts in ways):
        given = {index for part in cut.parts for index in part.places}
        if all(whole is None or index in given for index, whole in enumerate(expected)):
            found = zip(expected, cut.run(operation, made_up), strict=True)
            if all(whole is None or torch.equal(whole, joined) for whole, joined in found):  # type: ignore[arg-type]
                return cut
    return None


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0
    return is_dense and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def _multiplications(node: Any) -> int:
    """About how many each gradient of a node of autograd's graph takes, or 0 if it is of another kind."""
    match node.name():
        case "ConvolutionBackward0":
            inner = math.prod(node._saved_weight.shape[1:])
        case "AddmmBackward0" | "MmBackward0":
            inner = node._saved_mat2_sym_sizes[0]
        case "BmmBackward0":
            inner = node._saved_self.shape[2] if node._saved_mat2 is None else node._saved_mat2.shape[1]
        case _:
            return 0
    return int(inner * math.prod(node._input_metadata[0].shape))


class Splitter(ThreadMode):
    """Cuts the operations of one module's large layers.

    It is active only within those, since some of PyTorch's functions take other steps when any mode is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._uses: dict[Any, int] = {}
        self._cuts: dict[Any, _Cut | None] = {}
        self._has_large_nodes: dict[int, bool] = {}

    @staticmethod
    def has_threads() -> bool:
        return spare_threads() > 1 and torch.get_num_threads() == 1

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs or operation not in _WAYS or not all(_is_plain(each) for each in args if isinstance(each, Tensor)):
            return operation(*args, **kwargs or {})
        key = operation, spare_threads(), *map(_form, args)
        if key not in self._cuts:
            self._uses[key] = self._uses.get(key, 0) + 1
            if self._uses[key] > _USES_BEFORE_A_CHECK:
                self._cuts[key] = _checked_cut(operation, args, spare_threads())
        if (cut := self._cuts.get(key)) is None:
            return operation(*args)
        outputs = cut.run(operation, args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def attach_to_layers(self, module: nn.Module) -> None:
        """For the forward passes of a copy of the module."""

        def forward(layer: nn.Module, input: Any) -> Any:
            weight: Any = layer.weight
            is_large = type(input) is Tensor and input.numel() * weight.numel() >= least * weight.shape[1]
            if not (is_large and self.has_threads()):
                return type(layer).forward(layer, input)
            with self:
                return type(layer).forward(layer, input)

        least = 2 * _LEAST_MULTIPLICATIONS
        for layer in module.modules():
            if type(layer) in _LAYERS and "forward" not in vars(layer):
                layer.forward = MethodType(forward, layer)

    def attach_to_graph(self, loss: Tensor, rows: int) -> None:
        """For its backward pass."""

        def enter(_: Any) -> None:
            self.__enter__()

        if self._has_large_nodes.get(rows, True):
            large = [node for node in graph_of(loss) if _multiplications(node) >= _LEAST_MULTIPLICATIONS]
            self._has_large_nodes[rows] = bool(large)
            for node in large:
                node.register_prehook(enter)
                node.register_hook(self.__exit__)
