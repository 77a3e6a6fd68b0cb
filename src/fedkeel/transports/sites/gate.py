"""What a request must be before a site acts on it: signed by the coordinator, for this site, well formed and new."""

import time
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from torch import Tensor

import fedkeel
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.phrases import quoted
from fedkeel.transports.sites import envelope
from fedkeel.transports.sites.disk import lost_state
from fedkeel.transports.sites.messages import Refusal, Request, Version
from fedkeel.transports.sites.signatures import PublicKey
from fedkeel.transports.sites.wire import Malformed, Message, header_of, parsed, tensors_of

LATEST_FILE = "latest-request.json"


@dataclass(frozen=True)
class Signed:
    """A request of the coordinator's, with the SHA-256 of its header and tensors, and the signing key's fingerprint."""

    request: Request
    tensors: dict[str, Tensor]
    digest: str
    key: str


class _Latest(Message):
    """`until` is by this site's clock, so that the parties' clocks need not agree."""

    ticket: int
    digest: str
    until: float


class Gate:
    """Tickets rise over all runs, so remembering the latest request is enough to know every earlier one again."""

    def __init__(self, site: str, trusted: PublicKey | x509.Certificate, records: Path, max_request_mb: int) -> None:
        self._site = site
        self._trusted = trusted
        self._path = records / LATEST_FILE
        self._max_request_mb = max_request_mb

    def open(self, message: bytes) -> Signed:
        """Nothing but its length is looked at before its signature."""
        if len(message) > self._max_request_mb << 20:
            detail = f"It has {len(message):,} bytes, and this site's max_request_mb is {self._max_request_mb}."
            raise Refusal("large request", detail)
        opened = envelope.opened(message, self._trusted)
        try:
            if (version := header_of(Version, opened.content).version) != fedkeel.__version__:
                detail = f"The coordinator has fedkeel {quoted(version)}, not {fedkeel.__version__}."
                raise Refusal("other version", detail)
            request = header_of(Request, opened.content)
            tensors = tensors_of(opened.content)
        except Malformed as fault:
            raise Refusal("malformed request", f"It is signed, but {fault}.") from None
        return Signed(request, tensors, opened.digest, envelope.coordinator_fingerprint(opened.key))

    def check(self, signed: Signed) -> None:
        """The latest request may come again for as long as the coordinator said that it might repeat it."""
        request = signed.request
        if request.site != self._site:
            raise Refusal("misaddressed", f"It is for the site {quoted(request.site)}.")
        if (latest := self._latest()) is None or request.ticket > latest.ticket:
            return
        if signed.digest != latest.digest or time.time() > latest.until:
            raise Refusal(
                "replayed",
                "It is no newer than the latest that this site obeyed. If the coordinator's clock was ahead and has "
                f"been set back, remove {self._path}.",
            )

    def note(self, signed: Signed) -> None:
        """Once the site has obeyed it, and before the answer leaves."""
        request = signed.request
        if (latest := self._latest()) is None or request.ticket > latest.ticket:
            latest = _Latest(ticket=request.ticket, digest=signed.digest, until=time.time() + request.seconds)
            write_whole(self._path, latest.model_dump_json().encode())

    def _latest(self) -> _Latest | None:
        try:
            return parsed(_Latest, self._path.read_bytes())
        except FileNotFoundError:
            return None
        except Malformed:
            raise lost_state(self._path, "is damaged. Remove it, and the next request will count as new") from None
