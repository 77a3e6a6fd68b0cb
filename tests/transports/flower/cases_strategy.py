"""The Strategy in Flower's own loop, with real Messages and a Grid that calls the clients in this process."""

import io
import json
import logging
import os
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

from isolated import only_inside

only_inside()
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

import httpx
import numpy as np
import pytest
import torch
from capped import capped, one_case
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.server.superlink.linkstate.utils import (
    create_message_error_unavailable_ins_message,
    create_message_error_unavailable_res_message,
)
from flwr.serverapp import strategy as flowers
from flwr.supercore.task_identity import TaskIdentity
from garbling import EFFORT, NUMBERS, garbled_bytes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from fedkeel.deployment import server_app
from fedkeel.deployment.payload import wrapped
from fedkeel.flower import Strategy
from fedkeel.transports.flower.experiment import ALGORITHMS
from support import blobs, mlp

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
START = {"w": np.array([1.0, -2.0, 0.5]), "b": np.array(0.25)}


class Grid:
    """`clients` maps a node to a function from a message to a reply, to None, or to a list of replies."""

    def __init__(self, clients):
        self.clients = clients

    def get_node_ids(self):
        return list(self.clients)

    def send_and_receive(self, messages, timeout=None):
        replies = [self.clients[message.metadata.dst_node_id](message) for message in messages]
        return [reply for found in replies for reply in (found if isinstance(found, list) else [found]) if reply]


def record(arrays):
    return ArrayRecord({name: a if isinstance(a, Array) else Array(np.asarray(a)) for name, a in arrays.items()})


def plain(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def reply(message, arrays, **metrics):
    content = {"metrics": MetricRecord({"num-examples": 10, "train_loss": 1.0} | metrics), "arrays": record(arrays)}
    return Message(RecordDict(content), reply_to=message)


def towards(target, examples=10):
    """A client that goes half of the way to its own point."""

    def client(message):
        arrays = {name: (array + target) / 2 for name, array in plain(message.content["arrays"]).items()}
        return reply(message, arrays, **{"num-examples": examples})

    return client


def run(strategy, clients, rounds=1, start=START, **options):
    return strategy.start(Grid(clients), record(start), rounds, **options)


def quiet(*arguments, **settings):
    return Strategy(*arguments, fraction_evaluate=0.0, **settings)


def assert_close(ours, theirs, tolerance=1e-12):
    assert list(ours) == list(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


UNEQUAL = {7: towards(1.0, 10), 2**63 + 5: towards(-3.0, 30), 11: towards(8.0, 5), 4: towards(0.1), 5: towards(2.0)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, flowers.FedAvg),
        ({"aggregator_name": "median"}, flowers.FedMedian),
        ({"aggregator": lambda updates, rows: rows @ updates / rows.sum()}, flowers.FedAvg),
        (
            {"algorithm": "fedavgm", "server_lr": 0.7},
            lambda: flowers.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
        ),
    ],
)
def test_it_agrees_with_flowers_own_strategies(ours, theirs):
    start = {"w": START["w"]}
    found, expected = run(Strategy(**ours), UNEQUAL, 4, start), run(theirs(), UNEQUAL, 4, start)
    assert_close(plain(found.arrays), plain(expected.arrays))
    assert dict(found.train_metrics_clientapp[4]) == pytest.approx(dict(expected.train_metrics_clientapp[4]))


def test_an_own_rule_keeps_its_state_and_its_file_is_copied(tmp_path):
    source = "class Counting:\n    calls = 0\n    def __call__(self, updates):\n        self.calls += 1\n"
    (tmp_path / "rule.py").write_text(source := f"{source}        return updates[0] * 0 + self.calls\n")
    strategy = quiet(aggregator=f"{tmp_path}/rule.py:Counting", out=tmp_path / "run")
    assert_close(plain(run(strategy, UNEQUAL, 3).arrays), {name: array + 6 for name, array in START.items()})
    assert (tmp_path / "run" / "code" / "rule.py").read_text() == source


