"""How often to ask the SuperLink, which cannot call anyone."""

import time

_SHARE_OF_THE_WAIT = 0.15


class Pauses:
    """Each is a share of the time waited so far. Polling then adds only that share to a wait, and is rare when idle."""

    def __init__(self, shortest: float = 0.03, longest: float = 2.0) -> None:
        self._shortest = shortest
        self._longest = longest
        self._began = time.monotonic()

    def next(self) -> float:
        return min(max(_SHARE_OF_THE_WAIT * (time.monotonic() - self._began), self._shortest), self._longest)
