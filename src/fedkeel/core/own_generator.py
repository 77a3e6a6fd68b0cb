"""A generator of its own for a thread's random operations on the CPU, at no cost to its other operations.

A dispatch mode calls Python for every operation, which can triple the time of a step. So the operations that take a
generator get a kernel under a dispatch key that PyTorch keeps free, and all others fall through that key. Only a
thread that is inside `OwnGenerator` has the key.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import torch

_KEY_NAME = "TESTING_ONLY_GenericMode"


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.seeded: list[OwnGenerator | None] = []


this_thread = _ThisThread()
"""The last of `seeded` gives the numbers. None leaves them to other means."""

_registering = threading.Lock()


def _draw(operation: Callable[..., Any], position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    seeded = this_thread.seeded[-1] if this_thread.seeded else None
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    device = kwargs.get("device") or next((tensor.device for tensor in tensors), None)
    if seeded is not None and (device is None or device.type == "cpu"):
        if position < len(args):
            args = (*args[:position], args[position] or seeded.generator(), *args[position + 1 :])
        else:
            kwargs["generator"] = kwargs.get("generator") or seeded.generator()
    with torch._C._ExcludeDispatchKeyGuard(keys):
        return operation(*args, **kwargs)


@cache
def _registered() -> tuple[Any, list[Any]] | None:
    """The key, and the libraries that keep its kernels registered. None if this PyTorch has no such key to spare."""
    try:
        with warnings.catch_warnings(action="ignore"):
            key: Any = torch._C._parse_dispatch_key(_KEY_NAME)
            others, random = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
            others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
            # Those without a generator, such as `rand` and `dropout`, call these.
            for schema in torch._C._jit_get_all_schemas():
                if "Generator?" in str(schema) and schema.name.startswith("aten::") and "no_grad" not in schema.name:
                    family = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
                    operation = getattr(family, schema.overload_name or "default")
                    position = [argument.name for argument in schema.arguments].index("generator")
                    random.impl(operation, partial(_draw, operation, position, torch._C.DispatchKeySet(key)), _KEY_NAME)
    except Exception:
        return None
    return key, [others, random]


def is_available() -> bool:
    with _registering:
        return _registered() is not None


class OwnGenerator:
    """Operations draw the numbers that `streams.global_streams(key)` would give them. Ask `is_available` first."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._generator: torch.Generator | None = None

    def generator(self) -> torch.Generator:
        if self._generator is None:
            self._generator = torch.Generator().manual_seed(self._key >> 1)
        return self._generator

    def __enter__(self) -> Self:
        found = _registered()
        assert found is not None
        self._guard = torch._C._IncludeDispatchKeyGuard(found[0])
        self._guard.__enter__()
        this_thread.seeded.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        this_thread.seeded.pop()
        self._guard.__exit__(None, None, None)
