"""What a site and a coordinator write in their audit logs. No entry has a message's numbers, or quotes a row."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.transports.sites import audit_log, envelope
from fedkeel.transports.sites.gate import Signed
from fedkeel.transports.sites.messages import Refusal, Request, refusals
from fedkeel.transports.sites.wire import tensor_names


def _asked(request: Request) -> dict[str, Any]:
    return {"run": request.terms.run, "topic": request.topic, "round": request.round, "ticket": request.ticket}


def _content(message: bytes) -> dict[str, Any]:
    return {"bytes": len(message), "sha256": envelope.digest(message), "tensors": tensor_names(message)}


class _Audit:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._began: dict[str, Any] = {}

    def _begin(self, request: Request, key: str) -> None:
        """Before a run's first entry, and again if its settings, code or sender change, or this party restarts."""
        terms = request.terms
        began = {"run": terms.run, "command": request.command, **request.sender.model_dump(), "key": key}
        began |= {"settings": terms.tables, "code": terms.code}
        if began != self._began:
            audit_log.append(self._path, "began", **began)
            self._began = began


class SiteAudit(_Audit):
    def started(self, policy: Mapping[str, Any], code: Mapping[str, str]) -> None:
        audit_log.append(self._path, "started", **envelope.this_account().model_dump(), policy=policy, code=code)

    def asked(self, signed: Signed) -> None:
        self._begin(signed.request, signed.key)

    def sent(self, signed: Signed, answer: bytes) -> None:
        audit_log.append(self._path, "sent", **_asked(signed.request), request=signed.digest, **_content(answer))

    def refused(self, message: bytes, signed: Signed | None, refusal: Refusal) -> None:
        """Of a request that is not signed, nothing is believed but its size."""
        asked = {} if signed is None else _asked(signed.request)
        request = envelope.digest(message) if signed is None else signed.digest
        why = refusals()[refusal.reason] if refusal.may_tell_of_rows else str(refusal)
        facts = {"request": request, "bytes": len(message), "reason": refusal.reason, "why": why}
        audit_log.append(self._path, "refused", **asked, **facts)


class CoordinatorAudit(_Audit):
    def __init__(self, path: Path, signer: envelope.Signer) -> None:
        super().__init__(path)
        self._key = envelope.coordinator_fingerprint(signer.key.public_key())

    def sent(self, request: Request, content: bytes) -> None:
        self._begin(request, self._key)
        audit_log.append(self._path, "sent", site=request.site, **_asked(request), **_content(content))

    def received(self, request: Request, answer: bytes) -> None:
        audit_log.append(self._path, "received", site=request.site, **_asked(request), **_content(answer))

    def set_aside(self, request: Request, reason: str, why: str) -> None:
        """The site refused this request, or its answer is of no use."""
        event = "refused" if reason in refusals() else "set aside"
        audit_log.append(self._path, event, site=request.site, **_asked(request), reason=reason, why=why)

    def unasked(self, site: str, reason: str, why: str, count: int = 1) -> None:
        """An answer that nobody was waiting for, or a site's refusal of requests from somebody else."""
        audit_log.append(self._path, "unasked", site=site, reason=reason, why=why, count=count)
