"""The Python functions that some call runs, and what their bytecode shows that they could do besides computing."""

import builtins
import dis
import gc
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_TRUSTED_PACKAGES = {"torch", "numpy", "fedkeel", "typing_extensions"}
_PURE_STANDARD_MODULES = {
    *("abc", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions"),
    *("functools", "itertools", "math", "numbers", "operator", "types", "typing", "warnings"),
}
_IMPURE_BUILTINS = {"breakpoint", "delattr", "eval", "exec", "globals", "input", "open", "print", "setattr", "vars"}
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_LOGGING_METHODS = {"add", "append", "debug", "extend", "info", "put", "set", "warning", "write"}
_NEW_GENERATORS = {"Generator", "PCG64", "Philox", "Random", "RandomState", "SeedSequence", "default_rng"}
_INCIDENTAL = {"importlib._bootstrap", "warnings", "copy", "fedkeel.core.python_state"}
"""What these modules call is no part of the computation that is traced."""
_LIBRARIES = Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("platlib"))


@dataclass(frozen=True)
class Bytecode:
    """What a function's code holds, on the branches that it took and on those that it did not.

    Attributes:
        assigned: The attributes and outside variables that it assigns to.
        logs: The outside variables that it only adds entries to.
        names_random: It has something like `random.random` or `np.random.rand`, and not just a new generator.
    """

    globals: frozenset[str]
    imports: frozenset[str]
    assigned: tuple[str, ...]
    logs: frozenset[str]
    branches: bool
    names_random: bool


def _loads_context(instruction: dis.Instruction) -> bool:
    """Later Pythons load two variables in one instruction."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return instruction.opname.startswith("LOAD_FAST") and names[-1] == "ctx"


@lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    instructions = list(dis.get_instructions(code))
    assigned = [
        each.argval for each in instructions if each.opname == "STORE_DEREF" and each.argval in code.co_freevars
    ]
    # A constructor's assignments are to an object that is new.
    if code.co_name not in ("__init__", "__post_init__"):
        # So are those to the context that autograd makes for each call of a Function.
        is_function = code.co_name in ("forward", "setup_context") and code.co_varnames[:1] == ("ctx",)
        stores = ((one, then) for one, then in pairwise(instructions) if then.opname in _STORES)
        assigned += [then.argval for one, then in stores if not (is_function and _loads_context(one))]
    uses = [
        (one.argval, then.argval) for one, then in pairwise(instructions) if one.opname.endswith(("GLOBAL", "DEREF"))
    ]
    read = {name for name, then in uses if not (isinstance(then, str) and then in _LOGGING_METHODS)}
    return Bytecode(
        globals=frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"),
        imports=frozenset(each.argval for each in instructions if each.opname == "IMPORT_NAME"),
        assigned=tuple(assigned),
        logs=frozenset(name for name, _ in uses) - read,
        branches=any("_IF_" in each.opname or each.opname == "FOR_ITER" for each in instructions)
        or bool(code.co_exceptiontable),
        names_random=any(
            one.opname.startswith("LOAD_") and one.opname != "LOAD_CONST" and one.argval == "random"
            for one, then in pairwise(instructions)
            if not (isinstance(then.argval, str) and then.argval in _NEW_GENERATORS)
        ),
    )


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0].lstrip("_")


@lru_cache(maxsize=4096)
def is_trusted(module_name: str | None) -> bool:
    """Its functions are not read. Those of NumPy and of Python itself are judged by the user's code that names them."""
    return _package(module_name) in _TRUSTED_PACKAGES or _package(module_name) in sys.stdlib_module_names


def _is_impure_module(name: str | None) -> bool:
    package = _package(name)
    is_standard = package in sys.stdlib_module_names
    return (is_standard and package not in _PURE_STANDARD_MODULES) or "random" in (name or "").split(".")


