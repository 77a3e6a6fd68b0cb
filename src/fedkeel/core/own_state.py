"""The state of an instance of the user's class as tensors and JSON, so that a checkpoint holds it without pickle.

Restoring fills in a new instance that was made in the same way. So it creates no class of the user's, and whatever
`__init__` makes and nothing changes, such as a function, needs no saving.
"""

import enum
import inspect
import io
import json
import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType, NoneType, SimpleNamespace
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.python_state import digest
from fedkeel.core.state import State

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_CONSTANTS = type, partial, PurePath, np.dtype, range, bytes, enum.Enum, io.IOBase, logging.Logger
"""Files and logs are where results go, and no state."""

_VARIABLES = (
    *(NoneType, int, float, str, *_SEQUENCES.values(), dict, Tensor, np.ndarray, np.generic),
    *(torch.Generator, np.random.Generator, np.random.RandomState, random.Random, torch.nn.Module),
    torch.optim.Optimizer,
)
"""What counts as state among a file's global variables. The rest are tools, such as a console or a connection."""

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_DEEPEST = 50


class Unsavable(Exception):
    """Its message names the attribute."""


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or inspect.isroutine(value) or inspect.ismodule(value)


def _has_state_dict(value: Any) -> bool:
    """PyTorch's own leave out plain attributes, so those objects are saved attribute by attribute."""
    saves, loads = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return callable(saves) and callable(loads) and not saves.__module__.startswith("torch.")


def _attributes(value: Any) -> dict[str, Any]:
    """Its own, and the containers of its class, which are easily written to by mistake."""
    found = {
        name: each
        for kind in reversed(type(value).__mro__)
        for name, each in vars(kind).items()
        if not name.startswith("__") and isinstance(each, list | dict | set | deque | Tensor | np.ndarray)
    }
    state: Any = object.__getstate__(value)
    for part in state if isinstance(state, tuple) else [state]:
        found |= part or {}
    return found


def _is_plain(value: Any) -> bool:
    """Whether its attributes are all that it holds, unlike those of a class that is written in C."""
    bases = [kind for kind in type(value).__mro__ if kind not in (object, SimpleNamespace, Generic)]
    in_python = all(kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for kind in bases)
    return in_python and (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif not (_is_constant(value) or isinstance(value, Tensor) or _has_state_dict(value)) and _is_plain(value):
        yield from _attributes(value).items()


def _class_values(thing: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(type(thing)).items() if isinstance(value, int | float | None)}


def _closure(thing: Any) -> dict[str, bytes | None]:
    found = {}
    if inspect.isfunction(thing):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):
                found[name] = digest(cell.cell_contents)
    return found


def _names_used(thing: Any, namespace: dict[str, Any]) -> set[str]:
    """By the code of a function or an instance, and by those of the same file that it names."""
    names: set[str] = set()
    waiting: list[Any] = [thing if inspect.isfunction(thing) else type(thing)]
    while waiting:
        part = waiting.pop()
        if isinstance(part, CodeType):
            waiting += [*part.co_consts, *(namespace.get(name) for name in {*part.co_names} - names)]
            names.update(part.co_names)
        elif inspect.isfunction(part) and part.__globals__ is namespace:
            waiting.append(part.__code__)
        elif isinstance(part, type):
            waiting += [each for kind in part.__mro__ for each in vars(kind).values() if inspect.isfunction(each)]
    return names


class Keeper:
    """Make it before `thing` is first called: it notes the objects that a new instance has.

    Args:
        namespace: That of its file, if only this run has it. The variables that `thing` uses there are state too.
    """

    def __init__(self, thing: Any, namespace: dict[str, Any] | None = None) -> None:
        # A method's state is its instance's, and a partial's that of what it wraps.
        thing = thing.func if isinstance(thing, partial) else thing
        self._thing = thing.__self__ if inspect.ismethod(thing) else thing
        self._namespace = namespace or {}
        self._used = [] if _has_state_dict(self._thing) else sorted(_names_used(self._thing, self._namespace))
        self._class_values = _class_values(self._thing)
        self._closure = _closure(self._thing)
        self._initial: dict[str, Any] = {}
        self._places: dict[int, str] = {}
        for name, value in self._roots().items():
            self._note(value, name, 0)

    def check_closure(self) -> None:
        """Raises `Unsavable` if a function has changed a variable of the function that made it."""
        for name, found in _closure(self._thing).items():
            if found != self._closure.get(name):
                raise Unsavable(f"it changes {name} in its closure, and not in the attributes of a class")

    def _roots(self) -> dict[str, Any]:
        used = {name: self._namespace[name] for name in self._used if name in self._namespace}
        roots = {name: value for name, value in used.items() if isinstance(value, _VARIABLES) and name[:2] != "__"}
        return roots if _is_constant(self._thing) else roots | {"self": self._thing}

    def _note(self, value: Any, place: str, depth: int) -> None:
        if value is None or isinstance(value, int | float | str) or id(value) in self._places or depth > _DEEPEST:
            return
        self._places[id(value)] = place
        self._initial[place] = value
        for key, part in _parts(value):
            self._note(part, f"{place}/{key!r}", depth + 1)

    def snapshot(self) -> State:
        """Empty for a function without state. Raises `Unsavable`."""
        for name, value in _class_values(self._thing).items():
            if value is not self._class_values.get(name):
                raise Unsavable(f"it changes {name} in its class, and not in self")
        saver = _Saver(self._places)
        if not (roots := {name: saver.saved(value, name, 0) for name, value in self._roots().items()}):
            return State()
        outline = bytearray(json.dumps(roots).encode())
        return State(**saver.tensors, outline=torch.frombuffer(outline, dtype=torch.uint8))

    def restore(self, saved: State) -> None:
        restorer = _Restorer(self._initial, saved)
        for name, root in json.loads(saved["outline"].numpy().tobytes()).items() if saved else ():
            value = restorer.restored(root)
            if name in self._used and name != "self":
                self._namespace[name] = value


