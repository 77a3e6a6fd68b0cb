"""A site's connection to the coordinator: made again whenever it breaks, with the reason why it cannot be."""

import datetime
import json
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import NoReturn

import httpx

from fedkeel.deployment.certificates import certificates_in, client_context
from fedkeel.deployment.flower_internals import HEARTBEAT_SECONDS, Fleet, is_key_turned_away
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.pauses import Pauses
from fedkeel.deployment.programs import DeploymentError
from fedkeel.transports.sites.signatures import PrivateKey, fingerprint

log = logging.getLogger("fedkeel.site")

_SECONDS_BETWEEN_REMINDERS = 300
_OPENSSL_DATE_ERRORS = {9: "is not valid yet", 10: "has expired"}
_OPENSSL_NAME_ERRORS = {62, 64}


def stay_connected(site: SiteFolder, key: PrivateKey, work: Callable[[Fleet], NoReturn]) -> NoReturn:
    """The coordinator sends its open request again to a site that has connected anew, so a break loses nothing."""
    address, name = site.settings["coordinator"], site.settings["name"]
    log.info("Connecting to %s as %s.", address, name)
    pauses, told, told_at = Pauses(0.5, 15), None, 0.0
    while True:
        # The authority is read each time, so that a renewed one needs no restart.
        with closing(Fleet(address, client_context(certificates_in(site.authority)), key)) as fleet:
            try:
                with _online(site, fleet):
                    log.info("Connected.")
                    told = None
                    try:
                        work(fleet)
                    except httpx.HTTPError as failure:
                        log.warning("The connection broke: %s.", _in_short(failure))
                pauses = Pauses(0.5, 15)
            except httpx.InvalidURL:
                raise DeploymentError(f"{site.path / site.file}: coordinator should be HOST:PORT.") from None
            except httpx.HTTPError as failure:
                kind = type(failure), _in_short(failure)
                if kind != told or time.monotonic() - told_at > _SECONDS_BETWEEN_REMINDERS:
                    told, told_at = kind, time.monotonic()
                    own = fingerprint({name: key.public_key()})
                    log.warning("Not connected, and trying again. %s", explained(failure, site, own))
        time.sleep(pauses.next())


@contextmanager
def _online(site: SiteFolder, fleet: Fleet) -> Iterator[None]:
    # The SuperLink turns away a key that seems to be connected, so a site first ends its own last session. A copy of
    # the folder elsewhere must not, since the original may be at work.
    here = [socket.gethostname(), str(site.path)]
    with suppress(OSError, ValueError, TypeError, httpx.HTTPStatusError):
        place, last = json.loads(site.session.read_bytes())
        if place == here:
            fleet.deactivate(last)
    node = fleet.activate()
    site.session.write_text(json.dumps([here, node]), "utf-8")
    is_over, is_beating = threading.Event(), threading.Lock()

    def beat() -> None:
        while not is_over.wait(HEARTBEAT_SECONDS / 3):
            with is_beating, suppress(httpx.HTTPError):
                if not is_over.is_set():
                    fleet.heartbeat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        # A heartbeat that came afterwards would bring the node back.
        with is_beating, suppress(httpx.HTTPError):
            fleet.deactivate(node)


def _in_short(failure: httpx.HTTPError) -> str:
    if isinstance(failure, httpx.HTTPStatusError):
        return f"HTTP status {failure.response.status_code}"
    return str(failure).rstrip(".") or type(failure).__name__


def explained(failure: httpx.HTTPError, site: SiteFolder, own_fingerprint: str) -> str:
    """Why the SuperLink did not let the site in, and what to do."""
    address = site.settings["coordinator"]
    if is_key_turned_away(failure):
        return (
            f"The coordinator does not know this site's key. Its keys/ needs {site.public_key.name}, with the "
            f"fingerprint {own_fingerprint}. If it has that, a copy of this site is connected from elsewhere, or was "
            f"in the last {2 * HEARTBEAT_SECONDS} s."
        )
    if isinstance(failure, httpx.HTTPStatusError):
        if failure.response.status_code == httpx.codes.UNAUTHORIZED and (clock := _wrong_clock(failure.response)):
            return clock
        return f"{address} answered with {_in_short(failure)}. Is fedkeel deploy serve running there?"
    cause: BaseException | None = failure
    while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return (
            f"{address} cannot be reached: {_in_short(failure)}. Is fedkeel deploy serve running there, is the name "
            "right, and does the firewall let this machine out?"
        )
    if cause.verify_code in _OPENSSL_DATE_ERRORS:
        return (
            f"The certificate of {address}, or its authority's, {_OPENSSL_DATE_ERRORS[cause.verify_code]}. This "
            f"machine's clock says {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC. If that is right, the "
            "coordinator needs another certificate."
        )
    if cause.verify_code in _OPENSSL_NAME_ERRORS:
        return f"The certificate of {address} is for another name. Check the coordinator's address in {site.file}."
    return (
        f"The certificate of {address} is not from the authority in {site.authority}: {cause.verify_message}. If the "
        "coordinator has renewed it, get the new file and compare fingerprints. Otherwise a firewall or someone else "
        "is answering in its place."
    )


def _wrong_clock(response: httpx.Response) -> str | None:
    """Flower takes a signed time that is up to 5 s ahead of its own, or 305 s behind."""
    try:
        theirs = parsedate_to_datetime(response.headers["date"]).timestamp()
    except (KeyError, ValueError):
        return None
    # The header drops the fraction of its second.
    ahead = time.time() - (theirs + 0.5)
    if -300 < ahead < 4:
        return None
    return (
        f"This machine's clock is {abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} the coordinator's, and "
        "may be at most 5 s ahead or 5 minutes behind. Set the one that is wrong, for example with: timedatectl "
        "set-ntp true"
    )
