"""A solver's result is its last point or a running average. `x` is always the result."""

from typing import Literal

from torch import Tensor

from fedkeel.core.state import State

Iterate = Literal["last", "average"]


def started(x: Tensor, iterate: Iterate) -> State:
    """With an average, the point that the solver goes on from is `z`."""
    return State(x=x, z=x, averaged=x.new_zeros(())) if iterate == "average" else State(x=x)


def advanced(server: State, last: Tensor, ahead: Tensor | None) -> State:
    """`ahead` is this round's mean of the points that are averaged, if any are. Each round counts alike."""
    if ahead is None:
        return server.replace(x=last)
    averaged = server.averaged + 1
    return server.replace(x=server.x.lerp(ahead, 1 / averaged), z=last, averaged=averaged)
