"""A module and a loss get their rows in the types that they were given in, or the run says what was lost."""

import pytest
import torch
from awkward import rows
from plain_pytorch import assert_trains_as_pytorch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset
from zoo import Forward

import fedkeel
from support import assert_same_bits, seeded


def ranking(outputs, y):
    return F.softplus(outputs[~y][None] - outputs[y][:, None]).mean()


def yes_or_no(sizes):
    return [(x, torch.arange(len(x)) % 3 == 0) for x, _ in rows(sizes)]


@pytest.mark.parametrize("column", [False, True])
def test_boolean_targets_mask(column):
    clients = [(x, y[:, None] if column else y) for x, y in yes_or_no([9, 14])]
    assert_trains_as_pytorch(seeded(nn.Linear, 6, 1, False), clients, loss=ranking)


def test_boolean_targets_from_a_dataset():
    model, clients, settings = seeded(nn.Linear, 6, 1), yes_or_no([9, 10]), {"rounds": 1, "loss": ranking}
    datasets = [Subset(TensorDataset(x, y), range(len(y))) for x, y in clients]
    assert_same_bits(fedkeel.fit(model, datasets, **settings).weights, fedkeel.fit(model, clients, **settings).weights)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_loss_that_cannot_take_labels_as_given_gets_a_list_of_integers(shape):
    model, clients = seeded(nn.Linear, 6, 2), [(x, y.view(shape)) for x, y in yes_or_no([9, 14])]
    settings = {"rounds": 1, "loss": lambda outputs, y: F.cross_entropy(outputs, y, label_smoothing=0.1)}
    expected = fedkeel.fit(model, [(x, y.long().flatten()) for x, y in clients], **settings).weights
    assert_same_bits(fedkeel.fit(model, clients, **settings).weights, expected)


def test_a_sequence_of_one_position():
    model = seeded(lambda: Forward(lambda m, x: m.a(x)[..., None], a=nn.Linear(6, 3)))
    clients = [(x, y[:, None]) for x, y in rows([9, 14])]
    assert_trains_as_pytorch(model, clients, loss=nn.CrossEntropyLoss(label_smoothing=0.1))


@pytest.mark.parametrize(
    ("dtype", "prepare"),
    [
        (torch.uint8, lambda x: x / 255 if x.dtype == torch.uint8 else x.float()),
        (torch.uint8, lambda x: (~x).float() / 255),
        (torch.int16, lambda x: x / torch.iinfo(x.dtype).max),
        (torch.bool, lambda x: (~x).float()),
    ],
    ids=["bytes are scaled", "bytes are inverted", "by the type's range", "Booleans are negated"],
)
def test_integer_inputs_in_training_and_predicting(dtype, prepare):
    model = seeded(lambda: Forward(lambda m, x: m.a(prepare(x)), a=nn.Linear(6, 3)))
    clients = [((60 * x).clamp(0, 255).to(dtype), y) for x, y in rows([9, 14])]
    result, x = assert_trains_as_pytorch(model, clients), clients[0][0]
    expected = result.model(x).softmax(1)[:, 0].tolist()
    assert result.predict(x)["probability_0"].to_pylist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("offset", [0.0, 1.7e9])
def test_float64_inputs_that_float32_cannot_hold_are_named(offset, recwarn):
    model = seeded(lambda: Forward(lambda m, x: m.a((x - offset).float()), a=nn.Linear(6, 3)))
    fedkeel.fit(model, [(x.double() + offset, y) for x, y in rows([9, 14])], rounds=1)
    assert ["given in float64 (inputs)" in str(each.message) for each in recwarn] == [True] * (offset > 0)


def test_float64_targets_that_float32_cannot_tell_apart_are_named():
    def later_is_higher(outputs, y):
        return (F.softplus(outputs - outputs.T) * (y[:, None] < y)).mean()

    clients = [(x, 1.7e9 + x[:, 0].double()) for x, _ in rows([9, 14])]
    with pytest.warns(fedkeel.RunWarning, match=r"given in float64 \(targets\)"):
        fedkeel.fit(seeded(nn.Linear, 6, 1), clients, rounds=1, loss=later_is_higher)


def test_a_class_that_is_masked_out_is_never_predicted():
    mask = torch.tensor([0, 0, 0, -torch.inf])
    model, clients = seeded(lambda: Forward(lambda m, x: m.a(x) + mask, a=nn.Linear(6, 4))), rows([9, 14])
    assert fedkeel.fit(model, clients, rounds=1).predict(clients[0][0])["probability_3"].to_pylist() == [0] * 9
