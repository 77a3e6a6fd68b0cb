"""A real cluster of two nodes, one of which keeps being killed."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from isolated import only_inside

only_inside()

import pytest
import ray
import torch
from ray_nodes import ADDRESS, Node
from ray_support import OWN, assert_same, assert_same_lines, tensors

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.kernels import kernel
from fedkeel.runs.opening import open_run
from fedkeel.server.log import RoundLog
from fedkeel.transports.ray import session, transport
from support import cli, experiment_in, untimed

ON_RAY = {"engine": {"name": "ray", "address": ADDRESS, "workers": 2}}


@pytest.fixture(scope="module")
def nodes():
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, mock.patch.dict(os.environ, token):
        environment = session.private_home(Path(folder))
        started = [Node(folder, environment, head=True)]

        def second(*options):
            if len(started) == 1 or not started[-1].alive:
                started.append(Node(folder, environment, False, *options))
            return started[-1]

        yield second
        for node in reversed(started):
            node.kill()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_private_ray_listens_on_loopback_alone_and_needs_its_token():
    with session.session(None, 1, "cpu"):
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
        sockets = [
            line.split() for table in ("tcp", "tcp6") for line in Path("/proc/net", table).read_text().splitlines()
        ]
        listening = {fields[1].partition(":")[0] for fields in sockets if fields[3] == "0A"}
        # 127.0.0.1, as the kernel writes it for each family.
        assert listening and listening <= {"0100007F", "0000000000000000FFFF00000100007F"}
        join = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
        environment = os.environ | session.NO_CALLS | {"RAY_AUTH_TOKEN": "wrong"}
        refused = subprocess.run([sys.executable, "-c", join], env=environment, capture_output=True, text=True)
        assert refused.returncode and "AuthenticationError" in refused.stderr


FULL_STORE = """
import numpy, ray, torch, fedkeel
from fedkeel.transports.ray.session import session
from fedkeel.transports.ray.tasks import spread

init = ray.init
ray.init = lambda *arguments, **options: init(*arguments, **options, object_store_memory=80_000_000)
with session(None, 1, "cpu") as room:
    try:
        list(spread([lambda: numpy.ones(20_000_000)], room))
    except fedkeel.Error as failure:
        print(failure)
    for rows, outputs in (12_000, 1), (2, 30_000):
        clients = [(torch.ones(rows, 1000), torch.ones(rows, outputs))] * 4
        try:
            fedkeel.fit(torch.nn.Linear(1000, outputs), clients, rounds=1, engine_name="ray")
        except fedkeel.Error as failure:
            print(failure)
"""


def test_a_full_object_store_is_one_line():
    """Too large are a worker's result, then the rows, then the model."""
    # What does not fit goes to the disk, unless that is fuller than this.
    environment = os.environ | {"RAY_local_fs_capacity_threshold": "0"}
    finished = subprocess.run([sys.executable, "-c", FULL_STORE], env=environment, capture_output=True, text=True)
    print(finished.stdout, finished.stderr)
    assert finished.returncode == 0 and finished.stdout.count("Ray's object store is full") == 3


def test_a_wrong_token_or_port_is_one_line(nodes, tmp_path, monkeypatch):
    with pytest.raises(fedkeel.Error, match=r"^Cannot join the Ray cluster at 127.0.0.1:1: Connection refused\.$"):
        fedkeel.run(experiment_in(tmp_path, engine={"name": "ray", "address": "127.0.0.1:1"}))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    finished = cli("run", "digits", "--set", "engine.name=ray", "--set", f"engine.address={ADDRESS}", cwd=tmp_path)
    print(finished.stderr)
    assert finished.returncode == 2 and f"Cannot join the Ray cluster at {ADDRESS}" in finished.stderr
    assert "token" in finished.stderr and "Traceback" not in finished.stderr