def test_adam_steps_parameters_and_only_averages_buffers():
    start = {
        "w": np.float32([1, 2]),
        "bn.running_var": np.float32([1e-3]),
        "count": np.array(0),
        "mine": np.float16([4]),
    }

    def client(variance, count, examples):
        sent = {"w": np.float32([0, 4]), "bn.running_var": np.float32([variance]), "count": count, "mine": [2.0]}
        return lambda message: reply(message, sent, **{"num-examples": examples})

    strategy = quiet(fedkeel.FedAdam(lr=5.0, tau=0.5), buffers="mi*")
    found = plain(run(strategy, {1: client(1e-4, 3, 30), 2: client(5e-4, 7, 10)}, start=start).arrays)
    move = np.array([-1.0, 2.0])
    stepped = start["w"] + 5 * 0.1 * move / (np.sqrt(0.99 * 0.25 + 0.01 * move**2) + 0.5)
    assert_close(found, {"w": stepped, "bn.running_var": [2e-4], "count": 7, "mine": [2.0]}, 1e-6)
    assert [array.dtype for array in found.values()] == [array.dtype for array in start.values()]


def trains(x, y, model):
    """One step on all rows, in plain PyTorch."""
    x, y = torch.tensor(x).double(), torch.tensor(y)

    def client(message):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        model.zero_grad()
        (loss := nn.functional.cross_entropy(outputs := model(x), y)).backward()
        if message.metadata.message_type == "evaluate":
            scores = {"eval_loss": loss.item(), "eval_acc": (outputs.argmax(1) == y).double().mean().item()}
            return Message(RecordDict({"m": MetricRecord(scores | {"num-examples": len(y)})}), reply_to=message)
        for parameter in model.parameters():
            parameter.data -= message.content["config"]["lr"] * parameter.grad
        return reply(message, model.state_dict(), train_loss=loss.item(), **{"num-examples": len(y)})

    return client


def network(strategy, rounds, lr=0.3, change=lambda clients: clients, **options):
    clients = {node: trains(x, y, mlp().double()) for node, (x, y) in enumerate(blobs([9, 12, 15, 8, 10, 11, 9]), 10)}
    return run(
        strategy, change(clients), rounds, mlp().double().state_dict(), train_config=ConfigRecord({"lr": lr}), **options
    )


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("fedyogi", {"server_warmup": 1, "server_schedule": "cosine"}),
        ("fedadagrad", {"updates_clip": 0.05, "clients_weighting": "uniform"}),
        ("fedavg", {"updates_normalize": 0.1, "clients_exclude": [12]}),
        *(("fedadam", {"aggregator_name": name}) for name in catalogue.aggregators()),
    ],
)
def test_it_gives_what_a_simulation_gives(algorithm, settings, tmp_path):
    clients = {str(node): rows for node, rows in enumerate(blobs([9, 12, 15, 8, 10, 11, 9]), 10)}
    expected = fedkeel.fit(mlp().double(), clients, algorithm, rounds=3, local_lr=0.3, local_batch_size=99, **settings)
    found = network(quiet(algorithm, out=tmp_path, **settings), 3)
    assert_close(plain(found.arrays), expected.model.state_dict(), 1e-9)
    ours, theirs = (
        r.records.sort_by([("round", "ascending"), ("client", "ascending")]) for r in (fedkeel.load(tmp_path), expected)
    )
    assert ours.select(["client", "rows", "lr", "reason"]) == theirs.select(["client", "rows", "lr", "reason"])
    for column in ("weight", "loss", "update_norm", "cosine"):
        np.testing.assert_allclose(ours[column].to_numpy(), theirs[column].to_numpy(), atol=1e-8, err_msg=column)


def archive():
    np.savez(file := io.BytesIO(), w=START["w"])
    return file.getvalue()


def pickled():
    np.save(file := io.BytesIO(), np.array([{}, {}, {}]), allow_pickle=True)
    return file.getvalue()


def with_w(w):
    return lambda message: reply(
        message, START | {"w": Array("float64", (3,), "numpy.ndarray", w) if isinstance(w, bytes) else w}
    )


