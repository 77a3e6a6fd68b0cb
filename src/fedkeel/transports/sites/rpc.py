"""Asking sites: one deadline, one quorum, and no answer believed before it has been checked."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import fedkeel
from fedkeel.core.phrases import counted, some
from fedkeel.data.agreement import Agreement
from fedkeel.errors import SiteError
from fedkeel.transports.sites import envelope
from fedkeel.transports.sites.audit import CoordinatorAudit
from fedkeel.transports.sites.messages import NOT_THE_COORDINATORS, Answer, Command, Request, RunConfig, Topic, refusals
from fedkeel.transports.sites.secure.messages import SumRequest
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.versions import Versions
from fedkeel.transports.sites.wire import Malformed, Message, Tensors, header_of, pack, tensors_of

log = logging.getLogger("fedkeel.coordinator")

Read = TypeVar("Read")

MOST_TEXT_BYTES = 64 << 20
"""For what a site tells of its rows. Any other answer may be only a little larger than its tensors."""

_FRAME_BYTES = 4096
_SECONDS_BEFORE_NAMING = (10, 30, 60, 120, *range(300, 86_400, 300))
_SECONDS_BETWEEN_REMINDERS = 5.0
_FAULTS = {
    "late": "it did not answer by the deadline",
    "repeated": "it answered twice",
    "malformed": "its answer was not of the form asked for",
    "non-finite": "its scores were not finite",
    "oversized": "its answer was larger than a valid one can be",
}
_WORTH_ANOTHER_TRY = {"late", "malformed", "oversized", "failed"}


class Channel(ABC):
    """Carries bytes to sites and back. They may be lost, repeated or late, but are never under another's name.

    Attributes:
        signer: What its requests are signed with.
        audit_log: The coordinator's.
    """

    signer: envelope.Signer
    audit_log: Path

    @abstractmethod
    def send(self, site: str, request: bytes, seconds: float) -> None:
        """It is of no use after `seconds`, or once another has been sent to that site."""

    @abstractmethod
    def receive(self, seconds: float) -> tuple[str, bytes] | None:
        """The next answer and whose it is, or None if there is none in that time. An empty one is a failure."""

    def why_silent(self, site: str) -> str:
        """What is known of a site that has not answered its latest request."""
        return "it has not answered yet"


@dataclass
class RpcCall(Generic[Read]):
    """One question to several sites, by their positions.

    Attributes:
        read: From a site's answer to what it means. It raises `Malformed`.
        limit: The bytes of the largest valid answer.
        quorum: How many must answer, if not `engine.quorum`.
        sent: Each site's latest request, and the SHA-256 of that as it was signed and sent.
    """

    topic: Topic
    questions: Mapping[int, tuple[Message, Tensors]]
    read: Callable[[int, str, Tensors], Read]
    limit: int
    quorum: int | None = None
    secure_sum: SumRequest | None = None
    answers: dict[int, Read] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    sent: dict[int, tuple[Request, str]] = field(default_factory=dict)
    ticket: int = 0


class RpcClient:
    """Asks sites and waits for a quorum. `latest_faults` has each site's latest fault, and its reader clears it."""

    def __init__(
        self, channel: Channel, settings: FlowerSettings, versions: Versions, terms: RunConfig, command: Command = "run"
    ) -> None:
        self._command: Command = command
        self._sender = envelope.this_account()
        self._audit = CoordinatorAudit(channel.audit_log, channel.signer)
        self._channel = channel
        self._settings = settings
        self._versions = versions
        self.terms = terms
        self._position = {name: site for site, name in enumerate(settings.sites)}
        self._answered: dict[int, int] = {}
        self.agreement: Agreement | None = None
        self.latest_faults: dict[int, str] = {}

    def ask(self, call: RpcCall[Read]) -> dict[int, Read]:
        """The answers in the order of the sites. Short of a quorum it asks again, and in the end raises."""
        settings = self._settings
        call.ticket = self._versions.next_ticket()
        needed = min(
            len(call.questions), (settings.quorum or len(settings.sites)) if call.quorum is None else call.quorum
        )
        asked = set(call.questions)
        for _ in range(settings.attempts):
            self._attempt(call, asked)
            self._await_approval(call, needed)
            asked = {site for site, fault in call.faults.items() if fault in _WORTH_ANOTHER_TRY}
            if len(call.answers) >= needed or len(call.answers) + len(asked) < needed:
                break
        for site, fault in call.faults.items():
            if fault == "awaiting approval":
                self.latest_faults[site] = fault
                log.warning("Set aside site %s (%s): %s.", settings.sites[site], call.topic, _explained(fault))
        if len(call.answers) < needed:
            reasons = [f"\n  {settings.sites[site]}: {_explained(why)}." for site, why in sorted(call.faults.items())]
            raise SiteError(
                f"{len(call.answers)} of {len(call.questions)} sites answered ({call.topic}), and {needed} must. Put "
                f"this right, then start the run again, with --resume if it had begun.{''.join(reasons)}"
            )
        return dict(sorted(call.answers.items()))

    def _attempt(self, call: RpcCall[Read], sites: set[int]) -> None:
        for site in sorted(sites):
            self._channel.send(self._settings.sites[site], self._request(call, site), self._settings.deadline)
        self._listen(call, sites)

    def _await_approval(self, call: RpcCall[Read], needed: int) -> None:
        """Without a deadline, for as long as the call lacks a quorum that approvals could still give it."""
        named: set[int] = set()
        while waiting := {site for site, fault in call.faults.items() if fault == "awaiting approval"}:
            others = [fault for fault in call.faults.values() if fault in _WORTH_ANOTHER_TRY]
            if not len(call.answers) < needed <= len(call.answers) + len(waiting) + len(others):
                return
            if waiting != named:
                named = set(waiting)
                names = some(self._settings.sites[site] for site in sorted(waiting))
                log.warning("Waiting for approval at %s. The operator there runs: fedkeel deploy approve .", names)
            time.sleep(_SECONDS_BETWEEN_REMINDERS)
            self._attempt(call, waiting)

    def _request(self, call: RpcCall[Read], site: int) -> bytes:
        """It is in the audit log before it is sent."""
        body, tensors = call.questions[site]
        request = Request(
            version=fedkeel.__version__,
            topic=call.topic,
            ticket=call.ticket,
            site=self._settings.sites[site],
            seconds=self._settings.deadline * self._settings.attempts,
            sender=self._sender,
            command=self._command,
            terms=self.terms,
            agreement=self.agreement,
            base=int(self._versions.accepted[site]),
            saved=int(self._versions.saved[site]),
            saved_round=self._versions.saved_round,
            body=body.model_dump_json(),
            secure_sum=call.secure_sum,
        )
        content = pack(request, tensors)
        if call.faults.get(site) != "awaiting approval":
            self._audit.sent(request, content)
        message = self._channel.signer.signed(content)
        call.sent[site] = request, envelope.digest(message)
        return message

    def _listen(self, call: RpcCall[Read], awaited: set[int]) -> None:
        began = time.monotonic()
        deadline = self._settings.deadline
        for seconds in [*(each for each in _SECONDS_BEFORE_NAMING if each < deadline), deadline]:
            while awaited and (left := began + seconds - time.monotonic()) > 0 and (got := self._channel.receive(left)):
                if self._take(call, site := self._position[got[0]], got[1]):
                    awaited.discard(site)
            if not awaited:
                return
            self._name_awaited(call.topic, awaited, seconds)
        for site in sorted(awaited):
            self.fault(call, site, "late")

    def _name_awaited(self, topic: Topic, awaited: set[int], seconds: float) -> None:
        by_reason: dict[str, list[str]] = {}
        for site in sorted(awaited):
            name = self._settings.sites[site]
            by_reason.setdefault(self._channel.why_silent(name), []).append(name)
        for reason, names in by_reason.items():
            log.warning("Waited %g s for %s (%s): %s.", seconds, some(names), topic, reason)

    def _take(self, call: RpcCall[Read], site: int, message: bytes) -> bool:
        """Whether this was the site's answer to the call, good or bad."""
        is_open = site in call.questions and site not in call.answers
        try:
            if len(message) > call.limit + _FRAME_BYTES:
                # It may be the late answer to an earlier call, whose header would say so.
                answer = _short_header(message) or Answer(ticket=call.ticket)
            else:
                answer = header_of(Answer, message) if message else Answer(ticket=0, refusal="failed")
            if answer.request is not None and (site not in call.sent or answer.request != call.sent[site][1]):
                # It refused somebody else's request, and says so again with its next answer.
                return False
            if not is_open or answer.ticket not in (0, call.ticket):
                self._note(site, "repeated" if answer.ticket == self._answered.get(site) else "late")
                return False
            if len(message) > call.limit + _FRAME_BYTES:
                self.fault(call, site, "oversized")
            elif answer.refusal is not None or answer.ticket != call.ticket:
                self.fault(call, site, answer.refusal if answer.refusal in refusals() else "malformed")
            else:
                call.answers[site] = call.read(site, answer.body, tensors_of(message))
                call.faults.pop(site, None)
                self._answered[site] = call.ticket
                self._audit.received(call.sent[site][0], message)
                self._note_turned_away(site, answer)
        except Malformed:
            if not is_open:
                self._note(site, "malformed")
                return False
            self.fault(call, site, "malformed")
        return True

    def fault(self, call: RpcCall[Read], site: int, fault: str) -> None:
        if fault == "awaiting approval":
            if call.faults.get(site) != fault:
                self._audit.set_aside(call.sent[site][0], fault, _explained(fault))
            call.faults[site] = fault
            return
        call.faults[site] = self.latest_faults[site] = fault
        self._audit.set_aside(call.sent[site][0], fault, _explained(fault))
        log.warning("Set aside site %s (%s): %s.", self._settings.sites[site], call.topic, _explained(fault))

    def _note(self, site: int, fault: str) -> None:
        """An answer that nobody was waiting for. It is logged once, however many a site sends."""
        if site not in self.latest_faults:
            self.latest_faults[site] = fault
            log.warning("Set aside a %s answer from site %s.", fault, self._settings.sites[site])
            self._audit.unasked(self._settings.sites[site], fault, _explained(fault))

    def _note_turned_away(self, site: int, answer: Answer) -> None:
        name = self._settings.sites[site]
        for reason in NOT_THE_COORDINATORS:
            if count := answer.turned_away.get(reason):
                log.warning(
                    "Site %s has refused %s (%s): %s.", name, counted(count, "request"), reason, _explained(reason)
                )
                self._audit.unasked(name, reason, _explained(reason), count)


def _short_header(message: bytes) -> Answer | None:
    try:
        return header_of(Answer, message[:_FRAME_BYTES])
    except Malformed:
        return None


def _explained(fault: str) -> str:
    return (_FAULTS | refusals())[fault]
