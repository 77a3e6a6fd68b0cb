"""Each unit's gradient in one parameter, kept as the factors of its outer products where that is cheaper.

The norm of a sum of outer products follows from the inner products of their factors, so it needs no gradient to be
formed. This is known as ghost clipping.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

_ROUNDINGS = 4


@dataclass(frozen=True)
class Outer:
    """For each unit, the sum over t of the outer product of `left[:, t]` and `right[:, t]`.

    Attributes:
        left: `[units, t, rows]`. Integers `[units, t]` stand for one-hot vectors, as an embedding's indices do.
        right: `[units, t, columns]`.
    """

    left: Tensor
    right: Tensor

    @property
    def is_indexed(self) -> bool:
        return not self.left.is_floating_point()

    def formed(self, rows: int) -> Tensor:
        units, _, columns = self.right.shape
        if not self.is_indexed:
            return self.left.mT @ self.right
        index = self.left[:, :, None].expand_as(self.right)
        return self.right.new_zeros(units, rows, columns).scatter_add_(1, index, self.right)

    def left_products(self, other: "Outer") -> Tensor:
        """The inner products of its left factors with the other's, `[units, t, s]`."""
        if self.is_indexed and other.is_indexed:
            return self.left[:, :, None] == other.left[:, None, :]
        if self.is_indexed:
            return other.left_products(self).mT
        if other.is_indexed:
            return self.left.gather(2, other.left[:, None, :].expand(-1, self.left.shape[1], -1))
        return self.left @ other.left.mT

    def only(self, units: Tensor) -> "Outer":
        return Outer(self.left[units], self.right[units])

    def add_to(self, matrix: Tensor, factors: Tensor) -> None:
        """Add the units' gradients, each times its factor."""
        factors = factors[:, None, None]
        if self.is_indexed:
            matrix.index_add_(0, self.left.flatten(), (self.right * factors).flatten(0, 1))
        else:
            matrix.addmm_((self.left * factors).flatten(0, 1).mT, self.right.flatten(0, 1))


def patches(inputs: Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    """What a convolution multiplies its weight by: `[units, n, channels, ...]` as `[units, t, channels * kernel]`."""
    if any(padding):
        inputs = functional.pad(inputs, [side for amount in reversed(padding) for side in (amount, amount)])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 3):
        inputs = inputs.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    last = 2 + len(kernel)
    return inputs.movedim(2, last).flatten(last).flatten(1, last - 1)


@dataclass(frozen=True)
class UnitGradients:
    """Those in one parameter: either `formed`, `[units, size]`, or the sum of some `outers` of a matrix."""

    formed: Tensor | None
    outers: list[Outer]

    @classmethod
    def of(cls, parameter: Tensor, formed: Tensor | None, outers: list[Outer]) -> "UnitGradients":
        """`formed` is from the uses of the parameter that are not among the `outers`."""
        terms = sum(outer.right.shape[1] for outer in outers)
        if formed is None and 2 * terms**2 <= parameter.numel():
            return cls(None, outers)
        for outer in outers:
            more = outer.formed(len(parameter))
            formed = more if formed is None else more.add_(formed.reshape(more.shape))
        assert formed is not None
        return cls(formed.reshape(len(formed), -1), [])

    def squared_norms(self) -> Tensor:
        if self.formed is not None:
            norms: Tensor = torch.linalg.vector_norm(self.formed, dim=1)
            return norms.square_()
        if len(self.outers) == 1 and (only := self.outers[0]).right.shape[1] == 1 and not only.is_indexed:
            norms = torch.linalg.vector_norm(only.left, dim=(1, 2)) * torch.linalg.vector_norm(only.right, dim=(1, 2))
            return norms.square_()
        total = torch.zeros(())
        for one in self.outers:
            for other in self.outers:
                terms = one.left_products(other) * (one.right @ other.right.mT)
                # Where large terms cancel, rounding must not make a gradient look shorter than it is.
                margin = _ROUNDINGS * torch.finfo(terms.dtype).eps * terms.abs().sum((1, 2))
                total = terms.sum((1, 2)) + margin + total
        return total

    def only(self, units: Tensor) -> "UnitGradients":
        formed = None if self.formed is None else self.formed[units]
        return replace(self, formed=formed, outers=[outer.only(units) for outer in self.outers])

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """`total` has the parameter's shape."""
        if self.formed is not None:
            total.view(-1).addmv_(self.formed.mT, factors)
        for outer in self.outers:
            outer.add_to(total.view(len(total), -1), factors)
