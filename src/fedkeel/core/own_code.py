"""A function or class of the user's that plays a part in a run: from a file or as an object, with a checked signature.

Its first parameters are positional. Any further one is filled by its name, from what the run offers or from `args`.
"""

import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.options import Options, nearest
from fedkeel.core.own_state import Keeper
from fedkeel.core.usercode import GivenObject, UserCode
from fedkeel.errors import ExperimentError, ModelError, blame

Offers = Mapping[str, Callable[[], Any]]
"""By name, what computes each value that a call may ask for. Only those that it asks for are computed."""

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@dataclass(frozen=True)
class Role:
    """How one kind of plug-in is called.

    Attributes:
        leading: The arguments that it always gets, by position, and `offered` those that it may ask for by name.
        method: Of a class, the one that is called.
        copied: An instance is copied first, so that one run's state does not reach the next.
        at_clients: Ray's actors need it too.
        hint: A further sentence for a signature that does not fit.
    """

    noun: str
    leading: tuple[str, ...] = ()
    offered: tuple[str, ...] = ()
    method: str = "__call__"
    copied: bool = True
    at_clients: bool = False
    hint: str = ""


class PlugIn:
    """One run's use of the user's function or class. No code of theirs runs until `thing` is first used.

    Args:
        key: The setting that names it, which also keys its random numbers and its state in a checkpoint.
    """

    def __init__(self, key: str, role: Role, reference: str, args: Mapping[str, Any], code: UserCode, seed: int):
        self.key = key
        self.role = role
        self.reference = reference
        self.args = args
        self._code = code
        self._seed = seed
        self._asked: dict[Role, list[str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another process starts it afresh, from the function or class itself, since it need not have the file."""
        state = {name: value for name, value in vars(self).items() if name not in ("thing", "source", "keeper")}
        if self.role.at_clients:
            return state | {"_code": UserCode(), "source": self.source}
        return state | {"_code": UserCode(), "reference": str(self.reference), "args": {}}

    def __str__(self) -> str:
        shown = self.reference.partition(":")[2] if self.is_object else Path(self.reference).name
        return f"The {self.role.noun} {shown}"

    @property
    def is_object(self) -> bool:
        return isinstance(self.reference, GivenObject)

    @cached_property
    def source(self) -> Any:
        """The function, class or object as the user has it."""
        with streams.global_streams(streams.key(self._seed, "set up")):
            return self._code.load(self.reference)

    @cached_property
    def thing(self) -> Any:
        """The function, or this run's instance."""
        source = self.source
        with blame(ExperimentError, f"{self} cannot be set up"), streams.global_streams(self._key("set up")):
            if isinstance(source, type):
                return source(**copy.deepcopy(self.args))
            return copy.deepcopy(source) if self.role.copied else source

    @cached_property
    def keeper(self) -> Keeper:
        """Of the instance's state. It is made before the first call, while the instance is still new."""
        return Keeper(self.thing, None if self.is_object else self._code.namespace(self.reference))

    def _key(self, *occasion: streams.Part) -> int:
        return streams.key(self._seed, "plug-in", self.key, *occasion)

    def function(self, role: Role) -> Any:
        """What is called in this role, or None if the instance has no such method."""
        thing = self.thing
        if role.method != "__call__" and hasattr(thing, role.method):
            return getattr(thing, role.method)
        return thing if callable(thing) else None

    def asks_for(self, role: Role | None = None) -> list[str]:
        """Which of the offered values it takes. A signature that cannot be called is refused."""
        role = role or self.role
        if role not in self._asked:
            self._asked[role] = self._checked(role)
            _ = self.keeper
        return self._asked[role]

    def _own_args(self) -> Mapping[str, Any]:
        return {} if isinstance(self.source, type) else self.args

    def _checked(self, role: Role) -> list[str]:
        usage = f"It should take ({', '.join(role.leading)})" if role.leading else "It takes its arguments by name"
        usage += f", and may ask by name for {', '.join(role.offered)}." if role.offered else "."
        usage = f"{usage} {role.hint}".strip()
        if (function := self.function(role)) is None:
            raise ExperimentError(f"{self} should be a function, or have a method {role.method}. {usage}")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise ExperimentError(f"{self} should return its result, and not be async or yield.")
        is_module = type(function).__call__ is torch.nn.Module.__call__
        try:
            signature = inspect.signature(function.forward if is_module else function)
        except (TypeError, ValueError):
            # Some compiled functions have none.
            return []
        parameters = list(signature.parameters.values())
        leading = [each for each in parameters[: len(role.leading)] if each.kind in _POSITIONAL]
        for each, meant in zip(leading, role.leading, strict=False):
            if each.name in role.offered:
                raise ExperimentError(f"{self} takes {each.name} first, where it would be given {meant}. {usage}")
        further = [each for each in parameters[len(leading) :] if each.kind not in _VARIADIC]
        given = {*self._own_args(), *(function.keywords if isinstance(function, partial) else ())}
        asked = [each.name for each in further if each.name in role.offered and each.name not in given]
        for each in further:
            if each.default is each.empty and each.name not in (*asked, *given):
                close = nearest(each.name, [*role.offered, *given])
                raise ExperimentError(f"{self} takes {each.name}, which neither the run nor args gives.{close} {usage}")
        try:
            signature.bind(*role.leading, **dict.fromkeys([*asked, *self._own_args()]))
        except TypeError as failure:
            found = ", ".join(signature.parameters)
            raise ExperimentError(f"{self} takes ({found}), and cannot be called: {failure}. {usage}") from None
        return asked

    def __call__(
        self,
        *leading: Any,
        offers: Offers | None = None,
        occasion: tuple[streams.Part, ...] = (),
        device: torch.device | None = None,
        role: Role | None = None,
    ) -> Any:
        """Its random numbers, from `rng` or the process's generators, depend only on the seed and the `occasion`."""
        role = role or self.role
        key = self._key(role.method, *occasion)
        offers = {"rng": lambda: streams.generator(key), **(offers or {})}
        if missing := [name for name in self.asks_for(role) if name not in offers]:
            raise ExperimentError(f"{self} asks for {missing[0]}, which this run does not have.")
        named = {name: offers[name]() for name in self.asks_for(role)}
        with blame(ModelError, f"{self} failed"), streams.global_streams(key, device), torch.enable_grad():
            return self.function(role)(*leading, **named, **self._own_args())

    def wrong(self, complaint: str) -> ModelError:
        return ModelError(f"{self} {complaint}")

    def tensor(self, returned: Any, expected: str) -> Tensor:
        """A new tensor of the numbers that it returned."""
        if isinstance(returned, Tensor):
            found = returned.detach().to_dense().clone()
        else:
            try:
                found = torch.from_numpy(np.array(returned))
            except (TypeError, ValueError, RuntimeError):
                what = "None" if returned is None else f"a {type(returned).__name__}"
                raise self.wrong(f"should return {expected}, not {what}.") from None
        if found.is_complex():
            raise self.wrong(f"should return {expected}, not complex numbers.")
        return found

    def digest(self, with_values: bool = True) -> str:
        """Of its code and args, and perhaps of the plain numbers and words that an object was made with."""
        code, values = _description(self.source)
        if not self.is_object:
            code = Path(self.reference).name, sorted(self._code.hashes(self.reference).values())
        values = [*(values if with_values else ()), *sorted(self.args.items())]
        plain = [(name, value) for name, value in values if isinstance(value, int | float | str)]
        return hashlib.sha256(repr([code, plain]).encode()).hexdigest()


def _description(thing: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """Its code, and the values that it holds."""
    if isinstance(thing, partial):
        code, values = _description(thing.func)
        return code, [*values, *enumerate(thing.args), *thing.keywords.items()]
    if inspect.ismethod(thing):
        return _description(thing.__self__)
    if inspect.isfunction(thing):
        held = []
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):
                held.append((name, cell.cell_contents))
        return _text(thing), [*held, *enumerate(thing.__defaults__ or ())]
    if isinstance(thing, type) or inspect.isroutine(thing):
        return _text(thing), []
    return _text(type(thing)), [*getattr(thing, "__dict__", {}).items()]


def _text(thing: Any) -> Any:
    """The source of a lambda is all of its line, and what was typed at a prompt has none."""
    if getattr(thing, "__name__", "") != "<lambda>":
        with suppress(OSError, TypeError):
            return inspect.getsource(thing)
    if not isinstance(code := getattr(thing, "__code__", None), CodeType):
        return None
    return code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, int | float | str)]


@dataclass(frozen=True, kw_only=True)
class Own(Options):
    """A choice of a table that is the user's own code.

    Args:
        args: Keyword arguments for the function, or for the class when it is made.

    Attributes:
        plug_in: What runs it. Parsing attaches this, since it belongs to one run.
    """

    role: ClassVar[Role]
    plug_in: ClassVar[PlugIn]

    reference: str
    args: dict[str, Any] = field(default_factory=dict)

    def attach(self, plug_in: PlugIn) -> None:
        object.__setattr__(self, "plug_in", plug_in)
        object.__setattr__(self, "name", self.reference)

    def start(self) -> None:
        """Load it, and refuse a signature that does not fit."""
        self.plug_in.asks_for()
