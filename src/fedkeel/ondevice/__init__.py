"""The proximal step for an affine operator, in half precision. It needs only NumPy.

The inverse is made here, by LAPACK. Each solve runs in the device runtime, whose C is in `runtime/`, or in NumPy if the
installation had no compiler to build that.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkeel.errors import Error
from fedkeel.ondevice import library

__all__ = ["ProximalSolver", "Solution"]

_WORST_CONDITION = 1e4
_SHRINKAGES = (1, 0.8, 0.8**2, 0.8**3)
_MOST_FEATURES = 4096

_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Solution:
    """One proximal point.

    Attributes:
        z: The point, in float32.
        error: A bound on its distance to the exact solution, relative to `|z|`.
        degraded: float16 overflowed or missed the tolerance, so float32 was used.
    """

    z: NDArray[np.float32]
    error: float
    degraded: bool


class ProximalSolver:
    """Minimises `|z - v|^2 + lam |W z + u|^2` over z, for one W and any number of v and u.

    That is `(I + lam W^T W) z = v - lam W^T u`. The matrix is inverted once, and kept in float16.

    Args:
        matrix: W, `[m, d]`.
        lam: While the system's condition number is over 1e4, this is multiplied by 0.8, three times at most.
        block: Without the device runtime, apply this many rows of the inverse at a time. The runtime takes one.
        tolerance: The largest `Solution.error` to accept.

    Attributes:
        lam: As an attribute, it is the value in use.
        condition: The system's condition number at that value.

    >>> ProximalSolver([[1, 0], [0, 0]], lam=1).solve(v=[3, 3], u=[1, 0])
    Solution(z=array([1., 3.], dtype=float32), error=0.0, degraded=False)
    """

    def __init__(self, matrix: ArrayLike, lam: float, *, block: int | None = None, tolerance: float = 1e-2) -> None:
        self._matrix = _finite("matrix", matrix)
        if self._matrix.ndim != 2 or not self._matrix.size:
            raise Error(f"matrix should have rows and columns, not the shape {self._matrix.shape}.")
        features = self._matrix.shape[1]
        if features > _MOST_FEATURES:
            raise Error(f"matrix has {features:,} columns, and a dense inverse is kept for {_MOST_FEATURES:,} at most.")
        if block is not None and not (isinstance(block, Integral) and block > 0):
            raise Error(f"block should be a positive number of rows, not {block!r}.")
        self._block, self._tolerance = block or features, _positive("tolerance", tolerance)
        self.lam, self.condition = self._guarded(_positive("lam", lam))
        self._inverses: dict[type[np.floating[Any]], library.Inverse] = {np.float16: self._invert(np.float16)}

    def solve(self, v: ArrayLike, u: ArrayLike) -> Solution:
        """The proximal point of `v`, `[d]`, for the operator `W z + u`, where `u` is `[m]`."""
        rows, features = self._matrix.shape
        v, u = _finite("v", v, (features,)), _finite("u", u, (rows,))
        attempt = self._in_numpy if library.library() is None else self._in_runtime
        # An overflow shows as an error that is not finite.
        with np.errstate(all="ignore"):
            for precision in (np.float16, np.float32):
                if precision not in self._inverses:
                    self._inverses[precision] = self._invert(precision)
                z, error = attempt(v, u, precision)
                if error <= self._tolerance:
                    return Solution(z.astype(np.float32), error, degraded=precision is np.float32)
        if not np.isfinite(error):
            raise Error("v - lam W^T u is outside the range of float32. Rescale v and u.")
        raise Error(f"Even float32 leaves an error of up to {error:.1e}, over the tolerance of {self._tolerance:g}.")

    def _guarded(self, lam: float) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            gram = lam * (self._matrix.T @ self._matrix)
        if not np.isfinite(gram).all():
            raise Error("lam W^T W overflows. Scale the matrix or lam down.")
        least, most = np.linalg.eigvalsh(gram)[[0, -1]].clip(0)
        for shrinkage in _SHRINKAGES:
            condition = float((1 + shrinkage * most) / (1 + shrinkage * least))
            if condition <= _WORST_CONDITION:
                return lam * shrinkage, condition
        safe = lam * (_WORST_CONDITION - 1) / (most - _WORST_CONDITION * least)
        raise Error(
            f"I + lam W^T W has the condition number {condition:.3g}, over {_WORST_CONDITION:g}, even with lam lowered "
            f"from {lam:g} to {lam * shrinkage:g}. Use a lam under {safe:.4g}, or scale the matrix down."
        )

    def _invert(self, precision: type[np.floating[Any]]) -> tuple[NDArray[np.floating[Any]], float]:
        """The inverse, whose entries are at most 1 in size, and a bound on the norm of what rounding took from it."""
        system = self.lam * (self._matrix.T @ self._matrix)
        system[np.diag_indices_from(system)] += 1
        exact = np.linalg.inv(system)
        stored = exact.astype(precision, order="C")
        exact -= stored
        return stored, float(np.linalg.norm(exact))

    def _in_runtime(self, v: _Floats, u: _Floats, precision: type[np.floating[Any]]) -> tuple[NDArray[Any], float]:
        single = self._inverses[np.float32] if precision is np.float32 else None
        return library.solve_proximal(self._matrix, self.lam, self._inverses[np.float16], single, v, u, self._tolerance)

    def _in_numpy(self, v: _Floats, u: _Floats, precision: type[np.floating[Any]]) -> tuple[NDArray[Any], float]:
        target = v - self.lam * (u @ self._matrix)
        inverse, rounding = self._inverses[precision]
        z = self._apply(inverse, target.astype(precision)).astype(np.float64)
        residual = target - z - self.lam * (self._matrix @ z @ self._matrix)
        if not residual.any():
            return z, 0.0
        residual /= np.linalg.norm(z)
        # The error is the exact inverse times the residual. The residual alone could overstate it 10,000 times.
        return z, float(np.linalg.norm(self._apply(inverse, residual)) + rounding * np.linalg.norm(residual))

    def _apply(self, inverse: NDArray[Any], vector: NDArray[Any]) -> NDArray[Any]:
        starts = range(0, len(inverse), self._block)
        return np.concatenate([inverse[start : start + self._block] @ vector for start in starts])


def _finite(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> _Floats:
    try:
        array = np.asarray(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as failure:
        raise Error(f"{name} should be an array of real numbers: {failure}") from None
    if shape is not None and array.shape != shape:
        raise Error(f"{name} should have the shape {shape} to fit the matrix, not {array.shape}.")
    if not np.isfinite(array).all():
        raise Error(f"{name} holds NaN or infinity, first at {np.argwhere(~np.isfinite(array))[0].tolist()}.")
    return array


def _positive(name: str, value: float) -> float:
    if not (isinstance(value, Real) and 0 < value < np.inf):
        raise Error(f"{name} should be a positive number, not {value!r}.")
    return float(value)
