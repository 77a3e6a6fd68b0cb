"""Replies that a `fedkeel.devices.Server` rejects, and experiments that it refuses."""

import struct
from collections import Counter

import numpy as np
import pytest
from garbling import EFFORT
from transports.fleet.fleets import (
    HEAD,
    altered,
    devices,
    experiment,
    model_of,
    needs_runtime,
    residual_of,
    take_part,
    until,
    weights,
)

import fedkeel
from fedkeel.devices import Server

pytestmark = needs_runtime

REASONS = {"truncated", "oversized", "version", "damaged", "foreign", "malformed", "non-finite"}


def test_each_bad_reply_has_its_name_and_changes_nothing(tmp_path):
    tables = experiment(tmp_path, algorithm={"name": "lippax_adaptive"}, clients={"per_round": 2})
    with Server(tables) as clean:
        take_part(clean, fleet := devices("ab"), 2)
    of_another_run = fleet[0].visited.reply

    a, b = devices("ab")
    with Server(tables) as server:
        old = a.train(server)
        take_part(server, [a, b], 1)
        good, of_b = a.train(server), b.train(server)
        cases = [
            ("truncated", "a", b""),
            ("truncated", "a", good[:-1]),
            ("oversized", "a", good + b"\0"),
            ("version", "a", altered(good, 4, b"\2")),
            ("damaged", "a", good[:-1] + bytes([good[-1] ^ 1])),
            ("foreign", "a", a.request),
            ("foreign", "a", of_another_run),
            ("foreign", "a", of_b),
            ("foreign", "stranger", good),
            ("repeated", "a", old),
            ("malformed", "a", altered(good, 64, struct.pack("<f", -0.01))),
            ("non-finite", "a", altered(good, HEAD, struct.pack("<f", np.nan))),
            ("non-finite", "a", altered(good, HEAD, struct.pack("<f", 1e30))),
            ("non-finite", "a", altered(good, 64, struct.pack("<f", np.inf))),
        ]
        assert [server.reply(name, content).reason for _, name, content in cases] == [case[0] for case in cases]
        status = server.status()
        assert (status["devices"], status["replies"], status["rejected"]) == (2, 0, Counter(c[0] for c in cases))
        changing = bytearray(good)
        assert server.reply("a", memoryview(changing)).accepted
        changing[HEAD:] = bytes(len(good) - HEAD)
        assert server.reply("a", altered(good, HEAD, b"\1")).reason == "repeated"
        assert b.send(server) == "accepted"
    assert (weights(server.close()) == weights(clean.close())).all()
    assert server.reply("b", of_b).reason == "repeated"


