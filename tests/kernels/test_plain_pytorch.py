"""Whatever a module does, training gives what FedAvg on `copy.deepcopy` and `torch.optim` gives."""

import os

import pytest
import torch
from awkward import AWKWARD, LOW_PRECISION, Layer, around, generated, put_back_hooks, rows
from plain_pytorch import OPTIMISERS, assert_trains_as_pytorch, fedavg
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from zoo import ZOO, Forward, specimen

import fedkeel
from support import assert_same_bits, seeded

SIZES = 5, 5, 5, 5, 12, 31, 310


@pytest.mark.parametrize("name", AWKWARD)
def test_each_awkward_layer(name):
    clients = rows(SIZES)
    result = assert_trains_as_pytorch(around(AWKWARD[name]), clients, prepare=put_back_hooks, test=clients[-1])
    with torch.no_grad():
        expected = F.cross_entropy(result.model(clients[-1][0]), clients[-1][1])
    assert result.final["test_loss"] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("seed", range(25 * int(os.environ.get("FEDKEEL_FUZZ", 1))))
def test_generated_modules(seed):
    assert_trains_as_pytorch(*generated(seed), prepare=put_back_hooks)


RANDOM_OR_LAZY = {"pooled cnn with dropout", "dropout", "convolutions", "functional cnn", "batch norm", "lstm"}
RANDOM_OR_LAZY |= {"draws noise", "checkpointed", "reentrant", "lazy norm", "lazy", "gradient hook", "infinite mask"}


@pytest.mark.parametrize("name", [name for name in ZOO if name not in RANDOM_OR_LAZY])
def test_each_kernel_on_the_models_that_it_takes(name):
    model, clients = specimen(name, sizes=(13, 9, 9, 9, 9, 4))
    clients = [(torch.tensor(x), torch.tensor(y)) for x, y in clients]
    assert_trains_as_pytorch(model, clients, list(OPTIMISERS)[len(name) % 2])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("forward hook", "it has hooks"),
        ("hooks large batches", "hooks_large_batches uses register_hook"),
        ("counts in Python", "it changes 1.calls as it runs"),
        ("clamps through data, later", "it changes 1.bias as it runs"),
        ("assigns a slow buffer", "it changes 1.mean as it runs"),
    ],
)
def test_a_tuned_kernel_says_what_it_could_not_see_past(name, reason):
    with pytest.raises(fedkeel.Error, match=f"cannot run this model, because {reason}"):
        fedkeel.fit(around(AWKWARD[name]), rows([5, 5]), rounds=1, engine_kernel="batched")


@pytest.mark.parametrize("kernel", ["auto", "stack", "batched"])
@pytest.mark.parametrize(("rows_each", "odd"), [(40, range(4, 16)), (296, range(257, 999))])
def test_a_branch_that_only_the_runs_own_batches_take(kernel, rows_each, odd):
    model = around(lambda: Layer(lambda m, x, linear: 2 * linear(x) if len(x) in odd else linear(x)))
    x, y = rows([1])[0]
    clients, batch = [(x.expand(rows_each, -1), y.expand(rows_each))] * 2, 32 if rows_each < 100 else 288
    expected = seeded(lambda: around(lambda: Layer(model[1].function)))
    optimiser = torch.optim.SGD(expected.parameters(), 0.05)
    for size in batch, rows_each - batch:
        optimiser.zero_grad()
        F.cross_entropy(expected(x.expand(size, -1)), y.expand(size)).backward()
        optimiser.step()
    # The rows of the trial take that branch too, when it is for batches of middling size.
    kernel = "auto" if kernel == "batched" and 12 in odd else kernel
    result = fedkeel.fit(model, clients, rounds=1, local_lr=0.05, local_batch_size=batch, engine_kernel=kernel)
    torch.testing.assert_close(result.weights, dict(expected.state_dict()))


def test_autocast_within_a_module_is_kept():
    model, clients = around(*LOW_PRECISION.values()), rows([1, 1])
    assert "half precision" in assert_trains_as_pytorch(model, clients).summary["kernel"]


def test_an_unused_layer_of_an_lstm_is_decayed():
    build = {"lstm": nn.LSTM(4, 16, 2, batch_first=True), "out": nn.Linear(16, 2)}
    model = seeded(lambda: Forward(lambda m, x: m.out(m.lstm(x)[1][0][0]), **build))
    clients = [(seeded(torch.randn, 10, 9, 4), torch.arange(10) % 2)]
    assert_trains_as_pytorch(model, clients, "decay")


def test_a_hook_that_only_watches_sees_every_step():
    sizes, model = [], around()
    model[0].register_forward_hook(lambda m, inputs, outputs: sizes.append(len(outputs)))
    fedkeel.fit(model, rows([7] * 4), rounds=5, local_epochs=2)
    assert sizes.count(7) == 4 * 5 * 2


