"""The kernel that compiles a whole step gives plain PyTorch's result, and is taken only where it can and should be."""

import numpy as np
import pytest
import torch
from agreement import assert_agrees, needs_compiler
from awkward import rows
from plain_pytorch import assert_trains_as_pytorch, fedavg
from torch import nn
from torch.nn import functional as F
from zoo import ZOO, Forward, frozen, specimen

import fedkeel
from fedkeel.core import trees
from fedkeel.kernels.graph import program, whole_block
from fedkeel.kernels.graph.worth import Schedule
from fedkeel.kernels.network import Network
from support import assert_same_bits, blobs, mlp, seeded

pytestmark = needs_compiler

LEFT_TO_THE_LOOP = {
    "branches on data": "branches on the values",
    "draws noise": "random numbers",
    "replaces a buffer": "changes total",
    "gradient hook": "has hooks",
    "checkpointed": "recomputes",
    "reentrant": "recomputes",
}


def assert_same_model(one, other):
    assert_same_bits(one.model.state_dict(), other.model.state_dict())


@pytest.fixture
def eager_sizes(monkeypatch):
    """The sizes of the batches that went through autograd in a round, with a graph kernel's trials left out."""
    sizes = []
    train, gradients = fedkeel.problems.row_trainer.RowTrainer.descend, Network.gradients

    def counted(self, values, buffers, x, *rest):
        sizes.append(trees.count_rows(x))
        return gradients(self, values, buffers, x, *rest)

    def descend(self, *args):
        with monkeypatch.context() as patch:
            if self._kernel.name == "graph":
                patch.setattr(Network, "gradients", counted)
            return train(self, *args)

    monkeypatch.setattr(fedkeel.problems.row_trainer.RowTrainer, "descend", descend)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ZOO if name not in LEFT_TO_THE_LOOP])
def test_every_awkward_model(name):
    assert assert_agrees("graph", *specimen(name), rounds=2).summary["kernel"].startswith("graph")


@pytest.mark.parametrize("name", LEFT_TO_THE_LOOP)
def test_what_a_trace_cannot_stand_for_trains_in_the_loop_with_a_warning(name):
    with pytest.warns(fedkeel.RunWarning, match=f"the kernel is loop: not graph, because .*{LEFT_TO_THE_LOOP[name]}"):
        assert_agrees("graph", *specimen(name), rounds=1)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2, activation="gelu", batch_first=True)
    return Forward(lambda m, x: m.out(m.layer(x).mean(1)), layer=layer, out=nn.Linear(8, 3))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_short_batches_are_padded_and_still_draw_the_loops_random_numbers(eager_sizes, dtype):
    assert_agrees("graph", seeded(encoder), blobs([13, 6, 3], (5, 8)), dtype=dtype, engine_workers=1, local_lr=0.05)
    assert eager_sizes == []


@pytest.mark.parametrize(
    "mix",
    [
        # The first three would pass a trial.
        lambda x: torch.where(x.isnan(), x.nanmean(0), x),
        pytest.param(lambda x: x + 1e-5 * torch.randn_like(x), marks=pytest.mark.slow),
        pytest.param(lambda x: x * (1 + 1e-6 * len(x)), marks=pytest.mark.slow),
        pytest.param(lambda x: x.flip(0), marks=pytest.mark.slow),
        pytest.param(lambda x: 2 * x if len(x) < 4 else x, marks=pytest.mark.slow),
    ],
)
def test_batches_are_not_padded_if_that_could_change_the_result(eager_sizes, mix):
    model = seeded(lambda: Forward(lambda m, x: m.out(mix(x)), out=nn.Linear(6, 3)))
    assert_agrees("graph", model, blobs([7, 6]), rounds=1, engine_workers=1)
    assert sorted(eager_sizes) == [2, 3]


@pytest.mark.parametrize(
    ("optimiser", "settings"),
    [
        (
            lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), weight_decay=0.3),
            {"optimizer": "adamw", "betas": [0.8, 0.9]},
        ),
        (lambda p: torch.optim.SGD(p, 0.01, 0.7, weight_decay=0.3, nesterov=True), {"momentum": 0.7, "nesterov": True}),
    ],
)
def test_the_optimisers_are_pytorchs(optimiser, settings):
    model, clients = specimen("unused", sizes=(6, 6))
    expected = fedavg(
        model.double(), [(torch.as_tensor(x).double(), torch.as_tensor(y)) for x, y in clients], 2, 3, optimiser
    )
    settings = {
        f"local_{key}": value for key, value in (settings | {"lr": 0.01, "steps": 3, "weight_decay": 0.3}).items()
    }
    result = fedkeel.fit(model, clients, rounds=2, dtype="float64", engine_kernel="graph", **settings)
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"local_optimizer": "adam", "local_lr": 0.01, "local_keep_state": True},
        {"algorithm": "fedrep", "local_momentum": 0.5},
        {"algorithm": "lippax"},
        {"algorithm": "fedbn"},
    ],
)
def test_other_ways_to_step(settings):
    assert_agrees("graph", *specimen("residual"), rounds=2, **settings)


