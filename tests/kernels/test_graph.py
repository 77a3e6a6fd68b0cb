"""The kernel for residual networks and LSTMs gives the plain loop's result, or says why it cannot run."""

import numpy as np
import pytest
import torch
from agreement import assert_agrees, needs_compiled, pairs
from awkward import rows
from hypothesis import example, given
from hypothesis import strategies as st
from plain_pytorch import assert_trains_as_pytorch
from torch import nn
from torch.nn import functional as F
from zoo import Forward, frozen, specimen

import fedkeel
from support import blobs, seeded

pytestmark = needs_compiled


@given(
    image=st.tuples(st.integers(1, 3), st.integers(9, 14), st.integers(9, 14)),
    width=st.sampled_from([2, 6, 16, 18, 34]),
    geometry=st.tuples(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2)),
    pooling=st.tuples(pairs(2, 3), pairs(1, 2), pairs(0, 1)),
    groups=st.sampled_from([0, 1, 2]),
    flattens=st.booleans(),
)
def test_any_residual_block(image, width, geometry, pooling, groups, flattens):
    def forward(m, x):
        x = m.pool(F.relu(m.norm(m.stem(x)), inplace=True))
        branch = m.inner(x)
        branch += x
        return m.out(branch.relu().flatten(1) if flattens else branch.mean((2, 3)))

    def build():
        norm = nn.GroupNorm(groups, width) if groups else nn.BatchNorm2d(width, momentum=0.3)
        inner = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width, affine=False))
        stem, pool = nn.Conv2d(image[0], width, *geometry), nn.MaxPool2d(*pooling)
        return Forward(forward, stem=stem, norm=norm, pool=pool, inner=inner, out=nn.LazyLinear(3))

    assert_agrees("graph", seeded(build), blobs([7, 3], image), rounds=1, local_lr=0.01, local_batch_size=5)


def tokens(sizes, length, every_position):
    rng = np.random.default_rng(0)
    drawn = [rng.integers(7, size=(size, length)) for size in sizes]
    return [(x, (x + 1) % 7 if every_position else x[:, -1]) for x in drawn]


ENDINGS = {
    "every position": lambda m, outputs, hidden: m.out(outputs).permute(0, 2, 1),
    "folded": lambda m, outputs, hidden: m.out(outputs.reshape(-1, outputs.size(2))).view(len(outputs), -1, 7).mT,
    "last": lambda m, outputs, hidden: m.out(outputs[:, -1]),
    "hidden": lambda m, outputs, hidden: m.out(hidden[-1].relu()),
}


@given(
    ending=st.sampled_from(list(ENDINGS)),
    length=st.integers(2, 6),
    widths=st.tuples(st.integers(1, 20), st.sampled_from([16, 32, 80])),
    depth=st.integers(1, 2),
    bias=st.booleans(),
    batch_first=st.booleans(),
    batch=st.integers(1, 13),
)
@example(ending="every position", length=2, widths=(1, 16), depth=1, bias=False, batch_first=False, batch=1)
def test_any_lstm(ending, length, widths, depth, bias, batch_first, batch):
    def forward(m, x):
        outputs, (hidden, _) = m.lstm(m.embed(x) if batch_first else m.embed(x).transpose(0, 1))
        return ENDINGS[ending](m, outputs if batch_first else outputs.transpose(0, 1), hidden)

    def build():
        lstm = nn.LSTM(*widths, depth, bias, batch_first)
        return Forward(forward, embed=nn.Embedding(7, widths[0]), lstm=lstm, out=nn.Linear(widths[1], 7))

    clients = tokens([13, 4], length, ending in ("every position", "folded"))
    assert_agrees("graph", seeded(build), clients, rounds=1, local_lr=0.5, local_batch_size=batch)


def test_saturated_gates_frozen_layers_and_a_loss_of_ones_own():
    def build():
        parts = {"first": frozen(nn.Linear(4, 4)), "lstm": nn.LSTM(4, 16, batch_first=True), "out": nn.Linear(16, 3)}
        return Forward(lambda m, x: m.out(m.lstm(x + m.first(x))[0][:, -1]), spare=nn.Linear(2, 2), **parts)

    clients = [(x * scale, y) for (x, y), scale in zip(blobs([6, 5, 5], (3, 4)), (1, 30, 1e4), strict=True)]
    assert_agrees("graph", seeded(build), clients, loss=lambda z, y: F.multi_margin_loss(z, y), local_lr=0.01)


