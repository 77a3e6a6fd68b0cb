"""Seeing each of PyTorch's operations as this thread runs it: those that draw random numbers, and those that write."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from fedkeel.core import streams
from fedkeel.core.own_generator import this_thread

Operation = Any
"""Such as `torch.ops.aten.add.Tensor`."""

_OPERATORS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket


class ThreadMode(TorchDispatchMode):
    """PyTorch's own class also sets flags for the whole process, which overlapping threads would leave set."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports the compiler, which takes seconds.
        return False

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()


@cache
def _argument_names(operation: Operation) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


def _arguments(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_argument_names(operation), args, strict=False)) | kwargs


@cache
def _may_draw(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


_not_drawing: dict[int, Callable[..., Any]] = {}
"""What some operations call, by their ids. The cache of `_may_draw` keeps them alive."""


def draws(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call takes random numbers."""
    if not _may_draw(operation):
        return False
    return "dropout_p" not in _argument_names(operation) or bool(_arguments(operation, args, kwargs).get("dropout_p"))


@cache
def _with_generator(operation: Operation) -> Operation | None:
    """The form of an operation that takes a generator, if it has one."""

    def others(form: Operation) -> list[str]:
        return [f"{each.name}: {each.type}" for each in form._schema.arguments if each.name != "generator"]

    family = operation.overloadpacket
    forms = [operation, *(getattr(family, name) for name in family.overloads())]
    return next((f for f in forms if "generator" in _argument_names(f) and others(f) == others(operation)), None)


class PrivateGenerator(ThreadMode):
    """Operations draw the numbers that `streams.global_streams(key)` would give them, from a generator of their own.

    So other threads, ours or the caller's, neither disturb the draws nor notice them.
    """

    def __init__(self, key: int) -> None:
        super().__init__()
        self._key = key
        self._generators: dict[torch.device, torch.Generator] = {}
        self.draws = 0

    def __enter__(self) -> Self:
        this_thread.seeded.append(None)
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        this_thread.seeded.pop()

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Nearly every operation ends here, so this avoids the Python in an operation's own hash and call.
        if (call := _not_drawing.get(id(operation))) is not None:
            return call(*args, **kwargs) if kwargs else call(*args)
        kwargs = kwargs or {}
        if not _may_draw(operation):
            _not_drawing[id(operation)] = operation._op
        if not draws(operation, args, kwargs):
            return operation(*args, **kwargs)
        given = _arguments(operation, args, kwargs)
        self.draws += 1
        devices = [given.get("device"), *(value.device for value in args if isinstance(value, Tensor))]
        device = next((torch.device(each) for each in devices if each is not None), torch.device("cpu"))
        if given.get("generator") is not None or device.type == "meta":
            return operation(*args, **kwargs)
        if (form := _with_generator(operation)) is None:
            # The fused kernels of accelerators take no generator.
            with streams.global_streams(streams.key(self._key, self.draws), device):
                return operation(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._key >> 1)
        before_generator = args[: _argument_names(form).index("generator")]
        return form(*before_generator, **kwargs | {"generator": self._generators[device]})


@cache
def _written_arguments(operation: Operation) -> list[str]:
    return [each.name for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write]


def written_tensors(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    values = [_arguments(operation, args, kwargs).get(argument) for argument in _written_arguments(operation)]
    return [
        t for value in values for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor)
    ]


def memory_of(tensor: Tensor) -> int:
    """The same number for all views of one tensor, or 0 if it has no plain memory."""
    has_memory = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if has_memory else 0


class WriteWatch(ThreadMode):
    """Calls `before_write` with a tensor's name when an operation is about to change its memory, by any view."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], before_write: Callable[[str], None]) -> None:
        super().__init__()
        self._before_write = before_write
        self._names: dict[int, list[str]] = {}
        for name, tensor in tensors:
            if memory := memory_of(tensor):
                self._names.setdefault(memory, []).append(name)

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(operation, args, kwargs):
            for name in self._names.get(memory_of(tensor), ()):
                self._before_write(name)
        return operation(*args, **kwargs)


@cache
def _may_write(name: str) -> bool:
    """By PyTorch's conventions for names."""
    if name.startswith("__"):
        return name in ("__setitem__", "__set__") or (name.startswith("__i") and name not in ("__int__", "__iter__"))
    return name.endswith("_") or name in ("embedding", "embedding_bag", "grad")


class CallWriteWatch(TorchFunctionMode):
    """Has a `WriteWatch` active only during calls that may write, since it would slow all the others down.

    It does not see what TorchScript or an extension in C++ does.
    """

    def __init__(self, watch: WriteWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        by_keyword = kwargs.get("inplace") or kwargs.get("out") is not None
        if by_keyword or isinstance(function, _OPERATORS) or _may_write(getattr(function, "__name__", "_")):
            with self._watch:
                return function(*args, **kwargs)
        return function(*args, **kwargs)


def backward(loss: Tensor) -> None:
    """As `loss.backward()`, but a function mode stays active in the hooks that it runs."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@cache
def _shows_values(operation: Operation) -> bool:
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags})


class OperationLog(ThreadMode):
    """Notes the operations that ran, and their `count`.

    Attributes:
        reads_values: Python saw a tensor's values, or a shape that follows from them, and so could branch on them.
        largest: The most numbers in any one result, and `dtypes` the results' types.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: set[Operation] = set()
        self.dtypes: set[torch.dtype] = set()
        self.reads_values = False
        self.largest = self.count = 0

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.operations.add(operation)
        self.count += 1
        if operation is torch.ops.aten.index.Tensor:
            self.reads_values |= any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.reads_values |= _shows_values(operation)
        result = operation(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.largest = max(self.largest, result.numel())
            self.dtypes.add(result.dtype)
        return result
