"""The variables and objects that the user's code can reach, to tell whether a fork's copy still equals the original.

A hook may append to a list, and a callback may change a global that the module reads. Neither would get from one
process to another.
"""

import ctypes
import enum
import logging
import os
import pickle
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from operator import eq, is_
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedkeel.core.python_calls import is_installed, is_trusted, read_bytecode
from fedkeel.core.python_state import is_immutable

_CONTAINERS = dict, list, set, deque, tuple, frozenset
_INERT = enum.Enum, PurePath, np.generic, np.dtype, logging.Logger, MemberDescriptorType, torch._ops.OperatorBase
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinFunctionType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(cache(id)): ("__wrapped__",),
}
_UNBOUNDED = {"breakpoint", "eval", "exec", "globals", "input", "pdb"}
"""Code that names one of these could reach anything, or wants the terminal."""

_MOST_ENTRIES_COMPARED = 1 << 16
_MOST_ENTRIES_FOLLOWED, _MOST_ROWS_FOLLOWED, _ENDS_FOLLOWED = 512, 32, 4
"""A longer container is taken for rows that are all alike, and only those at its ends are looked into."""
_MOST_BYTES_COMPARED, _MOST_BYTES_OF_A_PARAMETER, _SAMPLE = 1 << 20, 1 << 12, 64
_BYTES_COMPARED_IN_A_MICROSECOND = 2000
_MOST_BYTES_PICKLED = 1 << 16

_ABSENT = object()


def _identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _entries(container: Any) -> list[Any]:
    return [*islice(container.values() if isinstance(container, dict) else container, _MOST_ENTRIES_COMPARED)]


def _class_entries(kind: type) -> list[Any]:
    """Python keeps records of its own in a class, and adds to them when an instance is first copied."""
    own = (item for item in vars(kind).items() if item[0] != "_abc_impl")
    return [value for name, value in own if not name.startswith("__") or isinstance(value, FunctionType)]


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def _bytes_compared(value: Tensor | np.ndarray[Any, Any]) -> int:
    """A module has many parameters, and those of the run's own copy are out of the user's reach."""
    return min(value.nbytes, _MOST_BYTES_OF_A_PARAMETER if isinstance(value, nn.Parameter) else _MOST_BYTES_COMPARED)


