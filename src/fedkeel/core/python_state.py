"""Digests of Python objects, to tell whether running the user's code changed them."""

import hashlib
import pickle
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.python_calls import Call, is_trusted

_MOST_BYTES_READ = 1 << 22
"""A larger array is known by a sample of its numbers."""

_IMMUTABLE = type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, property


class _Digester(pickle.Pickler):
    """Pickling reaches the state of nearly any object, random generators and iterators too. Nothing is loaded again."""

    def __init__(self, known: dict[int, str], tensors: list[Tensor]) -> None:
        self.digest = hashlib.blake2b()
        self._known = known
        self._tensors = tensors
        super().__init__(self)

    def write(self, content: bytes) -> None:
        self.digest.update(content)

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._known:
            return self._known[id(value)]
        # Pickle writes an equal string differently if it is the same object as an earlier one.
        if isinstance(value, str):
            self.write(value.encode(errors="replace"))
            return 0
        if isinstance(value, FunctionType):
            return id(value.__code__)
        if isinstance(value, type | ModuleType):
            return id(value)
        if isinstance(value, Tensor):
            self._tensors.append(value)
        if isinstance(value, Tensor | np.ndarray):
            self.write(f"{value.dtype}{_numbers(value)!r}".encode())
            return 0
        return None


def _numbers(array: Tensor | np.ndarray[Any, Any]) -> tuple[tuple[int, ...], bytes]:
    if isinstance(array, Tensor) and torch.nn.parameter.is_lazy(array):
        return (), b""
    if isinstance(array, Tensor) and array.layout != torch.strided:
        return tuple(array.shape), b""
    sample = array.reshape(-1)[:: 1 + array.nbytes // _MOST_BYTES_READ]
    if isinstance(sample, Tensor):
        sample = sample.detach().cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return tuple(array.shape), hashlib.blake2b(sample.tobytes()).digest()


def digest(value: Any, known: dict[int, str] | None = None, tensors: list[Tensor] | None = None) -> bytes | None:
    """None if its state cannot be seen.

    Args:
        known: Names, by id, for objects whose content is not to be looked at.
        tensors: Those that the value holds are added to it.
    """
    digester = _Digester(known or {}, [] if tensors is None else tensors)
    try:
        digester.dump(value)
    except Exception:
        return None
    return digester.digest.digest()


def is_immutable(value: Any) -> bool:
    is_collection = isinstance(value, tuple | frozenset)
    return all(map(is_immutable, value)) if is_collection else isinstance(value, _IMMUTABLE)


def _data_in(name: str, value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The value itself or, of a module, class or function, the data that code with these `names` could reach."""
    if isinstance(value, MethodType):
        yield name, value.__self__
    elif not isinstance(value, ModuleType | type | FunctionType):
        if not (callable(value) and is_trusted(type(value).__module__) and not hasattr(value, "__dict__")):
            yield name, value
    elif not is_trusted(value.__name__ if isinstance(value, ModuleType) else value.__module__):
        if isinstance(value, FunctionType):
            yield f"a default argument of {name}", (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        for owner in value.__mro__ if isinstance(value, type) else [value]:
            if owner is value or not is_trusted(owner.__module__):
                for key in sorted(vars(owner).keys() & {*names}):
                    if not key.startswith("__") and not isinstance(found := vars(owner)[key], ModuleType | type):
                        yield from _data_in(f"{name}.{key}", found, ())


def outside_data(call: Call) -> dict[str, Any]:
    """By name, what a call could change that a copy of its object would not have a copy of."""
    reached = {value.__name__ if name == "__class__" else name: value for name, value in call.outside.items()}
    if call.owner is not None:
        reached[call.owner.__name__] = call.owner
    names = *call.code.co_names, call.code.co_name
    return {key: data for name, value in reached.items() for key, data in _data_in(name, value, names)}
