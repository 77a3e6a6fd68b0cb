"""A site's own process takes its messages from the SuperLink. It never fetches an app, so it can run none."""

import logging
import time
from typing import NoReturn

import httpx
from flwr.app import Message

from fedkeel.deployment import relay_app, signed_answers
from fedkeel.deployment.flower_internals import Fleet, Pieces, Run, TooLarge, app_refusal, is_run_over
from fedkeel.deployment.pauses import Pauses
from fedkeel.deployment.payload import unwrapped, wrapped
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.signatures import PrivateKey
from fedkeel.transports.sites.wire import pack
from fedkeel.transports.sites.worker import Worker

log = logging.getLogger("fedkeel.site")

_LONGEST_NAME = 100


class Answering:
    def __init__(self, worker: Worker, key: PrivateKey, max_request_mb: int) -> None:
        self._worker = worker
        self._key = key
        self._max_request_mb = max_request_mb
        self._run: Run | None = None

    def serve(self, fleet: Fleet) -> NoReturn:
        """One message at a time, so none piles up on a slow machine. A broken connection raises `httpx.HTTPError`."""
        pauses = Pauses()
        while True:
            try:
                if (announced := fleet.next_message()) is not None:
                    fleet.send(self._reply(fleet, *announced))
                    pauses = Pauses()
            except httpx.HTTPError as failure:
                if not is_run_over(failure):
                    raise
                log.info("Dropped a message of a run that has ended.")
            except Exception as failure:
                # Flower unpacks what was sent, and a message may also expire on its way.
                log.warning("Dropped a message that could not be fetched or answered: %r", failure)
            time.sleep(pauses.next())

    def _reply(self, fleet: Fleet, message: Message, pieces: Pieces) -> Message:
        if self._run is None or self._run.run_id != message.metadata.run_id:
            self._run = fleet.run(message.metadata.run_id)
        if self._run.fab_hash != relay_app.HASH:
            name, digest = self._run.fab_id[:_LONGEST_NAME], self._run.fab_hash[:_LONGEST_NAME]
            why = f"The app {name!r}, with the hash {digest!r}, is not that of the fedkeel installed at this site."
            self._worker.turn_away("other app", why)
            return Message(app_refusal(why), reply_to=message)
        try:
            # With room for Flower's wrapping. The worker holds the request itself to the limit.
            request = unwrapped(fleet.whole(message, pieces, (self._max_request_mb + 1) << 20).content)
        except TooLarge:
            self._worker.turn_away("large request", f"It is over this site's max_request_mb, {self._max_request_mb}.")
            answer = pack(Answer(ticket=0, refusal="large request"), {})
        else:
            answer = self._worker.answer(request)
        return Message(wrapped(signed_answers.signed(answer, self._key)), reply_to=message)
