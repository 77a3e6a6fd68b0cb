"""The coordinator takes an answer only from the site whose key signed it."""

from multiprocessing import Pipe
from types import SimpleNamespace
from unittest import mock

import pytest

from fedkeel.deployment import reach, signed_answers
from fedkeel.transports.sites.audit_log import entries
from fedkeel.transports.sites.envelope import Signer
from fedkeel.transports.sites.signatures import new_key


def test_an_answer_that_is_unsigned_altered_or_another_sites_is_refused_and_logged(tmp_path, caplog):
    pytest.importorskip("httpx")
    ash, elm = new_key(), new_key()
    hub = SimpleNamespace(audit_log=tmp_path / "audit.jsonl", roster={"ash": ash.public_key(), "elm": elm.public_key()})
    ours, relay = Pipe()
    with mock.patch.object(reach, "signer_of", lambda hub: Signer(new_key())):
        channel = reach._RelayChannel(ours, None, hub)
    genuine = signed_answers.signed(b"an answer", ash)
    received = []
    for message in (genuine, b"an answer", genuine + b".", signed_answers.signed(b"an answer", elm), b"\xff", b""):
        relay.send_bytes(b"ash")
        relay.send_bytes(message)
        received.append(channel.receive(1))
    assert received == [("ash", b"an answer"), *[("ash", b"")] * 5]
    assert [(entry["site"], entry["reason"]) for entry in entries(hub.audit_log)] == [("ash", "bad signature")] * 4
    assert "Refused an answer under the name of ash" in caplog.text
