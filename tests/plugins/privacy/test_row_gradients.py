"""DP-SGD's clipped gradients against one backward pass for each row, in plain PyTorch and float64."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedkeel
from fedkeel.plugins.privacy.rows.batched import BatchedGradients
from fedkeel.plugins.privacy.rows.plain import PlainGradients

pytestmark = pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")

ROWS = 7


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def floats(*shape):
    return lambda: torch.randn(ROWS, *shape, dtype=torch.float64)


def tokens():
    return torch.randint(4, (ROWS, 3))


def tied():
    net = Net(
        lambda m, x: m.out((m.words(x) + m.places(torch.arange(3))).tanh()).mean(1),
        words=nn.Embedding(12, 8, padding_idx=0),
        places=nn.Embedding(5, 8),
        out=nn.Linear(8, 12),
    )
    net.out.weight = net.words.weight
    return net


def lora():
    parts = {"down": nn.Linear(4, 2, bias=False), "up": nn.Linear(2, 3, bias=False), "idle": nn.Linear(2, 2)}
    return Net(lambda m, x: m.base(x) + m.up(m.down(x)), base=nn.Linear(4, 3).requires_grad_(False), **parts)


def transformer():
    return Net(
        lambda m, x: m.layer(m.words(x) + m.places).mean(1),
        words=nn.Embedding(4, 4),
        places=nn.Parameter(torch.randn(1, 3, 4)),
        layer=nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    )


def convolutions():
    first = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2))
    grouped = nn.Conv2d(4, 4, 3, groups=2, padding="same")
    wide = nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular", stride=3)
    return nn.Sequential(first, nn.ReLU(inplace=True), nn.GroupNorm(2, 4), grouped, wide, nn.Flatten())


def with_a_branch(m, x):
    return m.a(x) if x[0, 0] > -0.2 or len(x) > 1 else m.a(x) * 1


MODELS = {
    "tied, padded and broadcast embeddings": (tied, tokens, True),
    "a layer used twice": (lambda: Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(4, 4)), floats(4), True),
    "a weight also used bare": (
        lambda: Net(lambda m, x: m.a(x).tanh() @ m.a.weight, a=nn.Linear(4, 5)),
        floats(4),
        True,
    ),
    "LoRA, frozen and unused layers": (lora, floats(4), True),
    "attention and LayerNorm": (transformer, tokens, True),
    "fused attention": (
        lambda: Net(
            lambda m, x: functional.scaled_dot_product_attention(m.a(x), x, x, is_causal=True).sum(1), a=nn.Linear(4, 4)
        ),
        floats(2, 4),
        True,
    ),
    "convolutions and GroupNorm": (convolutions, floats(2, 6, 6), True),
    "a convolution in time": (lambda: nn.Sequential(nn.Conv1d(2, 3, 2), nn.PReLU(), nn.Flatten()), floats(2, 5), True),
    "LSTM": (lambda: Net(lambda m, x: m.a(x)[0][:, -1], a=nn.LSTM(2, 3, batch_first=True)), floats(4, 2), False),
    "a branch on values": (lambda: Net(with_a_branch, a=nn.Linear(4, 3)), floats(4), False),
    "dict inputs": (
        lambda: Net(lambda m, x: m.a(x["v"]) + m.e(x["t"]).sum(1), a=nn.Linear(4, 3), e=nn.Embedding(4, 3)),
        lambda: {"v": floats(4)(), "t": tokens()},
        True,
    ),
}


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient_of(model, loss):
    return flat(torch.autograd.grad(loss, trained(model), allow_unused=True, materialize_grads=True))


def gradients_by_row(model, x, y):
    rows = [slice(i, i + 1) for i in range(len(y))]
    inputs = [{key: part[row] for key, part in x.items()} if isinstance(x, dict) else x[row] for row in rows]
    return torch.stack(
        [
            gradient_of(model, functional.cross_entropy(model(own), y[row]))
            for own, row in zip(inputs, rows, strict=True)
        ]
    )


def clipped_sum(gradients, clip):
    return (gradients * (clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


def step_without_its_noise(model, rows, clip, size=ROWS, **settings):
    """One step at rate 1 on all rows. A seeded run's noise is linear in its multiplier, so two runs remove it."""
    private = {"privacy_unit": "row", "privacy_clip": clip, "local_lr": 1.0, "local_steps": 1, "local_batch_size": size}
    runs = [fedkeel.fit(model, [rows], rounds=1, privacy_noise=noise, **private, **settings) for noise in (1.0, 2.0)]
    once, twice = (flat(trained(model)) - flat(trained(run.model)) for run in runs)
    return 2 * once - twice, runs[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_the_mean_of_each_rows_clipped_gradient(name):
    make, inputs, is_batched = MODELS[name]
    torch.manual_seed(0)
    model, x, y = make().double(), inputs(), torch.arange(ROWS) % 3
    expected = gradients_by_row(model, x, y)
    clip = float(expected.norm(dim=1).median())
    with mock.patch.object(PlainGradients, "add", autospec=True, side_effect=PlainGradients.add) as plain:
        found, run = step_without_its_noise(model, (x, y), clip)
    torch.testing.assert_close(found, clipped_sum(expected, clip) / ROWS, rtol=1e-9, atol=1e-11)
    assert run.summary["kernel"].startswith("batched" if is_batched else "loop"), run.summary["kernel"]
    assert plain.called != is_batched


@pytest.mark.parametrize("settings", [{"engine_kernel": "loop"}, {"local_accumulate": 2, "size": 4}])
def test_the_plain_way_and_small_passes_give_the_same(settings):
    torch.manual_seed(1)
    model, x, y = tied().double(), tokens(), torch.arange(ROWS)
    found, _ = step_without_its_noise(model, (x, y), 0.5, **settings)
    torch.testing.assert_close(found, clipped_sum(gradients_by_row(model, x, y), 0.5) / ROWS)


def test_rows_of_unequal_length_are_each_collated_alone():
    torch.manual_seed(2)
    model = Net(lambda m, x: m.a(x).mean(1), a=nn.Embedding(5, 3)).double()
    rows = [(torch.randint(1, 5, (1 + i % 3,)), i % 3) for i in range(ROWS)]

    def collate(batch):
        return nn.utils.rnn.pad_sequence([x for x, _ in batch], batch_first=True), torch.tensor([y for _, y in batch])

    def masked(m, x):
        return (m.a(x) * (x > 0)[..., None]).sum(1)

    model.run = masked
    expected = torch.cat([gradients_by_row(model, x[None], torch.tensor([y])) for x, y in rows])
    found, _ = step_without_its_noise(model, rows, 0.7, collate=collate)
    torch.testing.assert_close(found, clipped_sum(expected, 0.7) / ROWS)


def test_both_ways_drop_the_same_and_each_row_has_its_own_mask():
    torch.manual_seed(3)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(40, 2, bias=False)).double()
    rows = torch.ones(ROWS, 40, dtype=torch.float64), torch.zeros(ROWS, dtype=torch.int64)
    fast, plain = (step_without_its_noise(model, rows, 0.1, engine_kernel=k)[0] for k in ("batched", "loop"))
    torch.testing.assert_close(fast, plain)
    assert (fast.abs() > 1e-9).float().mean() > 0.9


