"""Runs that wait for a site's operator. The site notes who asks for what, and a command decides."""

import datetime
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import TypeAdapter

from fedkeel.core.atomic_files import write_whole
from fedkeel.core.options import nearest
from fedkeel.core.phrases import quoted
from fedkeel.errors import Error
from fedkeel.transports.sites import audit_log, envelope
from fedkeel.transports.sites.disk import owner_only
from fedkeel.transports.sites.gate import Signed
from fedkeel.transports.sites.messages import Refusal, Sender
from fedkeel.transports.sites.wire import Message

APPROVALS_FILE = "approvals.json"
MOST_WAITING = 20


class Application(Message):
    """One run with one set of settings.

    Attributes:
        id: Drawn at the site, so that a coordinator cannot give other settings the same.
        digest: Of all that a decision is about: the run, the command, the settings and the site's code.
        changes: Each dotted key in which it differs from the site's copy, with the site's value and the run's.
    """

    id: str
    digest: str
    time: str
    run: str
    command: str
    sender: Sender
    key: str
    settings: dict[str, Any]
    changes: dict[str, list[Any]]
    code: dict[str, str]
    status: Literal["waiting", "approved", "declined"] = "waiting"


_APPLICATIONS = TypeAdapter(list[Application])


class Approvals:
    def __init__(self, records: Path) -> None:
        self._path = records / APPROVALS_FILE
        self._log = records / audit_log.AUDIT_FILE

    def read(self) -> list[Application]:
        try:
            return _APPLICATIONS.validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return []
        except ValueError:
            raise Error(f"{self._path} is damaged. Remove it, and every run will wait for approval again.") from None

    @contextmanager
    def _changing(self) -> Iterator[list[Application]]:
        with owner_only(), FileLock(self._path.with_name(".approvals.lock")):
            applications = self.read()
            yield applications
            write_whole(self._path, _APPLICATIONS.dump_json(applications))

    def check(self, signed: Signed, changes: dict[str, list[Any]], code: dict[str, str]) -> None:
        """Refuse a request unless just these settings have been approved for its run."""
        request = signed.request
        about = [request.terms.run, request.command, request.terms.tables, code]
        digest = envelope.digest(json.dumps(about, sort_keys=True).encode())
        application = next((each for each in self.read() if each.digest == digest), None)
        if application is None:
            application = Application(
                id=secrets.token_hex(4),
                digest=digest,
                time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
                run=request.terms.run,
                command=request.command,
                sender=request.sender,
                key=signed.key,
                settings=request.terms.tables,
                changes=changes,
                code=code,
            )
            self._add(application)
        if application.status == "declined":
            raise Refusal.of_settings("declined", f"Run {application.run} was declined here, as {application.id}.")
        if application.status == "waiting":
            detail = f"Run {application.run} waits for approval, as {application.id}. See: fedkeel deploy approve"
            raise Refusal.of_settings("awaiting approval", detail)

    def _add(self, application: Application) -> None:
        with self._changing() as applications:
            applications.append(application)
            # One that is dropped comes back if the coordinator still asks.
            for old in [each for each in applications if each.status == "waiting"][:-MOST_WAITING]:
                applications.remove(old)

    def decide(self, id: str, status: Literal["approved", "declined"]) -> Application:
        """A decision can be changed, and counts from the site's next request."""
        if id not in (ids := [each.id for each in self.read()]):
            raise Error(f"No run has asked this site under the id {quoted(id)}.{nearest(id, ids)}")
        with self._changing() as applications:
            (decided,) = [each.model_copy(update={"status": status}) for each in applications if each.id == id]
            applications[:] = [decided if each.id == id else each for each in applications]
            about = decided.model_dump(include={"id", "run", "command", "settings", "code"})
            audit_log.append(self._log, status, **envelope.this_account().model_dump(), **about)
        return decided
