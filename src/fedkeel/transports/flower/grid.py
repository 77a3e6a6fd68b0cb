"""Flower's Grid, but with each reply fetched by itself, so that one which cannot be read costs only that reply."""

import math
import time
from collections.abc import Iterable
from typing import Any

import httpx
from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedkeel.transports.flower.replies import UNREADABLE

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0


class OneByOneGrid:
    """Flower's own `send_and_receive` raises on a reply that it cannot inflate, and loses those pulled with it."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        if (stored := self._push(messages)) is None:
            return self._grid.send_and_receive(messages, timeout=timeout)
        # Pushing gives each message its id. The SuperLink does not store one whose node has left.
        awaited = [message for message in messages if message.metadata.message_id in stored]
        ends = time.monotonic() + (math.inf if timeout is None else timeout)
        pause = _FIRST_PAUSE
        replies: list[Message] = []
        while True:
            replies += [reply for message in awaited for reply in self._pull(message)]
            answered = {reply.metadata.reply_to_message_id for reply in replies}
            awaited = [message for message in awaited if message.metadata.message_id not in answered]
            if not awaited or (left := ends - time.monotonic()) <= 0:
                return replies
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _push(self, messages: list[Message]) -> set[str] | None:
        """The ids of those that were stored, or None from a Grid that has only `send_and_receive`."""
        if not hasattr(self._grid, "push_messages"):
            return None
        try:
            return set(self._grid.push_messages(messages))
        except NotImplementedError:
            return None

    def _pull(self, message: Message) -> list[Message]:
        try:
            return list(self._grid.pull_messages([message.metadata.message_id]))
        except (httpx.HTTPError, OSError):
            # The fault is the SuperLink's, and no node is to be blamed for it.
            raise
        except Exception as failure:
            return [Message(Error(UNREADABLE, type(failure).__name__), reply_to=message)]
