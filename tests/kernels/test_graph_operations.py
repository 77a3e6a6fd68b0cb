"""One compiled step against autograd, on many operations at once, since each compilation takes a while."""

import copy
import random

import numpy as np
import pytest
import torch
from agreement import needs_compiler
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedkeel.core import streams
from fedkeel.kernels import dropout
from fedkeel.kernels.graph import compiler
from fedkeel.kernels.graph.step import CompiledStep, StepRunner
from fedkeel.kernels.graph.views import Array, View
from fedkeel.kernels.network import Network
from fedkeel.tasks.losses import Loss

pytestmark = needs_compiler


class Cases(nn.Module):
    """Each case is a function or a layer, and the shape of its input, which is trained too."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [None if isinstance(function, nn.Module) else function for function, _ in cases]
        self.layers = nn.ModuleList(each if isinstance(each, nn.Module) else nn.Identity() for each, _ in cases)
        self.inputs = nn.ParameterList(torch.randn(shape) for _, shape in cases)

    def forward(self, _):
        total = 0
        for function, layer, x in zip(self.functions, self.layers, self.inputs, strict=True):
            for y in torch.utils._pytree.tree_leaves((function or layer)(x * 1)):
                total = total + (y * torch.arange(y.numel()).to(x).add(1).sin().view(y.shape)).sum()
        return total


def compiled_step(module, key=0):
    """The loss, the gradients and the buffers after a step."""
    dtype = next(module.parameters()).dtype
    network = Network(module, Loss(lambda outputs, targets: outputs))
    network.observe(x := torch.zeros(1, 1, dtype=dtype), x)
    step = CompiledStep(network, 1)
    runner = StepRunner(network, step)
    runner.weights.load(runner.weights.values, nn.utils.parameters_to_vector(module.parameters()).detach())
    buffers = {name: buffer[None] for name, buffer in network.initial_buffers().items()}
    runner.bind(buffers, 0)
    runner.take((x, x))
    loss = runner.run(step, 0, 1, key)
    gradients = network.layout.split(runner.weights.store(runner.weights.gradients))
    return loss, dict(zip(network.layout.names, gradients, strict=True)), {n: b[0] for n, b in buffers.items()}


def assert_as_autograd(cases, dtype=torch.float64):
    module = Cases(cases).to(dtype)
    loss, gradients, buffers = compiled_step(module)
    (expected := (plain := copy.deepcopy(module))(None)).backward()
    tolerance = 1e-10 if dtype == torch.float64 else 2e-4
    assert loss == pytest.approx(expected.item(), rel=tolerance, abs=10 * tolerance)
    wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in plain.named_parameters()}
    torch.testing.assert_close(
        (gradients, buffers), (wanted, dict(plain.named_buffers())), rtol=tolerance, atol=tolerance
    )


def any_convolution(rng):
    rank, transposed = rng.choice([1, 2, 2, 3]), rng.random() < 0.3
    groups = rng.choice([1, 1, 1, 2, 11])
    inputs, outputs = (groups * rng.choice([1, 1, 2] if groups == 11 else [1, 3, 8, 16, 19]) for _ in range(2))
    size, stride, padding, dilation = (
        [rng.randint(*span) for _ in range(rank)] for span in ((1, 4), (1, 3), (0, 3), (1, 2))
    )
    reach = [(side - 1) * gap + 1 - 2 * pad for side, gap, pad in zip(size, dilation, padding, strict=True)]
    sides = [max(2 - each if transposed else each, 1) + rng.randint(0, 5) for each in reach]
    more = {"output_padding": [rng.randrange(each) for each in stride]} if transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(
        inputs, outputs, size, stride, padding, dilation=dilation, groups=groups, bias=rng.random() < 0.5, **more
    )
    return layer, (rng.randint(1, 3), inputs, *sides)


def any_pooling(rng):
    rank, size = rng.randint(1, 2), rng.randint(2, 3)
    window = {
        "kernel_size": size,
        "stride": rng.randint(1, 3),
        "padding": rng.randint(0, 1),
        "ceil_mode": rng.random() < 0.5,
    }
    layer = rng.choice(
        [
            getattr(nn, f"MaxPool{rank}d")(**window, return_indices=rng.random() < 0.3),
            getattr(nn, f"AvgPool{rank}d")(**window, count_include_pad=rng.random() < 0.5),
            getattr(nn, f"AdaptiveAvgPool{rank}d")(size),
            nn.Upsample(scale_factor=rng.choice([0.6, 2]), mode=rng.choice(["nearest", "bi" * (rank - 1) + "linear"])),
        ]
    )
    return nn.Sequential(nn.ReLU(), layer), (2, rng.choice([1, 9]), *(rng.randint(4, 9) for _ in range(rank)))


def any_product(rng):
    groups, rows, depth, columns = (rng.choice(sizes) for sizes in ([1, 3], [1, 7, 101], [1, 5, 300], [1, 8, 17, 48]))

    def product(x):
        a, b = x.split([rows * depth, depth * columns], 1)
        a = a.view(groups, depth, rows).mT if flips[0] else a.view(groups, rows, depth)
        b = b.view(groups, columns, depth).mT if flips[1] else b.view(groups, depth, columns)
        return a @ b if groups > 1 else a[0] @ b[0]

    flips = rng.random() < 0.5, rng.random() < 0.5
    return product, (groups, (rows + columns) * depth)


def any_recurrence(rng):
    kind, depth = rng.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]), rng.randint(1, 2)
    more = {"proj_size": 2} if kind is nn.LSTM and rng.random() < 0.3 else {}
    flags = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    return kind(3, rng.choice([3, 17]), depth, **flags, **more), (rng.randint(1, 3), rng.randint(1, 3), 3)


def any_views_and_writes(rng):
    """A chain of views, with a write through the last of them."""
    moves = [(rng.randrange(6), rng.random(), rng.random()) for _ in range(rng.randint(1, 4))]

    def function(x):
        view = x
        for kind, a, b in moves:
            axis = int(a * view.dim())
            size = view.shape[axis]
            view = [
                lambda v, axis=axis: v.transpose(0, axis),
                lambda v, axis=axis, size=size, b=b: v.narrow(axis, int(b * size), size - int(b * size)),
                lambda v, axis=axis: v.movedim(axis, 0)[::2],
                lambda v, axis=axis: v.flatten(axis),
                lambda v, axis=axis, size=size: v.unflatten(axis, (2 - size % 2, -1)),
                lambda v: v.diagonal(0, 0, -1) if v.dim() > 1 else v[None],
            ][kind](view)
        before = view.sum(-1)
        view.mul_(3).add_(1)
        return before, view, x.cumsum(0)

    return function, (4, 3, 6)


@pytest.mark.parametrize("make", [any_convolution, any_pooling, any_product, any_recurrence, any_views_and_writes])
@pytest.mark.parametrize(
    ("seed", "count", "dtype"), [(0, 4, torch.float32), pytest.param(1, 16, torch.float64, marks=pytest.mark.slow)]
)
def test_any(make, seed, count, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    assert_as_autograd([make(rng) for _ in range(count)], dtype)


def written_in_a_loop(x):
    out = torch.zeros(3, 4, dtype=x.dtype)
    for i in range(3):
        out[i] = x[i].tanh() + (out[i - 1] if i else 0)
    out[out > 0.5] = 0.25
    return out


def attends(x, **options):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


@pytest.mark.slow
def test_layers_and_functions_of_many_kinds():
    torch.manual_seed(0)
    activations = nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.ELU(), nn.PReLU(), nn.Hardswish(), nn.Softplus()
    norms = nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4), nn.LayerNorm(5), nn.RMSNorm(5)
    functions = [
        lambda x: x[x[:, 0, 0].argsort(), :, torch.tensor([-1, 0, 0])],
        lambda x: x.gather(2, x.topk(2).indices),
        lambda x: x.new_zeros(2, 4, 5).index_add(0, (x[:, 0, 0] > 0).long(), x),
        lambda x: F.embedding((x > 0).long(), x[0], padding_idx=0),
        lambda x: F.cross_entropy(x, (x[:, 0] > 0).long() - 1, ignore_index=-1, label_smoothing=0.1),
        lambda x: F.unfold(x, (2, 1), dilation=(1, 2), padding=(0, 1)),
        lambda x: F.unfold(x[None].transpose(1, 3), 1).mT.flatten(),
        lambda x: x.sgn() * x,
        lambda x: F.pad(x, (2, 1), "reflect").roll(1, 2).flip(1),
        lambda x: torch.einsum("abc,adc->bd", x, x.amax(1, keepdim=True) - x.std(1, keepdim=True)),
        lambda x: torch.cdist(x, x + 1).logsumexp(1),
        lambda x: attends(x[None], is_causal=True),
        lambda x: attends(x[None], attn_mask=torch.arange(4)[:, None] > torch.arange(4), scale=0.3),
    ]
    cases = [(each, (3, 4, 5)) for each in (*activations, *norms, *functions)]
    assert_as_autograd([*cases, (written_in_a_loop, (3, 4)), (lambda x: x.sum(0).square(), (3001, 3))])


def test_the_elementary_functions_hold_over_the_whole_range_of_floats():
    sizes = torch.cat(
        [torch.logspace(-30, 30, 500), torch.linspace(0, 110, 2201), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    functions = torch.exp, torch.tanh, torch.sigmoid, torch.erf

    class Values(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights, self.x = nn.Parameter(torch.zeros(len(functions), len(x))), nn.Buffer(x)

        def forward(self, _):
            return (self.weights * torch.stack([function(self.x) for function in functions])).sum()

    for function, found in zip(functions, compiled_step(Values())[1]["weights"], strict=True):
        absolute = 5e-7 if function is torch.erf else 1e-38 if function is torch.sigmoid else 3e-45
        torch.testing.assert_close(found, function(x.double()).float(), rtol=5e-7, atol=absolute, equal_nan=True)


@pytest.mark.parametrize("key", [0, 3, 2**63 + 12345])
def test_dropout_masks_are_numpys(key):
    module = Cases([(lambda x: F.dropout(x, 0.1), (7, 77)), (lambda x: F.dropout2d(x, 0.6), (3, 9, 2, 2))])
    keys = streams.derive(key)
    _, gradients, _ = compiled_step(module, streams.key(keys, "dropout", 5))
    with dropout.KeyedStep(keys, 5):
        module(None).backward()
    torch.testing.assert_close(gradients, {name: parameter.grad for name, parameter in module.named_parameters()})


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_the_vectors_of_other_processors(monkeypatch, vector_bytes):
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-O1", f"-DVECTOR_BYTES={vector_bytes}"))
    assert compiler.runtime("float").vector_bytes() == vector_bytes
    rng = random.Random(vector_bytes)
    torch.manual_seed(0)
    assert_as_autograd([make(rng) for make in (any_convolution, any_product) for _ in range(5)], torch.float32)


@given(st.data())
@settings(max_examples=60)
def test_views_compose_as_numpys_do(data):
    numbers = np.arange(120).reshape(4, 5, 6)
    whole, view, expected = Array.holding(torch.from_numpy(numbers)), View.whole(numbers.shape), numbers
    for _ in range(3):
        order = data.draw(st.permutations(range(3)))
        view, expected = view.arranged(order), expected.transpose(order)
        part = data.draw(st.slices(len(expected)))
        if chosen := range(len(expected))[part]:
            view, expected = view.narrow(0, chosen.start, len(chosen), chosen.step), expected[part]
    array = whole.viewed(view)
    assert (array.offset + np.tensordot(array.strides, np.indices(array.shape), 1) == expected).all()