def test_garbled_replies_are_rejected_by_name_or_leave_a_finite_model(tmp_path):
    rng = np.random.default_rng(0)
    words = [0, 1, 2, 4, 8, 2**31, 2**32 - 1, 0x7F800000, 0x7FC00000, 0x7F7FFFFF, 0x5E000000, 0xBF800000]
    tables = {"algorithm": {"name": "lippax_adaptive"}, "updates": {"clip": 1.0, "compress": "float16"}}
    server = Server(experiment(tmp_path, rounds=1, clients={"per_round": 400 * EFFORT}, **tables))
    (device,) = devices("a")
    found = Counter()
    for number in range(400 * EFFORT):
        reply = device.train(server, server.request(str(number)))
        at = 4 * int(rng.integers(HEAD // 4 + 3))
        changes = [
            reply[: rng.integers(len(reply))],
            reply + rng.bytes(rng.integers(1, 200)),
            reply[:at] + rng.bytes(rng.integers(200)),
            *(altered(reply, at, each) for each in (rng.bytes(4), struct.pack("<I", rng.choice(words)))),
        ]
        receipt = server.reply(str(number), changes[rng.choice(5, p=[0.1, 0.1, 0.1, 0.2, 0.5])])
        found[receipt.reason] += 1
        assert receipt.accepted or server.reply(str(number), reply).accepted
    assert REASONS - {"damaged"} <= found.keys() <= {*REASONS, "accepted"}
    with pytest.warns(fedkeel.RunWarning, match="more rows"):
        result = server.close()
    assert (result.status, result.history[0]["accepted"]) == ("finished", 400 * EFFORT)
    assert np.linalg.norm(weights(result) - model_of(device.request)[: len(weights(result))]) <= 0.102


def test_a_device_that_overflows_gives_up_its_place_and_is_recorded(tmp_path):
    a, b, c = devices("abc")
    server = Server(experiment(tmp_path, rounds=1, clients={"per_round": 1, "over_selection": 2}))
    assert server.reply("b", b.train(server)[:-1]).reason == "truncated"
    assert server.reply("a", altered(a.train(server), HEAD, struct.pack("<f", np.inf))).reason == "non-finite"
    assert server.request("a") is None
    c.visit(server)
    with pytest.warns(fedkeel.RunWarning) as warned:
        result = server.close()
    assert ["client a" in str(warned[0].message), "b (truncated" in str(warned[1].message)] == [True, True]
    found = {row["client"]: row["reason"] for row in result.records.to_pylist()}
    assert found == {"a": "non-finite", "b": "truncated", "c": None}
    np.testing.assert_allclose(weights(result), model_of(c.request) + residual_of(c.visited.reply), atol=1e-6)


def test_a_model_on_which_every_device_overflows_ends_the_run(tmp_path):
    server = Server(experiment(tmp_path, rounds=9, local={"lr": 1e30, "steps": 5}, engine={"deadline": 0.05}))
    for device in devices("abc"):
        device.train(server)
        assert device.send(server) == "non-finite"
    until(lambda: server.status()["status"] == "diverged")
    with pytest.warns(fedkeel.RunWarning):
        assert (weights(server.close()) == model_of(device.request)).all()


def test_a_failure_of_the_run_shows_in_the_status_and_is_raised_on_closing(tmp_path):
    server = Server(experiment(tmp_path, callbacks=[lambda line, model: 1 / 0]))
    take_part(server, devices("abc"), 1)
    assert server.wait(60) and server.request("d") is None
    assert server.status()["status"] == "failed" and "ZeroDivisionError" in server.status()["error"]
    with pytest.raises(fedkeel.Error, match="ZeroDivisionError"):
        server.close()


def test_an_id_is_printable_text_and_a_reply_is_bytes(tmp_path):
    with Server(experiment(tmp_path)) as server:
        for bad in 7, None, "", "a\nb", "\ud800", "x" * 129:
            with pytest.raises(fedkeel.Error, match="A device's id should be"):
                server.request(bad)
        with pytest.raises(fedkeel.Error, match="should be bytes"):
            server.reply("a", "text")
        assert server.request("Zoë's <phone>") and server.status()["devices"] == 1


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"clients": {}}, "clients.per_round is required"),
        ({"clients": {"per_round": 3, "deadline": 5}}, "Set engine.deadline"),
        ({"clients": {"per_round": 3, "sampling": "size"}}, "takes the first"),
        ({"clients": {"per_round": 3, "failure_rate": 0.1}}, "for a simulation"),
        ({"clients": {"per_round": 3, "groups": [{"seconds_per_step": 1}]}}, "for a simulation"),
        ({"clients": {"per_round": 3, "groups": [{"fraction": 0.5, "lr": 1}]}}, "not known beforehand"),
        ({"clients": {"per_round": 3, "groups": [{"steps": 5}]}}, "local.epochs"),
        ({"engine": {"quorum": 4}}, "only 3 replies"),
        ({"engine": {"most_devices": 2}}, "over engine.most_devices"),
        ({"engine": {"name": "ray"}}, "Remove it"),
        ({"engine": {"memory_mb": 1}}, "memory"),
        ({"checkpoint_every": 5}, "each has a checkpoint"),
        ({"model": {"name": "mine"}}, "choices are: .*file.py:thing"),
        ({"privacy": {"epsilon": 3}}, 'Set privacy.at = "client"'),
        ({"privacy": {"epsilon": 3, "unit": "row"}}, "not to each step"),
        ({"updates": {"secure": True}}, "updates.secure"),
        ({"attack": {"name": "nan", "clients": ["a"]}}, "for a simulation"),
        ({"algorithm": {"name": "scaffold"}}, "scaffold"),
        ({"algorithm": {"name": "fedbuff"}, "aggregator": {"name": "median"}}, "different models"),
    ],
)
def test_what_cannot_work_on_real_devices_is_refused_before_anything_is_written(tmp_path, tables, words):
    with pytest.raises(fedkeel.Error, match=words):
        Server(experiment(tmp_path, **tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()
