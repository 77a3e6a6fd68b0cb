"""Reading `.npz` files, without pickle."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.errors import DataError

LARGEST_UNPACKED = 16 << 30


def read_npz(path: Path, required: Collection[str], optional: Collection[str]) -> dict[str, np.ndarray[Any, Any]]:
    """The named arrays, whatever their letter case in the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            folded = {name.lower(): member for name, member in members.items()}
            wanted = {name: members.get(name) or folded.get(name.lower()) for name in (*required, *optional)}
            if missing := [name for name in required if wanted[name] is None]:
                raise DataError(f"{path} has no array called {missing[0]}. It holds: {', '.join(members)}.")
            present = {name: member for name, member in wanted.items() if member is not None}
            if sum(member.file_size for member in present.values()) > LARGEST_UNPACKED:
                raise DataError(f"{path} unpacks to more than the limit of {LARGEST_UNPACKED >> 30} GiB.")
            return {name: _read(archive, member, f"{path}: {name}") for name, member in present.items()}
    except OSError as failure:
        raise DataError(f"Cannot read {path}: {failure.strerror or failure}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as failure:
        raise DataError(f"{path} is not a whole .npz file ({failure}). Write it with numpy.savez.") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, what: str) -> np.ndarray[Any, Any]:
    with archive.open(member) as stream:
        try:
            return np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, MemoryError) as failure:
            if "allow_pickle" in str(failure):
                raise DataError(
                    f"{what} holds Python objects, which only pickle could load. "
                    "Save it as numbers, or as text with .astype(str)."
                ) from None
            raise DataError(f"{what} is damaged: {failure}.") from None
