"""Orders go to Ray's actors with their clients' state, so any actor can take any order, or take it again."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import ray
import torch

from fedkeel.core.state import State
from fedkeel.core.transport import Delivery, Engine, In, Order, Out
from fedkeel.core.workers import LocalEngine
from fedkeel.transports.ray.actor import Receipt, Recipe, Steps
from fedkeel.transports.ray.failures import LOSSES, MOST_LOSSES, in_one_line, too_many_losses
from fedkeel.transports.ray.payload import Parcel
from fedkeel.transports.ray.pool import Crew, Member
from fedkeel.transports.ray.remote_moves import KeptMoves
from fedkeel.transports.ray.session import Room

MOST_SENT_BYTES = 1 << 20
"""Sending this much takes about as long as the calls that would ask about it."""

_tickets = itertools.count()


class RayEngine(Engine):
    """Scoring, aggregation and the server's step stay with `here`. Call `start` before the first round."""

    def __init__(self, here: LocalEngine, device: torch.device) -> None:
        self._here, self._device, self._stack = here, device, ExitStack()
        self._common: tuple[Any, Any] = None, None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._common = None, None
        self._stack.close()

    def start(self, recipe: Parcel[Recipe], room: Room, state_of: Callable[[Order], State], sums_suffice: bool) -> None:
        """Returns once an actor is ready. The others join as they become so.

        Args:
            state_of: All that an order's clients hold.
            sums_suffice: Whether the server can mostly do without each client's own row.
        """
        self._state_of, self._most_sent_bytes = state_of, MOST_SENT_BYTES if sums_suffice else None
        # While one thread takes in a delivery, another has the next order waiting.
        self._couriers = self._stack.enter_context(LocalEngine(2 * room.count, self._device))
        with in_one_line():
            self.crew = Crew(recipe, room)
        self._stack.callback(self.crew.close)
        self.crew.do(lambda member: member.actor.ping.remote())

    def map(self, function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
        return self._here.map(function, items)

    def exchange(
        self, orders: list[Order], visit: Callable[[Order], Delivery], receive: Callable[[Delivery], Out]
    ) -> Iterator[Out]:
        """The actors have a `visit` of their own."""
        broadcasts = {(id(order.message), id(order.buffers)): (order.message, order.buffers) for order in orders}
        with in_one_line():
            stored = {key: ray.put(Parcel.of(content)) for key, content in broadcasts.items()}
        return self._couriers.map(
            lambda order: receive(self._delivery(order, stored[id(order.message), id(order.buffers)])), orders
        )

    def _delivery(self, order: Order, broadcast: Any) -> Delivery:
        task = Parcel.of((replace(order, message=State(), buffers=State()), self._state_of(order)))
        errand = _Errand(self.crew, broadcast, task, self._most_sent_bytes)
        delivery = errand.run().opened(self._device)

        def claimed(uploads: dict[str, Any]) -> dict[str, Any]:
            return {
                name: KeptMoves(upload, partial(self._ask, errand, name)) if isinstance(upload, Receipt) else upload
                for name, upload in uploads.items()
            }

        return replace(delivery, updates=claimed(delivery.updates), increments=claimed(delivery.increments))

    def _ask(self, errand: "_Errand", name: str, steps: Steps, common: Steps) -> Any:
        with in_one_line():
            return errand.ask(name, Parcel.of(steps), self._stored(common)).opened(self._device)

    def _stored(self, common: Steps) -> Any:
        """The aggregate goes to each node once, however many blocks are compared with it."""
        if not common:
            return Parcel.of(common)
        key = [(method, id(tensor), tensor._version) for method, tensor in common]
        with self._lock:
            if self._common[0] != key:
                # Holding the tensors keeps their ids from being used again.
                self._common = key, (ray.put(Parcel.of(common)), common)
            return self._common[1][0]


class _Errand:
    """One order, with its clients' state from before the round, for as long as it may have to be run again."""

    def __init__(self, crew: Crew, broadcast: Any, task: Parcel[tuple[Order, State]], most_sent: int | None) -> None:
        self._crew, self._arguments, self._ticket = crew, (broadcast, task, most_sent), next(_tickets)
        self._lock = threading.Lock()

    def run(self) -> Parcel[Delivery]:
        def call(member: Member) -> Any:
            released = [member.released.popleft() for _ in range(len(member.released))]
            return member.actor.train.remote(self._ticket, *self._arguments, released)

        self._member, delivery = self._crew.do(call)
        weakref.finalize(self, self._member.released.append, self._ticket)
        return cast(Parcel[Delivery], delivery)

    def ask(self, name: str, steps: Parcel[Steps], common: Any) -> Parcel[Any]:
        with self._lock:
            for losses in itertools.count(1):
                try:
                    answer: Parcel[Any] = ray.get(self._member.actor.answer.remote(self._ticket, name, steps, common))
                except LOSSES as loss:
                    if losses == MOST_LOSSES:
                        raise too_many_losses(loss) from None
                    self.run()
                else:
                    break
        return answer
