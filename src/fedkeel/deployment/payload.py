"""Bytes as the content of a Flower message. An array is the one kind of content that Flower sends in pieces."""

from flwr.app import Array, ArrayRecord, RecordDict

_KEY = "fedkeel"


def wrapped(payload: bytes) -> RecordDict:
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(payload),), "bytes", payload)})})


def unwrapped(content: RecordDict) -> bytes:
    """Empty, if the content is anything else."""
    record = content.array_records.get(_KEY)
    return record[_KEY].data if record is not None and _KEY in record else b""
