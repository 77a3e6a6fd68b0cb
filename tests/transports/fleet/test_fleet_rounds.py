"""Rounds through the two calls of `fedkeel.devices.Server`."""

import json
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transports.fleet.fleets import (
    HEAD,
    SIZES,
    TEST,
    altered,
    devices,
    experiment,
    model_of,
    needs_runtime,
    residual_of,
    round_of,
    take_part,
    until,
    weights,
)

import fedkeel
from fedkeel.devices import Server
from fedkeel.transports.fleet import dispatcher

pytestmark = needs_runtime

EVERYONE = {"per_round": 6}
LIPPAX = {"algorithm": {"name": "lippax_adaptive"}, "server": {"lr": 1.0}}
SOON = {"deadline": 0.05}


def records_of(result):
    return result.records.to_pylist()


@pytest.mark.parametrize(
    "tables",
    [
        {"local": {"epochs": 2, "momentum": 0.5, "lr_decay": 0.8}},
        {"algorithm": {"name": "fedprox", "mu": 0.5}, "local": {"steps": 3}, "updates": {"clip": 0.05}},
        {"algorithm": {"name": "fedadam"}, "aggregator": {"name": "median"}},
        {"server": {"lookahead": True}, "clients": {**EVERYONE, "weighting": "quality"}},
        LIPPAX | {"rounds": 6, "clients": {**EVERYONE, "groups": [{"ids": ["c"], "lam": 1.0, "epochs": 2}]}},
    ],
)
def test_devices_reach_the_model_of_the_simulation_in_pytorch(tmp_path, tables):
    tables = {"rounds": 3, "clients": EVERYONE} | tables
    simulated = fedkeel.run(experiment(tmp_path, "abcdef", engine={"kernel": "loop"}, **tables))
    with Server(experiment(tmp_path, **tables)) as server:
        take_part(server, devices("fdbace"), tables["rounds"])
        server.wait()
    result = server.close()
    assert result.status == "finished"
    np.testing.assert_allclose(weights(result), weights(simulated), atol=2e-5)
    for key in "train_loss", "test_loss", "accepted", "operator_calls":
        assert [line[key] for line in result.history] == pytest.approx([line[key] for line in simulated.history], 1e-4)
    assert {*result.final} == {"test_loss", "test_accuracy", "test_f1", "test_auroc"}


def test_the_folder_opens_and_has_the_devices_and_the_servers_own_scores(tmp_path):
    with Server(experiment(tmp_path), tmp_path / "run") as server:
        take_part(server, devices("abc"), 1)
        take_part(server, devices("cde"), 1)
    result = fedkeel.load(tmp_path / "run")
    right = result.model(torch.from_numpy(TEST[0])).argmax(1).numpy() == TEST[1]
    assert result.final["test_accuracy"] == pytest.approx(right.mean())
    assert (result.summary["clients"], result.summary["bytes_up"]) == (5, 6 * server.largest_reply)
    assert result.summary["bytes_down"] == 6 * (server.largest_reply - 72 + 168)
    found = sorted((row["round"], row["client"], row["rows"]) for row in records_of(result))
    assert found == [(round, name, SIZES[name]) for round, names in ((1, "abc"), (2, "cde")) for name in names]
    assert (tmp_path / "run/report.html").exists()
    with pytest.raises(fedkeel.Error, match=r"fedkeel\.devices\.Server"):
        fedkeel.run(tmp_path / "run", tmp_path / "run", resume=True)
    with Server(tmp_path / "run", tmp_path / "run", resume=True) as again:
        assert (again.status()["status"], again.request("a")) == ("finished", None)


def test_rows_that_the_server_holds_out_stop_the_run_early_and_name_no_client(tmp_path):
    tables = experiment(tmp_path, "ef", rounds=9, early_stopping={"patience": 1, "min_delta": 9.0})
    with Server(tables) as server:
        take_part(server, devices("abc"), 2)
        assert server.wait(60)
    assert server.close().status == "early_stopped"
    assert "validation_loss" in (final := server.close().final) and not [key for key in final if "worst" in key]


