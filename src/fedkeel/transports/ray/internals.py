"""All that fedkeel takes from Ray's private modules. Check it against their source before raising Ray's ceiling."""

import importlib
import ipaddress
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import ray

from fedkeel.core.phrases import install_command
from fedkeel.errors import Error

_CONSTANTS = "ray._private.ray_constants"
_SWITCHES = {
    "ENABLE_RAY_CLUSTER": "keep it from looking up its address by way of a public DNS server's",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "keep its workers from installing packages",
}


@contextmanager
def switched_off() -> Iterator[None]:
    """Ray reads these from the environment on import, which may be long past, and has no argument for them."""
    with ExitStack() as stack:
        for name, purpose in _SWITCHES.items():
            before = _find(_CONSTANTS, name, purpose)
            setattr(constants := importlib.import_module(_CONSTANTS), name, False)
            stack.callback(setattr, constants, name, before)
        yield


def check_loopback() -> None:
    """Within `switched_off`, and before Ray listens: a switch may outlast its effect."""
    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(address).is_loopback:
        raise _unsuited(f"it would listen on {address}, and a private Ray has to stay on loopback")


def forget_token() -> None:
    """A process remembers the first token that it reads, even after `ray.shutdown`."""
    instance, reset = (
        _find("ray._raylet", f"AuthenticationTokenLoader.{name}", "give it a token of its own")
        for name in ("instance", "reset_cache")
    )
    reset(instance())


def _find(module: str, name: str, purpose: str) -> Any:
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise _unsuited(f"fedkeel needs {module}.{name} to {purpose}") from None


def _unsuited(reason: str) -> Error:
    return Error(
        f"Ray {ray.__version__} was not started: {reason}. Install a release that has been checked "
        f"({install_command('ray')}), or call ray.init yourself first."
    )
