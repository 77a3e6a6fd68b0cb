"""One round's traffic: requests go out, and each result is validated and transformed once."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from fedkeel.aggregation.mean import finite_clients
from fedkeel.attacks.attackers import Plot
from fedkeel.client.schema import UploadSchema, upload_schema
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.core.transport import Out
from fedkeel.server.log import RoundLog

if TYPE_CHECKING:
    from fedkeel.server.server import Server

Reduced = TypeVar("Reduced")

_Claim = tuple[Ints, ClientResult]
"""The positions of a block's clients in the cohort, and their result."""


@dataclass(frozen=True)
class ValidReplies:
    """The replies of one block that passed the checks.

    Attributes:
        positions: Their clients' positions in the cohort.
        commit: Makes those clients' new state count.
    """

    positions: Ints
    result: ClientResult
    commit: Callable[[], None]


class Collector:
    """Sends `message` to the cohort of `log`. A reply counts at most once, and only in its own round.

    Attributes:
        valid: The replies so far, if the algorithm needs them singly.
    """

    def __init__(self, server: "Server", log: RoundLog, message: State) -> None:
        self.server = server
        self.log = log
        self.message = message
        self._awaited: dict[int, Ints] = {}
        self._lock = threading.Lock()
        self.valid: list[ValidReplies] = []

    @property
    def _replying(self) -> Ints:
        return np.flatnonzero(~(self.log.lost | self.log.late))

    def request_for(self, block: int, work: Work) -> FitRequest:
        server = self.server
        keys = server.clients.keys[work.clients]
        round = self.log.round
        permit = server.parts.accountant.permit(work, round)
        return FitRequest(round, block, work, keys, self.message, server.buffers, server.parts.transforms, permit)

    def _request(self, block: int, positions: Ints) -> FitRequest:
        return self.request_for(block, self.log.work[positions])

    def example(self) -> FitRequest:
        """A request of this round for one client, whether or not anybody is asked."""
        return self.request_for(0, self.server.assigner.assign(self.server.history.present[:1], self.log.round)[0])

    def schema(self) -> UploadSchema:
        return upload_schema(self.server.plan, self.example())

    def collect_all(self) -> list[ValidReplies]:
        return list(self.collect(lambda replies: replies))

    def collect(self, reduce: Callable[[ValidReplies], Reduced]) -> Iterator[Reduced]:
        """In the order of the blocks, however they arrive, so that sums round the same way every time.

        `reduce` runs on the worker that got the result, while that is still in the cache.
        """
        early: dict[int, list[Reduced]] = {}
        turn = 0
        for received in self._exchange(reduce):
            early.update(received)
            while turn in early:
                yield from early.pop(turn)
                turn += 1
        self.log.faults |= self.server.transport.take_faults()
        for block in sorted(early):
            yield from early[block]

    def _exchange(self, reduce: Callable[[ValidReplies], Reduced]) -> Iterator[dict[int, list[Reduced]]]:
        """By block, and with nothing for one that has no valid reply."""
        transport = self.server.transport
        attackers = self.server.attackers
        work = self.log.work
        attacking = 0 if attackers is None else int(attackers.members[work.clients[self._replying]].sum())
        plot = Plot(self.log.round, self.message, attacking)

        def admit(claim: _Claim | None) -> dict[int, list[Reduced]]:
            if claim is None:
                return {}
            positions, result = claim
            if attackers is not None:
                result = attackers.corrupt(work[positions], result, plot)
            valid = self._validate(positions, result)
            if valid is not None and "replies" in self.server.plan.traits.needs:
                self.valid.append(valid)
            return {result.block: [] if valid is None else [reduce(valid)]}

        if attackers is None or not (attackers.wait_for_all and attacking):
            return self._fit(lambda result: admit(self._claim(result)))
        # Colluding attackers wait to hear all the others.
        claims = [claim for claim in self._fit(self._claim) if claim]
        if claims:
            plot = attackers.confer(plot, [(work[positions], result) for positions, result in claims])
        return transport.map(admit, claims)

    def _fit(self, receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        return self.server.transport.fit(self.requests(), receive)

    def _groups(self, replying: Ints) -> list[Ints]:
        """Those of them that may share a block."""
        return [replying] if len(replying) else []

    def requests(self) -> list[FitRequest]:
        """For those who are to reply, block by block."""
        server = self.server
        dense_rows = server.plan.has_client_state or bool(server.parts.transforms.transforms)
        groups = self._groups(self._replying)
        blocks = [each[block] for each in groups for block in server.transport.blocks(self.log.work[each], dense_rows)]
        self._awaited = dict(enumerate(blocks))
        return [self._request(block, positions) for block, positions in self._awaited.items()]

    def _claim(self, result: ClientResult) -> _Claim | None:
        """None for one that is late or repeated."""
        with self._lock:
            if result.round != self.log.round or result.block not in self._awaited:
                return None
            positions = self._awaited.pop(result.block)
            self.log.bytes_up += result.bytes_each * len(positions)
        return positions, result

    def _validate(self, positions: Ints, result: ClientResult) -> ValidReplies | None:
        server = self.server
        finite = self._finite(result, len(positions))
        self.log.enter(positions, result.statistics, finite)
        if not len(kept := np.flatnonzero(finite)):
            return None
        clients = self.log.work.clients[positions]
        pending = result.pending
        if len(kept) < len(positions):
            result = result.select(torch.from_numpy(kept).to(server.plan.model.device))
        result = result.with_uploads(server.parts.transforms.at_server(result.uploads, result.increments))
        return ValidReplies(positions[kept], result, lambda: server.transport.store.commit(clients, pending, kept))

    def _finite(self, result: ClientResult, k: int) -> Bools:
        finite = finite_clients(self.server.plan.model.initial.buffers, result.buffers, k)
        norms = [moves.norms() for moves in result.uploads.values()]
        checked = [*norms, *result.scalars.values()]
        if len(norms) > 1:
            checked.append(torch.stack(norms).norm(dim=0))
        if result.weight is not None:
            # The root of a negative weight is not finite.
            checked.append(result.weight.sqrt())
        if (statistics := result.statistics) is not None:
            finite &= statistics.state_is_finite
            if statistics.update_norms is not None:
                checked.append(statistics.update_norms)
        return finite & np.isfinite(torch.stack(checked).cpu().numpy()).all(0) if checked else finite
