"""What Ray is asked for, and when it is not asked at all. `ray.init` is a stand-in, so nothing starts."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from isolated import only_inside

only_inside()

import pytest
import ray
import torch
from ray._private import ray_constants

import fedkeel
from fedkeel.transports.ray import pool, tasks
from fedkeel.transports.ray.session import Resources, session
from support import experiment_in


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Each call of `ray.init`, with the environment at that moment."""
    calls = []

    def init(address, **options):
        os.environ["SET_BY_RAY"] = "1"
        calls.append(SimpleNamespace(address=address, environment=dict(os.environ), **options))

    monkeypatch.setattr(ray, "init", init)
    have_nodes(monkeypatch, {"CPU": 2})
    for name in ("RAY_ADDRESS", "RAY_TMPDIR", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return calls


def have_nodes(monkeypatch, *alive):
    dead = {"Alive": False, "Resources": {"CPU": 64, "GPU": 8}}
    monkeypatch.setattr(ray, "nodes", lambda: [dead, *({"Alive": True, "Resources": node} for node in alive)])


def room(address=None, device="cpu"):
    with session(address, 2, device) as found:
        return found


def test_the_callers_environment_and_rays_switches_are_put_back(started, monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    before = dict(os.environ)
    room()
    assert started[0].environment["RAY_USAGE_STATS_ENABLED"] == "0" and started[0].environment["HOME"] != before["HOME"]
    assert dict(os.environ) == before and ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.parametrize(
    "piece",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "ray._raylet.AuthenticationTokenLoader",
    ],
)
def test_a_ray_without_a_piece_that_we_need_is_not_started(started, monkeypatch, piece):
    monkeypatch.delattr(piece)
    with pytest.raises(fedkeel.Error, match=rf"^Ray \S+ was not started: fedkeel needs {piece}"):
        room()
    assert not started


def test_nor_is_one_whose_switch_has_lost_its_effect(started, monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    with pytest.raises(fedkeel.Error, match=r"would listen on 192\.0\.2\.1"):
        room()
    assert not started


def test_ray_tmpdir_is_made_if_need_be_or_else_named(started, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TMPDIR", "new/place")
    room()
    assert Path(started[0]._temp_dir).parent == tmp_path / "new" / "place"
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_TMPDIR", "file")
    with pytest.raises(fedkeel.Error, match=r"cannot write in file: .* RAY_TMPDIR"):
        room()


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001"])
def test_ray_address_is_held_to_the_same_rule_as_the_key(started, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(fedkeel.Error, match='RAY_ADDRESS should be a "host:port"'):
        room("auto")
    assert not started


def test_a_machine_outside_the_cluster_is_told_so(monkeypatch):
    def init(*_, **__):
        lost = RuntimeError("No node info found matching attributes: '' when trying to resolve node to connect to.")
        raise ConnectionError("Failed to connect to Ray cluster") from lost

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(fedkeel.Error, match="this machine is not one of its nodes"):
        room("auto")


@pytest.mark.parametrize(
    ("usable", "visible", "device", "offered", "named"),
    [
        (0, None, "auto", 0, None),
        (3, None, "cpu", 0, None),
        (3, None, "auto", 3, None),
        (3, None, "cuda:1", 1, "1"),
        (3, "4,6,7", "cuda:1", 1, "6"),
    ],
)
def test_a_private_ray_has_the_gpus_that_torch_can_use(started, monkeypatch, usable, visible, device, offered, named):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
    have_nodes(monkeypatch, {"CPU": 2, "GPU": offered})
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert room(device=device).gpu == bool(offered)
    assert (started[0].num_gpus, started[0].environment.get("CUDA_VISIBLE_DEVICES")) == (offered, named)


def test_a_private_ray_is_refused_cuda_that_this_machine_lacks(started, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(fedkeel.Error, match="This machine has: auto, cpu"):
        fedkeel.run(experiment_in(tmp_path, device="cuda", engine={"name": "ray"}))
    assert not started


@pytest.mark.parametrize(
    ("system", "device", "expected"),
    [
        ("linux", "cpu", Resources(13, False)),
        ("linux", "auto", Resources(3, True)),
        ("linux", "cuda", Resources(3, True)),
        ("darwin", "auto", Resources(13, False)),
    ],
)
def test_the_room_on_a_cluster(monkeypatch, system, device, expected):
    have_nodes(monkeypatch, {"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 1, "GPU": 4}, {"GPU": 1})
    monkeypatch.setattr(sys, "platform", system)
    assert room("auto", device) == expected


def test_a_study_does_not_wait_for_ever_for_nodes_that_are_gone(monkeypatch):
    monkeypatch.setattr(ray, "remote", lambda **_: lambda _: SimpleNamespace(remote=lambda job: job))
    monkeypatch.setattr(ray, "wait", lambda running, timeout: ([], running))
    monkeypatch.setattr(ray, "cancel", lambda *_, **__: None)
    monkeypatch.setattr(pool, "SECONDS_WITHOUT_ACTORS", 0)
    with pytest.raises(fedkeel.Error, match="has had no node with a free CPU and GPU"):
        list(tasks.spread([list], Resources(1, gpu=True)))
