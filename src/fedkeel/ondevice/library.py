"""Calling the device runtime of `runtime/fedkeel.h` from Python. The structs are its own, field for field."""

import ctypes
import importlib.util
from ctypes import byref, c_char_p, c_double, c_float, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel.errors import Error

ENTROPY_BYTES = 32
NOT_BUILT = "this installation has no device runtime. Install a C compiler, and then fedkeel again"

_ALIGNMENT = 16
_INACCURATE, _OUT_OF_RANGE = 16, 17

Inverse = tuple[NDArray[np.floating[Any]], float]
"""A rounded inverse, and the norm of what rounding took from it."""


def _sized(*names: str) -> list[tuple[str, Any]]:
    return [field for name in names for field in ((name, c_void_p), (f"{name}_size", c_size_t))]


class Input(ctypes.Structure):
    _fields_ = (
        *_sized("plan", "request", "state", "entropy", "inputs", "targets"),
        *((name, c_uint32) for name in ("rows", "inputs_are_bytes", "most_steps")),
        *((name, c_float) for name in ("most_clip", "least_noise")),
    )


class Output(ctypes.Structure):
    _fields_ = (*_sized("reply", "state"), ("degraded", c_uint32), ("loss", c_float))


class Proximal(ctypes.Structure):
    _fields_ = (
        ("matrix", c_void_p),
        *((name, c_uint32) for name in ("rows", "features")),
        *((name, c_double) for name in ("lam", "condition")),
        *((name, c_void_p) for name in ("half", "single")),
        *((name, c_double) for name in ("half_rounding", "single_rounding")),
        ("scratch", c_void_p),
    )


class Refusal(Error):
    """The runtime returned a `status` other than `FEDKEEL_OK`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Visited:
    """`state` is empty if the algorithm has none. `block_bytes` is the size of the block that the visit needed."""

    reply: bytes
    state: bytes
    block_bytes: int


@cache
def library() -> ctypes.CDLL | None:
    """The compiled runtime, if the installation built it."""
    spec = importlib.util.find_spec(f"{__package__}._runtime")
    if spec is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    loaded.fedkeel_explain.restype = c_char_p
    loaded.fedkeel_memory.argtypes = c_char_p, c_size_t, c_char_p, c_size_t, c_void_p
    loaded.fedkeel_visit.argtypes = c_void_p, c_void_p, c_size_t, c_void_p
    loaded.fedkeel_proximal_solve.argtypes = *[c_void_p] * 3, c_double, *[c_void_p] * 3
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if (loaded := library()) is None:
        raise Error(f"A device's visit cannot run here: {NOT_BUILT}.")
    if status := getattr(loaded, name)(*arguments):
        raise Refusal(loaded.fedkeel_explain(status).decode(), status)


def block_bytes(plan: bytes, request: bytes | None = None) -> int:
    """The size of the block for this request, or for any."""
    size = c_size_t()
    _call("fedkeel_memory", plan, len(plan), request, len(request or b""), byref(size))
    return size.value


def visit(
    plan: bytes,
    request: bytes,
    inputs: NDArray[Any],
    targets: NDArray[Any],
    state: bytes = b"",
    entropy: bytes = b"",
    *,
    most_steps: int = 0,
    most_clip: float = 0,
    least_noise: float = 0,
) -> Visited:
    """One device's visit. Inputs are bytes or floats, and targets integer labels or floats. It releases the GIL."""
    is_bytes = inputs.dtype == np.uint8
    # A label that is too large for 32 bits must stay a bad one.
    targets = targets.astype(np.float32) if targets.dtype.kind == "f" else targets.clip(-1, 2**31 - 1).astype(np.int32)
    messages = {"plan": plan, "request": request, "state": state, "entropy": entropy}
    arrays: dict[str, NDArray[Any]] = {name: np.frombuffer(content, np.uint8) for name, content in messages.items()}
    arrays["inputs"] = np.ascontiguousarray(inputs, np.uint8 if is_bytes else np.float32)
    arrays["targets"] = np.ascontiguousarray(targets)
    given = Input(
        **{name: array.ctypes.data for name, array in arrays.items()},
        **{f"{name}_size": array.nbytes for name, array in arrays.items()},
        rows=len(inputs),
        inputs_are_bytes=is_bytes,
        most_steps=most_steps,
        most_clip=most_clip,
        least_noise=least_noise,
    )
    size = block_bytes(plan, request)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    output = Output()
    _call("fedkeel_visit", byref(given), memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, size, byref(output))
    kept = ctypes.string_at(output.state, output.state_size) if output.state else b""
    return Visited(ctypes.string_at(output.reply, output.reply_size), kept, size)


def solve_proximal(
    matrix: NDArray[np.float64],
    lam: float,
    half: Inverse,
    single: Inverse | None,
    v: NDArray[np.float64],
    u: NDArray[np.float64],
    tolerance: float,
) -> tuple[NDArray[np.float32], float]:
    """The point and the bound on its error, for contiguous arrays that fit. Past the tolerance there is no point."""
    rows, features = matrix.shape
    scratch, z, error = np.empty(4 * features), np.zeros(features, np.float32), c_double()
    solver = Proximal(matrix.ctypes.data, rows, features, lam, scratch=scratch.ctypes.data)
    solver.half, solver.half_rounding = half[0].ctypes.data, half[1]
    if single is not None:
        solver.single, solver.single_rounding = single[0].ctypes.data, single[1]
    results = z.ctypes.data, byref(error), byref(c_uint32())
    try:
        _call("fedkeel_proximal_solve", byref(solver), v.ctypes.data, u.ctypes.data, tolerance, *results)
    except Refusal as refusal:
        if refusal.status not in (_INACCURATE, _OUT_OF_RANGE):
            raise
    return z, error.value