def _home(value: Any) -> str | None:
    """The name of the module that a value is, or comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    if not callable(value):
        return None
    # `random.random` is a method of the generator that the whole process shares.
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        return type(owner).__module__
    return getattr(value, "__module__", None)


@cache
def is_installed(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


@dataclass(frozen=True)
class Call:
    """One call of a function that is not trusted.

    Attributes:
        outside: The global and enclosing variables that the function names, as they were when it was called.
        owner: For a method, the class of its object, and `attributes` those of the object that it names.
    """

    code: CodeType
    outside: dict[str, Any]
    owner: type | None
    attributes: dict[str, Any]

    @property
    def bytecode(self) -> Bytecode:
        return read_bytecode(self.code)

    @property
    def in_library(self) -> bool:
        return is_installed(self.code.co_filename)

    @property
    def may_draw(self) -> bool:
        """Whether it names the process's generators of Python or NumPy, or one of their functions."""
        named = {**self.outside, **self.attributes}
        homes = [_home(value) or "" for name, value in named.items() if name not in {"random", *_NEW_GENERATORS}]
        return self.bytecode.names_random or any("random" in home.split(".") for home in homes)

    @property
    def side_effect(self) -> str | None:
        """Something that it could do or depend on which no trace of its tensors would show, in words."""
        name = self.code.co_qualname.rpartition("<locals>.")[2]
        if assigned := self.bytecode.assigned:
            return f"{name} assigns to {assigned[0]}"
        used = [each for each in self.code.co_names if each == "retain_grad" or each.startswith("register_")]
        used += sorted(filter(_is_impure_module, self.bytecode.imports))
        for variable, value in sorted({**self.outside, **self.attributes}.items()):
            is_impure_builtin = variable in _IMPURE_BUILTINS and value is getattr(builtins, variable)
            used += [variable] * (is_impure_builtin or _is_impure_module(_home(value)))
        used += ["random numbers"] * ("random" in self.code.co_names)
        return f"{name} uses {used[0]}" if used else None


def _call_of(frame: FrameType, made_here: dict[CodeType, set[str]]) -> Call:
    """`made_here` has, for a nested function or comprehension, the enclosing variables that the trace saw begin."""
    code = frame.f_code
    known = frame.f_locals
    local = made_here.get(code, set())
    made_here |= {nested: local | {*code.co_cellvars} for nested in code.co_consts if isinstance(nested, CodeType)}
    outside = {name: frame.f_globals.get(name, frame.f_builtins.get(name)) for name in read_bytecode(code).globals}
    for name in filter(known.__contains__, code.co_freevars):
        # A class, module or function leads outside even from a local variable.
        if name not in local or isinstance(known[name], type | ModuleType | FunctionType):
            outside[name] = known[name]
    if "self" not in known:
        return Call(code, outside, None, {})
    # Not getattr, which could run more of the user's code.
    held = inspect.getattr_static(known["self"], "__dict__", None) and vars(known["self"])
    attributes = {name: held[name] for name in code.co_names if held and name in held}
    return Call(code, outside, type(known["self"]), attributes)


def _is_incidental(frame: FrameType | None, root: FrameType) -> bool:
    """Whether it serves an import, a warning, a copy, or a signal, whose handler is given the frame it interrupted."""
    while frame is not None and frame is not root:
        if frame.f_globals.get("__name__") in _INCIDENTAL:
            return True
        arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if len(arguments) in (2, 3) and frame.f_back is not None and frame.f_locals.get(arguments[-1]) is frame.f_back:
            return True
        frame = frame.f_back
    return False


def traced(
    action: Callable[[], Result], on_call: Callable[[Call], None], by_name: Mapping[str, Callable[[str], None]]
) -> Result:
    """Report each Python function that `action` enters on this thread, unless it is trusted.

    Args:
        by_name: For some trusted modules, what to tell the names of their functions.
    """
    root = sys._getframe()
    made_here: dict[CodeType, set[str]] = {}

    def trace(frame: FrameType, event: str, argument: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        if module in by_name:
            by_name[module](frame.f_code.co_name)
        elif not (is_trusted(module) or _is_incidental(frame, root)):
            on_call(_call_of(frame, made_here))

    # The earlier one is a debugger's or a coverage tool's. A garbage collection would run anybody's finalisers.
    earlier = sys.gettrace()
    collects = gc.isenabled()
    gc.disable()
    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(earlier)
        if collects:
            gc.enable()


@contextmanager
def untraced() -> Iterator[None]:
    """For what is incidental and would be several times slower under `traced`. A debugger's trace stays on."""
    current = sys.gettrace()
    is_ours = getattr(current, "__module__", None) == __name__
    if is_ours:
        sys.settrace(None)
    try:
        yield
    finally:
        if is_ours:
            sys.settrace(current)