BAD = {
    "silence": ("lost", lambda message: None),
    "an error": ("failed", lambda message: Message(Error(2, "patient Smith"), reply_to=message)),
    "nothing": ("malformed", lambda message: Message(RecordDict(), reply_to=message)),
    "no arrays": ("malformed", lambda m: Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=m)),
    "a missing array": ("malformed", lambda message: reply(message, {"w": START["w"]})),
    "a further array": ("malformed", lambda message: reply(message, START | {"Smith": [1.0]})),
    "a shape that would broadcast": ("malformed", with_w([1.0])),
    "text": ("malformed", with_w(["a", "b", "c"])),
    "complex numbers": ("malformed", with_w([1j, 0, 0])),
    "noise": ("malformed", with_w(b"\x93NUMPY!")),
    "an archive": ("malformed", with_w(archive())),
    "a pickle": ("malformed", with_w(pickled())),
    "a flood": ("oversized", with_w(np.zeros(10_000))),
    "NaN": ("non-finite", with_w([0, np.nan, 0])),
    "an overflow": ("non-finite", with_w([1e200, 0, 0])),
    **{
        f"{examples} examples": (
            "malformed",
            lambda m, examples=examples: reply(m, START, **{"num-examples": examples}),
        )
        for examples in (0, -5, float("nan"), float("inf"), [1])
    },
}


@pytest.mark.parametrize("fault", BAD)
@pytest.mark.parametrize("rule", ["mean", "median"])
def test_a_bad_reply_is_dropped_and_named(fault, rule, tmp_path, caplog):
    reason, client = BAD[fault]
    found = run(quiet(out=tmp_path, aggregator_name=rule), UNEQUAL | {99: client})
    assert_close(plain(found.arrays), plain(run(quiet(aggregator_name=rule), UNEQUAL).arrays))
    kept = fedkeel.load(tmp_path)
    assert {row["client"]: row["reason"] for row in kept.records.to_pylist() if row["rejected"]} == {"99": reason}
    assert f"node 99 ({reason})" in caplog.text and f"({reason}), from these nodes so many times: 99 (1)" in str(
        kept.summary
    )
    assert not [path for path in tmp_path.rglob("*.*") if b"Smith" in path.read_bytes()]


def garbling(rng):
    """A client with one thing wrong in each reply: an array's bytes, its header, its numbers, or a metric."""
    numbers = [*NUMBERS, np.nan, np.inf]
    kinds = ["<f8", ">f4", "<f2", "<f16", "<i8", "<u8", "|b1", "<c16", "|V0", "<U0", "|O", "<M8[s]", [("a", "<f8")]]

    def client(message):
        w, metrics, luck = Array(START["w"]).data, {}, rng.random()
        if luck < 0.3:
            w = garbled_bytes(rng, w)
        elif luck < 0.6:
            shape = rng.choice([(3,), (3,), (3,), (), (-3,), (10**9,), (2**62, 4), (0, 2**40)])
            header = {"descr": rng.choice(kinds), "fortran_order": luck < 0.4, "shape": shape}
            np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
            w = file.getvalue() + rng.randbytes(48)
        elif luck < 0.7:
            w = Array(np.array(rng.choices(numbers, k=3), float)).data
        else:
            value = rng.choice([rng.choice(numbers), rng.choice(numbers), [], [0.5] * rng.randrange(9)])
            metrics = {rng.choice(["num-examples", "train_loss", "loss", "accuracy", "round", ""]): value}
        return reply(message, START | {"w": Array("float64", (3,), "numpy.ndarray", w)}, **metrics)

    return client


@pytest.mark.parametrize("rule", ["mean", "median"])
def test_any_reply_is_used_or_set_aside_within_caps_on_time_and_memory(rule, tmp_path):
    rounds = 20 * EFFORT

    def fuzz():
        logging.disable()
        clients = {1: towards(0.0), 2: towards(1.0)} | dict.fromkeys(range(3, 13), garbling(random.Random(0)))
        with one_case(rounds):
            return plain(run(Strategy("fedadam", out=tmp_path, aggregator_name=rule), clients, rounds).arrays)

    assert all(np.isfinite(array).all() for array in capped(fuzz, seconds=rounds, megabytes=500).values())
    records = fedkeel.load(tmp_path).records.to_pylist()
    assert len(records) == 12 * rounds and {None, "malformed", "non-finite"} <= {row["reason"] for row in records}
    assert not any(row["rejected"] for row in records if row["client"] in ("1", "2"))