def _tensor_mark(tensor: Tensor) -> Any:
    """A write through `.data` or NumPy leaves the version as it was, so some of the numbers are looked at too."""
    version = None if tensor.is_inference() else tensor._version
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    if not (is_plain and tensor.is_contiguous() and (address := tensor.data_ptr())):
        return version
    if (size := tensor.nbytes) <= _bytes_compared(tensor):
        return version, zlib.crc32(ctypes.string_at(address, size)), tensor.grad is None if tensor.is_leaf else None
    return version, address, [ctypes.string_at(address + at, _SAMPLE) for at in (0, size // 2, size - _SAMPLE)]


def _array_mark(array: np.ndarray[Any, Any]) -> int:
    is_small = array.nbytes <= _MOST_BYTES_COMPARED
    return zlib.crc32((array if is_small else array.flat[:: 1 + array.size // _SAMPLE]).tobytes())


def _cost_of_a_mark(value: Tensor | np.ndarray[Any, Any]) -> int:
    is_whole = not isinstance(value, Tensor) or value.layout == torch.strided
    return 3 + (_bytes_compared(value) // _BYTES_COMPARED_IN_A_MICROSECOND if is_whole else 0)


class _Notes(list[bytes]):
    """A file that refuses to grow large."""

    def write(self, content: bytes) -> None:
        if sum(map(len, self)) + len(content) > _MOST_BYTES_PICKLED:
            raise OverflowError
        self.append(bytes(content))


def _pickled(value: Any) -> list[bytes]:
    """The only way to see into an object that is written in C, such as a generator. Nothing is loaded again."""
    notes = _Notes()
    pickler = pickle.Pickler(notes, pickle.HIGHEST_PROTOCOL, buffer_callback=lambda _: False)
    # Without the memo, the bytes do not depend on counts of references.
    pickler.fast = True
    pickler.dump(value)
    return notes


def _is_written_in_c(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base is not object]
    has_attributes = any({"__dict__", "__slots__"} & vars(base).keys() for base in bases)
    return bool(bases) and (
        not has_attributes or any(type(vars(b).get("__new__")) is BuiltinFunctionType for b in bases)
    )


def _is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "fedkeel"


def _is_trusted(kind: type) -> bool:
    return is_trusted(kind.__module__) or kind.__module__ in sys.stdlib_module_names


def _is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return not (_is_trusted(kind) or (file and is_installed(file)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _codes(nested)


class UserState:
    """All that is reached from `roots`, through attributes, closures and the globals that functions name.

    fedkeel's own objects are passed through and not compared, since all that they change is caches.

    Attributes:
        is_visible: There is nothing in it whose changes could not be seen, such as an open file or a lock.
        size: About how many microseconds `has_changed` takes.
    """

    def __init__(self, *roots: Any) -> None:
        self.is_visible = True
        self.size = 0
        self._watched: list[tuple[Callable[[], Any], Any, Callable[[Any, Any], bool]]] = []
        # Holding each object keeps its id from being used again.
        self._seen: dict[tuple[int, bool], Any] = {}
        hooks = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
        self._waiting = [*((root, False) for root in roots), *((table, True) for table in hooks)]
        try:
            while self._waiting and self.is_visible:
                value, compared = self._waiting.pop()
                if (id(value), compared) not in self._seen:
                    self._seen[id(value), compared] = value
                    self._visit(value, compared)
        except Exception:
            self.is_visible = False
        self._seen.clear()

    def has_changed(self) -> bool:
        try:
            return not all(same(read(), old) for read, old, same in self._watched)
        except Exception:
            return True

    def _watch(self, read: Callable[[], Any], same: Callable[[Any, Any], bool] = eq, cost: int = 1) -> None:
        self._watched.append((read, read(), same))
        self.size += cost

    def _follow(self, values: Iterable[Any], compared: bool = True) -> None:
        self._waiting += [(value, compared) for value in values]

    def _variables(self, read: Callable[[], list[Any]], compared: bool = True) -> None:
        if compared:
            self._watch(read, _identical)
        self._follow(read(), compared)

    def _visit(self, value: Any, compared: bool) -> None:
        kind = type(value)
        if kind in _WRAPPERS:
            self._follow((getattr(value, name) for name in _WRAPPERS[kind]), compared)
        elif issubclass(kind, (*_INERT, ModuleType)) or (not issubclass(kind, _CONTAINERS) and is_immutable(value)):
            return
        elif kind is FunctionType:
            self._function(value, compared)
        elif isinstance(value, type):
            for base in filter(_is_the_users, value.__mro__):
                self._variables(partial(_class_entries, base))
        elif isinstance(value, weakref.ref):
            self._follow([value()], compared)
        elif isinstance(value, _CONTAINERS):
            self._container(value, compared and not _is_ours(kind.__module__))
        elif isinstance(value, Tensor):
            if compared:
                self._watch(partial(_tensor_mark, value), cost=_cost_of_a_mark(value))
                self._follow(filter(None, [value._backward_hooks, value._post_accumulate_grad_hooks, vars(value)]))
        elif isinstance(value, np.ndarray):
            if compared:
                self._watch(partial(_array_mark, value), cost=_cost_of_a_mark(value))
        elif isinstance(value, torch.Generator):
            # Its pickle names the address of a new tensor, and so differs each time.
            self._watch(lambda: value.get_state().numpy().tobytes(), cost=5)
        elif _is_ours(kind.__module__):
            self._attributes(value, compared=False)
        elif compared or isinstance(value, nn.Module | Dataset) or not _is_trusted(kind):
            self._attributes(value, compared=True)
            if _is_written_in_c(kind):
                # What is large and can be pickled, such as a tokeniser, is taken for a constant.
                with suppress(OverflowError):
                    self._watch(partial(_pickled, value), cost=50)

    def _container(self, container: Collection[Any], compared: bool) -> None:
        if compared and not isinstance(container, tuple | frozenset):
            if container:
                self._watch(partial(_entries, container), _identical, min(len(container), _MOST_ENTRIES_COMPARED) // 30)
            self._watch(container.__len__, cost=0)
        entries = _entries(container)
        most = _MOST_ROWS_FOLLOWED if compared and not isinstance(container, dict) else _MOST_ENTRIES_FOLLOWED
        self._follow(
            entries if len(entries) <= most else entries[:_ENDS_FOLLOWED] + entries[-_ENDS_FOLLOWED:], compared
        )
        if type(container) not in _CONTAINERS and not _is_trusted(type(container)):
            self._attributes(container, compared=True)

    def _attributes(self, value: Any, compared: bool) -> None:
        members = [each for base in type(value).__mro__ if "__slots__" in vars(base) for each in vars(base).values()]
        if slots := [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]:
            self._variables(lambda: [getattr(value, name, _ABSENT) for name in slots], compared)
        self._follow([type(value), getattr(value, "__dict__", None)], compared)

    def _function(self, function: FunctionType, compared: bool) -> None:
        namespace = function.__globals__
        is_ours, is_read = _is_ours(namespace.get("__name__")), not is_trusted(namespace.get("__name__"))
        in_library = is_installed(function.__code__.co_filename)
        compared = not is_ours and (compared or is_read)
        for cell in function.__closure__ or ():
            self._variables(partial(_contents, cell), compared)
        self._follow([function.__defaults__, function.__kwdefaults__, vars(function)], compared)
        if not is_read:
            return
        codes = [*_codes(function.__code__)]
        found = [*map(read_bytecode, codes)]
        named = {name for each in found for name in each.globals}
        if in_library:
            # One library's function leads to all its others, so only the data that it names itself is looked at.
            self._follow(namespace[name] for name in named if type(namespace.get(name)) in (list, dict, set, deque))
            return
        imported = {name for each in found for name in each.imports}
        self.is_visible &= not _UNBOUNDED & (named | imported)
        assigned = {name for each in found for name in each.assigned}
        self._watch(lambda: [namespace.get(name, _ABSENT) for name in assigned], _identical)
        self._variables(lambda: [namespace.get(name, _ABSENT) for name in named])
        modules = [*map(namespace.get, named), *map(sys.modules.get, imported)]
        modules += [value for cell in function.__closure__ or () for value in _contents(cell)]
        self._in_modules(modules, names := {name for code in codes for name in code.co_names})
        if names & {"environ", "getenv"}:
            self._watch(os.environ.copy, cost=50)

    def _in_modules(self, waiting: list[Any], names: set[str]) -> None:
        """What code with these names could reach as `module.name` or `package.module.name`."""
        seen = set()
        while waiting:
            module = waiting.pop()
            if issubclass(type(module), ModuleType) and not is_trusted(module.__name__) and id(module) not in seen:
                seen.add(id(module))
                self._variables(partial(lambda held: [held.get(name, _ABSENT) for name in names], vars(module)))
                waiting += map(vars(module).get, names)
