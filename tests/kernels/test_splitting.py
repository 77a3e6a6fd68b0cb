"""One client's large layers on several threads."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transports.sites.in_process import Sites, assert_same_models, simulated, small

import fedkeel
from fedkeel.core.workers import WorkerPool
from fedkeel.kernels import splitting
from support import assert_same_bits, blobs, seeded


@pytest.fixture
def cut(monkeypatch):
    """Even small layers are cut, from their first use. The set has the operations that were."""
    monkeypatch.setattr(splitting, "_LEAST_MULTIPLICATIONS", 100)
    monkeypatch.setattr(splitting, "_USES_BEFORE_A_CHECK", 0)
    found, run = set(), splitting._Cut.run
    monkeypatch.setattr(splitting._Cut, "run", lambda *args: found.add(args[1].__name__) or run(*args))
    return found


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 48, 3, 2, bias=False)
        self.attention = nn.TransformerEncoderLayer(48, 2, 64, batch_first=True)
        self.head = nn.Linear(48, 3)

    def forward(self, x):
        x = self.second(self.first(x).relu()).flatten(2).mT
        return self.head(self.attention(x).mean(1))


def test_centralized_uses_the_cores_and_keeps_its_bits(cut):
    def weights(workers):
        clients, how = blobs([13, 11], (3, 9, 9)), {"engine_kernel": "loop", "engine_workers": workers}
        return fedkeel.fit(seeded(Mixed), clients, "centralized", rounds=2, local_batch_size=16, **how).weights

    threads = threading.active_count()
    expected = weights(1)
    assert not cut
    for workers in 2, 5:
        assert_same_bits(weights(workers), expected)
    assert {name.partition(".")[0] for name in cut} == {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
    assert threading.active_count() == threads


@pytest.mark.slow
@pytest.mark.skipif(torch.get_num_threads() < 2, reason="a site has no spare core here")
def test_a_site_uses_its_cores(cut, tmp_path):
    experiment = small(tmp_path, model={"name": "mlp", "hidden": [64]})
    experiment["engine"] = experiment.get("engine", {}) | {"kernel": "loop"}
    found = Sites(experiment, tmp_path).run()
    assert cut
    assert_same_models(found, simulated(experiment))


@settings(max_examples=40)
@given(st.data())
def test_any_layer_gives_plain_pytorchs_bits(cut, data):
    rows, inputs, outputs = (data.draw(st.sampled_from(each)) for each in ([1, 3, 10, 33], [2, 40, 300], [2, 34, 64]))
    kind = data.draw(st.sampled_from([nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d]))
    options = {"bias": data.draw(st.booleans()), "dtype": data.draw(st.sampled_from([torch.float32, torch.float64]))}
    shape = [] if kind is nn.Linear else [5, 4] if kind is nn.Conv2d else [6]
    if shape:
        options |= {"kernel_size": 3, "groups": data.draw(st.integers(1, 2)), "stride": data.draw(st.integers(1, 2))}
    layer = seeded(lambda: kind(inputs, outputs, **options))
    layer.weight.requires_grad_(data.draw(st.booleans()))
    x = seeded(lambda: torch.randn(rows, inputs, *shape, dtype=options["dtype"]))
    if kind is nn.Conv2d and data.draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    leaves = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]

    def step(before_backward):
        before_backward(loss := (y := layer(x)).sin().sum())
        return y, *torch.autograd.grad(loss, leaves)

    with WorkerPool(data.draw(st.integers(2, 7)), torch.device("cpu")):
        expected, splitter = step(lambda _: None), splitting.Splitter()
        splitter.attach_to_layers(layer)
        found = step(lambda loss: splitter.attach_to_graph(loss, rows))
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


def test_a_cut_that_changes_the_order_of_a_sum_is_not_used(cut, monkeypatch):
    def by_length(left, right):
        return left @ right if len(left) == 16 else left.flip(1) @ right.flip(0)

    arguments = torch.ones(16, 50), torch.ones(50, 8)
    monkeypatch.setitem(splitting._WAYS, by_length, splitting._product)
    assert splitting._checked_cut(by_length, arguments, 2) is None