def test_a_server_with_only_a_few_made_up_rows_trains_and_scores_nothing(tmp_path):
    np.savez(tmp_path / "few.npz", x=np.eye(3, 5, dtype=np.float32), y=np.arange(3))
    data = {"name": "arrays", "path": str(tmp_path / "few.npz"), "test_fraction": 0}
    with Server(experiment(tmp_path, data=data), tmp_path / "run") as server:
        take_part(server, devices("abc"), 2)
    first, second = (result := server.close()).history
    assert result.final == {} and second["train_loss"] < first["train_loss"]


def test_over_selection_closes_on_the_first_replies(tmp_path):
    a, b, c, _ = fleet = devices("abcd")
    with Server(experiment(tmp_path, rounds=1, clients={"per_round": 2, "over_selection": 1.5})) as server:
        replies = [residual_of(device.train(server)) for device in fleet[:3]]
        assert server.request("d") is None and server.request("b") == b.request
        assert c.send(server) == "accepted"
        assert server.request("c") is None and server.request("d") is None
        assert (a.send(server), b.send(server), a.send(server)) == ("accepted", "late", "repeated")
    result = server.close()
    expected = model_of(a.request) + (23 * replies[0] + 40 * replies[2]) / 63
    np.testing.assert_allclose(weights(result), expected, atol=1e-6)
    assert {row["client"]: row["reason"] for row in records_of(result)} == {"a": None, "b": "late", "c": None}


def test_a_device_that_vanishes_stalls_nothing_and_no_round_closes_short_of_its_quorum(tmp_path):
    a, b, _, d, e, f = fleet = devices()
    with Server(experiment(tmp_path, rounds=1, engine=SOON | {"quorum": 2})) as server:
        for device in fleet[:3]:
            device.train(server)
        # Their places go to others, and the round stays open, since it has no reply.
        d.visit(server)
        assert not server.wait(0.1) and server.status()["replies"] == 1
        assert a.send(server) == "accepted"
        assert server.wait(60) and b.send(server) == "late"
        assert server.request(e.name) is server.request(f.name) is None
    assert server.close().history[0]["accepted"] == 2


@pytest.fixture
def hours(monkeypatch):
    hours = [0]
    monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=lambda: 3600 * hours[0]))
    return hours


@pytest.mark.filterwarnings("ignore:.*rounds were skipped:fedkeel.RunWarning")
@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_lost_private_request_costs_a_round_and_stalls_nothing(tmp_path, hours, names):
    tables = {"privacy": {"noise": 2.0, "at": "client"}, "local": {"steps": 2}, "clients": {"per_round": len(names)}}
    a, *others = fleet = devices(names)
    with Server(experiment(tmp_path, engine={"quorum": len(names)}, **tables)) as server:
        a.train(server)
        first = a.request
        take_part(server, others, 1)
        assert server.request("a") is None
        hours[0] = 8
        assert not any(server.request(device.name) for device in others)
        assert not server.wait(0.02) and server.status()["round"] == 0
        take_part(server, fleet, 1)
        assert round_of(a.request) == 2 and (model_of(a.request) == model_of(first)).all()
    result = server.close()
    assert (result.status, result.summary["bytes_up"]) == ("finished", (2 * len(names) - 1) * server.largest_reply)
    two_rounds = fedkeel.run(experiment(tmp_path, "abc", **tables | {"clients": {}}))
    assert result.summary["privacy"]["epsilon"] == pytest.approx(two_rounds.summary["privacy"]["epsilon"])


@pytest.mark.parametrize("algorithm", [{"name": "fedavg"}, {"name": "fedbuff", "buffer": 3}])
def test_an_overflow_stalls_nothing_and_one_bad_device_uses_no_round_up(tmp_path, hours, algorithm):
    a, b, c = fleet = devices("abc")
    server = Server(experiment(tmp_path, engine={"quorum": 3}, algorithm=algorithm))
    for _ in range(3):
        hours[0] += 1
        assert server.reply("a", altered(a.train(server), HEAD, struct.pack("<f", np.inf))).reason == "non-finite"
        assert round_of(a.request) == 1 and server.request("a") is None
    first = a.request
    take_part(server, [b, c], 1)
    hours[0] += 1
    take_part(server, fleet, 1)
    assert (model_of(a.request) == model_of(first)).all()
    with pytest.warns(fedkeel.RunWarning, match="not finite|1 of 2 rounds were skipped"):
        found = {(row["round"], row["client"]): row["reason"] for row in records_of(server.close())}
    assert [found[1, name] for name in "abc"] == ["non-finite", "too few", "too few"]
    assert [found[2, name] for name in "abc"] == [None] * 3