def test_repeated_and_unasked_replies_do_not_count(caplog):
    def noisy(message):
        stranger = Message(message.content, 42, "train")
        return [towards(1.0)(message), towards(50.0)(message), towards(70.0)(stranger)]

    assert_close(plain(run(quiet(), UNEQUAL | {7: noisy}).arrays), plain(run(quiet(), UNEQUAL).arrays))
    assert "node 7 (repeated)" in caplog.text and "node 42 (unasked)" in caplog.text


@pytest.mark.parametrize("loss", [float("nan"), [1.0, 2.0]])
def test_odd_metrics_cost_only_the_metrics(loss):
    found = run(Strategy(), {1: towards(0), 2: towards(0), 3: lambda message: reply(message, START, train_loss=loss)})
    assert_close(plain(found.arrays), {name: array * 2 / 3 for name, array in START.items()})
    assert dict(found.train_metrics_clientapp[1]) == dict(found.evaluate_metrics_clientapp[1]) == {"train_loss": 1.0}


@given(st.permutations(list(UNEQUAL)), st.sampled_from(["mean", "krum", "geometric_median"]))
def test_the_order_of_replies_changes_no_bit(order, rule):
    found, expected = (run(quiet(aggregator_name=rule), {n: UNEQUAL[n] for n in nodes}) for nodes in (order, UNEQUAL))
    assert_close(plain(found.arrays), plain(expected.arrays), 0)


@pytest.mark.parametrize("rule", catalogue.aggregators())
def test_nodes_may_join_later(rule, tmp_path):
    clients = dict(UNEQUAL)
    run(
        quiet(out=tmp_path, aggregator_name=rule),
        clients,
        2,
        evaluate_fn=lambda r, _: clients.update({3: towards(1)} if r else {}),
    )
    assert [line["accepted"] for line in fedkeel.load(tmp_path).history] == [5, 6]


@pytest.mark.parametrize(
    ("settings", "client", "status"),
    [
        ({"aggregator_name": "krum"}, towards(1), "finished"),
        ({}, with_w([np.inf] * 3), "diverged"),
        ({"server_lr": 1e308}, towards(1e3), "diverged"),
    ],
)
def test_a_round_that_cannot_step_leaves_the_model(settings, client, status, tmp_path):
    assert not run(quiet(out=tmp_path, **settings), {1: client, 2: client}, 2).arrays
    kept = fedkeel.load(tmp_path)
    assert kept.status == status and [line["skipped"] for line in kept.history] == [True, True]
    assert_close({name: kept.weights[name] for name in START}, START, 0)


def test_the_report_and_the_doctor_name_a_node_that_shouts(tmp_path):
    def shouting(clients):
        def client(message, honest=clients[13]):
            sent, answer = plain(message.content["arrays"]), honest(message)
            if "arrays" not in answer.content:
                return answer
            return reply(message, {n: sent[n] - 30 * (a - sent[n]) for n, a in plain(answer.content["arrays"]).items()})

        return clients | {13: client}

    network(Strategy(out=tmp_path / "ill"), 12, change=shouting)
    result = network(Strategy(out=tmp_path / "well", aggregator_name="multi_krum"), 12, change=shouting)
    ill, well = fedkeel.doctor(tmp_path / "ill"), fedkeel.doctor(tmp_path / "well")
    assert [(f.cause, f.clients) for f in ill.findings] == [("outlier_clients", ["13"])] and well.healthy
    assert "a Flower app" in str(ill.notes)
    assert "Traceback" not in (page := fedkeel.report(tmp_path / "ill").read_text()) and "client 13" in page.lower()
    kept = fedkeel.load(tmp_path / "well", mlp())
    assert_close({name: kept.model.state_dict()[name] for name in result.arrays}, plain(result.arrays), 0)
    assert kept.final["test_accuracy"] == result.evaluate_metrics_clientapp[12]["eval_acc"] > 0.9
    with pytest.raises(fedkeel.Error, match="Pass the module"):
        _ = fedkeel.load(tmp_path / "well").model