def test_a_batch_on_another_branch_than_the_traced_one_goes_through_autograd(eager_sizes):
    def forward(m, x):
        assert x.isfinite().all()
        return m.out(x.sign() if x.abs().max() > 50 else x)

    clients = blobs([200, 8])
    clients[1][0][3, 0] = 100
    model = seeded(lambda: Forward(forward, out=nn.Linear(6, 3)))
    assert_agrees("graph", model, clients, rounds=1, engine_workers=1, local_lr=0.01)
    assert eager_sizes in ([4], [4, 4])


def test_a_variational_autoencoder_on_batches_that_are_dicts(eager_sizes):
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.site, self.encoder, self.decoder = nn.Embedding(3, 6), nn.Linear(6, 4), nn.Linear(2, 6)

        def forward(self, x, site):
            mean, scale = self.encoder(x + self.site(site)).chunk(2, 1)
            code = torch.distributions.Normal(mean, F.softplus(scale))
            divergence = torch.distributions.kl_divergence(code, torch.distributions.Normal(0.0, 1.0))
            return {"loss": F.mse_loss(self.decoder(code.rsample()), x) + divergence.mean()}

    clients = [{"x": torch.as_tensor(x), "site": torch.as_tensor(y)} for x, y in blobs([12, 9])]
    assert_agrees("graph", seeded(Autoencoder), clients, rounds=2, engine_workers=1, local_lr=0.01)
    assert eager_sizes == [1, 1]


@pytest.mark.parametrize("kernel", ["graph", "stack"])
def test_a_variable_that_a_callback_changes_is_not_fixed_in_the_trace(kernel):
    def run(kernel):
        temperature = 1.0

        def cool(line, model):
            nonlocal temperature
            temperature /= 2

        model = seeded(lambda: Forward(lambda m, x: m.out(x) / temperature, out=nn.Linear(6, 3)))
        return fedkeel.fit(model, blobs([8, 8]), rounds=3, callbacks=[cool], engine_kernel=kernel, dtype="float64")

    torch.testing.assert_close(run(kernel).model.state_dict(), run("loop").model.state_dict())


@pytest.mark.slow
def test_gradient_reversal_and_one_hot_labels_are_compiled():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.strength * gradient, None

    model = seeded(lambda: Forward(lambda m, x: m.b(Reversal.apply(m.a(x), 0.3)), a=nn.Linear(6, 4), b=nn.Linear(4, 3)))
    assert_agrees("graph", model, blobs([8, 5]), loss=lambda z, y: (z.softmax(1) - F.one_hot(y, 3)).square().mean())


@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox"])
def test_a_block_gives_the_same_bits_in_one_call_as_step_by_step(monkeypatch, algorithm):
    model, clients = specimen("residual", sizes=(12, 8, 8, 4))
    settings = {"rounds": 2, "engine_kernel": "graph", "local_batch_size": 4, "local_momentum": 0.5, "dtype": "float64"}
    at_once = fedkeel.fit(model, clients, algorithm, **settings)
    monkeypatch.setattr(whole_block, "_MOST_NUMBERS", 0)
    assert_same_model(at_once, fedkeel.fit(model, clients, algorithm, **settings))


def test_saturated_gates_frozen_layers_and_a_loss_of_ones_own():
    def build():
        parts = {"first": frozen(nn.Linear(4, 4)), "lstm": nn.LSTM(4, 16, batch_first=True), "out": nn.Linear(16, 3)}
        return Forward(lambda m, x: m.out(m.lstm(x + m.first(x))[0][:, -1]), spare=nn.Linear(2, 2), **parts)

    clients = [(x * scale, y) for (x, y), scale in zip(blobs([6, 5, 5], (3, 4)), (1, 30, 1e4), strict=True)]
    settings = {"loss": lambda z, y: F.multi_margin_loss(z, y), "local_lr": 0.01, "dtype": "float32"}
    assert_agrees("graph", seeded(build), clients, **settings)


@pytest.mark.parametrize("name", ["residual", "characters"])
def test_a_nan_client_leaves_nothing_behind_for_the_next(name):
    model, clients = specimen(name)
    groups = [{"ids": ["0"], "lr": 1e38, "epochs": 3}]
    with pytest.warns(fedkeel.RunWarning, match="from client 0 [^,]*, first in round 1\\)\\.$"):
        assert_agrees("graph", model, clients, clients_groups=groups, dtype="float32", engine_workers=1)


