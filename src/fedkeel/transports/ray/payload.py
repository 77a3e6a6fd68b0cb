"""Objects on their way between the user's own processes.

Ray pickles whatever it is given. Tensors are taken out first, because as arrays they cross its shared memory
without being pickled, and can arrive on another kind of device than they left.
"""

import io
import pickle
import warnings
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from ray import cloudpickle
from torch import Tensor

Content = TypeVar("Content")

_LEAST_SHARED_BYTES = 1 << 16


@dataclass(frozen=True)
class Payload(Generic[Content]):
    """`arrays` has a tensor's bytes, with its type and shape beside them, or else a large array as it is."""

    pickled: bytes
    arrays: list[tuple[NDArray[Any], tuple[torch.dtype, tuple[int, ...]] | None]]

    @staticmethod
    def of(content: Content) -> "Payload[Content]":
        file = io.BytesIO()
        packer = _Packer(file)
        packer.dump(content)  # type: ignore[no-untyped-call]
        return Payload(file.getvalue(), [_bare(array) for array in packer.taken])

    def opened(self, device: torch.device, copy: bool = True) -> Content:
        """Without `copy`, tensors on the CPU share their memory with the node's other actors, and must not change."""
        taken: list[Any] = []
        for array, form in self.arrays:
            array = array.copy() if copy else array
            taken.append(array if form is None else _tensor(array, *form).to(device))
        content: Content = _Unpacker(self.pickled, taken).load()
        return content


def _bare(array: Tensor | NDArray[Any]) -> tuple[NDArray[Any], tuple[torch.dtype, tuple[int, ...]] | None]:
    if not isinstance(array, Tensor):
        return np.asarray(array), None
    flat = array.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # One number counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy(), (array.dtype, tuple(array.shape))


def _tensor(content: NDArray[Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    if content.flags.writeable:
        return torch.from_numpy(content).view(dtype).view(shape)
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(content).view(dtype).view(shape)


class _Packer(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self.taken: list[Tensor | NDArray[Any]] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Tensor:
            if value.requires_grad or value.layout != torch.strided or value.is_quantized:
                return None
        elif type(value) not in (np.ndarray, np.memmap) or value.nbytes < _LEAST_SHARED_BYTES or value.dtype.hasobject:
            return None
        # What was one tensor, such as a buffer that two layers share, stays one.
        if id(value) not in self._places:
            self._places[id(value)] = len(self.taken)
            self.taken.append(value)
        return self._places[id(value)]


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, taken: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._taken = taken

    def persistent_load(self, place: int) -> Any:
        return self._taken[place]
