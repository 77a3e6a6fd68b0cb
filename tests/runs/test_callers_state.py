"""One seed gives one result whatever the calling program has set or is doing, and the program is left as it was."""

import random
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from awkward import Layer, around, rows
from torch import nn
from torch.nn import functional as F

import fedkeel
from support import assert_same_bits, mlp

BUILT_IN = {"rounds": 1, "data": {"name": "two_gaussians", "rows": 60}, "model": {"name": "mlp", "hidden": [4]}}


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "inference": torch.inference_mode,
    "no grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "doubles": doubles,
    "meta device": lambda: torch.device("meta"),
    "numpy raises": lambda: np.errstate(all="raise"),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes(mode):
    model, clients = mlp(nn.LayerNorm(16)), rows([9, 9, 5])

    def outcomes(within):
        with within():
            results = [fedkeel.fit(model, clients, rounds=2, test=clients, engine_workers=n) for n in (1, 2)]
            results.append(fedkeel.run(BUILT_IN))
            predicted = results[0].predict(clients[0][0])
        return results, predicted

    (found, predicted), (expected, plainly) = outcomes(MODES[mode]), outcomes(nullcontext)
    assert predicted == plainly
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours.weights, theirs.weights)
        assert ours.final == theirs.final


def test_a_module_and_rows_made_in_inference_mode():
    with torch.inference_mode():
        model, clients = mlp(), rows([9, 9])
        found = fedkeel.fit(model, clients, rounds=2)
    assert_same_bits(found.weights, fedkeel.fit(mlp(), rows([9, 9]), rounds=2).weights)


def test_a_module_in_double_precision_keeps_that_default():
    with doubles():
        model = around(lambda: Layer(lambda m, x, linear: linear(x) @ torch.eye(6)))
        assert fedkeel.fit(model, rows([9]), rounds=1).weights["0.weight"].dtype == torch.float64


def generators():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def noisy_gradient(m, x, linear):
    if (h := linear(x)).requires_grad:
        h.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))
    return h


RANDOM = {
    "dropout": lambda m, x, f: F.dropout(f(x), 0.5, m.training),
    "dropout in evaluation": lambda m, x, f: F.dropout(f(x), 0.5),
    "noise only in evaluation": lambda m, x, f: f(x) if m.training else f(x) + torch.randn(6),
    "noise for some rows": lambda m, x, f: f(x) + (torch.randn(6) if len(x) == 9 and x[0, 0] > 0 else 0),
    "noise in the backward pass": noisy_gradient,
    "numpy at one size": lambda m, x, f: f(x) + (np.random.rand() if len(x) == 5 else 0),
    "python in evaluation": lambda m, x, f: f(x) + (0 if m.training else random.random()),
    "seeds itself": lambda m, x, f: f(x) + torch.rand(6, generator=torch.manual_seed(3)),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_module_that_draws_numbers(name):
    model, clients, results = around(lambda: Layer(RANDOM[name])), rows([9, 9, 9, 5]), []
    for workers in 1, 3:
        torch.rand(1), random.random(), np.random.rand()
        before = generators()
        result = fedkeel.fit(model, clients, rounds=3, test=clients, engine_workers=workers)
        results.append((result.weights, result.final, result.predict(clients[0][0])))
        assert generators() == before
    assert_same_bits(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


@contextmanager
def another_thread_drawing():
    drawn, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0005):
            drawn.extend([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()])

    (thread := threading.Thread(target=draw)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert len({*drawn}) == len(drawn) > 0


def subsets():
    return [torch.utils.data.Subset(torch.utils.data.TensorDataset(*pair), range(7)) for pair in rows([9, 9])]


@pytest.mark.parametrize(
    "run",
    [
        lambda model=mlp(nn.Dropout(0.2)): fedkeel.fit(model, rows([9, 9]), rounds=3),  # noqa: B008
        lambda model=around(lambda: Layer(RANDOM["dropout in evaluation"]), nn.RReLU): fedkeel.fit(  # noqa: B008
            model, rows([9, 9]), rounds=3, data_test_fraction=0.3
        ),
        lambda model=mlp(): fedkeel.fit(model, subsets(), rounds=3),  # noqa: B008
        lambda: fedkeel.run(BUILT_IN),
    ],
    ids=["plain", "draws from torch", "datasets", "built-in"],
)
def test_another_thread_draws_numbers_meanwhile(run):
    alone = run()
    with another_thread_drawing():
        beside = [run() for _ in range(2)]
    for result in beside:
        assert_same_bits(result.weights, alone.weights)
        assert (result.final, result.summary["kernel"]) == (alone.final, alone.summary["kernel"])


def in_a_thread(action):
    found = []
    (thread := threading.Thread(target=lambda: found.append(action()))).start()
    thread.join()
    return found[0]


def test_other_threads_keep_their_thread_count_during_and_after_runs():
    usual, seen = in_a_thread(torch.get_num_threads), []

    class Looks(fedkeel.FedAvg):
        def round(self, server, cohort):
            seen.append((torch.get_num_threads(), in_a_thread(torch.get_num_threads)))
            if len(seen) == 1:
                in_a_thread(lambda: fedkeel.fit(mlp(), rows([5, 5]), rounds=1, engine_workers=2))
            return super().round(server, cohort)

    fedkeel.fit(mlp(), rows([5, 5]), Looks(), rounds=2, engine_workers=2)
    assert seen == [(1, usual)] * 2
    assert in_a_thread(torch.get_num_threads) == usual


@pytest.mark.slow
def test_a_compiled_module_trains_as_the_module_itself(caplog):
    model, clients = mlp(nn.Tanh()), rows([9, 9])
    compiled = fedkeel.fit(torch.compile(model, backend="eager"), clients, rounds=2, test=clients)
    found = {name.removeprefix("_orig_mod."): tensor for name, tensor in compiled.weights.items()}
    assert_same_bits(found, fedkeel.fit(model, clients, rounds=2).weights)
    assert not caplog.records
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs


@pytest.mark.slow
def test_the_first_use_in_a_process_draws_none_of_the_callers_numbers():
    program = (
        "import random, torch, fedkeel; random.seed(1)\n"
        "fedkeel.fit(torch.nn.Linear(1, 1), [(torch.ones(2, 1), torch.ones(2, 1))], rounds=1)\n"
        "assert random.random() == random.Random(1).random()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