def test_a_round_that_has_stood_idle_past_its_deadline_gives_newcomers_a_whole_one(tmp_path, hours):
    with Server(experiment(tmp_path, rounds=1)) as server:
        assert server.request("gone")
        hours[0] = 8
        take_part(server, devices("abc"), 1)
    assert server.close().history[0]["accepted"] == 3


def test_a_robust_rule_waits_for_the_replies_that_it_needs(tmp_path):
    tables = {"clients": EVERYONE, "aggregator": {"name": "krum", "faulty": 1}, "engine": SOON}
    with Server(experiment(tmp_path, rounds=1, **tables)) as server:
        take_part(server, devices("abc"), 1)
        assert not server.wait(0.1)
        take_part(server, devices("de"), 1)
        assert server.wait(60)
    assert "skipped" not in server.close().history[0]


def test_a_claim_of_many_rows_is_capped_and_a_withheld_count_is_typical(tmp_path):
    a, b, c = devices("abc")
    server = Server(experiment(tmp_path, rounds=1, engine={"most_rows": 50}, local={"steps": 2}))
    replies = [a.train(server), b.train(server), c.train(server)]
    replies[1] = altered(replies[1], 48, struct.pack("<I", 2**32 - 1))
    replies[2] = altered(replies[2], 44, struct.pack("<I", 4) + bytes(20))
    assert all(server.reply(name, reply).accepted for name, reply in zip("abc", replies, strict=True))
    with pytest.warns(fedkeel.RunWarning, match="1 device reported more rows than engine.most_rows"):
        result = server.close()
    counts = [23, 50, round((23 + 50) / 2)]
    expected = model_of(a.request) + np.average(list(map(residual_of, replies)), 0, counts)
    np.testing.assert_allclose(weights(result), expected, atol=1e-6)
    losses = [struct.unpack_from("<f", reply, 56)[0] for reply in replies[:2]]
    assert result.history[0]["train_loss"] == pytest.approx(np.average(losses, weights=counts[:2]))


def test_degraded_precision_counts_half(tmp_path):
    a, b = devices("ab")
    with Server(experiment(tmp_path, rounds=1, clients={"per_round": 2}, **LIPPAX)) as server:
        a.visit(server)
        assert server.reply("b", altered(b.train(server), 44, struct.pack("<I", 2))).accepted
    found = {row["client"]: row["weight"] for row in records_of(server.close())}
    assert found == pytest.approx({"a": 23 / 27, "b": 4 / 27})


def test_fedbuff_takes_a_stale_reply_at_a_discount(tmp_path):
    a, b, c = devices("abc")
    with Server(experiment(tmp_path, algorithm={"name": "fedbuff", "buffer": 2})) as server:
        stale = residual_of(c.train(server))
        first = a.visit(server) + b.visit(server)
        assert c.send(server) == "accepted"
        second = a.visit(server) + stale / 2**0.5
        assert (round_of(a.request), round_of(c.request)) == (2, 1)
    result = server.close()
    np.testing.assert_allclose(weights(result), model_of(c.request) + (first + second) / 2, atol=1e-6)
    assert [line["staleness"] for line in result.history] == [0, 0.5]


