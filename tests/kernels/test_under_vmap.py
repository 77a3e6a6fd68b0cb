"""Code that tells a parameter from its stand-in under vmap trains as in plain PyTorch."""

import pytest
from awkward import rows
from plain_pytorch import assert_trains_as_pytorch
from torch import nn
from torch.nn import functional as F

import fedkeel
from support import mlp, seeded

CHOICES = {
    "requires_grad": lambda module, p: p.requires_grad,
    "type": lambda module, p: isinstance(p, nn.Parameter),
    "identity": lambda module, p: p in module.decayed,
}


class Penalised(nn.Linear):
    """Its penalty is 0 at the start, as that of L2-SP and EWC is."""

    def __init__(self, chooses):
        super().__init__(6, 3)
        self.chooses, self.decayed = chooses, {self.weight}
        self.start = [p.detach().clone() for p in self.parameters()]

    def forward(self, x):
        pairs = zip(self.parameters(), self.start, strict=True)
        return super().forward(x), sum((p - start).square().sum() for p, start in pairs if self.chooses(self, p))


def loss(outputs, y):
    return F.cross_entropy(outputs[0], y) + 0.1 * outputs[1]


@pytest.mark.parametrize("choice", CHOICES)
def test_a_penalty_on_chosen_parameters(choice):
    result = assert_trains_as_pytorch(seeded(Penalised, CHOICES[choice]), rows([6] * 4), loss=loss)
    assert "acts otherwise under vmap" in result.summary["kernel"]


def test_a_penalty_on_all_parameters_is_still_batched():
    result = assert_trains_as_pytorch(seeded(Penalised, lambda module, p: True), rows([6] * 4), loss=loss)
    assert result.summary["kernel"].startswith("batched")


def test_an_operation_that_vmap_cannot_batch_is_a_reason_and_no_warning(recwarn):
    result = assert_trains_as_pytorch(mlp(), rows([6] * 4), loss=lambda o, y: F.multi_margin_loss(o, y))
    assert "cannot batch one of its operations" in result.summary["kernel"]
    assert not recwarn


def test_a_loss_that_has_a_penalty_only_in_training():
    def penalised(outputs, y):
        return F.cross_entropy(outputs, y) + (1e-3 * outputs.square().mean() if outputs.requires_grad else 0)

    with pytest.raises(fedkeel.Error, match="acts otherwise under vmap"):
        fedkeel.fit(mlp(), rows([6] * 4), rounds=1, loss=penalised, engine_kernel="stack")
    assert_trains_as_pytorch(mlp(), rows([6] * 4), loss=penalised)
