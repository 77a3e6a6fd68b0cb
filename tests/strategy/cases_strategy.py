"""The Strategy in Flower's own loop, with real Messages and a Grid that calls the clients in this process."""

import io
import json
import logging
import os
import random
import re
from pathlib import Path

from isolated import only_inside

only_inside()
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

import numpy as np
import pytest
import torch
from capped import capped, one_case
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flowers
from flwr.supercore.task_identity import TaskIdentity
from garbling import EFFORT, NUMBERS, garbled_bytes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel.flower import Strategy
from fedkeel.runs import catalogue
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


def test_it_works_inside_flowers_wrappers(tmp_path):
    def wrapped(strategy):
        return flowers.DifferentialPrivacyServerSideFixedClipping(strategy, 0.0, 0.5, 5)

    start = {"w": START["w"]}
    found, expected = (run(wrapped(inner), UNEQUAL, 2, start) for inner in (Strategy(), flowers.FedAvg()))
    assert_close(plain(found.arrays), plain(expected.arrays), 1e-6)
    with pytest.raises(fedkeel.Error, match="out needs this Strategy's own start"):
        run(wrapped(Strategy(out=tmp_path)), UNEQUAL)


def test_the_app_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "flower-strategy.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], app := {"Net": lambda: mlp().double()})
    clients = {node: trains(x, y, mlp().double()) for node, (x, y) in enumerate(blobs([9] * 5))}
    app["app"](Grid(clients), Context(1, 0, {}, RecordDict(), {}))
    kept = fedkeel.load("runs/first")
    assert kept.status == "finished" and kept.final["test_loss"] < kept.history[0]["test_loss"] / 2
