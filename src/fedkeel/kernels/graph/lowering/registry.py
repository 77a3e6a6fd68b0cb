"""The table of lowerings.

A lowering gets what the operation really gave, and then its arguments, with nodes for tensors.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fedkeel.core.dispatch import Operation

Lowering = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)
LOWERINGS: dict[str, Lowering] = {}
"""By an operation's name, with its overload if only one is meant."""


class Declined(Exception):
    """There is no lowering for this call."""


def lowering_of(operation: Operation) -> Lowering:
    found = LOWERINGS.get(operation.__name__) or LOWERINGS.get(operation.overloadpacket.__name__)
    if found is None or operation.namespace != "aten":
        raise Declined
    return found


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(lowering: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def require(condition: object) -> None:
    if not condition:
        raise Declined
