"""What an algorithm of one's own can reach, and the slips that are easy to make with it."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedkeel
from support import assert_same_bits, blobs, flat, mlp

CLIENTS = dict(zip(["ash", "elm", "oak"], blobs([14, 9, 21]), strict=True))


@dataclass(frozen=True)
class Stepping(fedkeel.FedAvg):
    step: Any = None
    needs: Any = ()

    def traits(self):
        return fedkeel.Traits(needs=self.needs)

    def client(self, local, mine, message):
        return fedkeel.Reply(updates={"dx": self.step(local, message.x)})


def fit(step, *needs, model=None, **settings):
    return fedkeel.fit(model or mlp(), CLIENTS, Stepping(step=step, needs=needs), **{"rounds": 2} | settings)


def usual_loss(batch):
    return batch.loss(batch.forward().outputs)


@pytest.mark.parametrize("settings", [{}, {"local_accumulate": 2, "local_batch_size": 3}, {"model_personal": ["4"]}])
def test_the_usual_loss_as_ones_own_gives_fedavg(settings):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))
    ours = fit(lambda local, x: local.descend(x, loss=usual_loss), "loss", model=model, **settings)
    theirs = fedkeel.fit(model, CLIENTS, rounds=2, engine_kernel="loop", **settings)
    assert_same_bits(*((run.models["elm"] if run.models else run.model).state_dict() for run in (ours, theirs)))


def test_ids_label_counts_and_means_are_each_clients_own():
    seen = {}

    def step(local, x):
        means = local.mean(x, lambda batch: batch.inputs.mean(0))
        seen.update(zip(local.ids, zip(local.label_counts(), means, strict=True), strict=True))
        return local.descend(x)

    result = fit(step, "labels", "rows")
    for name, (x, y) in CLIENTS.items():
        assert seen[name][0].tolist() == [int((y == label).sum()) for label in range(3)]
        torch.testing.assert_close(seen[name][1], torch.from_numpy(x).mean(0))
    assert result.summary["kernel"] == fedkeel.fit(mlp(), CLIENTS, rounds=1).summary["kernel"]


def test_mixup_repeats_with_any_number_of_workers():
    def mixup(batch):
        share = torch.rand((), generator=batch.generator)
        order = torch.randperm(len(batch.inputs), generator=batch.generator)
        outputs = batch.forward(share * batch.inputs + (1 - share) * batch.inputs[order]).outputs
        return share * batch.loss(outputs) + (1 - share) * batch.loss(outputs, batch.targets[order])

    def run(**settings):
        return fit(lambda local, x: local.descend(x, loss=mixup), "loss", local_batch_size=100, **settings).weights

    assert_same_bits(run(engine_workers=1), run(engine_workers=2))
    assert not torch.allclose(run()["0.weight"], run(seed=1)["0.weight"], atol=1e-5)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, features, labels):
        logits = self.layers(features)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("name", ["moon", "fedlc", "fedntd", "fedproto", "feddf", "ifca"])
def test_a_model_that_returns_its_own_loss_trains_as_the_same_layers_do(name):
    mappings = {client: {"features": x, "labels": y} for client, (x, y) in CLIENTS.items()}
    keys = {"rounds": 2, "engine_kernel": "loop"} | ({"algorithm_distil_steps": 2} if name == "feddf" else {})
    runs = fedkeel.fit(OwnLoss(), mappings, name, **keys), fedkeel.fit(mlp(), CLIENTS, name, **keys)
    torch.testing.assert_close(*(flat(run.models["oak"] if run.models else run.model) for run in runs))


def test_fedlc_does_not_drop_what_a_models_own_loss_adds():
    class Smoothed(OwnLoss):
        def forward(self, features, labels):
            logits = self.layers(features)
            return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.2), "logits": logits}

    with pytest.raises(fedkeel.Error, match="not known to be their plain cross-entropy"):
        fedkeel.fit(Smoothed(), [{"features": x, "labels": y} for x, y in CLIENTS.values()], "fedlc", rounds=1)


@pytest.mark.parametrize(
    ("needs", "step", "complaint"),
    [
        ((), lambda local, x: local.descend(x, loss=usual_loss), 'should have "loss" in Traits'),
        (
            ("loss",),
            lambda local, x: local.descend(x, loss=lambda b: b.forward().outputs),
            r"one number.*shape \[10, 3",
        ),
        (("loss",), lambda local, x: local.descend(x, loss=lambda b: b.frozen(x).outputs.sum()), "has no gradient"),
        (("loss",), lambda local, x: local.descend(x, loss=lambda b: b.frozen(x[None])), "See batch.client"),
        (("phases",), lambda local, x: local.descend(x, only=["head"]), "only should list some of .*0.weight"),
        ((), lambda local, x: local.descend(x, gradient=lambda points, F: F(points)[0]), "shaped like its points"),
        (("lables",), None, "needs should be a tuple of some of"),
    ],
)
def test_slips_are_named(needs, step, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fit(step, *needs)
