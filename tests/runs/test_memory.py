"""A run that cannot fit is refused before it starts, with what to lower."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedkeel
from fedkeel.kernels.losses import CrossEntropy
from fedkeel.kernels.network import Network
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