def test_attention_with_dropout_of_its_own_is_batched_and_repeats():
    torch.manual_seed(4)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Net(lambda m, x: m.layer(x).mean(1), layer=layer).double()
    with mock.patch.object(PlainGradients, "add") as plain:
        found, _ = step_without_its_noise(model, (floats(3, 4)(), torch.arange(ROWS) % 3), 1e-3)
    assert not plain.called
    assert 1e-5 < found.norm() <= 1e-3


@pytest.mark.parametrize("kernel", ["auto", "loop"])
@pytest.mark.parametrize("extreme", [1e8, 1e300])
def test_one_row_moves_a_step_by_at_most_its_clip(kernel, extreme):
    torch.manual_seed(5)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)).double()
    x, y = floats(4)(), torch.arange(ROWS) % 3
    others = clipped_sum(gradients_by_row(model, x[1:], y[1:]), 0.5)
    x[0] = extreme
    found, _ = step_without_its_noise(model, (x, y), 0.5, engine_kernel=kernel)
    assert (found * ROWS - others).norm() <= 0.5 + 1e-9


def test_a_fast_way_that_is_wrong_fails_its_trial():
    real = BatchedGradients.gradients
    model = nn.Linear(4, 3).double()
    x, y = floats(4)(), torch.arange(ROWS) % 3
    with mock.patch.object(BatchedGradients, "gradients", lambda s, step, rows, keys: real(s, step, rows + 1, keys)):
        found, run = step_without_its_noise(model, (x, y), 1.0)
    assert "did not match" in run.summary["kernel"]
    torch.testing.assert_close(found, clipped_sum(gradients_by_row(model, x, y), 1.0) / ROWS)


