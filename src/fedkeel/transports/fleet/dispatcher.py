"""Where the back end's threads meet the run's: they take requests and bring replies, and it waits for enough."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedkeel.core import streams
from fedkeel.core.messages import FitRequest
from fedkeel.core.transport import TransportClosed
from fedkeel.server.divergence import MANY_FAILURES
from fedkeel.transports.devices import format
from fedkeel.transports.devices.exchange import Exchange
from fedkeel.transports.devices.format import RejectedReply, Request
from fedkeel.transports.fleet.roster import Roster
from fedkeel.transports.fleet.visits import Receipt, Visit, is_finite

Assign = Callable[[int], tuple[FitRequest, Request] | None]
"""What a client is to do in the open round. None if it is excluded."""

_ACCEPTED = Receipt("accepted", "The reply is in the round.")
_REPEATED = Receipt("repeated", "A reply to this request was accepted before.")
_LATE = Receipt("late", "Its round has closed.")
_UNASKED = Receipt("unasked", "This device has no open request, as after the server has been resumed.")
_FOREIGN = Receipt("foreign", "It answers another device's request, or one of another run or plan.")
_NON_FINITE = Receipt("non-finite", "It has a number that is not finite, or the residual's norm overflows.")


@dataclass(frozen=True, kw_only=True)
class Quotas:
    """When a round has room for a device, and when it closes.

    Attributes:
        places: How many devices may hold a request or, unless `is_buffered`, have replied.
        enough: With this many replies it closes at once, and with `quorum` after the `deadline`.
        is_buffered: A visit may outlast the round in which it began.
    """

    places: int
    enough: int
    quorum: int
    deadline: float
    is_buffered: bool


class Dispatcher:
    """Its lock is held only for bookkeeping, and never while a model's worth of bytes is read or written.

    Attributes:
        turned_away: How often a new device asked when the roster was full.
    """

    def __init__(self, exchange: Exchange, roster: Roster, quotas: Quotas, on_open: Callable[[], None]) -> None:
        self._exchange = exchange
        self._roster = roster
        self._quotas = quotas
        self._on_open = on_open
        self._changed = threading.Condition()
        self._round = 0
        self._assign: Assign | None = None
        self._closes: float | None = None
        self._is_shut = False
        self._is_given_up = False
        self._visits: dict[int, Visit] = {}
        self._working: OrderedDict[int, Visit] = OrderedDict()
        self._arrived: list[Visit] = []
        self._non_finite: set[int] = set()
        self._bytes_down = 0
        self._rejected = Counter[str]()
        self.turned_away = 0

    def request(self, device: str) -> bytes | None:
        with self._changed:
            if (visit := self._visit_for(device)) is None:
                return None
        content = self._exchange.content(visit.fit, visit.request)
        with self._changed:
            self._bytes_down += len(content)
        return content

    def _visit_for(self, device: str) -> Visit | None:
        if self._assign is None or self._can_close():
            return None
        now = time.monotonic()
        self._expire(now)
        if (visit := self._visit_of(device)) is not None:
            return self._again(visit, now)
        if len(self._working) + (0 if self._quotas.is_buffered else len(self._arrived)) >= self._quotas.places:
            return None
        if (client := self._roster.admit(device)) is None:
            self.turned_away += 1
            return None
        if (assigned := self._assign(client)) is None:
            return None
        visit = self._visits[client] = self._working[client] = Visit(client, *assigned, now + self._quotas.deadline)
        # The fleet may have been idle for hours, and then the first of many replies must not end the round.
        if self._closes is None or self._closes <= now:
            self._start_clock(now)
        return visit

    def _again(self, visit: Visit, now: float) -> Visit | None:
        """For a device that has had its request. Only such a call gives a round up, so an idle fleet uses none."""
        if visit.reply is not None:
            return None
        # A second reply with new noise would tell more than one does.
        is_private = visit.request.noise > 0
        if not (is_private or visit.is_non_finite):
            return visit
        if now < visit.expires:
            return None
        # With no valid reply the model would stay as it is, and a few bad devices must not use the rounds up.
        if (is_private or self._arrived) and self._is_stalled(now):
            self._is_given_up = True
            self._assign = None
            self._changed.notify()
            return None
        if is_private:
            return None
        # The request overflows again unless the device's rows have changed, so it is offered once a deadline.
        visit.expires = now + self._quotas.deadline
        return visit

    def _is_stalled(self, now: float) -> bool:
        """Nobody is left to wait for, and the devices that came would be enough for a new round."""
        is_due = self._closes is None or self._closes <= now
        return is_due and not self._working and len(self._visits) >= self._quotas.quorum

    def _visit_of(self, device: str) -> Visit | None:
        return self._visits.get(self._roster.positions.get(device, -1))

    def _expire(self, now: float) -> None:
        while self._working and next(iter(self._working.values())).expires <= now:
            self._working.popitem(last=False)

    def _start_clock(self, now: float) -> None:
        self._closes = now + self._quotas.deadline
        self._changed.notify()

    def reply(self, device: str, content: bytes) -> Receipt:
        with self._changed:
            visit = self._visit_of(device)
        try:
            receipt = self._answer(device, visit, content)
        except RejectedReply as rejected:
            receipt = Receipt(rejected.reason, f"{rejected.detail[0].upper()}{rejected.detail[1:]}.")
        if not receipt.accepted:
            with self._changed:
                self._rejected[receipt.reason] += 1
                if visit is not None and not visit.is_non_finite:
                    visit.fault = receipt.reason
        return receipt

    def _answer(self, device: str, visit: Visit | None, content: bytes) -> Receipt:
        plan = self._exchange.plan
        if visit is None or not format.is_addressed_to(content, visit.request):
            return self._of_no_open_request(device, *format.read_address(content, plan))
        reply = format.read_reply(content, plan, visit.request)
        is_usable = is_finite(reply)
        with self._changed:
            if visit.reply is not None:
                return _REPEATED
            is_open = self._assign is not None or (self._quotas.is_buffered and not self._is_shut)
            if not is_open or self._visits.get(visit.client) is not visit:
                return _LATE
            self._working.pop(visit.client, None)
            if is_usable:
                visit.reply = reply
                self._arrived.append(visit)
                self._non_finite.discard(visit.client)
                if self._closes is None:
                    self._start_clock(time.monotonic())
            else:
                visit.fault = _NON_FINITE.reason
                self._non_finite.add(visit.client)
            if self._assign is not None and self._can_close():
                self._assign = None
                self._changed.notify()
        return _ACCEPTED if is_usable else _NON_FINITE

    def _of_no_open_request(self, device: str, plan: int, run: int, key: int, round: int) -> Receipt:
        """A visit's key follows from the device and the round, so closed rounds need not be remembered."""
        own_key = streams.key(self._exchange.training.seed, "visit", round, streams.text_key(device))
        if (plan, run, key) != (self._exchange.plan.id, self._roster.run, own_key):
            return _FOREIGN
        with self._changed:
            if (client := self._roster.positions.get(device)) is None or not round:
                return _UNASKED
            if round == self._roster.accepted_round[client]:
                return _REPEATED
            return _LATE if round < self._round + (self._assign is None) else _UNASKED

    def _can_close(self) -> bool:
        quotas = self._quotas
        arrived = len(self._arrived)
        if arrived >= quotas.enough or self._is_given_up:
            return True
        # A model that has diverged must not be sent out for ever, and a few bad devices must not end the run.
        all_fail = not arrived and len(self._non_finite) >= max(quotas.enough, min(MANY_FAILURES, len(self._roster)))
        is_due = self._closes is not None and time.monotonic() >= self._closes
        return is_due and (arrived >= quotas.quorum or all_fail)

    def gather(self, round: int, assign: Assign) -> tuple[list[Visit], int]:
        """Open a round and wait until it closes. Returns the visits that end with it, and the bytes handed out."""
        with self._changed:
            self._round = round
            self._assign = None if self._is_shut else assign
            self._on_open()
            while self._assign is not None and not self._can_close():
                left = 0 if self._closes is None else self._closes - time.monotonic()
                self._changed.wait(left if left > 0 else None)
            self._assign = None
            if self._is_shut and not self._can_close():
                raise TransportClosed
            bytes_down, self._bytes_down = self._bytes_down, 0
            return self._end_visits(), bytes_down

    def _end_visits(self) -> list[Visit]:
        now = time.monotonic()
        self._expire(now)
        if not self._quotas.is_buffered:
            self._working.clear()
        self._arrived = self._arrived[self._quotas.enough :]
        going_on = self._working | {visit.client: visit for visit in self._arrived}
        ended = [visit for client, visit in self._visits.items() if client not in going_on]
        self._visits = dict(going_on)
        self._non_finite.clear()
        self._is_given_up = False
        self._closes = now + self._quotas.deadline if self._arrived else None
        for visit in ended:
            if visit.reply is not None:
                self._roster.accepted_round[visit.client] = visit.request.round
        return ended

    def shut(self) -> None:
        """No more requests or replies. A round that has its replies is still combined."""
        with self._changed:
            self._is_shut = True
            self._assign = None
            self._changed.notify()

    def status(self) -> dict[str, Any]:
        with self._changed:
            self._expire(time.monotonic())
            return {
                "devices": len(self._roster),
                "working": 0 if self._is_shut else len(self._working),
                "replies": 0 if self._is_shut else len(self._arrived),
                "needed": self._quotas.enough,
                "rejected": dict(self._rejected),
            }