@pytest.mark.parametrize(
    ("settings", "clients", "told"),
    [
        (
            {},
            {1: lambda message: None, 2: with_w([1.0]), 3: with_w([1.0])},
            r"malformed \(.*\), 4 times, from clients 2, 3; lost \(.*\), 2 times, from client 1\.",
        ),
        ({}, {1: lambda message: None, 2: with_w([np.nan] * 3)}, r"non-finite \(.*\), 2 times, from client 2"),
        ({"aggregator_name": "krum"}, {1: towards(0), 2: towards(1)}, r"too few \(.*\), 4 times, from clients 1, 2"),
        ({"clients_exclude": [1, 2]}, {1: towards(0), 2: towards(1)}, "No client was asked"),
    ],
)
def test_the_doctor_says_that_no_update_was_accepted_and_why(settings, clients, told, tmp_path):
    run(quiet(out=tmp_path, **settings), clients, 2)
    first = fedkeel.doctor(tmp_path).findings[0]
    assert first.cause == "no_updates" and "in 2 rounds" in first.evidence and re.search(told, first.evidence)


@pytest.mark.parametrize(
    ("servers", "expected"),
    [
        ({"loss": 7.0}, {"test_loss": 7.0, "clients_test_loss": 2.0, "clients_test_accuracy": 0.5}),
        ({"perplexity": 7.0}, {"test_loss": 2.0, "test_accuracy": 0.5}),
    ],
)
def test_the_servers_scores_and_the_clients_are_never_mixed(servers, expected, tmp_path):
    def client(message):
        return reply(message, START, eval_loss=2.0, eval_acc=0.5)

    run(Strategy(out=tmp_path), {1: client, 2: client}, 2, evaluate_fn=lambda *_: MetricRecord(servers))
    kept = fedkeel.load(tmp_path)
    for scores in (*kept.history, kept.final):
        assert {key: value for key, value in scores.items() if "test_" in key} == expected


def test_a_model_that_stays_does_not_keep_part_of_its_earlier_scores(tmp_path):
    def client(message):
        return reply(message, {}, eval_loss=2.0)

    scores = [MetricRecord({"accuracy": 0.9}), None]
    run(Strategy(out=tmp_path), {1: client, 2: client}, evaluate_fn=lambda round, _: scores[round])
    assert fedkeel.load(tmp_path).final == {"test_loss": 2.0}


@pytest.mark.parametrize(
    ("own", "sent", "reason"),
    [
        (np.int32([1]), np.int64([2**31]), "malformed"),
        (np.int32([1]), np.int64([-(2**31) - 1]), "malformed"),
        (np.int64([1]), np.uint64([2**63]), "malformed"),
        (np.uint8([1]), np.uint16([256]), "malformed"),
        (np.int32([1]), np.int64([2**31 - 1]), None),
        (np.float32([1]), np.float64([1e39]), "non-finite"),
        (np.float16([1]), np.float32([7e4]), "non-finite"),
        (np.float16([1]), np.int64([70_000]), "non-finite"),
        (np.float16([-np.inf, 0]), np.float64([-np.inf, -7e4]), "non-finite"),
    ],
)
def test_a_number_that_its_array_cannot_hold_costs_the_reply(own, sent, reason, tmp_path):
    clients = {node: lambda message, a=a: reply(message, START | {"n": a}) for node, a in ((1, own), (2, sent))}
    found = plain(run(quiet(out=tmp_path), clients, start=START | {"n": own}).arrays)["n"]
    assert found.dtype == own.dtype and np.array_equal(found, own if reason else sent)
    assert fedkeel.load(tmp_path).records["reason"].to_pylist() == [None, reason]


