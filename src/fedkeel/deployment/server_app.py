"""The ServerApp: it passes requests from `fedkeel run` to the sites and their answers back, until that process ends."""

import json
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Connection

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedkeel.deployment.payload import unwrapped, wrapped

app = ServerApp()

_POLL_SECONDS = 0.5
_POLLS_BETWEEN_ROLL_CALLS = 10


class _Relay:
    def __init__(self, grid: Grid, coordinator: "Connection[bytes, bytes]") -> None:
        self._grid = grid
        self._coordinator = coordinator
        self._sending = threading.Lock()
        self._latest: dict[str, threading.Event] = {}

    def serve(self) -> None:
        while True:
            site, seconds = json.loads(self._coordinator.recv_bytes())
            request, ends = self._coordinator.recv_bytes(), time.monotonic() + seconds
            self._latest.get(site, threading.Event()).set()
            dropped = self._latest[site] = threading.Event()
            # A thread each, because pulling an answer waits for as long as its site takes to upload it.
            threading.Thread(target=self._carry, args=(site, request, ends, dropped), daemon=True).start()

    def _carry(self, site: str, request: bytes, ends: float, dropped: threading.Event) -> None:
        try:
            answer = self._answer(site, request, ends, dropped)
        except Exception:
            # Flower itself unpacks what a site sent, and may fail on it.
            traceback.print_exc()
            answer = b""
        if answer is not None:
            with self._sending, suppress(OSError):
                self._coordinator.send_bytes(site.encode())
                self._coordinator.send_bytes(answer)

    def _session(self, site: str) -> tuple[int, str] | None:
        """The site's node and when that connected. Its name is the one that the coordinator gave its key."""
        return next(((n.node_id, n.last_activated_at) for n in self._grid.get_nodes() if n.name == site), None)

    def _answer(self, site: str, request: bytes, ends: float, dropped: threading.Event) -> bytes | None:
        sent_to, pushed = None, list[str]()
        while (left := ends - time.monotonic()) > 0:
            # A node that has connected anew has forgotten what it was doing.
            if (session := self._session(site)) is not None and session != sent_to:
                sent_to = session
                pushed += self._grid.push_messages([Message(wrapped(request), session[0], "query", ttl=left)])
            for _ in range(_POLLS_BETWEEN_ROLL_CALLS if pushed else 1):
                if dropped.wait(_POLL_SECONDS):
                    return None
                for reply in self._grid.pull_messages(pushed) if pushed else ():
                    # A pull also brings what any node has addressed to the SuperLink, under whatever name.
                    if reply.metadata.reply_to_message_id not in pushed:
                        continue
                    pushed.remove(reply.metadata.reply_to_message_id)
                    if sent_to is not None and reply.metadata.src_node_id == sent_to[0]:
                        return b"" if reply.has_error() else unwrapped(reply.content)
                    # Flower's own word that the node or its upload is gone.
                    sent_to = sent_to if pushed else None
        return None


@app.main()
def relay(grid: Grid, context: Context) -> None:
    with Client(str(context.run_config["socket"]), "AF_UNIX") as coordinator, suppress(EOFError, ConnectionError):
        _Relay(grid, coordinator).serve()