def test_noise_at_the_device_is_asked_for_once_a_round_and_accounted_for(tmp_path):
    tables = {"rounds": 2, "privacy": {"epsilon": 8.0, "at": "client", "clip": 0.5}, "local": {"steps": 2}}
    simulated = fedkeel.run(experiment(tmp_path, "abc", **tables)).summary["privacy"]
    a, b, c = devices("abc")
    with Server(experiment(tmp_path, **tables), tmp_path / "run") as server:
        reply = a.train(server)
        assert server.request("a") is None
        assert struct.unpack_from("<2d", a.request, 144) == pytest.approx((0.5, simulated["noise"]))
        assert server.reply("a", altered(reply, 44, struct.pack("<I", 4))).reason == "unprotected"
        assert a.send(server) == "accepted"
        take_part(server, [b, c, a], 1)
        take_part(server, [b, c], 1)
    result = server.close()
    assert result.summary["privacy"]["epsilon"] == pytest.approx(simulated["epsilon"]) == pytest.approx(8, abs=0.05)
    assert not records_of(result) and "train_loss" not in result.history[0]


def test_excluded_devices_and_those_past_the_limit_get_no_request(tmp_path):
    tables = {"clients": {"per_round": 2, "exclude": ["f"]}, "engine": {"most_devices": 3}}
    server = Server(experiment(tmp_path, **tables), tmp_path / "run")
    assert server.request("f") is None
    take_part(server, devices("ab"), 1)
    until(lambda: server.request("a"))
    assert server.request("c") is None
    with pytest.warns(fedkeel.RunWarning, match="turned away 1 time"):
        assert server.close().status == "interrupted"
    with pytest.raises(fedkeel.Error, match=r"engine\.most_devices is 2, but the run has 3"):
        Server(experiment(tmp_path, **tables | {"engine": {"most_devices": 2}}), tmp_path / "run", True)
    with Server(experiment(tmp_path, **tables | {"engine": {"most_devices": 9}}), tmp_path / "run", True) as server:
        take_part(server, devices("bc"), 1)
    assert server.close().status == "finished"


@pytest.mark.filterwarnings("ignore:.*replies were late:fedkeel.RunWarning")
def test_many_threads_with_repeats_fill_each_round_exactly(tmp_path):
    def keep_asking(device):
        accepted = []
        while not server.wait(0.0005):
            if request := server.request(device.name):
                device.train(server, request)
                accepted += [(round_of(request), device.name) for _ in range(2) if device.send(server) == "accepted"]
        return accepted

    tables = {"rounds": 8, "clients": {"per_round": 3, "over_selection": 2}}
    with Server(experiment(tmp_path, **tables)) as server, ThreadPoolExecutor(12) as pool:
        accepted = sorted(each for found in pool.map(keep_asking, devices() + devices()) for each in found)
    assert [round for round, _ in accepted] == [round for round in range(1, 9) for _ in range(3)]
    assert accepted == sorted((r["round"], r["client"]) for r in records_of(server.close()) if not r["rejected"])


KILLED = """
import json, os, signal, sys
from pathlib import Path
from transports.fleet.fleets import devices, take_part
from fedkeel.devices import Server

folder = Path(sys.argv[1])
server, fleet = Server(json.loads(sys.argv[2]), folder / "run"), devices("abc")
take_part(server, fleet, 4)
fleet[0].visit(server)
(folder / "reply").write_bytes(fleet[1].train(server))
(folder / "states").write_text(json.dumps([{r: s.hex() for r, s in each.states.items()} for each in fleet]))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_server_that_is_killed_within_a_round_resumes_to_the_same_bits(tmp_path):
    tables = experiment(tmp_path, rounds=7, **LIPPAX)
    command = [sys.executable, "-c", KILLED, tmp_path, json.dumps(tables)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    fleet = devices("abc")
    for device, states in zip(fleet, json.loads((tmp_path / "states").read_text()), strict=True):
        device.states = {int(round): bytes.fromhex(state) for round, state in states.items()}
    with Server(tables, tmp_path / "run", resume=True) as resumed:
        assert (resumed.status()["round"], resumed.status()["devices"]) == (4, 3)
        assert resumed.reply("b", (tmp_path / "reply").read_bytes()).reason == "unasked"
        take_part(resumed, fleet, 3)
    with Server(tables) as unbroken:
        take_part(unbroken, devices("abc"), 7)
    assert (weights(resumed.close()) == weights(unbroken.close())).all()
    assert len(records_of(resumed.close())) == 21
