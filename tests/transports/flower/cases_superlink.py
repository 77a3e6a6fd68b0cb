"""Run by test_strategy.py: the Strategy on a real SuperLink, with a SuperNode for each client."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tomli_w
from isolated import only_inside

import fedkeel
from fedkeel.deployment.programs import LOOPBACK, environment, free_ports, is_listening, running

only_inside()

NODES = {"near": (1.0, 10), "far": (-3.0, 30), "dies": (8.0, 5), "garbles": (2.0, 20)}
"""Each one's point and its number of examples."""

REPLIED = [list(NODES), ["near", "far"], ["near", "far", "garbles"]]


def fedadam():
    """Reddi et al. 2021, algorithm 2, on the nodes that reply in each round."""
    w, m, v = np.array([1.0, -2.0, 0.5]), 0.0, 0.1**2
    for names in REPLIED:
        targets, examples = zip(*(NODES[name] for name in names), strict=True)
        move = (np.average(targets, weights=examples) - w) / 2
        m, v = 0.9 * m + 0.1 * move, 0.99 * v + 0.01 * move**2
        w = w + 0.5 * m / (np.sqrt(v) + 0.1)
    return w


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def write_app(folder):
    (app := folder / "app").mkdir()
    shutil.copy(Path(__file__).with_name("superlink_app.py"), app)
    components = {"serverapp": "superlink_app:server", "clientapp": "superlink_app:client"}
    tool = {"flwr": {"app": {"publisher": "fedkeel", "components": components, "config": {"folder": str(folder)}}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps({"project": {"name": "app", "version": "1.0.0"}, "tool": tool}))
    return app


def test_the_run_goes_on_when_one_node_dies_and_another_sends_what_flower_cannot_read(tmp_path):
    port, *node_ports = free_ports(1 + len(NODES))
    with ExitStack() as stack:

        def start(name, *command):
            where = environment(tmp_path / "homes" / name)
            return stack.enter_context(
                running([*command, "--insecure", "--host", LOOPBACK], env=where, start_new_session=True)
            )

        start("link", "flower-superlink", "--port", port, "--disable-runtime-dependency-installation")
        until(lambda: is_listening(port))
        nodes = {}
        for (name, (target, examples)), node_port in zip(NODES.items(), node_ports, strict=True):
            own = "--port", node_port, "--node-config", f'name="{name}" target={target} examples={examples}'
            nodes[name] = start(name, "flower-supernode", "--superlink", f"{LOOPBACK}:{port}", *own)
        (home := tmp_path / "homes" / "user").mkdir(parents=True)
        link = {"address": f"{LOOPBACK}:{port}", "insecure": True}
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "here", "here": link}}))
        subprocess.run(["flwr", "run", write_app(tmp_path), "here"], env=environment(home), check=True)
        until((tmp_path / "dying").exists)
        os.killpg(nodes["dies"].pid, signal.SIGKILL)
        until(lambda: fedkeel.load(tmp_path / "run").status != "running")
        assert fedkeel.load(tmp_path / "run").status == "finished"
        until(lambda: (tmp_path / "result.npy").exists() and (tmp_path / "result.npy").stat().st_size)

    kept = fedkeel.load(tmp_path / "run")
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), fedadam(), rtol=1e-12)
    np.testing.assert_allclose(kept.weights["w"], fedadam(), rtol=1e-12)
    names = {(tmp_path / f"{name}.id").read_text(): name for name in NODES}
    faults = {
        (row["round"], names[row["client"]]): row["reason"] for row in kept.records.to_pylist() if row["rejected"]
    }
    assert faults == {(2, "dies"): "failed", (2, "garbles"): "malformed"}
    assert [line["clients"] for line in kept.history] == [4, 4, 3] and "unasked" not in str(kept.summary["warnings"])
