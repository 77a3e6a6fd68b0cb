"""A run that cannot fit is refused before it starts, with what to lower."""

import resource
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from capped import capped
from torch import nn

import fedkeel
from fedkeel.kernels.network import Network
from fedkeel.tasks.losses import CrossEntropy
from support import blobs, experiment_in, mlp


@pytest.fixture
def little_memory(monkeypatch):
    """50 MB, of which the process holds none."""
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=0))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50e6))


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([2] * 200, {"aggregator_name": "median"}, r"for all 200 updates of a round at once \(lower clients.per_round"),
        ([2] * 60, {"algorithm": "gossip"}, "for the models of 60 peers"),
        (
            [2] * 400,
            {"algorithm": "scaffold", "clients_per_round": 4},
            r"80.0 MB for the clients' state \(lower engine",
        ),
        ([2000], {"local_batch_size": 2000}, r"80.0 MB for activations \(lower local.batch_size"),
    ],
)
def test_the_largest_need_is_named(tmp_path, little_memory, rows, settings, message):
    with pytest.raises(fedkeel.Error, match=f"may use 50.0 MB.*{message}"):
        fedkeel.fit(mlp(width=5000), blobs(rows), rounds=100, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_remedy_lets_it_run(little_memory):
    settings = {"rounds": 100, "clients_per_round": 4, "engine_state_memory_mb": 10, "early_stopping_patience": 1}
    result = fedkeel.fit(mlp(width=5000), blobs([10] * 400), "scaffold", early_stopping_min_delta=9, **settings)
    assert len(result.history) == 2


def test_too_many_pairs_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkeel.aggregation.rules.robust.MOST_PAIRED", 3)
    with pytest.raises(fedkeel.Error, match="takes at most 3, not 4"):
        fedkeel.run(experiment_in(tmp_path, aggregator={"name": "krum"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_built_in_model_is_refused_before_it_is_built(tmp_path):
    model, engine = {"name": "mlp", "hidden": [40_000, 40_000]}, {"memory_mb": 8000}
    with pytest.raises(fedkeel.Error, match=r"may use 8.0 GB.*trial steps on 1,600,440,003 parameters"):
        fedkeel.run(experiment_in(tmp_path, model=model, engine=engine))


def test_activations_count_each_new_output_once():
    layers = nn.Conv1d(1, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Tanh(), nn.Linear(32, 3)
    network = Network(nn.Sequential(*layers), CrossEntropy())
    network.observe(torch.ones(5, 1, 10), torch.from_numpy(np.arange(5) % 3))
    assert network.activation_bytes == 4 * (32 + 32 + 3)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/mine", {"jobs/memory.max": 90, "jobs/memory.current": 50, "jobs/mine/memory.max": "max"}),
        ("4:cpu,memory:/docker/1f", {"memory/memory.limit_in_bytes": 90, "memory/memory.usage_in_bytes": 50}),
    ],
    ids=["version 2", "version 1"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files):
    for name, megabytes in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{megabytes}000000\n" if megabytes != "max" else "max\n")
        path.with_name("memory.stat").write_text(
            "anon 40000000\ninactive_file 10000000\ntotal_inactive_file 10000000\n"
        )
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr("fedkeel.factory.memory_limits.CGROUPS", tmp_path)
    monkeypatch.setattr("fedkeel.factory.memory_limits.OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=0))
    with pytest.raises(fedkeel.Error, match=r"may use 50\.0 MB.*the container or job"):
        fedkeel.fit(mlp(width=200_000), blobs([2]), rounds=1)


def test_under_a_cap_on_the_address_space():
    def run():
        cap = psutil.Process().memory_info().vms + 400 * 10**6
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        # The state of all 400 clients would take 800 MB, and that of those who train 16.
        settings = {"rounds": 2, "clients_per_round": 4, "engine_workers": 1}
        assert fedkeel.fit(mlp(width=50_000), blobs([2] * 400), "scaffold", **settings).status == "finished"
        with pytest.raises(fedkeel.Error, match=r"would need about .* ulimit -v"):
            fedkeel.fit(mlp(width=1_000_000), blobs([2]), rounds=1)

    capped(run)
