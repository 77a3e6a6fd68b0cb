"""Reading `.npy` and `.npz` files, without pickle."""

import math
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fedkeel.core.phrases import some
from fedkeel.data.contents import GIB, Unpacking, check_members, opened
from fedkeel.errors import DataError, blame

LIMITS = Unpacking(free=256 << 20, ratio=200, most=16 * GIB)
MOST_DIMENSIONS = 8

Array = np.ndarray[Any, Any]


def read_npy(path: Path) -> Array:
    with opened(path, LIMITS.most) as file, blame(DataError, f"{path} is not a whole .npy file of numbers"):
        return _read(file, path.stat().st_size, str(path))


def read_npz(path: Path, required: Collection[str], optional: Collection[str]) -> dict[str, Array]:
    """The named arrays, whatever their letter case in the file."""
    with (
        opened(path, LIMITS.most) as file,
        blame(DataError, f"{path} is not a whole .npz file, as numpy.savez writes them"),
        zipfile.ZipFile(file) as archive,
    ):
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        folded = {name.lower(): member for name, member in members.items()}
        wanted = {name: m for name in (*required, *optional) if (m := members.get(name) or folded.get(name.lower()))}
        if missing := [name for name in required if name not in wanted]:
            raise DataError(f"{path} has no array called {missing[0]}. It holds: {some(members, 20)}.")
        check_members(path, wanted.values(), LIMITS)
        arrays = {}
        for name, member in wanted.items():
            with archive.open(member) as stream:
                arrays[name] = _read(stream, member.file_size, f"{path}: {name}")
        return arrays


def _read(stream: IO[bytes], size: int, what: str) -> Array:
    """NumPy sets aside the memory that a header asks for, so the header is first held against the `size` in bytes."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise DataError(
            f"{what} holds Python objects, which only pickle could load. "
            "Save it as numbers, or as text with .astype(str)."
        )
    if dtype.kind not in "biufSU" or (dtype.kind == "f" and dtype.itemsize > 8):
        raise DataError(f"{what} should hold real numbers of up to 64 bits, or text, not values of type {dtype}.")
    if len(shape) > MOST_DIMENSIONS:
        raise DataError(f"{what} has {len(shape)} dimensions; the limit is {MOST_DIMENSIONS}.")
    if min((*shape, dtype.itemsize)) <= 0:
        raise DataError(f"{what} has no values: its shape is {list(shape)}.")
    if math.prod(shape) * dtype.itemsize > size - stream.tell():
        raise DataError(f"{what} is cut short: {size:,} bytes cannot hold shape {list(shape)}.")
    stream.seek(0)
    array = npy.read_array(stream, allow_pickle=False)
    if dtype.kind == "U" and array.ravel("K").view(f"{dtype.str[0]}u4").max() > sys.maxunicode:
        raise DataError(f"{what} is damaged: its text is not Unicode.")
    return array