def test_an_interrupted_run_leaves_a_whole_folder_that_is_never_overwritten(tmp_path):
    def evaluate(round, arrays):
        if round == 3:
            raise KeyboardInterrupt
        return MetricRecord({"accuracy": round / 10})

    strategy = quiet(out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(strategy, UNEQUAL, 5, evaluate_fn=evaluate)
    with pytest.raises(fedkeel.Error, match="is not empty"):
        run(strategy, UNEQUAL)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert [line.get("test_accuracy") for line in fedkeel.load(tmp_path).history] == [0.1, 0.2, None]


class Link(Grid):
    """As a SuperLink's Grid, it gives messages their ids, and raises if one of the replies that it pulls is bad."""

    def push_messages(self, messages):
        self.waiting = {}
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            self.waiting[message.metadata.message_id] = message
        return list(self.waiting)

    def pull_messages(self, ids):
        return Grid.send_and_receive(self, [self.waiting.pop(each) for each in ids if each in self.waiting])

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def raising(failure):
    def client(message):
        raise failure

    return client


def to_an_earlier_message(message):
    answer = towards(50.0)(message)
    answer.metadata.__dict__["_reply_to_message_id"] = "earlier"
    return answer


@pytest.mark.parametrize(
    ("client", "reason"),
    [
        (lambda message: create_message_error_unavailable_res_message(message.metadata, "node_unavail"), "failed"),
        (lambda message: create_message_error_unavailable_ins_message(message.metadata.message_id, 1), "failed"),
        (raising(KeyError("patient Smith")), "malformed"),
        (to_an_earlier_message, "lost"),
    ],
    ids=["dead", "expired", "not inflated", "stale"],
)
def test_on_a_superlink_a_fault_is_that_of_the_node_that_was_asked(client, reason, tmp_path):
    found = quiet(out=tmp_path).start(Link(UNEQUAL | {98: client, 99: client}), record(START), 1, timeout=0.01)
    assert_close(plain(found.arrays), plain(run(quiet(), UNEQUAL).arrays))
    kept = fedkeel.load(tmp_path)
    faults = {row["client"]: row["reason"] for row in kept.records.to_pylist() if row["rejected"]}
    assert faults == {"98": reason, "99": reason} and " 1 (" not in str(kept.summary["warnings"])


def test_no_node_is_blamed_when_the_superlink_is_out_of_reach():
    with pytest.raises(httpx.ConnectError):
        quiet().start(Link(UNEQUAL | {99: raising(httpx.ConnectError("refused"))}), record(START), 1)


def test_the_deployments_relay_takes_only_replies_to_its_own_message():
    class Reconnecting(Link):
        """Its node dies on the first message. Beside each reply comes one in its name that answers nothing."""

        def get_nodes(self):
            return [SimpleNamespace(name="ash", node_id=7, last_activated_at="once")]

        def pull_messages(self, ids):
            return [
                Message(wrapped(b"forged"), reply_to=Message(RecordDict(), 7, "query")),
                *super().pull_messages(ids),
            ]

    clients = iter(
        [
            lambda message: create_message_error_unavailable_res_message(message.metadata, "node_unavail"),
            lambda message: Message(wrapped(b"answer"), reply_to=message),
        ]
    )
    relay = server_app._Relay(Reconnecting({7: lambda message: next(clients)(message)}), None)
    request = server_app._Request("ash", b"request", time.monotonic() + 600)
    assert [relay._answer(request, 7) for _ in range(2)] == [None, b"answer"]


CLIP, VECTOR = 0.5, {"w": START["w"], "v": np.zeros(3)}
WRAPPERS = {
    "server side": lambda inner, z=0.0: flowers.DifferentialPrivacyServerSideFixedClipping(inner, z, CLIP, 5),
    "client side": lambda inner, z=0.0: flowers.DifferentialPrivacyClientSideFixedClipping(inner, z, CLIP, 5),
    "adaptive": lambda inner: flowers.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.0, 5, CLIP),
}


def moved(result, start=VECTOR):
    return np.concatenate([array - start[name] for name, array in plain(result.arrays).items()])


