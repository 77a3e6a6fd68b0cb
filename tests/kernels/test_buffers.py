"""Buffers that start far from where they end, and buffers that are not saved."""

import pytest
import torch
from awkward import rows
from torch import nn

import fedkeel


class Tracks(nn.Linear):
    def __init__(self, start, persistent=True, is_used=True):
        super().__init__(6, 3)
        self.is_used = is_used
        self.register_buffer("least", torch.full((6,), start), persistent)
        self.register_buffer("constant", torch.tensor([0.1, -1e9, torch.finfo().min]), persistent)

    def forward(self, x):
        if self.training:
            self.least.copy_(torch.minimum(self.least, x.amin(0)))
        return super().forward(x - self.least if self.is_used else x)


@pytest.mark.parametrize("start", [1e6, 1e10, torch.finfo().max, torch.inf])
def test_a_running_minimum_is_averaged_from_any_start_and_a_constant_stays_exact(start):
    model, clients = Tracks(start), rows([7, 23])
    found = fedkeel.fit(model, clients, rounds=1).model
    torch.testing.assert_close(found.least, sum(len(x) / 30 * x.amin(0) for x, _ in clients))
    assert torch.equal(found.constant, model.constant)


def test_a_warning_if_the_saved_model_lacks_a_buffer_that_it_needs():
    with pytest.warns(fedkeel.RunWarning, match="Training changes the buffer least.* not saved"):
        fedkeel.fit(Tracks(0.0, persistent=False), rows([7, 9]), rounds=1)
    assert not fedkeel.fit(Tracks(0.0, persistent=False, is_used=False), rows([7, 9]), rounds=1).summary["warnings"]
