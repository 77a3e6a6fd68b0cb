"""A simulation with `updates.secure` gives the plain mean to rounding, and records only what a sum can tell."""

import numpy as np
import pytest
import torch
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from fedkeel.errors import ExperimentError
from support import assert_same_bits, blobs, experiment_in, normed_model

SECURE = {"updates": {"secure": True}}
_REFUSED = {"fedbuff", "feddf", "fedproto", "ifca", "lippax_adaptive"}
SUMMABLE = [
    name
    for name, kind in catalogue.algorithms().items()
    if name not in _REFUSED and "aggregator" not in kind().traits().ignores and name != "fedbn"
]


def small(folder, **changes):
    return experiment_in(folder, rounds=2, dtype="float64", engine={"kernel": "loop"}) | changes


@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
@pytest.mark.parametrize("name", SUMMABLE)
def test_it_is_the_plain_run_to_rounding(name, tmp_path):
    experiment = small(tmp_path, algorithm={"name": name})
    ours, plain = fedkeel.run(experiment | SECURE), fedkeel.run(experiment)
    for our, their in zip(ours.history, plain.history, strict=True):
        for key in our.keys() - {"seconds", "bytes_up"}:
            assert our[key] == pytest.approx(their[key], rel=1e-7, abs=1e-9), key
        assert {"train_loss", "test_loss", "operator_calls"} & their.keys() <= our.keys()
        assert "test_accuracy_worst" not in our
    if plain.models:
        ours, plain = (result.models["oak"].state_dict() for result in (ours, plain))
    else:
        ours, plain = ours.weights, plain.weights
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-8)


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.linear = nn.Linear(6, 3)
        self.register_buffer("least", torch.tensor([torch.inf, 1e30]))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0.0]))
        self.register_buffer("has_trained", torch.tensor(False))

    def forward(self, x):
        if self.training:
            self.least.copy_(self.least.minimum(x.detach().min()))
            self.mask[1] += 1
            self.has_trained.fill_(True)
        return self.linear(self.norm(x))


@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
def test_buffers_of_any_size_and_type():
    clients = [(1e5 * x, y) for x, y in blobs([40, 20, 30])]
    model = WithBuffers()
    ours, plain = (
        fedkeel.fit(model, clients, rounds=2, dtype="float64", updates_secure=each) for each in (True, False)
    )
    torch.testing.assert_close(ours.weights, plain.weights, rtol=1e-9, atol=1e-9)
    assert ours.weights["norm.running_var"].min() > 1e9
    assert ours.weights["mask"][0] == -torch.inf


def test_it_resumes_bit_for_bit_and_its_folder_can_be_read(tmp_path):
    experiment = small(tmp_path, **SECURE, algorithm={"name": "scaffold"}, model=normed_model(tmp_path), horizon=4)
    fedkeel.run(experiment, tmp_path / "run")
    resumed = fedkeel.run(experiment | {"rounds": 4}, tmp_path / "run", resume=True)
    assert_same_bits(resumed.weights, fedkeel.run(experiment | {"rounds": 4}).weights)
    assert "the server has only sums" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(fedkeel.Error, match=r"updates\.secure was True"):
        fedkeel.run(experiment | {"rounds": 5, "updates": {}}, tmp_path / "run", resume=True)


def test_a_round_with_fewer_than_three_replies_is_skipped_and_leaves_no_state(tmp_path):
    experiment = small(tmp_path, **SECURE, algorithm={"name": "scaffold"}, rounds=8, clients={"failure_rate": 0.4})
    with pytest.warns(fedkeel.RunWarning, match="rounds were skipped"):
        result = fedkeel.run(experiment)
    assert {(line["accepted"] >= 3, line.get("skipped", False)) for line in result.history} == {(1, 0), (0, 1)}


def test_a_run_whose_updates_outgrow_the_range_has_diverged(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="diverged in round 1"):
        result = fedkeel.run(small(tmp_path, **SECURE, local={"lr": 1e9, "steps": 1}))
    assert result.status == "diverged"
    assert all(np.isfinite(weights.numpy()).all() for weights in result.weights.values())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"aggregator": {"name": "median"}}, "compares the single updates"),
        ({"algorithm": {"name": "lippax_adaptive"}}, 'Set aggregator.name = "mean"'),
        ({"algorithm": {"name": "gossip"}}, "gossip has no use for it"),
        ({"algorithm": {"name": "ifca"}}, "single replies"),
        ({"updates": {"secure": True, "compress": "topk"}}, "nothing would be saved"),
        ({"clients": {"per_round": 2}}, "at least 3 clients in a round, and clients.per_round is 2"),
        ({"clients": {"exclude": ["ash", "elm"]}}, "at least 3 clients in a round, and there are 2"),
        ({"clients": {"weighting": "quality"}}, "compares the single updates"),
        ({"privacy": {"epsilon": 1.0}}, "may have a single client"),
        ({"updates": {"secure": "yes"}}, "updates.secure"),
    ],
)
def test_refusals(changes, reason, tmp_path):
    with pytest.raises(ExperimentError, match=reason):
        fedkeel.run(small(tmp_path, **SECURE | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
