"""Every kernel gives the plain loop's result, and the plain loop gives torch.optim's."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from agreement import assert_agrees, needs_compiled, needs_compiler, pairs
from capped import capped
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from zoo import ZOO, specimen

import fedkeel
from fedkeel.kernels.compiled.kernel import library
from fedkeel.kernels.kernel import MOST_CLIENTS
from support import assert_same_bits, blobs, flat, mlp, seeded

COMPILED = pytest.param("compiled", marks=needs_compiled)


@pytest.mark.parametrize("name", ZOO)
def test_each_model_gets_its_kernel_and_the_loops_result(name):
    model, clients = specimen(name)
    result = assert_agrees("auto", model, clients, local_epochs=2, test=clients)
    expected = "stack" if ZOO[name][2] == "compiled" and not library() else ZOO[name][2]
    assert result.summary["kernel"].startswith(expected)
    assert result.summary["kernel"].count("because") >= (expected != "compiled")
    assert np.isfinite(result.final["test_loss"])


OBJECTIVES = {
    "plain": {},
    "steps past an epoch": {"local_steps": 7},
    "weight decay": {"local_weight_decay": 0.1},
    "own rates": {"clients_groups": [{"fewer_rows_than": 10, "lr": 0.01, "epochs": 2}]},
    "fedprox": {"algorithm": fedkeel.FedProx(mu=2.0)},
    "scaffold": {"algorithm": "scaffold", "local_weight_decay": 0.05, "clients_per_round": 4},
    "feddyn": {"algorithm": "feddyn"},
    "admm": {"algorithm": "admm"},
    "admm with a tolerance": {"algorithm": fedkeel.ADMM(local_tolerance=2.0), "local_epochs": 3},
    "ssf": {"algorithm": fedkeel.SSF(ratio=0.3)},
    "ssf by coordinates": {"algorithm": fedkeel.SSF(projector="coordinates"), "local_weight_decay": 0.1},
    "fedsub": {"algorithm": "fedsub"},
    "alone": {"algorithm": "local"},
}
OPTIMISERS = {
    "momentum": {"local_momentum": 0.9, "local_weight_decay": 0.01, "algorithm": "fedprox"},
    "adam": {"local_optimizer": "adam", "local_lr": 0.01},
    "clipped": {"local_clip": 0.3, "algorithm": "scaffold"},
}


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("kernel", "model"),
    [
        pytest.param("compiled", "wide mlp", marks=needs_compiled),
        pytest.param("compiled", "small cnn", marks=needs_compiled),
        pytest.param("compiled", "pooled cnn with dropout", marks=needs_compiled),
        pytest.param("graph", "residual", marks=needs_compiler),
        ("stack", "wide mlp"),
        ("stack", "convolutions"),
        ("batched", "batch norm"),
    ],
)
def test_every_objective(kernel, model, objective):
    assert_agrees(kernel, *specimen(model), **OBJECTIVES[objective])


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize(
    ("kernel", "model"),
    [
        pytest.param("compiled", "wide mlp", marks=needs_compiled),
        ("stack", "wide mlp"),
        ("stack", "unused"),
        ("batched", "tied"),
        pytest.param("graph", "characters", marks=needs_compiler),
    ],
)
def test_every_optimiser(kernel, model, optimiser):
    assert_agrees(kernel, *specimen(model), **OPTIMISERS[optimiser])


def compares_rows(outputs, targets):
    return F.cross_entropy(outputs, targets, label_smoothing=0.1) + (outputs @ outputs.T).square().mean()


@pytest.mark.parametrize("kernel", [COMPILED, "stack", "batched"])
@pytest.mark.parametrize("loss", ["mse", "bce", "mae", compares_rows])
def test_every_loss(kernel, loss):
    clients = [(x, y if callable(loss) else np.eye(3)[y]) for x, y in blobs([13, 9, 9, 2])]
    if kernel == "compiled" and loss not in ("mse", "bce"):
        with pytest.raises(fedkeel.Error, match="cannot run this model, because the loss"):
            fedkeel.fit(mlp(), clients, rounds=1, loss=loss, engine_kernel=kernel)
    else:
        assert_agrees(kernel, mlp(), clients, loss=loss)


@pytest.mark.parametrize("kernel", [COMPILED, "stack"])
@given(
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    batch=st.integers(1, 23),
    algorithm=st.sampled_from(["fedavg", "fedprox", "scaffold", "ssf", "admm"]),
)
def test_any_widths_and_sizes(kernel, widths, sizes, batch, algorithm):
    def build():
        hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(widths[-1], 3))

    assert_agrees(
        kernel, seeded(build), blobs(sizes, widths[:1]), algorithm, rounds=2, local_batch_size=batch, local_lr=0.01
    )


@needs_compiled
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "fedprox"])
@pytest.mark.parametrize("inputs", [200, 203])
def test_wide_layers_whose_zero_deltas_are_skipped(inputs, algorithm):
    model = seeded(
        lambda: nn.Sequential(nn.Linear(inputs, 290), nn.ReLU(), nn.Linear(290, 70), nn.ReLU(), nn.Linear(70, 3))
    )
    assert_agrees(
        "compiled", model, blobs([150, 40, 30], (inputs,)), algorithm, rounds=2, local_batch_size=32, local_lr=0.01
    )


@pytest.mark.parametrize("channels", [2, 3, 6])
def test_a_strided_single_pixel_filter_on_one_client(channels):
    def train():
        model = seeded(lambda: nn.Sequential(nn.Conv2d(channels, 8, 1, 2), nn.Tanh(), nn.Flatten(), nn.Linear(128, 3)))
        found = [
            fedkeel.fit(model, blobs([100], (channels, 8, 8)), rounds=3, engine_kernel=k) for k in ("stack", "loop")
        ]
        torch.testing.assert_close(found[0].weights, found[1].weights)

    # If memory is overwritten, only the child dies.
    capped(train)


CONVOLUTIONS = st.tuples(st.integers(1, 9), pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [COMPILED, "stack"])
@given(
    pairs(19, 30),
    st.sampled_from([1, 2, 3, 8, 16]),
    CONVOLUTIONS,
    CONVOLUTIONS,
    pairs(1, 3),
    pairs(1, 2),
    st.booleans(),
)
def test_any_geometry(kernel, image, channels, first, second, window, window_stride, subspace):
    def build():
        pooled = nn.Conv2d(channels, *first), nn.MaxPool2d(window, window_stride), nn.ReLU()
        padded = nn.Conv2d(first[0], *second[:3], (2, 2), second[4])
        return nn.Sequential(*pooled, padded, nn.Flatten(), nn.LazyLinear(3))

    algorithm = "ssf" if subspace else "fedavg"
    assert_agrees(kernel, seeded(build), blobs([5, 2], (channels, *image)), algorithm, rounds=1, local_lr=0.01)


@pytest.mark.parametrize("kernel", [COMPILED, "stack", "batched"])
@pytest.mark.parametrize("name", ["wide mlp", "small cnn"])
def test_a_nan_client_does_not_touch_its_neighbours_in_a_block(name, kernel):
    model, clients = specimen(name)
    clients[1] = (clients[1][0] * np.nan, clients[1][1])
    with pytest.warns(fedkeel.RunWarning, match="from client 1 [^,]*, first in round 1\\)\\.$"):
        assert_agrees(kernel, model, clients)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda p: torch.optim.SGD(p, 0.05), {}),
        (lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.1), {"local_momentum": 0.9, "local_weight_decay": 0.1}),
        (lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.1), {"local_optimizer": "adam", "local_weight_decay": 0.1}),
        (lambda p: torch.optim.SGD(p, 0.05), {"local_clip": 0.1}),
    ],
    ids=["sgd", "momentum", "adam", "clipped"],
)
@pytest.mark.parametrize("name", ["unused", "tied", "image norms", "branches on data", "gradient hook"])
def test_the_loop_is_torch_optim_on_each_client(name, make, settings):
    model, clients = specimen(name, sizes=(7, 3))
    result = fedkeel.fit(model, clients, rounds=1, local_steps=4, dtype="float64", engine_kernel="loop", **settings)
    states = []
    for x, y in clients:
        own = specimen(name)[0].double()
        optimiser = make(own.parameters())
        for _ in range(4):
            optimiser.zero_grad()
            F.cross_entropy(own(torch.tensor(x).double()), torch.tensor(y)).backward()
            nn.utils.clip_grad_norm_(own.parameters(), settings.get("local_clip", np.inf))
            optimiser.step()
        states.append(own.state_dict())
    expected = {key: t.lerp(states[1][key], 0.3) if t.is_floating_point() else t for key, t in states[0].items()}
    # torch's clipping adds 1e-6 to the norm.
    torch.testing.assert_close(dict(result.model.state_dict()), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "name", ["wide mlp", "convolutions", "batch norm", "residual", "lstm", "draws noise", "checkpointed"]
)
def test_bits_do_not_depend_on_the_workers_or_on_global_seeds(name, monkeypatch):
    monkeypatch.setitem(MOST_CLIENTS, "cpu", 4)
    model, clients = specimen(name, sizes=range(3, 20))
    results = []
    for workers in (1, 2, 5):
        torch.manual_seed(workers)
        results.append(fedkeel.fit(model, clients, "scaffold", rounds=2, engine_workers=workers, clients_per_round=14))
    for other in results[1:]:
        assert_same_bits(other.weights, results[0].weights)
    assert not torch.equal(
        flat(fedkeel.fit(model, clients, "scaffold", rounds=2, seed=1).model), flat(results[0].model)
    )


def test_the_users_model_data_and_global_state_are_left_alone():
    model, clients = specimen("batch norm")
    before, data = copy.deepcopy(model.state_dict()), copy.deepcopy(clients)
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    result = fedkeel.fit(model, clients, rounds=2, dtype="float64")
    assert_same_bits(model.state_dict(), before)
    assert all(np.array_equal(a[0], b[0]) for a, b in zip(clients, data, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (torch.get_num_threads(), torch.is_grad_enabled(), model.training) == (threads, True, True)
    assert type(result.model) is type(model)


def test_a_kernel_that_disagrees_with_the_loop_is_not_used(monkeypatch):
    monkeypatch.setattr("fedkeel.kernels.stack.layers.Relu.backward", lambda self, deltas: deltas)
    kernel = fedkeel.fit(*specimen("dropout"), rounds=1).summary["kernel"]
    assert kernel.startswith("batched")
    assert "not stack, because its result differed" in kernel


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("name", ["wide mlp", "convolutions", "batch norm", "gru"])
def test_accelerators_agree_with_the_cpu(device, name):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"no {device} device")
    model, clients = specimen(name)
    found = [fedkeel.fit(model, clients, "scaffold", rounds=2, device=each, test=clients) for each in (device, "cpu")]
    torch.testing.assert_close(found[0].weights, found[1].weights, rtol=1e-2, atol=1e-3)