class _Saver:
    """A value becomes itself, or `[kind, number, place among the initial objects, content]`."""

    def __init__(self, initial: dict[int, str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._initial = initial
        self._seen: dict[int, tuple[int, Any]] = {}

    def saved(self, value: Any, path: str, depth: int) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0], None, None]
        # The value is kept, or a later one could take its id.
        number = len(self._seen)
        self._seen[id(value)] = number, value
        if depth > _DEEPEST:
            raise Unsavable(f"{path} is nested too deep")
        kind, content = self._content(value, path, str(number), depth + 1)
        return [kind, number, self._initial.get(id(value)), content]

    def _content(self, value: Any, path: str, name: str, depth: int) -> tuple[str, Any]:
        kind = type(value).__name__
        is_initial = id(value) in self._initial
        inner = partial(self.saved, path=path, depth=depth)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.tensors[name] = value.detach()
            return "tensor", [str(value.device), value.requires_grad, inner(value.grad) if value.is_leaf else None]
        if isinstance(value, torch.dtype | torch.device):
            return kind, str(value).removeprefix("torch.")
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
            self.tensors[name] = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array", [value.dtype.str, value.shape, isinstance(value, np.generic)]
        if _SEQUENCES.get(kind) is type(value):
            return kind, [getattr(value, "maxlen", None), [inner(item) for item in value]]
        if _MAPPINGS.get(kind) is type(value):
            factory = getattr(value, "default_factory", None)
            if is_initial or factory is None or factory in _FACTORIES.values():
                return kind, [getattr(factory, "__name__", None), [[inner(k), inner(v)] for k, v in value.items()]]
        if not is_initial:
            raise Unsavable(f"{path} holds a {kind} that was made after __init__")
        if _is_constant(value):
            return "constant", None
        if isinstance(value, torch.Generator):
            return "generator", inner(value.get_state())
        if isinstance(value, np.random.Generator):
            return "generator", inner(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return "generator", inner(value.get_state())
        if type(value) is random.Random:
            return "generator", inner(value.getstate())
        if _has_state_dict(value):
            return "state_dict", inner(value.state_dict())
        if _is_plain(value):
            return "object", {k: self.saved(v, f"{path}.{k}", depth) for k, v in _attributes(value).items()}
        raise Unsavable(f"{path} holds a {kind}")


class _Restorer:
    """What a new instance has already is changed in place, since other objects may hold it too."""

    def __init__(self, initial: dict[str, Any], tensors: State) -> None:
        self._initial = initial
        self._tensors = tensors
        self._made: dict[int, Any] = {}

    def restored(self, saved: Any) -> Any:
        if not isinstance(saved, list):
            return saved
        kind, number, place, content = saved
        if kind != "again":
            own = self._made[number] = self._initial.get(place)
            self._made[number] = self._filled(own, kind, number, content)
        return self._made[number]

    def _filled(self, own: Any, kind: str, number: int, content: Any) -> Any:
        if kind == "tensor":
            tensor = self._tensors[str(number)].to(content[0], copy=True)
            own = tensor.requires_grad_(content[1]) if own is None else own
            own.data, own.grad = tensor.detach(), self.restored(content[2])
        elif kind in ("dtype", "device"):
            return torch.device(content) if kind == "device" else getattr(torch, content)
        elif kind == "array":
            array = np.frombuffer(self._tensors[str(number)].numpy().tobytes(), content[0]).reshape(content[1]).copy()
            if content[2] or own is None or own.shape != array.shape or not own.flags.writeable:
                return array[()] if content[2] else array
            own[...] = array
        elif kind in ("tuple", "frozenset", "Size"):
            return _SEQUENCES[kind]([self.restored(item) for item in content[1]])
        elif kind in _SEQUENCES:
            empty = deque(maxlen=content[0]) if kind == "deque" else _SEQUENCES[kind]()
            own = self._made[number] = empty if own is None else own
            items = [self.restored(item) for item in content[1]]
            own.clear()
            (own.update if kind == "set" else own.extend)(items)
        elif kind in _MAPPINGS:
            empty = defaultdict(_FACTORIES.get(content[0])) if kind == "defaultdict" else _MAPPINGS[kind]()
            own = self._made[number] = empty if own is None else own
            pairs = {self.restored(key): self.restored(item) for key, item in content[1]}
            own.clear()
            for key, item in pairs.items():
                own[key] = item
        elif own is None:
            raise TypeError("it lacks an object that it had when the run began")
        elif kind == "generator" and isinstance(own, np.random.Generator):
            own.bit_generator.state = self.restored(content)
        elif kind == "generator":
            (own.setstate if isinstance(own, random.Random) else own.set_state)(self.restored(content))
        elif kind == "state_dict":
            own.load_state_dict(self.restored(content))
        elif kind == "object":
            for name in vars(own).keys() - content.keys() if hasattr(own, "__dict__") else ():
                object.__delattr__(own, name)
            for name, item in content.items():
                object.__setattr__(own, name, self.restored(item))
        return own
