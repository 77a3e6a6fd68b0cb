"""A site's own process takes its messages from the SuperLink. It never fetches an app, so it can run none."""

import logging
import time
from typing import NoReturn

import httpx
from flwr.app import Message

from fedkeel.deployment.flower_internals import Fleet, Pieces, app_refusal, is_run_over
from fedkeel.deployment.pauses import Pauses
from fedkeel.deployment.payload import unwrapped, wrapped
from fedkeel.deployment.texts import APP_NAME
from fedkeel.transports.sites.worker import Worker

log = logging.getLogger("fedkeel.site")

_LONGEST_NAME = 100


def answer_messages(worker: Worker, fleet: Fleet) -> NoReturn:
    """One at a time, so that nothing piles up on a slow machine. A broken connection raises `httpx.HTTPError`."""
    apps: dict[int, str] = {}
    pauses = Pauses()
    while True:
        try:
            if (announced := fleet.next_message()) is not None:
                message, pieces = announced
                if (run := message.metadata.run_id) not in apps:
                    apps[run] = fleet.app_of(run)
                fleet.send(_reply(worker, fleet, apps[run], message, pieces))
                pauses = Pauses()
        except httpx.HTTPError as failure:
            if not is_run_over(failure):
                raise
            log.info("Dropped a message of a run that has ended.")
        except Exception as failure:
            # Flower unpacks what was sent, and a message may also expire on its way.
            log.warning("Dropped a message that could not be fetched or answered: %r", failure)
        time.sleep(pauses.next())


def _reply(worker: Worker, fleet: Fleet, app: str, message: Message, pieces: Pieces) -> Message:
    # Any app can take fedkeel's name. It then still has to send a request that the worker accepts.
    if app == APP_NAME and (request := unwrapped(fleet.whole(message, pieces).content)):
        return Message(wrapped(worker.answer(request)), reply_to=message)
    reason = f"Refused the app {app[:_LONGEST_NAME]!r}: this site runs only the fedkeel that is installed there."
    worker.refuse_app(reason)
    return Message(app_refusal(reason), reply_to=message)
