"""The ServerApp: it passes requests from `fedkeel run` to the sites and their answers back, until that process ends."""

import json
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedkeel.deployment.flower_internals import shorten_the_grids_pauses
from fedkeel.deployment.pauses import Pauses
from fedkeel.deployment.payload import unwrapped, wrapped

app = ServerApp()

_SECONDS_BETWEEN_ROLL_CALLS = 0.5

Session = tuple[int, str]
"""A site's node, and when that connected."""


@dataclass
class _Request:
    site: str
    content: bytes
    ends: float
    sent_in: Session | None = None
    is_over: threading.Event = field(default_factory=threading.Event)


class _Relay:
    def __init__(self, grid: Grid, coordinator: "Connection[bytes, bytes]") -> None:
        self._grid = grid
        self._coordinator = coordinator
        self._sending = threading.Lock()
        self._latest: dict[str, _Request] = {}
        self._sessions: dict[str, Session] = {}
        self._roll_call = 0.0

    def serve(self) -> None:
        while True:
            if self._coordinator.poll(_SECONDS_BETWEEN_ROLL_CALLS):
                site, seconds = json.loads(self._coordinator.recv_bytes())
                if site in self._latest:
                    self._latest[site].is_over.set()
                self._latest[site] = _Request(site, self._coordinator.recv_bytes(), time.monotonic() + seconds)
            self._latest = {
                site: request
                for site, request in self._latest.items()
                if not request.is_over.is_set() and time.monotonic() < request.ends
            }
            for request in self._latest.values():
                # A node that has connected anew has forgotten what it was doing.
                if (session := self._session(request.site)) is not None and session != request.sent_in:
                    request.sent_in = session
                    # A thread each, because pulling an answer waits for as long as its site takes to upload it.
                    threading.Thread(target=self._carry, args=(request, session), daemon=True).start()

    def _session(self, site: str) -> Session | None:
        if time.monotonic() - self._roll_call >= _SECONDS_BETWEEN_ROLL_CALLS:
            # A node's name is the one that the coordinator gave its key.
            self._sessions = {node.name: (node.node_id, node.last_activated_at) for node in self._grid.get_nodes()}
            self._roll_call = time.monotonic()
        return self._sessions.get(site)

    def _carry(self, request: _Request, session: Session) -> None:
        try:
            answer = self._answer(request, session[0])
        except Exception:
            # Flower itself unpacks what a site sent, and may fail on it.
            traceback.print_exc()
            answer = b""
        if answer is None:
            if request.sent_in == session:
                request.sent_in = None
            return
        with self._sending, suppress(OSError):
            if not request.is_over.is_set():
                request.is_over.set()
                self._coordinator.send_bytes(request.site.encode())
                self._coordinator.send_bytes(answer)

    def _answer(self, request: _Request, node: int) -> bytes | None:
        if (left := request.ends - time.monotonic()) <= 0:
            return None
        pushed = list(self._grid.push_messages([Message(wrapped(request.content), node, "query", ttl=left)]))
        pauses = Pauses()
        while not request.is_over.wait(pauses.next()) and time.monotonic() < request.ends:
            for reply in self._grid.pull_messages(pushed):
                # A pull also brings what any node has addressed to the SuperLink, under whatever name.
                if reply.metadata.reply_to_message_id not in pushed:
                    continue
                if reply.metadata.src_node_id != node:
                    # Flower's own word that the node or its upload is gone.
                    return None
                return b"" if reply.has_error() else unwrapped(reply.content)
        return None


@app.main()
def relay(grid: Grid, context: Context) -> None:
    shorten_the_grids_pauses()
    with Client(str(context.run_config["socket"]), "AF_UNIX") as coordinator, suppress(EOFError, ConnectionError):
        _Relay(grid, coordinator).serve()
