"""Scores and losses against scikit-learn and hand-worked values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedkeel
from fedkeel.metrics.classification import auroc, mean_overlap, overlap_counts
from fedkeel.tasks.losses import CrossEntropy, CrossEntropyDice, Dice


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=40))
def test_f1_and_auroc_match_scikit_learn_with_ties(pairs):
    true, predicted = np.array(pairs).T
    found = mean_overlap(overlap_counts(true[None], predicted[None], 4)[0])
    assert found == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    positive, scores = (true > 1).astype(np.int64), np.c_[-predicted, predicted].astype(float)
    expected = pytest.approx(metrics.roc_auc_score(positive, predicted)) if 0 < positive.mean() < 1 else None
    assert auroc(positive, scores) == expected


@pytest.mark.parametrize(("classes", "loss"), [(2, "bce"), (2, None), (4, None)])
def test_a_run_reports_what_scikit_learn_finds_in_its_predictions(classes, loss):
    rng = np.random.default_rng(0)

    def rows(count):
        x = rng.normal(size=(count, classes))
        return x, (x + rng.normal(size=x.shape)).argmax(1)

    tests = {"a": rows(1500), "b": rows(30), "c": rows(50)}
    model = nn.Linear(classes, 1 if loss else classes)
    result = fedkeel.fit(model, {name: rows(50) for name in tests}, rounds=2, test=tests, loss=loss)
    x, y = (np.concatenate(side) for side in zip(*tests.values(), strict=True))
    found = result.predict(x)
    predicted, chances = found["prediction"].to_numpy(), np.column_stack(found.columns[2:])
    each = {name: np.mean(result.predict(x)["prediction"].to_numpy() == y) for name, (x, y) in tests.items()}
    expected = {
        "test_loss": metrics.log_loss(y, chances),
        "test_accuracy": metrics.accuracy_score(y, predicted),
        "test_f1": metrics.f1_score(y, predicted, average="macro"),
        "test_auroc": metrics.roc_auc_score(y, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        "test_accuracy_mean": np.mean(list(each.values())),
        "test_accuracy_std": np.std(list(each.values())),
        "test_accuracy_worst": min(each.values()),
        "test_worst_client": min(each, key=each.get),
    }
    assert result.final == pytest.approx(expected, abs=1e-5)


def test_dice_is_f1_over_the_pixels_of_the_classes_after_the_background():
    rng = np.random.default_rng(0)
    clients = {name: (rng.normal(size=(4, 3, 5, 5)), rng.integers(3, size=(4, 5, 5))) for name in "ab"}
    result = fedkeel.fit(nn.Conv2d(3, 3, 1), clients, rounds=1, test=clients, loss="dice")
    masks = {name: np.stack(list(result.predict(x).values())) for name, (x, _) in clients.items()}

    def dice(*names):
        true, predicted = np.ravel([clients[name][1] for name in names]), np.ravel([masks[name] for name in names])
        return metrics.f1_score(true, predicted, labels=[1, 2], average="macro")

    assert result.final["test_dice"] == pytest.approx(dice("a", "b"))
    assert result.final["test_dice_mean"] == pytest.approx((dice("a") + dice("b")) / 2)
    assert result.final["test_worst_client"] == min("ab", key=dice)


def test_the_dice_loss_by_hand():
    chances, mask = torch.tensor([[[0.5, 0.75, 0.25], [0.5, 0.25, 0.75]]]), torch.tensor([[1, 0, 1]])
    # The overlap is 0.5 + 0.75, and the sizes are 1.5 and 2.
    assert Dice()(chances.log(), mask).item() == pytest.approx(1 - (2 * 1.25 + 1) / (3.5 + 1))
    both = Dice()(chances.log(), mask) + functional.cross_entropy(chances.log(), mask)
    assert CrossEntropyDice()(chances.log(), mask).item() == pytest.approx(both.item())
    with pytest.raises(fedkeel.Error, match="needs a mask"):
        fedkeel.fit(nn.Linear(2, 2), [(np.ones((4, 2)), np.arange(4) % 2)], rounds=1, loss="dice")


def test_padding_is_no_target():
    logits, labels = torch.linspace(-2, 2, 15).sin().view(1, 3, 5), torch.tensor([[2, 0, 1, -100, -100]])
    torch.testing.assert_close(CrossEntropy()(logits, labels), functional.cross_entropy(logits, labels))
