"""An append-only file of JSON lines, in which each entry holds the hash of the one before.

A kill can leave part of a line. Nothing is ever cut off: the next entry starts a new line, and has the hash of those
bytes as `torn`. So they cannot be made up later to hide an entry.
"""

import datetime
import hashlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fedkeel.errors import Error

AUDIT_FILE = "audit.jsonl"

Entry = dict[str, Any]

_OWNER_ONLY = 0o600
_HASH_KEY = b', "hash": "'
_HASH_BYTES = len(_HASH_KEY) + 64 + len(b'"}')


class AuditError(Error):
    """An audit log cannot be written or read, or has been changed."""


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _line(entry: Entry) -> bytes:
    """The last key is the hash of all the bytes before it."""
    start = json.dumps(entry, default=str).encode().removesuffix(b"}")
    return start + _HASH_KEY + _sha256(start).encode() + b'"}'


def _entry(line: bytes) -> Entry | None:
    """None, unless the line is whole and has its own hash."""
    start = line[:-_HASH_BYTES]
    if line != start + _HASH_KEY + _sha256(start).encode() + b'"}':
        return None
    try:
        entry: Entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if {"time", "event", "previous"} <= entry.keys() else None


def _tail(file: BinaryIO) -> tuple[str | None, bytes, bool]:
    """The last whole entry's hash, the bytes after its line, and whether the file ends within a line."""
    if not os.fstat(file.fileno()).st_size:
        return None, b"", False
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        is_open = content[-1:] != b"\n"
        end = len(content)
        while end > 0:
            start = content.rfind(b"\n", 0, end) + 1
            if (entry := _entry(content[start:end])) is not None:
                return entry["hash"], content[end + 1 :], is_open
            end = start - 1
        return None, content[:], is_open


def append(path: Path, event: str, **facts: Any) -> None:
    """The entry is on the disk when this returns. Several processes may append at once."""
    # Not on Windows, where no party runs.
    import fcntl

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            previous, torn, is_open = _tail(file)
            line_break = b"\n" if is_open else b""
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            entry = {"time": now, "event": event, **facts, "previous": previous}
            if torn:
                entry["torn"] = _sha256(torn + line_break)
            file.write(line_break + _line(entry) + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as failure:
        raise AuditError(f"Cannot write the audit log {path}: {failure.strerror}.") from None


def entries(path: Path) -> Iterator[Entry]:
    """Each in turn, once its hashes are checked. Bytes that a kill left come as an entry whose event is `torn`."""
    previous = None
    torn = b""
    first_torn = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (entry := _entry(line.removesuffix(b"\n"))) is None:
                # An entry that was cut short is not JSON, and one that was edited most likely is.
                if _is_json(line):
                    raise AuditError(f"{path} has been changed: line {number} does not match its hash.")
                first_torn = first_torn if torn else number
                torn += line
                continue
            if entry["previous"] != previous or entry.get("torn") != (_sha256(torn) if torn else None):
                raise AuditError(f"{path} has been changed: line {number} does not follow from the one before it.")
            if torn:
                yield {"event": "torn", "line": first_torn}
            previous = entry["hash"]
            torn = b""
            yield entry
    if torn:
        yield {"event": "torn", "line": first_torn}


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