@pytest.mark.parametrize("name", ["residual", "characters"])
def test_a_nan_client_leaves_nothing_behind_for_the_next(name):
    model, clients = specimen(name)
    groups = [{"ids": ["0"], "lr": 1e38, "epochs": 3}]
    with pytest.warns(fedkeel.RunWarning, match="from client 0 [^,]*, first in round 1\\)\\.$"):
        assert_agrees("graph", model, clients, clients_groups=groups, engine_workers=1)


def test_a_state_of_zeros_made_by_hand_and_pooling_by_size():
    def remembers(m, x):
        return m.out(m.lstm(x, (x.new_zeros(1, len(x), 16), torch.zeros(1, x.size(0), 16).to(x.device)))[0][:, -1])

    def pools(m, x):
        return m.out(F.avg_pool2d(m.conv(x), 3).view(x.size(0), -1))

    recurrent = seeded(lambda: Forward(remembers, lstm=nn.LSTM(4, 16, batch_first=True), out=nn.Linear(16, 3)))
    assert_agrees("graph", recurrent, blobs([6, 5], (3, 4)))
    pooling = seeded(lambda: Forward(pools, conv=nn.Conv2d(1, 5, 3), out=nn.Linear(5, 3)))
    assert_agrees("graph", pooling, blobs([6, 5], (1, 5, 5)))


def changes_a_view(m, x):
    inner = m.a(x)
    inner[:, :3].relu_()
    return m.b(inner)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.b(m.a(m.a(x))), "two layers share a parameter"),
        (lambda m, x: m.b(m.a(x)[:, [1, 0, 2, 3, 4, 5]]), "rearranges"),
        (lambda m, x: m.b(x + m.a(x)[:, :1]), "differ in shape or order"),
        (lambda m, x: m.b(x + m.a(x).data), "no tuned form"),
        (lambda m, x: m.b(torch.add(x, m.a(x), alpha=2)), "no tuned form"),
        (lambda m, x: m.b(m.a(x) + 1), "no tuned form"),
        (lambda m, x: m.b(m.a(x) if len(x) > 2 else x), "size of the batch"),
        (lambda m, x: F.linear(x, m.b.weight, m.level), "one bias for each output"),
        (changes_a_view, "through a view"),
    ],
)
def test_what_it_cannot_follow_is_refused(forward, reason):
    model = Forward(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 3), level=nn.Parameter(torch.ones(1)))
    with pytest.raises(fedkeel.Error, match=f"cannot run this model, because .*{reason}"):
        fedkeel.fit(model, blobs([5, 5]), rounds=1, engine_kernel="graph")


def test_a_symbol_past_the_table_is_an_error_and_not_a_stray_read():
    model, clients = specimen("characters", sizes=(40, 40))
    clients[1][0][17, 2] = 10**7
    with pytest.raises(fedkeel.Error, match="index out of range"):
        fedkeel.fit(model, clients, rounds=1, engine_kernel="graph")


@pytest.mark.slow
def test_a_deep_network_is_not_turned_away_for_amplifying_rounding(tmp_path):
    ((x, y),) = blobs([20], (1, 12, 12))
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    data = {"name": "arrays", "path": tmp_path / "rows.npz", "test_fraction": 0}
    experiment = {"rounds": 1, "data": data, "partition": {"name": "iid", "clients": 1}}
    result = fedkeel.run(experiment | {"model": {"name": "resnet", "depth": 110}})
    assert result.summary["kernel"].startswith("graph")


def test_tracing_a_large_batch_leaves_the_initial_weights_alone():
    def forward(m, x):
        if len(x) == 30:
            m.a.weight.data.zero_()
        return m.b(m.a(x))

    model = seeded(lambda: Forward(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 3)))
    assert_trains_as_pytorch(model, rows([5, 30]))
