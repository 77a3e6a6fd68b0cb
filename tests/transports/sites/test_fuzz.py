"""Whatever a site sends is read or refused, within caps on time and memory."""

import json
import logging
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from capped import capped, one_case
from garbling import EFFORT, NUMBERS, garbled_bytes, garbled_json
from transports.sites.in_process import Sites, small
from transports.sites.site_files import images, leaf, reviews, speeches, tables

import fedkeel
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.rpc import RpcClient
from fedkeel.transports.sites.wire import header_of, pack, tensors_of

EXPERIMENTS = {
    "scaffold with top-k": {"algorithm": {"name": "scaffold"}, "updates": {"compress": "topk", "keep": 0.3}},
    "lightyear": {"algorithm": {"name": "lightyear"}},
    "fednova": {"algorithm": {"name": "fednova"}},
    "admm": {"algorithm": {"name": "admm"}},
    "median": {"algorithm": {"name": "fedadam"}, "aggregator": {"name": "median"}},
    "worst class": {"algorithm": {"name": "lippax"}, "game": {"name": "worst", "over": "class"}},
}


def with_garbled_index(rng, message):
    """The JSON in which safetensors lists the tensors' types, shapes and places."""
    start = 4 + int.from_bytes(message[:4])
    end = start + 8 + int.from_bytes(message[start : start + 8], "little")
    index = json.dumps(garbled_json(rng, json.loads(message[start + 8 : end]))).encode()
    return message[:start] + len(index).to_bytes(8, "little") + index + message[end:]


def with_garbled_body(rng, message):
    header = header_of(Answer, message)
    return pack(Answer(ticket=header.ticket, body=json.dumps(garbled_json(rng, json.loads(header.body)))), {})


def with_garbled_numbers(rng, message):
    if not (tensors := tensors_of(message)):
        return message
    for name in rng.choices(sorted(tensors), k=rng.choice([1, 1, 3])):
        number = rng.choice([*map(float, NUMBERS), -1e308, torch.nan, torch.inf])
        where = rng.choice([slice(1), slice(None)])
        tensors[name].view(-1)[where] = torch.tensor(number, dtype=torch.float64).to(tensors[name].dtype)
    return pack(header_of(Answer, message), tensors)


@pytest.mark.parametrize("name", ["scaffold with top-k", pytest.param("lightyear", marks=pytest.mark.slow)])
def test_any_bytes_are_an_answer_or_a_named_fault(name, tmp_path):
    sites = Sites(small(tmp_path, rounds=1, **EXPERIMENTS[name]), tmp_path)
    with mock.patch.object(RpcClient, "ask", autospec=True, side_effect=RpcClient.ask) as ask:
        sites.run()
    answers = {request.ticket: answer for site, request, answer in sites.heard if site == "ash"}

    def fuzz():
        logging.disable()
        rng, outcomes = random.Random(0), Counter()
        for _ in range(500 * EFFORT):
            caller, asked = rng.choice(ask.call_args_list).args
            call = replace(asked, answers={}, faults={})
            garble = rng.choice([garbled_bytes, with_garbled_index, with_garbled_body, with_garbled_numbers])
            with one_case():
                is_taken = caller._take(call, 0, garble(rng, answers[call.ticket]))
            assert len(call.answers) + len(call.faults) == is_taken
            outcomes["read" if call.answers else call.faults.get(0, "stale")] += 1
        return outcomes

    assert {"read", "malformed", "oversized"} <= capped(fuzz, seconds=30 * EFFORT, megabytes=500).keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_any_numbers_in_the_right_form_leave_a_run_that_ends_and_has_a_page(name, tmp_path):
    sites = Sites(small(tmp_path, rounds=2, evaluate_every=1, local={"steps": 1}, **EXPERIMENTS[name]), tmp_path)

    def fuzz():
        logging.disable()
        rng = random.Random(0)
        sites.meddle = lambda site, request, answer: [with_garbled_numbers(rng, answer) if site == "elm" else answer]
        for number in range(2 * EFFORT):
            with one_case(20):
                try:
                    result = sites.run(tmp_path / str(number), engine={"quorum": 4 if name == "admm" else 3})
                except fedkeel.Error as refusal:
                    assert "elm" in str(refusal)
                    continue
                assert all(0 <= (line.get("test_accuracy") or 0) <= 1 for line in result.history)
                assert "No diagnosis" not in fedkeel.report(result.folder).read_text()

    capped(fuzz, seconds=30 * EFFORT, megabytes=1000)


def tokens(folder):
    rng = np.random.default_rng(0)
    np.savez(folder / "text.npz", x=rng.integers(5, size=(20, 3)), y=np.arange(20) % 2, client=np.arange(20) // 10)
    return {"rounds": 1, "data": {"name": "arrays", "path": str(folder / "text.npz")}, "model": {"name": "lstm"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        tokens,
        tables,
        lambda folder: images(folder, masked=False),
        lambda folder: images(folder, masked=True),
        speeches,
        leaf,
        reviews,
    ],
    ids=["tokens", "tables", "images", "masks", "text", "leaf", "labelled text"],
)
def test_whatever_a_site_says_of_its_rows_is_agreed_on_or_refused(experiment, tmp_path):
    sites = Sites(experiment(tmp_path) | {"engine": {"kernel": "loop"}, "local": {"steps": 1}}, tmp_path)
    sites.run()

    def subject(request):
        """Labelled texts get two further questions."""
        return "labels" if request.body == '{"length":null}' else request.topic

    honest = {(site, subject(request)): header_of(Answer, answer).body for site, request, answer in sites.heard}
    topics = [
        topic for topic in ("survey", "survey", "labels", "detail", "ready") if (sites.bundle.sites[0], topic) in honest
    ]

    class Agreed(BaseException):
        pass

    def fuzz():
        logging.disable()
        rng, outcomes = random.Random(0), Counter()
        for _ in range(25 * EFFORT):
            target = rng.choice(sites.bundle.sites), rng.choice(topics)

            def replay(site, request, target=target):
                if request.topic == "train":
                    raise Agreed
                answer = pack(Answer(ticket=request.ticket, body=honest.get((site, subject(request)), "")), {})
                return with_garbled_body(rng, answer) if (site, subject(request)) == target else answer

            sites.replay = replay
            try:
                with one_case():
                    sites.run(engine={"attempts": 1})
            except (Agreed, fedkeel.Error) as ending:
                outcomes[isinstance(ending, Agreed)] += 1
        return outcomes

    assert capped(fuzz, seconds=30 * EFFORT, megabytes=1000).keys() == {True, False}
