"""The cases for the Strategy, in Flower's own loop, with a Grid that calls the clients in this process."""

# ruff: noqa: E402
import logging
import os
import random
from functools import partial

from isolated import only_inside

only_inside()
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ |= {"FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1"}

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flowers
from flwr.supercore.task_identity import TaskIdentity
from golden.matrix import RULES, clients, network
from torch import nn

import fedkeel
from fedkeel.flower import Strategy

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class Grid:
    """`nodes` maps an id to a function from a message to a list of replies."""

    def __init__(self, nodes):
        self.nodes = nodes

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        return [reply for message in messages for reply in self.nodes[message.metadata.dst_node_id](message)]


def normed():
    return network().insert(1, nn.BatchNorm1d(5))


def train(model, x, y, message, change=lambda arrays: arrays, **metrics):
    """One step on all rows, in plain PyTorch."""
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    model.zero_grad()
    (loss := nn.functional.cross_entropy(outputs := model(torch.tensor(x)), torch.tensor(y))).backward()
    metrics = {"num-examples": len(y)} | metrics
    if message.metadata.message_type == "evaluate":
        scores = {"eval_loss": loss.item(), "eval_acc": float((outputs.argmax(1).numpy() == y).mean())}
        return [Message(RecordDict({"metrics": MetricRecord(scores | metrics)}), reply_to=message)]
    for parameter in model.parameters():
        parameter.data -= message.content["config"]["lr"] * parameter.grad
    arrays = change({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    content = {
        "arrays": ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()}),
        "metrics": MetricRecord({"train_loss": loss.item()} | metrics),
    }
    return [Message(RecordDict(content), reply_to=message)]


def scaled(factor):
    return lambda arrays: {name: array * factor for name, array in arrays.items()}


def bad_nodes(good):
    return {
        20: lambda message: [],
        21: lambda message: [Message(Error(2, "out of order"), reply_to=message)],
        22: lambda message: [Message(RecordDict(), reply_to=message)],
        23: partial(good, change=lambda arrays: arrays | {"0.bias": np.zeros(2)}),
        24: partial(good, change=lambda arrays: arrays | {"0.bias": np.zeros(50_000)}),
        25: partial(good, change=scaled(np.nan)),
        26: partial(good, **{"num-examples": 0}),
        27: partial(good, train_loss=float("nan")),
        28: lambda message: (
            good(message) + good(message) + good(Message(message.content, 42, message.metadata.message_type))
        ),
    }


def attacker(good):
    return {20: partial(good, change=scaled(-3))}


def all_nan(good):
    return dict.fromkeys(range(10, 16), partial(good, change=scaled(np.nan)))


def run(algorithm="fedavg", *, build=network, more=lambda good: {}, wrapper=None, evaluate_fn=None, **settings):
    # Flower draws its cohorts and its noise from these.
    random.seed(0)
    np.random.seed(0)
    nodes = {node: partial(train, build(), x, y) for node, (x, y) in enumerate(clients().values(), 10)}
    logged, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda entry: logged.append(entry.getMessage())
    logging.getLogger("flwr").handlers = [handler]
    strategy = wrapper(Strategy(algorithm, **settings)) if wrapper else Strategy(algorithm, out="run", **settings)
    grid, start = Grid(nodes | more(nodes[10])), ArrayRecord(build().state_dict())
    result = strategy.start(grid, start, 3, train_config=ConfigRecord({"lr": 0.3}), evaluate_fn=evaluate_fn)
    kinds = "train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"
    arrays = {name: torch.tensor(array.numpy()) for name, array in result.arrays.items()}
    return {"arrays": arrays, "log": logged} | {kind: getattr(result, kind) for kind in kinds}


def private(kind):
    return lambda strategy: kind(strategy, noise_multiplier=0.1, clipping_norm=0.1, num_sampled_clients=7)


def examined():
    run(more=attacker)
    fedkeel.report("run")
    return fedkeel.doctor("run").as_dict()


def twice():
    run()
    run()


SERVER_SIDE = private(flowers.DifferentialPrivacyServerSideFixedClipping)
CLIENT_SIDE = private(flowers.DifferentialPrivacyClientSideFixedClipping)
CASES = {
    **{name: partial(run, name) for name in ("fedavg", "fedavgm", "fedadam", "fedadagrad")},
    **{rule: partial(run, aggregator_name=rule, more=attacker) for rule in RULES},
    "schedule": partial(run, fedkeel.FedYogi(lr=0.05), server_warmup=2, server_schedule="cosine"),
    "clip": partial(run, updates_clip=0.05, clients_weighting="uniform"),
    "normalize-exclude": partial(run, updates_normalize=0.1, clients_exclude=[12]),
    "sampled": partial(run, "fedadam", fraction_train=0.5, fraction_evaluate=0.5),
    "server-scores": partial(run, evaluate_fn=lambda round, arrays: MetricRecord({"loss": 1 / (1 + round)})),
    "buffers": partial(run, "fedadam", build=normed, buffers=["3.bias"]),
    "buffers-rule": partial(run, build=normed, aggregator_name="multi_krum", aggregator_faulty=1),
    "buckets": partial(run, aggregator_name="median", aggregator_bucket_size=2, more=attacker, seed=3),
    "bad-replies": partial(run, more=bad_nodes),
    "bad-replies-rule": partial(run, "fedavgm", more=bad_nodes, aggregator_name="median"),
    "too-few": partial(run, aggregator_name="krum", aggregator_faulty=4),
    "all-nan": partial(run, more=all_nan),
    "overflowing": partial(run, server_lr=1e38, more=lambda good: {20: partial(good, change=scaled(1e4))}),
    "private-server-side": partial(run, wrapper=SERVER_SIDE, more=attacker),
    "private-client-side": partial(run, wrapper=CLIENT_SIDE, more=lambda good: {20: bad_nodes(good)[25]}),
    "doctor": examined,
    "refused-private-fedadam": partial(run, "fedadam", wrapper=SERVER_SIDE),
    "refused-private-rule": partial(run, aggregator_name="median", wrapper=SERVER_SIDE),
    "refused-scaffold": partial(run, "scaffold"),
    "refused-compression": partial(run, updates_compress="topk"),
    "refused-privacy": partial(run, privacy_noise=1.0),
    "refused-used-folder": twice,
}
