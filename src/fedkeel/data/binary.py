"""The formats that MNIST and CIFAR are published in."""

import io
import math
import struct
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedkeel.data.contents import read_bytes
from fedkeel.errors import DataError, blame

_IDX_TYPES = {8: "u1", 12: ">i4"}
CIFAR_SHAPE = (3, 32, 32)


def read_idx(path: Path, dimensions: int, code: int = 8) -> Tensor:
    """`code` is the header's for the type of number: 8 for bytes, and 12 for 32-bit integers."""
    content = read_bytes(path)
    dtype = np.dtype(_IDX_TYPES[code])
    start = 4 + 4 * dimensions
    if len(content) < start or content[:4] != bytes([0, 0, code, dimensions]):
        raise DataError(f"{path} is not an IDX file of {8 * dtype.itemsize}-bit numbers in {dimensions} dimensions.")
    shape = struct.unpack(f">{dimensions}I", content[4:start])
    if not 0 < math.prod(shape) * dtype.itemsize == len(content) - start:
        raise DataError(f"{path} does not hold the numbers of shape {list(shape)} that its header promises.")
    numbers = np.frombuffer(content, dtype, offset=start).reshape(shape)
    return torch.from_numpy(numbers.astype(np.uint8 if dtype.itemsize == 1 else np.int64))


def cifar_records(where: str, content: bytes, label_bytes: int, classes: int) -> tuple[Tensor, Tensor]:
    """Images and labels. A record is label bytes, of which the last counts, and then three planes of 32 by 32."""
    size = label_bytes + math.prod(CIFAR_SHAPE)
    if not content or len(content) % size:
        raise DataError(f"{where} is not a whole number of CIFAR records of {size} bytes.")
    records = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, size)
    labels = records[:, label_bytes - 1].long()
    if labels.max() >= classes:
        raise DataError(f"{where} has the label {int(labels.max())}, but this set has {classes} classes.")
    return records[:, label_bytes:].unflatten(1, CIFAR_SHAPE), labels


def from_tar(path: Path, names: Sequence[str]) -> list[bytes]:
    """The files with these names, in whatever folder of the archive."""
    content, found = read_bytes(path), {}
    with blame(DataError, f"{path} is not a whole tar file"), tarfile.open(None, "r:", io.BytesIO(content)) as archive:
        for member in archive:
            # A negative size would lead the reader back to the same member for ever.
            if not 0 <= member.size <= len(content) - member.offset_data:
                raise DataError(f"{path} is damaged: it cannot hold the {member.size:,} bytes that it declares.")
            if member.isfile() and (name := Path(member.name).name) in names:
                found[name] = content[member.offset_data : member.offset_data + member.size]
    if missing := [name for name in names if name not in found]:
        raise DataError(f"{path} holds no {missing[0]}.")
    return [found[name] for name in names]
