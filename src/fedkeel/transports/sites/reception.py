"""Around each of a site's answers: the request is checked first, and whatever happens is logged before it leaves."""

import logging
from collections import Counter
from collections.abc import Callable

from fedkeel.config.experiment import Experiment
from fedkeel.data.withholding import RareValue
from fedkeel.errors import DataError, Error
from fedkeel.transports.sites import envelope
from fedkeel.transports.sites.admission import Admission
from fedkeel.transports.sites.audit import SiteAudit
from fedkeel.transports.sites.audit_log import AuditError
from fedkeel.transports.sites.gate import Gate, Signed
from fedkeel.transports.sites.held_code import UnheldCode
from fedkeel.transports.sites.messages import NOT_THE_COORDINATORS, Answer, Refusal
from fedkeel.transports.sites.wire import Malformed, header_of, pack, with_header

log = logging.getLogger("fedkeel.site")


class Reception:
    def __init__(self, gate: Gate, admission: Admission, audit: SiteAudit) -> None:
        self._gate = gate
        self._admission = admission
        self._audit = audit
        self._turned_away = Counter[str]()
        self._waiting = ""

    def answer(self, message: bytes, obey: Callable[[Signed, Experiment], bytes]) -> bytes:
        signed = None
        try:
            signed = self._gate.open(message)
            self._gate.check(signed)
            self._audit.asked(signed)
            experiment = self._admission.admit(signed)
            answer = self._with_turned_away(obey(signed, experiment))
            self._gate.note(signed)
            self._audit.sent(signed, answer)
        except Exception as failure:
            return self._refuse(message, signed, failure)
        self._turned_away.clear()
        log.info("Answered %s with %s bytes.", signed.request.topic, f"{len(answer):,}")
        return answer

    def turn_away(self, reason: str, detail: str) -> None:
        """Log what was refused before it became a request."""
        self._refuse(b"", None, Refusal(reason, detail))

    def _with_turned_away(self, answer: bytes) -> bytes:
        """The refusal of a forged request goes to whoever sent it, so the coordinator hears of it only this way."""
        if not self._turned_away:
            return answer
        return with_header(answer, header_of(Answer, answer).model_copy(update={"turned_away": {**self._turned_away}}))

    def _refuse(self, message: bytes, signed: Signed | None, failure: Exception) -> bytes:
        refusal = _as_refusal(failure)
        # The coordinator asks again every few seconds while a run waits.
        if str(refusal) != self._waiting:
            is_foreseen = isinstance(failure, Refusal | Error | Malformed)
            log.error("Refused a request: %s (%s)", refusal, refusal.reason, exc_info=not is_foreseen)
            try:
                self._audit.refused(message, signed, refusal)
            except AuditError as unwritten:
                log.error("%s", unwritten)
        if refusal.reason == "awaiting approval":
            self._waiting = str(refusal)
        if signed is not None and refusal.reason not in NOT_THE_COORDINATORS:
            return pack(Answer(ticket=signed.request.ticket, refusal=refusal.reason), {})
        if refusal.reason in NOT_THE_COORDINATORS:
            self._turned_away[refusal.reason] += 1
        return pack(Answer(ticket=0, refusal=refusal.reason, request=envelope.digest(message)), {})


def _as_refusal(failure: Exception) -> Refusal:
    match failure:
        case Refusal():
            return failure
        case Malformed():
            return Refusal.of_settings("malformed request", f"It is signed, but in its body {failure}.")
        case UnheldCode():
            return Refusal.of_settings("unheld code", str(failure))
        case RareValue():
            return Refusal("rare value", str(failure))
        case DataError():
            return Refusal("unusable data", str(failure))
    return Refusal("failed", str(failure))