@pytest.mark.parametrize("kernel", ["auto", "loop"])
def test_a_subjects_rows_are_clipped_together(tmp_path, kernel):
    rng = np.random.default_rng(0)
    subjects = rng.permutation(np.repeat(np.arange(8), [1, 1, 1, 3, 3, 3, 3, 6]))
    values, y = rng.integers(-8, 8, len(subjects)) / 4, rng.integers(2, size=len(subjects))
    lines = [f"p{subject},{value},{label}" for subject, value, label in zip(subjects, values, y, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(["who,v,y", *lines]))
    data = {"name": "table", "path": str(tmp_path / "a.csv"), "target": "y", "subject": "who", "test_fraction": 0.0}
    data |= {"labels": {"no": [0], "yes": [1]}, "bounds": {"v": [-2, 2]}}

    def run(noise, lr=1.0):
        privacy = {"unit": "row", "noise": noise, "clip": 0.6}
        rest = {"model": {"name": "linear"}, "local": {"lr": lr, "batch_size": 8}, "engine": {"kernel": kernel}}
        return fedkeel.run({"rounds": 1, "dtype": "float64", "data": data, "privacy": privacy} | rest)

    once, twice, start = run(1.0), run(2.0), copy.deepcopy(run(1.0, lr=1e-300).model)
    x = torch.tensor(np.stack([values, 0 * values], 1))
    losses = [functional.cross_entropy(start(x[subjects == s]), torch.tensor(y[subjects == s])) for s in range(8)]
    expected = clipped_sum(torch.stack([gradient_of(start, loss) for loss in losses]), 0.6) / 8
    found = flat(trained(start)) - 2 * flat(trained(once.model)) + flat(trained(twice.model))
    torch.testing.assert_close(found, expected)
    assert once.summary["privacy"]["unit"] == "subject"
    assert once.summary["privacy"]["clients"]["a"]["steps"] == 1
    with pytest.raises(fedkeel.Error, match="subjects to several clients"):
        dealt = {"partition": {"clients": 2}, "privacy": {"unit": "row", "noise": 1.0}}
        fedkeel.run({"rounds": 1, "data": data} | dealt)


def cox(risk, y):
    risk = risk[:, 0][y[:, 0].argsort(descending=True)]
    return -(risk - risk.logcumsumexp(0)).mean()


def batch_dice(outputs, y):
    p = outputs.sigmoid()
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


class RunningMean(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.seen += x.detach().mean(0)
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "loss", "reason"),
    [
        (nn.Linear(4, 2), cox, "mixes the rows"),
        (nn.Linear(4, 2), batch_dice, "mixes the rows"),
        (nn.Linear(4, 2), lambda outputs, y: (outputs - y).square().mean().sqrt(), "mixes the rows"),
        (Net(lambda m, x: m.a(x)[0], a=nn.GRU(4, 2)), None, "batch_first"),
        (nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), None, "GroupNorm"),
        (RunningMean(), None, "buffers that follow the data"),
    ],
)
def test_what_mixes_rows_is_refused(model, loss, reason):
    with pytest.raises(fedkeel.Error, match=reason):
        fedkeel.fit(
            model, [(torch.rand(20, 4), torch.rand(20, 2))], rounds=1, loss=loss, privacy_unit="row", privacy_noise=1.0
        )


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), nn.CrossEntropyLoss(reduction="sum")])
def test_a_weighted_mean_or_a_sum_over_rows_is_no_mixing(loss):
    rows = torch.rand(20, 4), torch.arange(20) % 2
    assert fedkeel.fit(nn.Linear(4, 2), [rows], rounds=1, loss=loss, privacy_unit="row", privacy_noise=1.0).history


class FrozenBatchNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_refusals_of_layers_say_what_works():
    def fit(x, *layers):
        model = nn.Sequential(*layers).eval()
        return fedkeel.fit(model, [(x, torch.arange(20) % 2)], rounds=1, privacy_unit="row", privacy_noise=1.0)

    with pytest.raises(fedkeel.Error, match=r"override .* train\(\).*eval\(\) is not enough"):
        fit(torch.rand(20, 4), nn.Linear(4, 2), nn.BatchNorm1d(2))
    assert fit(torch.rand(20, 4), nn.Linear(4, 2), FrozenBatchNorm(2)).status == "finished"
    with pytest.raises(fedkeel.Error, match="scale_grad_by_freq=True in layer 0"):
        fit(torch.randint(5, (20, 2)), nn.Embedding(5, 1, scale_grad_by_freq=True), nn.Flatten())