def test_the_command_line_with_the_users_own_files(nodes, tmp_path):
    (tmp_path / "sizes.py").write_text("def hidden():\n    return 5\n")
    (tmp_path / "own.py").write_text(OWN)
    tables = "".join(f'[{table}]\nname = "own.py:{table.title()}"\n' for table in ("data", "model", "algorithm"))
    (tmp_path / "own.toml").write_text(f'rounds = 3\ndtype = "float64"\n{tables}[privacy]\nnoise = 0.1\nat = "client"')
    on_ray = [word for key, value in ON_RAY["engine"].items() for word in ("--set", f"engine.{key}={value}")]
    finished = cli("run", "own.toml", "--out", "run", *on_ray, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    expected = fedkeel.run(tmp_path / "own.toml")
    assert untimed(fedkeel.load(tmp_path / "run").history) == untimed(expected.history)


MODEL_THAT_SIGNS_IN = """
import pathlib, sys, torch

def build():
    if sys.argv[0].endswith("default_worker.py"):
        pathlib.Path(__file__).with_name(f"node-{sys.modules['ray'].get_runtime_context().get_node_id()}").touch()
    return torch.nn.Linear(6, 3)
"""


def test_studies_spread_their_runs_and_outlive_a_node(nodes, tmp_path):
    node = nodes()
    (tmp_path / "model.py").write_text(MODEL_THAT_SIGNS_IN)
    experiment = experiment_in(tmp_path, rounds=60, model={"name": f"{tmp_path}/model.py:build"})

    def kill_once_both_work():
        wait_until(lambda: len(list(tmp_path.glob("node-*"))) == 2)
        node.kill()

    def finals(folder):
        return {
            str(path.parent.relative_to(folder)): fedkeel.load(path.parent).final
            for path in folder.glob("*/*/summary.json")
        }

    with session.session(ADDRESS, 1, "cpu"):
        wait_until(lambda: ray.cluster_resources()["CPU"] >= 2)
        threading.Thread(target=kill_once_both_work, daemon=True).start()
        fedkeel.compare(experiment | ON_RAY, ["fedavg", "scaffold"], seeds=3, out=tmp_path / "ray")
        assert not node.alive and ray.is_initialized()
        tuned = fedkeel.tune(experiment | ON_RAY | {"rounds": 8}, trials=4)
        with pytest.raises(fedkeel.Error, match=f"is connected to {ADDRESS} already"):
            fedkeel.run(experiment | {"engine": {"name": "ray", "address": "127.0.0.1:1"}})
    fedkeel.compare(experiment, ["fedavg", "scaffold"], seeds=3, out=tmp_path / "local", workers=1)
    assert finals(tmp_path / "ray") == finals(tmp_path / "local") and len(finals(tmp_path / "ray")) == 6
    assert tuned.trials == fedkeel.tune(experiment | {"rounds": 8}, trials=4, workers=1).trials


def test_cuda_goes_by_the_workers_and_not_by_the_head(nodes, tmp_path):
    """The second node's GPU exists only in Ray's books, so the work that reaches it is refused there."""
    experiment = experiment_in(tmp_path, device="cuda") | ON_RAY
    nodes().kill()
    with session.session(ADDRESS, 1, "cpu"):
        with pytest.raises(fedkeel.Error, match="no node of the Ray cluster offers a GPU"):
            fedkeel.run(experiment)
        node = nodes("--num-gpus=2")
        wait_until(lambda: "GPU" in ray.cluster_resources())
        with session.session(ADDRESS, 1, "cuda") as room:
            assert room == session.Resources(1, gpu=True), "it has one CPU for its two GPUs"
        if not torch.cuda.is_available():
            for start in (fedkeel.run, partial(fedkeel.compare, algorithms=["fedavg"], seeds=1)):
                with pytest.raises(fedkeel.Error, match="has a GPU that its PyTorch cannot use"):
                    start(experiment)
        node.kill()
        wait_until(lambda: "GPU" not in ray.cluster_resources())


def eight_clients(algorithm):
    partition = {"partition": {"name": "iid", "clients": 8}, "algorithm": {"name": algorithm}}
    data = {"name": "digits"}
    return {"rounds": 6, "dtype": "float64", "data": data, "model": {"name": "mlp", "hidden": [8]}, **partition}


@pytest.mark.parametrize(
    ("algorithm", "moment"),
    [
        ("fedadam", "after its sum"),
        ("scaffold", "after its sum"),
        ("ssf", "in training"),
        ("admm", "in training"),
        ("lippax", "in training"),
        ("lightyear", "in training"),
    ],
)
def test_two_nodes_give_the_local_result_even_if_one_dies_mid_round(nodes, monkeypatch, tmp_path, algorithm, moment):
    node, orders, trainers = nodes(), [], []
    monkeypatch.setattr(transport, "MOST_SENT_BYTES", 0)
    monkeypatch.setitem(kernel.MOST_CLIENTS, "cpu", 4)
    experiment = eight_clients(algorithm)
    expected = fedkeel.run(experiment)

    def hang_unless_on(actor, head, sign):
        if ray.get_runtime_context().get_node_id() != head:
            actor._runtime = SimpleNamespace(fit=lambda *_: (sign.touch(), threading.Event().wait()))

    def cosines_without_the_node(*arguments, cosines=RoundLog.enter_cosines):
        node.kill()
        return cosines(*arguments)

    with open_run(read_tables(experiment | ON_RAY), None, False) as run:
        actors, rounds = run.server.transport.actors, run.rounds()
        wait_until(lambda: actors.ready == 2)

        def noted(call, do=actors.do):
            orders.append(call)
            return do(lambda pooled: trainers.append(pooled.actor) or call(pooled))

        actors.do = noted
        unbroken = [next(rounds) for _ in range(3)]
        assert_same_lines(unbroken, expected.history[:3])
        assert len(set(trainers)) == 2 and len(trainers) == len(orders)

        blocks = len(orders) // 3
        if moment == "in training":
            head = ray.get_runtime_context().get_node_id()
            ray.get([actor.__ray_call__.remote(hang_unless_on, head, tmp_path / "hung") for actor in set(trainers)])
            threading.Thread(target=lambda: (wait_until((tmp_path / "hung").exists), node.kill()), daemon=True).start()
        else:
            monkeypatch.setattr(RoundLog, "enter_cosines", cosines_without_the_node)
        assert len(list(rounds)) == 3 and not node.alive
        assert len(trainers) > 6 * blocks, "no work was lost, so this test has shown nothing"
        result = run.finish()
    assert_same(result, expected)
    print(algorithm, max(float((a - tensors(expected)[name]).abs().max()) for name, a in tensors(result).items()))
