"""Inside the library, inputs may be a dict or a tuple of tensors. They train and score as in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedkeel.core import streams
from fedkeel.core.model import Models
from fedkeel.core.training import Objective, StepRule, Work
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation, Split
from fedkeel.problems.row_trainer import RowTrainer
from fedkeel.problems.supervised import Supervised, Training
from fedkeel.tasks.losses import CrossEntropy
from support import flat, seeded

GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randint(7, (20, 4), generator=GENERATOR)
NUMBERS = torch.randn(20, 5, generator=GENERATOR, dtype=torch.float64)
MASK = TOKENS > 1
Y = torch.randint(3, (20,), generator=GENERATOR)
CLIENTS = slice(0, 9), slice(9, 10)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(7, 2), nn.Linear(7, 3)

    def forward(self, numbers, text):
        words = (self.embed(text["tokens"]) * text["mask"][..., None]).sum(1)
        return self.out(torch.cat([numbers, words], 1)).squeeze()


DECLINED = "loop: not compiled or stack or graph or batched, because its inputs are not one tensor"
FORMS = {
    "dict": lambda numbers, text: {"text": text, "numbers": numbers},
    "tuple": lambda numbers, text: (numbers, text),
}


def supervised(model, form, numbers=NUMBERS):
    examples = TensorExamples(FORMS[form](numbers, {"tokens": TOKENS, "mask": MASK}), Y)
    train = Split(examples, np.arange(10), np.array([0, 9, 10]))
    test = Split(examples, np.arange(10, 20), np.array([0, 10]), shared=True)
    training = Training(
        rule=StepRule(batch_size=100),
        like=torch.zeros(0),
        kernel="auto",
        pooled=False,
        scored=np.ones(2, bool),
        may_use_rows=True,
    )
    return Supervised(
        model,
        CrossEntropy(),
        Federation(["a", "b"], train, None, test),
        training,
        key=0,
        stated_outputs=None,
        unused_outputs=lambda classes: (),
        constrain=lambda info: info,
    )


def logits(model, rows):
    return model(NUMBERS[rows].float(), {"tokens": TOKENS[rows], "mask": MASK[rows]}).view(-1, 3)


@pytest.mark.parametrize("form", FORMS)
def test_the_loop_trains_them_as_torch_optim_does(form):
    model = seeded(TwoInputs)
    problem = supervised(model, form)
    assert problem.kernel_choice == DECLINED
    work = Work(np.arange(2), np.full(2, 0.1), np.full(2, 3), streams.derive(0, np.arange(2)))
    trainer = RowTrainer(problem, problem.clients)
    moves = trainer.descend(work, Objective(problem.model.initial.x), {}).moves.dense()
    for rows, move in zip(CLIENTS, moves, strict=True):
        own = copy.deepcopy(model)
        optimiser = torch.optim.SGD(own.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            F.cross_entropy(logits(own, rows), Y[rows]).backward()
            optimiser.step()
        torch.testing.assert_close(move, flat(own) - flat(model))


@pytest.mark.parametrize("form", FORMS)
def test_they_are_scored_without_the_rows_that_are_not_finite(form):
    model, numbers = seeded(TwoInputs), NUMBERS.clone()
    numbers[19, 2] = torch.nan
    problem = supervised(model, form, numbers)
    scores = problem.scorer.evaluate(Models(problem.model.initial), map).scores
    expected, labels = logits(model, slice(10, 19)).detach(), Y[10:19]
    assert scores["test_loss"] == pytest.approx(float(F.cross_entropy(expected, labels)))
    assert scores["test_accuracy"] == pytest.approx(float((expected.argmax(1) == labels).double().mean()))
