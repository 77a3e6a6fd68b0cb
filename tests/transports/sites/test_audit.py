"""The audit logs: that they agree with what was sent, and survive kills but no edits."""

import getpass
import hashlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from transports.sites.in_process import Sites, small
from transports.sites.site_files import tables

from fedkeel.errors import SiteError
from fedkeel.transports.sites.audit_log import AuditError, append, entries
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.signatures import fingerprint
from fedkeel.transports.sites.wire import header_of, tensors_of


def test_both_ends_log_who_began_what_and_each_message(tmp_path):
    experiment = tables(tmp_path) | {"local": {"class_weight": "balanced"}}
    sites = Sites(experiment, tmp_path)
    path = tmp_path / "records/north/audit.jsonl"

    def as_it_leaves(site, request, answer):
        assert site != "north" or [*entries(path)][-1]["sha256"] == hashlib.sha256(answer).hexdigest()
        return [answer]

    sites.meddle = as_it_leaves
    sites.run()
    at_site, at_hub = [*entries(path)], [*entries(sites.audit_log)]
    expected = [
        (request.topic, json.loads(request.body).get("round"), len(answer), sorted(tensors_of(answer)))
        for site, request, answer in sites.heard
        if site == "north"
    ]
    sent = [each for each in at_site if each["event"] == "sent"]
    asked, received = ([e for e in at_hub if (e["event"], e.get("site")) == (k, "north")] for k in ("sent", "received"))
    for logged in (sent, received):
        assert [(each["topic"], each["round"], each["bytes"], each["tensors"]) for each in logged] == expected
    assert {"survey", "detail", "ready", "train", "score", "final", "conclude"} == {each["topic"] for each in sent}
    assert [(a["sha256"], b["sha256"]) for a, b in zip(asked, received, strict=True)] == [
        (each["request"], each["sha256"]) for each in sent
    ]
    key = fingerprint({"coordinator": sites.signer.key.public_key()})
    for began in (at_site[1], at_hub[0]):
        assert (began["account"], began["host"], began["key"]) == (getpass.getuser(), socket.gethostname(), key)
        assert began["settings"]["local"]["class_weight"] == "balanced"
    assert {each.stat().st_mode & 0o777 for each in (path, sites.audit_log)} == {0o600}


def test_a_refusal_that_quotes_a_row_is_logged_without_it(tmp_path, caplog):
    experiment = tables(tmp_path, lambda site, row: "Ann" if (site, row) == ("north", 3) else "ab"[row % 2], rows=60)
    with pytest.raises(SiteError):
        Sites(experiment, tmp_path, min_rows=5).run()
    logged = (tmp_path / "records/north/audit.jsonl").read_text()
    assert "Ann" in caplog.text and "rare value" in logged and "Ann" not in logged


def test_nothing_leaves_that_cannot_be_logged(tmp_path, caplog):
    sites = Sites(small(tmp_path), tmp_path)
    failure = AuditError("The disk is full.")
    with mock.patch("fedkeel.transports.sites.audit.SiteAudit.sent", side_effect=failure), pytest.raises(SiteError):
        sites.run()
    assert {header_of(Answer, answer).body for _, _, answer in sites.heard} == {"{}"} and "is full" in caplog.text


def numbers(path):
    return [each["number"] for each in entries(path) if "number" in each]


def test_kills_at_any_byte_lose_only_the_entry_that_was_being_written(tmp_path):
    rng, path, whole = random.Random(0), tmp_path / "log", []
    path.touch()
    for number in range(80):
        before = path.read_bytes()
        append(path, "test", number=number, text="é\n\ud800")
        after = path.read_bytes()
        assert after.startswith(before)
        kept = rng.choice([len(after), len(after) - 1, len(before) + 1, rng.randrange(len(before), len(after))])
        path.write_bytes(after[:kept])
        whole += [number] if kept >= len(after) - 1 else []
        assert numbers(path) == whole


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: lines[1:],
        lambda lines: [lines[0], lines[2]],
        lambda lines: [lines[0], lines[2], lines[1]],
        lambda lines: [lines[0], lines[1][:-9], lines[2]],
        lambda lines: [lines[0], "inserted", *lines[1:]],
        lambda lines: [*lines[:2], lines[2].replace('"number": 2', '"number": 7')],
        lambda lines: [*lines, lines[2]],
    ],
)
def test_an_edit_is_found(edit, tmp_path):
    path = tmp_path / "log"
    for number in range(3):
        append(path, "test", number=number)
    path.write_text("".join(f"{line}\n" for line in edit(path.read_text().splitlines())))
    with pytest.raises(AuditError, match="has been changed: line"):
        numbers(path)


def test_several_writers_make_one_chain(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: append(tmp_path / "log", "test", number=number), range(40)))
    assert sorted(numbers(tmp_path / "log")) == list(range(40))
