"""A table's target reaches the user's own model and loss recoded, and the run says so where that matters."""

import numpy as np
import pytest
import torch

import fedkeel

CODE = """
import torch
from torch import nn
from torch.nn import functional as F

def plain():
    return nn.Linear(1, 1)

def positive():
    return nn.Sequential(nn.Linear(1, 1), nn.Softplus(), nn.Flatten(0))

def hidden():
    return nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1, bias=False).requires_grad_(False))

def pair():
    return nn.Linear(1, 2)

def gaussian(outputs, y):
    return F.gaussian_nll_loss(outputs[:, 0], y, outputs[:, 1].exp())

def huber(outputs, y):
    return F.huber_loss(outputs.flatten(), y.float())

def masked(outputs, y):
    return ((outputs.flatten() - y).square() * (y != -999)).mean()

def poisson(outputs, y):
    return F.poisson_nll_loss(outputs.flatten(), y)
"""


def run(folder, y, model="plain", loss="mse", **data):
    (folder / "own.py").write_text(CODE)
    (folder / "a.csv").write_text("x,y\n" + "".join(f"{i / len(y)},{value}\n" for i, value in enumerate(y)))
    own = f"{folder / 'own.py'}:"
    return fedkeel.run(
        {
            "rounds": 1,
            "data": {"name": "table", "path": str(folder / "a.csv"), "target": "y", "test_fraction": 0} | data,
            "model": {"name": own + model, "loss": loss if loss == "mse" else own + loss},
        }
    )


COUNTS = np.arange(30)


@pytest.mark.parametrize(
    ("model", "loss", "reason"),
    [("positive", "mse", "the model ends in softplus"), ("plain", "poisson", "the loss depends on more than")],
)
def test_a_model_or_loss_that_needs_real_values(tmp_path, model, loss, reason):
    with pytest.warns(fedkeel.RunWarning, match=f"The target is standardised.* but {reason}"):
        run(tmp_path, COUNTS, model, loss)
    assert not run(tmp_path, COUNTS, model, loss, standardize_target=True).summary["warnings"]


@pytest.mark.parametrize(("model", "loss"), [("plain", "huber"), ("hidden", "mse")])
def test_one_that_does_not(tmp_path, model, loss):
    assert not run(tmp_path, COUNTS, model, loss).summary["warnings"]


def test_a_target_in_its_own_units(tmp_path):
    result = run(tmp_path, COUNTS, "positive", standardize_target=False)
    x = torch.tensor((COUNTS - COUNTS.mean()) / COUNTS.std()).float()[:, None]
    assert result.predict(tmp_path / "a.csv")["prediction"].to_pylist() == pytest.approx(result.model(x).tolist())
    # No standardised target has errors of this size.
    assert result.history[0]["train_loss"] > 30


def test_ratings_that_were_read_as_classes(tmp_path):
    ratings = [10, 20, 50] * 10
    with pytest.warns(fedkeel.RunWarning, match="values 10, 20, 50 were read as classes"):
        run(tmp_path, ratings, loss="huber")
    with pytest.raises(fedkeel.Error, match=r"data\.standardize_target would be ignored"):
        run(tmp_path, ratings, loss="huber", standardize_target=False)
    assert not run(tmp_path, ratings, loss="huber", task="regression").summary["warnings"]


def test_converting_several_outputs_to_the_targets_units_gets_a_warning(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="each was converted to the target's units"):
        run(tmp_path, COUNTS, "pair", "gaussian", standardize_target=True).predict({"x": [0.5]})
    result = run(tmp_path, COUNTS, "pair", "gaussian", standardize_target=False)
    (found,) = result.predict({"x": [COUNTS.mean() / len(COUNTS)]}).to_pylist()
    assert [found["prediction_0"], found["prediction_1"]] == pytest.approx(result.model.bias.tolist(), abs=1e-5)


def test_a_loss_that_masks_a_marker_gets_a_warning(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="looks for a value that marks missing targets"):
        run(tmp_path, np.where(COUNTS == 7, -999, COUNTS), loss="masked")
    assert not run(tmp_path, 1e9 + 1e6 * COUNTS, loss="huber").summary["warnings"]
