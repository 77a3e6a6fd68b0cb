"""State that a copy of the module has no copy of is named, and refused under privacy."""

import pytest
import torch
from awkward import Layer, around, hooked, rows
from plain_pytorch import assert_trains_as_pytorch
from torch import nn
from torch.nn import functional as F

import fedkeel

STEPS = [0]


def in_a_global(m, x, linear):
    STEPS[0] += 1
    return linear(x) * (2 if STEPS[0] > 10**9 else 1)


class InTheClass(nn.Linear):
    steps = 0

    def forward(self, x):
        InTheClass.steps += 1
        return super().forward(x) * (2 if self.steps > 10**9 else 1)


class Annealed:
    steps = 0

    def __call__(self, outputs, y):
        self.steps += 1
        return F.cross_entropy(outputs, y) * (2 if self.steps > 10**9 else 1)


class ScaledByTheFirstBatch(nn.Linear):
    def forward(self, x):
        if not hasattr(type(self), "scale"):
            type(self).scale = x.detach().abs().max()
        return super().forward(x / self.scale)


CENTRE = None


def centred_by_the_first_batch(m, x, linear):
    global CENTRE
    CENTRE = x.detach().mean() if CENTRE is None else CENTRE
    return linear(x - CENTRE)


def running_maximum_in_a_hook():
    seen = {"top": 0.0}

    def hook(layer, inputs, outputs):
        seen["top"] = max(seen["top"], outputs.abs().max().item())
        return outputs / seen["top"]

    return hooked("register_forward_hook", hook)


def running_mean_in_a_backward_hook():
    norm = torch.ones(())

    def hook(layer, gradients):
        norm.lerp_(gradients[0].norm(), 0.5)
        return (gradients[0] / norm,)

    return hooked("register_full_backward_pre_hook", hook)


class WeighsByTheFirstBatch:
    weight = None

    def __call__(self, outputs, y):
        if self.weight is None:
            self.weight = 1 / (1 + y.bincount(minlength=3))
        return F.cross_entropy(outputs, y, self.weight)


@pytest.mark.parametrize(
    ("layer", "loss", "name"),
    [
        (lambda: Layer(in_a_global), None, "STEPS"),
        (lambda: InTheClass(6, 6), None, "InTheClass.steps"),
        (nn.Tanh, Annealed(), "the loss's own state"),
        (lambda: ScaledByTheFirstBatch(6, 6), None, "ScaledByTheFirstBatch.scale"),
        (lambda: Layer(centred_by_the_first_batch), None, "CENTRE"),
        (running_maximum_in_a_hook, None, "seen"),
        (running_mean_in_a_backward_hook, None, "norm"),
        (nn.Tanh, WeighsByTheFirstBatch(), "the loss's own state"),
    ],
)
def test_state_outside_the_module_is_named(layer, loss, name):
    model = around(layer)
    with pytest.warns(fedkeel.RunWarning, match=f"reads and changes {name}, which is outside the model"):
        assert fedkeel.fit(model, rows([5, 5]), rounds=1, loss=loss).summary["kernel"].startswith("loop")
    # By now, what is set only once has been set.
    with pytest.raises(fedkeel.Error, match=f"does not cover {name}"):
        fedkeel.fit(model, rows([5, 5]), rounds=1, loss=loss, privacy_noise=1.0)


def test_what_a_hook_leaves_and_the_loss_takes_away_is_not_carried():
    found = []

    def loss(outputs, y):
        penalty = found[-1].square().mean()
        found.clear()
        return F.cross_entropy(outputs, y) + penalty

    model = around(lambda: hooked("register_forward_hook", lambda layer, inputs, outputs: found.append(outputs)))
    assert not assert_trains_as_pytorch(model, rows([5, 7]), loss=loss).summary["warnings"]


def test_a_table_that_is_only_read_is_not_carried():
    scales = {"x": torch.arange(6.0)}
    model = around(lambda: Layer(lambda m, x, linear: linear(x * scales["x"])))
    for _ in range(2):
        assert not assert_trains_as_pytorch(model, rows([5, 7])).summary["warnings"]
        scales["x"] = scales["x"] / 2


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))

    def forward(self, x):
        def of(head):
            return lambda: head(x)

        return torch.cat([self.heads[i](x) + of(self.heads[i - 1])() for i in range(3)], 1)


def test_a_comprehension_or_closure_over_local_variables_is_not_outside_state():
    summary = assert_trains_as_pytorch(around(Heads), rows([5, 7])).summary
    assert not summary["warnings"] and "may change" not in summary["kernel"]


def test_a_comprehension_still_shows_the_state_that_it_reaches():
    seen = []

    def forward(m, x, linear):
        return torch.stack([seen.append(1) or linear(x) * (1 + 1 / len(seen)) for _ in range(2)]).mean(0)

    with pytest.warns(fedkeel.RunWarning, match="reads and changes seen"):
        fedkeel.fit(around(lambda: Layer(forward)), rows([5, 5]), rounds=1)


def test_layers_in_a_plain_list_are_refused_with_the_remedy():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(6, 6)]

        def forward(self, x):
            return self.layers[0](x)

    with pytest.raises(fedkeel.Error, match=r"Keep layers in an nn\.ModuleList"):
        fedkeel.fit(around(Listed), rows([5, 5]), rounds=1)
