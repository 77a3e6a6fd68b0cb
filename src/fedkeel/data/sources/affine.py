"""Clients that are affine operators rather than rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.options import File
from fedkeel.data.examples import as_tensor
from fedkeel.data.npz import read_npz
from fedkeel.data.source import Source
from fedkeel.errors import DataError


@dataclass(frozen=True)
class AffineOperators:
    """Client i's operator is `matrices[i] @ x + offsets[i]`. All is float64."""

    matrices: Tensor
    offsets: Tensor
    start: Tensor
    weights: Tensor


@dataclass(frozen=True, kw_only=True)
class OperatorSource(Source):
    """A source of clients that hold no rows."""

    def read(self, seed: int = 0) -> AffineOperators:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Affine(OperatorSource):
    """An .npz with A [n, d, d] and b [n, d], and optionally x0 and weights.

    Args:
        path: The file. Client i's operator is `A[i] @ x + b[i]`.
    """

    name = "affine"
    path: File

    def read(self, seed: int = 0) -> AffineOperators:
        arrays = read_npz(self.path, ("A", "b"), ("x0", "weights"))
        tensors = {name: as_tensor(array, f"{self.path}: {name}").double() for name, array in arrays.items()}
        matrices = tensors["A"]
        if matrices.dim() != 3 or matrices.shape[1] != matrices.shape[2] or not matrices.numel():
            raise DataError(f"{self.path}: A should have shape [n, d, d], not {list(matrices.shape)}.")
        n, d, _ = matrices.shape
        tensors = {"x0": matrices.new_zeros(d), "weights": matrices.new_ones(n)} | tensors
        for name, shape in (("b", [n, d]), ("x0", [d]), ("weights", [n])):
            if list(tensors[name].shape) != shape:
                raise DataError(f"{self.path}: {name} should have shape {shape}, not {list(tensors[name].shape)}.")
        weights = tensors["weights"]
        if not (torch.isfinite(weights).all() and weights.min() >= 0 and weights.sum() > 0):
            raise DataError(f"{self.path}: weights should be finite, not negative, and not all zero.")
        if not torch.isfinite(tensors["x0"]).all():
            raise DataError(f"{self.path}: x0 should be finite.")
        return AffineOperators(matrices, tensors["b"], tensors["x0"], weights)