def in_another_order(message):
    """Flower clips by position, and so takes `w` for a small change of `v`."""
    sent = plain(message.content["arrays"])
    return reply(message, {"v": sent["w"] + 0.01, "w": sent["v"] + 0.01})


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("settings", [{}, {"server_lr": 0.5, "updates_clip": 9.0, "buffers": "v"}])
@pytest.mark.parametrize(
    "client",
    [towards(1e6, examples=10**9), in_another_order, towards(np.nan), towards(1.0, examples=-1), lambda message: None],
    ids=["large", "reordered", "NaN", "malformed", "silent"],
)
def test_inside_a_privacy_wrapper_one_node_moves_the_model_no_more_than_the_noise_hides(wrapper, settings, client):
    others = {node: UNEQUAL[node] for node in list(UNEQUAL)[:4]}
    found = run(private := WRAPPERS[wrapper](quiet(**settings)), others | {99: client}, start=VECTOR)
    # The adaptive wrapper has by now changed its norm, and it scales its noise to the new one.
    bound, expected = min(CLIP, private.clipping_norm), 0
    for target in (1.0, -3.0, 8.0, 0.1):
        move = (target - np.concatenate(list(VECTOR.values()))) / 2
        expected += move * min(1, bound / np.linalg.norm(move)) / 5
    expected[:3] *= settings.get("server_lr", 1)
    assert np.linalg.norm(moved(found) - expected) <= private.clipping_norm / 5 * (1 + 1e-9)


@pytest.mark.parametrize("wrapper", ["server side", "client side"])
def test_inside_a_privacy_wrapper_there_is_noise_even_if_no_reply_is_valid(wrapper):
    start = {"w": np.zeros(5000)}
    found = run(WRAPPERS[wrapper](quiet(), 2.0), dict.fromkeys(range(2, 7), towards(np.nan)), start=start)
    assert moved(found, start).std() == pytest.approx(2.0 * CLIP / 5, rel=0.1)


def test_inside_a_privacy_wrapper_it_is_flowers_fedavg_with_equal_weights(tmp_path):
    equal = {node: towards(target) for node, target in zip(UNEQUAL, (1.0, -3.0, 8.0, 0.1, 2.0), strict=True)}
    found = run(WRAPPERS["server side"](Strategy()), UNEQUAL, 2, VECTOR)
    assert_close(plain(found.arrays), plain(run(WRAPPERS["server side"](flowers.FedAvg()), equal, 2, VECTOR).arrays))
    with pytest.raises(fedkeel.Error, match="out needs this Strategy's own start"):
        run(WRAPPERS["server side"](Strategy(out=tmp_path)), UNEQUAL)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("settings", "start", "complaint"),
    [
        *(({"algorithm": name}, VECTOR, "after the server's step") for name in ALGORITHMS if name != "fedavg"),
        *(({"aggregator_name": name}, VECTOR, "scaled for a mean") for name in ("median", "krum", "trimmed_mean")),
        ({"server_lr": 1.5}, VECTOR, "server_lr above 1"),
        ({"updates_normalize": 5.0}, VECTOR, "can lengthen"),
        ({"clients_weighting": "size"}, VECTOR, "equal weights"),
        ({}, VECTOR | {"batches": np.array(0)}, "array batches .* finite floats"),
    ],
)
def test_what_a_privacy_wrappers_noise_would_not_hide_is_refused_before_any_node_is_asked(
    wrapper, settings, start, complaint
):
    with pytest.raises(fedkeel.Error, match=complaint):
        run(WRAPPERS[wrapper](quiet(**settings)), dict.fromkeys(UNEQUAL, raising(AssertionError)), start=start)


def test_the_wrapper_that_scales_its_noise_to_a_later_norm_is_refused():
    with pytest.raises(fedkeel.Error, match="next round's clipping norm"):
        run(flowers.DifferentialPrivacyClientSideAdaptiveClipping(quiet(), 0.0, 5), UNEQUAL)


def test_a_loop_of_ones_own_is_no_privacy_wrapper():
    strategy, grid = quiet("fedadagrad"), Grid(UNEQUAL)
    replies = grid.send_and_receive(strategy.configure_train(1, record(START), ConfigRecord(), grid))
    assert_close(plain(strategy.aggregate_train(1, replies)[0]), plain(run(quiet("fedadagrad"), UNEQUAL).arrays), 0)


def test_the_app_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "flower-strategy.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], app := {"Net": lambda: mlp().double()})
    clients = {node: trains(x, y, mlp().double()) for node, (x, y) in enumerate(blobs([9] * 5))}
    app["app"](Grid(clients), Context(1, 0, {}, RecordDict(), {}))
    kept = fedkeel.load("runs/first")
    assert kept.status == "finished" and kept.final["test_loss"] < kept.history[0]["test_loss"] / 2