@pytest.mark.parametrize("workers", [1, 4])
def test_a_loss_that_reads_what_a_hook_has_left(workers):
    features, model = {}, around(nn.Tanh)
    model[1].register_forward_hook(lambda m, inputs, outputs: features.update(hidden=outputs))

    def loss(outputs, y):
        return F.cross_entropy(outputs, y) + features["hidden"].square().mean()

    assert_trains_as_pytorch(model, rows(range(3, 15)), loss=loss, engine_workers=workers)


def test_an_attribute_that_starts_afresh_is_noted():
    notes = fedkeel.fit(around(AWKWARD["counts in Python"]), rows([5]), rounds=1).summary["data_notes"]
    assert any("attribute 1.calls" in note for note in notes)


@pytest.mark.parametrize("name", ["counts in Python", "moves a frozen parameter", "initialises from data"])
def test_workers_and_resuming_change_nothing(tmp_path, name):
    model, clients = around(AWKWARD[name]), rows(range(3, 12))
    fedkeel.fit(model, clients, "scaffold", rounds=2, out=tmp_path / "run", engine_workers=3)
    resumed = fedkeel.fit(model, clients, "scaffold", rounds=4, out=tmp_path / "run", resume=True, engine_workers=2)
    assert_same_bits(resumed.weights, fedkeel.fit(model, clients, "scaffold", rounds=4, engine_workers=1).weights)


@pytest.mark.parametrize("algorithm", ["extragradient", "ssf", fedkeel.ADMM(solver="lbfgs")])
def test_an_algorithm_that_would_lose_an_assignment_is_refused(algorithm):
    with pytest.raises(fedkeel.Error, match=r"changes its parameter 1\.weight in its forward pass"):
        fedkeel.fit(around(AWKWARD["assigns weight.data"]), rows([5, 5]), algorithm, rounds=1)


def test_a_large_frozen_parameter_that_the_module_changes_is_not_the_callers(monkeypatch):
    monkeypatch.setattr("fedkeel.kernels.copies.SMALLEST_HELD_ONCE", 1)
    for name in "moves a frozen parameter", "merges for evaluation":
        assert_trains_as_pytorch(around(AWKWARD[name]).eval(), clients := rows([5, 9]), test=clients[0])


def test_a_frozen_parameter_that_changes_only_later_is_refused():
    def late(m, x, linear):
        if x.abs().max() > 50:
            m.largest.data.copy_(x.abs().max())
        return linear(x)

    clients = rows([100, 100])
    clients[1][0][1] = 1000
    with pytest.raises(fedkeel.Error, match=r"changes or unfreezes its frozen parameter 1\.largest"):
        fedkeel.fit(around(lambda: Layer(late, largest=nn.Parameter(torch.zeros(()), False))), clients, rounds=1)


def test_a_saved_buffer_that_changes_shape_is_refused():
    def grows(m, x, linear):
        m.seen = torch.cat([m.seen, x.detach()[0]])
        return linear(x)

    with pytest.raises(fedkeel.Error, match=r"changes the shape of 1\.seen"):
        fedkeel.fit(around(lambda: Layer(grows, seen=nn.Buffer(torch.zeros(1)))), rows([5]), rounds=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantisation_by_channel_whose_buffers_take_their_shapes_when_it_runs():
    model = nn.Sequential(quantization.QuantStub(), *around(nn.ReLU), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    model, ((x, y),) = quantization.prepare_qat(model), rows([20])
    result = fedkeel.fit(model, [(x, y)], rounds=2, local_steps=2, local_batch_size=20, local_lr=0.05)
    expected = fedavg(model, [(x, y)], 2, 2, OPTIMISERS["sgd"][0])
    torch.testing.assert_close(dict(result.model.state_dict()), dict(expected.state_dict()))


def test_a_view_of_a_parameter_that_was_made_once_is_refused():
    def tied():
        layer = Layer(lambda m, x, linear: F.linear(linear(x), m.transposed))
        layer.transposed = layer.weight.t()
        return layer

    with pytest.raises(fedkeel.Error, match=r"attribute 1\.transposed was computed from parameters outside"):
        fedkeel.fit(around(tied), rows([5, 5]), rounds=1)


def test_an_output_left_from_an_earlier_pass_is_no_obstacle():
    def keeps_its_output(m, x, linear):
        m.last = linear(x)
        return m.last

    model, clients = around(lambda: Layer(keeps_its_output)), rows([5, 5])
    expected = fedkeel.fit(model, clients, rounds=1).weights
    model(clients[0][0])
    assert_same_bits(fedkeel.fit(model, clients, rounds=1).weights, expected)


def test_a_sparse_buffer_is_refused():
    with pytest.raises(fedkeel.Error, match=r"buffer 1\.a is sparse"):
        fedkeel.fit(around(lambda: Layer(None, a=nn.Buffer(torch.eye(6).to_sparse()))), rows([5, 5]), rounds=1)
