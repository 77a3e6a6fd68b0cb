"""One client's weights, gradients and optimiser, in the order in which a compiled step holds them."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.layout import Layout
from fedkeel.kernels.compiled.structs import COptimizer, fields
from fedkeel.kernels.graph.views import Array, dense_strides
from fedkeel.kernels.optimizer import Descent

_ALIGNMENT = 16
_PARAMETER = np.dtype(
    [(name, np.int64) for name in ("flat_at", "held_at", "outer", "rows", "columns", "is_stepped", "steps")]
    + [("rate", np.float64), ("decay", np.float64)]
)


class _Client(ctypes.Structure):
    _fields_ = (
        ("optimizer", COptimizer),
        *fields(c_double, "lr clip"),
        *fields(c_void_p, "values gradients offsets first second"),
    )


def starts_of(layout: Layout) -> list[int]:
    """Where each parameter begins, and where the last one ends. Each begins a line of the cache."""
    return np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in layout.sizes)]).tolist()  # type: ignore[no-any-return]


def _as_transposition(array: Array) -> tuple[int, int, int]:
    """The sizes of three runs of its axes, of which the last two have changed places in memory."""
    rank = len(array.shape)
    for first, second in ((0, 0), (1, 2), (0, 1)) if rank > 2 else ((0, 0),):
        if array.strides == dense_strides(array.shape, [*range(first), *range(second, rank), *range(first, second)]):
            return math.prod(array.shape[:first]), math.prod(array.shape[first:second]), math.prod(array.shape[second:])
    raise AssertionError(array)


class Weights:
    """One thread's. Its vectors serve one client after another."""

    def __init__(self, layout: Layout, arrays: Sequence[Array], runtime: ctypes.CDLL) -> None:
        self._layout, self._runtime = layout, runtime
        *starts, size = starts_of(layout)
        self._table = table = np.zeros(len(arrays), _PARAMETER)
        table["flat_at"], table["held_at"] = np.cumsum([0, *layout.sizes[:-1]]), starts
        table["outer"], table["rows"], table["columns"] = zip(*map(_as_transposition, arrays), strict=True)
        self._parameters = c_void_p(table.ctypes.data), c_int64(len(table))
        self.values, self.gradients = (torch.zeros(size, dtype=arrays[0].dtype) for _ in range(2))
        self._others: dict[str, Tensor] = {}
        self._client = _Client()
        self.offsets: Tensor | None = None
        self._reached: Sequence[bool] | None = None

    def load(self, held: Tensor, flat: Tensor) -> None:
        flat = flat.to(held.dtype).contiguous()
        self._runtime.load_weights(*self._parameters, c_void_p(held.data_ptr()), c_void_p(flat.data_ptr()))

    def store(self, held: Tensor, flat: Tensor | None = None, less: Tensor | None = None) -> Tensor:
        """In PyTorch's order, in `flat` if that is given."""
        flat = held.new_empty(self._layout.size) if flat is None else flat
        less = None if less is None else less.to(held.dtype).contiguous()
        addresses = (c_void_p(None if each is None else each.data_ptr()) for each in (flat, held, less))
        self._runtime.store_weights(*self._parameters, *addresses)
        return flat

    def _vector(self, name: str) -> Tensor:
        if name not in self._others:
            self._others[name] = torch.zeros_like(self.values)
        return self._others[name]

    def prepare(self, descent: Descent) -> None:
        """For a block's clients."""
        rule, indices = descent.rule, range(len(self._table))
        self._descent, self._reached = descent, None
        offsets = [descent.offset(i) if descent.has_offset else None for i in indices]
        self._has_offset = [offset is not None for offset in offsets]
        self.offsets = None
        if descent.has_offset:
            pairs = zip(offsets, self._layout.sizes, strict=True)
            parts = [self.values.new_zeros(descent.k, size) if part is None else part for part, size in pairs]
            self.offsets = torch.cat([part.reshape(descent.k, -1) for part in parts], 1).to(self.values.dtype)
        self._table["rate"] = [descent.rate(i) for i in indices]
        self._moments = ["first", "second"] if rule.optimizer == "adam" else ["first"] * bool(rule.momentum)
        self._client = _Client(
            COptimizer.of(rule), 0, rule.clip or 0, self.values.data_ptr(), self.gradients.data_ptr()
        )
        for name in [*self._moments, *["offsets"] * descent.has_offset]:
            setattr(self._client, name, self._vector(name).data_ptr())

    def begin(self, client: int, start: Tensor, lr: float) -> None:
        self.load(self.values, start)
        self._client.lr = lr
        self._table["steps"] = 0
        for name in self._moments:
            self._others[name].zero_()
        if self.offsets is not None:
            self.load(self._others["offsets"], self.offsets[client])

    def step(self, reached: Sequence[bool]) -> None:
        """As `optimizer.step`, where `reached` says which parameters took part in the loss."""
        self._runtime.step_weights(*self.arguments(reached))

    def arguments(self, reached: Sequence[bool]) -> tuple[object, ...]:
        """Those with which C steps."""
        if reached is not self._reached:
            descent, self._reached = self._descent, reached
            for i, (row, has_gradient) in enumerate(zip(self._table, reached, strict=True)):
                row["is_stepped"] = descent.trains(i) and (has_gradient or self._has_offset[i])
                row["decay"] = descent.decay(i) if has_gradient else descent.pull(i)
                if not has_gradient:
                    self.gradients[row["held_at"] :][: self._layout.sizes[i]] = 0
        return *self._parameters, ctypes.byref(self._client)