@pytest.mark.parametrize("symbol", [10**7, -1])
def test_a_symbol_outside_the_table_is_an_error_and_not_a_stray_read(symbol):
    model, clients = specimen("characters", sizes=(40, 40, 400))
    clients[1][0][18, 2] = symbol
    with pytest.raises(fedkeel.Error, match=r"at client 1: .*index out of range"):
        fedkeel.fit(model, clients, rounds=1, engine_kernel="graph", local_batch_size=4, dtype="float64")


@pytest.mark.slow
def test_a_deep_network_is_not_turned_away_for_amplifying_rounding(tmp_path):
    ((x, y),) = blobs([20], (1, 12, 12))
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    data = {"name": "arrays", "path": tmp_path / "rows.npz", "test_fraction": 0}
    experiment = {"rounds": 1, "data": data, "partition": {"name": "iid", "clients": 1}, "engine": {"kernel": "graph"}}
    result = fedkeel.run(experiment | {"model": {"name": "resnet", "depth": 56}})
    assert result.summary["kernel"].startswith("graph")


def test_tracing_a_large_batch_leaves_the_initial_weights_alone():
    def forward(m, x):
        if len(x) == 30:
            m.a.weight.data.zero_()
        return m.b(m.a(x))

    model = seeded(lambda: Forward(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 3)))
    assert_trains_as_pytorch(model, rows([5, 30]), horizon=10**6)


@pytest.mark.parametrize("clients", [1, 3])
def test_the_bits_do_not_depend_on_the_workers_even_when_they_share_a_step(monkeypatch, clients):
    monkeypatch.setattr(program, "_WORK_WORTH_SHARING", 1)
    monkeypatch.setattr(program, "_WORK_WORTH_THREADS", 1)
    model, _ = specimen("residual")
    data = blobs([21] * clients, (2, 9, 11))
    settings = {"rounds": 1, "engine_kernel": "graph", "local_batch_size": 7}
    one, *others = (fedkeel.fit(model, data, engine_workers=count, **settings) for count in (1, 2, 7))
    for other in others:
        assert_same_model(one, other)


def test_it_is_taken_for_a_long_run_only_and_a_resumed_run_keeps_it(tmp_path):
    model, clients = specimen("characters")
    settings = {"local_batch_size": 4, "dtype": "float64", "horizon": 10**5}
    short = fedkeel.fit(model, clients, rounds=2, **settings | {"horizon": 30})
    assert "not graph, because the run is too short to repay compiling" in short.summary["kernel"]
    whole = fedkeel.fit(model, clients, rounds=2, **settings)
    assert whole.summary["kernel"].startswith("graph")
    fedkeel.fit(model, clients, rounds=1, out=tmp_path, **settings)
    assert_same_model(whole, fedkeel.fit(model, clients, rounds=2, out=tmp_path, resume=True, **settings))


def test_batches_are_counted_by_their_size():
    rows = np.array([25, 25, 10, 3])
    assert Schedule(rounds=10, cohort=4, epochs=2).batches(rows, 10, False) == {10: 25, 5: 10, 3: 5}
    assert Schedule(rounds=4, cohort=8, steps=7).batches(np.array([21]), 10, True) == {10: 32, 11: 24}


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "there is no C compiler"), ("false", "compiler failed")]
)
def test_without_a_working_compiler_another_kernel_runs(monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    kernel = fedkeel.fit(*specimen("tied"), rounds=1, horizon=10**6).summary["kernel"]
    assert kernel.startswith("batched") and reason in kernel


@pytest.mark.slow
def test_the_cache_spares_the_compiler_and_a_run_also_does_without_it(monkeypatch, tmp_path):
    def run(cache):
        monkeypatch.setenv("FEDKEEL_CACHE", str(cache))
        return fedkeel.fit(mlp(), blobs([8, 8]), rounds=1, engine_kernel="graph")

    first = run(tmp_path / "cache")
    built = {path: path.stat().st_ino for path in (tmp_path / "cache" / "compiled").iterdir()}
    assert_same_model(first, run(tmp_path / "cache"))
    assert len(built) == 2 and built == {path: path.stat().st_ino for path in built}
    (tmp_path / "damaged" / "compiled").mkdir(parents=True)
    for path in built:
        (tmp_path / "damaged" / "compiled" / path.name).write_bytes(b"")
    (tmp_path / "file").touch()
    for cache in "damaged", "file":
        assert_same_model(first, run(tmp_path / cache))
