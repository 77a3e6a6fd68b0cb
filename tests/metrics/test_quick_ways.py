"""Scoring with the channels last, and measuring many clients at once, against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedkeel
from fedkeel.metrics import channels_last

SHARED_OUTPUTS = torch.zeros(64, 3)


def doubled_through_a_view(images):
    images.view(len(images), -1).mul_(2)
    return images.flatten(1)


def in_memory_order(images):
    return images.as_strided((len(images), 64), (64, 1))


FLATTENINGS = {
    "flatten": (lambda images: images.flatten(1), True),
    "view": (lambda images: images.view(len(images), -1), True),
    "writes through a view": (doubled_through_a_view, False),
    "as_strided": (in_memory_order, False),
}


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.filters, self.flatten, self.head = nn.Conv2d(2, 4, 3), flatten, nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.flatten(self.filters(x)))


class ReusesItsOutputs(nn.Linear):
    def forward(self, x):
        outputs = super().forward(x)
        return outputs if torch.is_grad_enabled() else SHARED_OUTPUTS[: len(x)].copy_(outputs)


def rows(count, *shape):
    return torch.randn(count, *shape), torch.randint(3, (count,))


def assert_scores(result, models, tests):
    outputs = torch.cat([model(x).detach() for model, (x, _) in zip(models, tests, strict=True)])
    y = torch.cat([y for _, y in tests])
    right = (outputs.argmax(1) == y).double()
    counted = ~outputs.isnan().any(1)
    each = [
        own[kept].mean()
        for own, kept in zip(*(t.split([len(y) for _, y in tests]) for t in (right, counted)), strict=True)
    ]
    assert result.final["test_loss"] == pytest.approx(float(functional.cross_entropy(outputs[counted], y[counted])))
    assert result.final["test_accuracy"] == pytest.approx(float(right[counted].mean()))
    assert result.final["test_accuracy_std"] == pytest.approx(float(torch.stack(each).std(correction=0)))


@pytest.mark.parametrize("name", FLATTENINGS)
def test_the_channels_go_last_only_if_the_module_does_not_notice(name, monkeypatch):
    flatten, goes_last = FLATTENINGS[name]
    taken, parameters = [], channels_last.ChannelsLast.parameters
    monkeypatch.setattr(channels_last, "_FEWEST_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(channels_last.ChannelsLast, "parameters", lambda *a: taken.append(parameters(*a)) or taken[-1])
    torch.manual_seed(0)
    clients, tests = [rows(8, 2, 6, 6)] * 2, [rows(30, 2, 6, 6), rows(11, 2, 6, 6)]
    result = fedkeel.fit(Convolutional(flatten), clients, rounds=1, test=tests, engine_kernel="loop")
    assert {found is not None for found in taken} == {goes_last}
    assert_scores(result, [result.model] * 2, tests)


@pytest.mark.filterwarnings("ignore:Training reads and changes SHARED_OUTPUTS")
@pytest.mark.parametrize("kind", [nn.Linear, ReusesItsOutputs])
def test_each_clients_own_model_scores_its_own_rows_whoever_is_measured_with_it(kind):
    torch.manual_seed(0)
    clients, tests = [rows(8, 5) for _ in range(6)], [rows(count, 5) for count in (7, 1, 12, 5, 3, 9)]
    tests[3][0][2] = torch.nan
    result = fedkeel.fit(kind(5, 3), clients, "local", rounds=1, test=tests, local_lr=1.0)
    assert_scores(result, [result.models[client] for client in range(6)], tests)
