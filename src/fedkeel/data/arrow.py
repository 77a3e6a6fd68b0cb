"""Into PyArrow's arrays and out of them, by their buffers.

PyArrow's own conversions, even of one Python value, import pandas if it is installed. That takes longer than a small
run trains.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_texts(texts: Sequence[str]) -> pa.Array:
    joined = "".join(texts)
    sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(sizes, np.int64, len(texts)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined.encode())]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers).cast(pa.string())


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Of numbers, flags or texts. NaN and None become null."""
    if values.dtype.kind in "OU":
        items = values.tolist()
        present = np.array([item is not None for item in items], np.bool_)
        full = from_texts([item or "" for item in items])
        kind, buffers = full.type, full.buffers()[1:]
    else:
        present = values == values
        kind = pa.from_numpy_dtype(values.dtype)
        buffers = [_bits(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(kind, len(values), [None if present.all() else _bits(present), *buffers])


def to_numpy(values: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """As `to_numpy(zero_copy_only=False)`: a null is NaN among numbers, and None among anything else."""
    kind = values.type
    if pa.types.is_string(kind):
        return np.array(values.to_pylist(), object)
    if pa.types.is_boolean(kind) and not values.null_count:
        return to_numpy(values.cast(pa.uint8())).view(np.bool_)
    is_float = pa.types.is_floating(kind)
    if not (is_float or pa.types.is_integer(kind)):
        return np.asarray(values.to_numpy(zero_copy_only=False))
    dtype = np.dtype(f"{'f' if is_float else 'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    parts = [np.frombuffer(c.buffers()[1], dtype, len(c), c.offset * dtype.itemsize) for c in chunks if len(c)]
    whole = np.concatenate([np.empty(0, dtype), *parts])
    return np.where(to_numpy(values.is_null()), np.nan, whole) if values.null_count else whole
