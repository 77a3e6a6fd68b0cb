"""How runs end, and what their folders then hold."""

import json
import tomllib

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from zoo import Forward

import fedkeel
from fedkeel.config.general import EarlyStopping
from fedkeel.config.tables import read_tables, with_settings
from fedkeel.runs.opening import open_run
from fedkeel.runs.stopping import EarlyStopper
from support import affine, assert_same_bits, blobs, experiment_in, flat, mlp, scalars, seeded


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_folder_has_the_published_files_and_its_experiment_repeats_the_run(tmp_path):
    experiment = experiment_in(tmp_path, evaluate_every=4, algorithm={"name": "fedyogi"}, dtype="float64")
    result = fedkeel.run(experiment, tmp_path / "run")
    lines = [strict_json(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert lines == result.history
    assert [line["round"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["round"] for line in lines if "test_accuracy" in line] == [4, 6]
    assert all({"seconds", "bytes_up", "bytes_down", "train_loss"} <= line.keys() for line in lines)
    summary = strict_json((tmp_path / "run" / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (1, "finished", 6)
    assert summary["final"]["test_accuracy"] == lines[-1]["test_accuracy"]
    assert summary["versions"]["torch"] == torch.__version__
    saved = safetensors.torch.load_file(tmp_path / "run" / "model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float64}
    assert_same_bits(saved, result.model.state_dict())

    written = tomllib.loads((tmp_path / "run" / "experiment.toml").read_text())
    assert (written["horizon"], written["data"]["test_fraction"], written["server"]["beta2"]) == (6, 0.2, 0.99)
    assert_same_bits(fedkeel.run(tmp_path / "run" / "experiment.toml").weights, saved)


def test_scores_agree_with_scikit_learn():
    clients, tests = dict(zip("abc", blobs([30] * 3), strict=True)), dict(zip("abc", blobs([1500, 7, 40]), strict=True))
    result = fedkeel.fit(mlp(), clients, rounds=1, test=tests, local_lr=0.02)
    logits = {name: result.model(torch.tensor(x)).detach().double() for name, (x, _) in tests.items()}
    each = {name: accuracy_score(y, logits[name].argmax(1)) for name, (_, y) in tests.items()}
    y, everything = np.concatenate([y for _, y in tests.values()]), torch.cat(list(logits.values()))
    assert result.final["test_accuracy"] == pytest.approx(accuracy_score(y, everything.argmax(1)))
    assert result.final["test_loss"] == pytest.approx(log_loss(y, everything.softmax(1)))
    assert result.final["test_accuracy_mean"] == pytest.approx(np.mean(list(each.values())))
    assert (result.final["test_accuracy_worst"], result.final["test_worst_client"]) == min(
        (a, n) for n, a in each.items()
    )


def test_regression_reaches_least_squares_without_broadcasting_its_targets():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 3))
    y = x @ [1, -2, 0.5] + 3 + 0.1 * rng.standard_normal(60)
    clients = [(x[:20], y[:20]), (x[20:], y[20:])]
    result = fedkeel.fit(
        nn.Linear(3, 1), clients, "scaffold", rounds=300, local_batch_size=40, test=(x, y), loss=nn.MSELoss()
    )
    solution, squares, *_ = np.linalg.lstsq(np.c_[x, np.ones(60)], y)
    np.testing.assert_allclose(flat(result.model), solution, atol=1e-4)
    assert result.final["test_rmse"] == pytest.approx(np.sqrt(squares[0] / 60), rel=1e-4)


def test_types_survive():
    turns = nn.Buffer(torch.polar(torch.ones(6), torch.arange(6.0)))
    model = Forward(
        lambda m, x: m.net((torch.where(x, 1.0, -1.0) * m.turns).imag.double()), net=mlp(), turns=turns
    ).double()
    clients, loss = [(x > 0, y) for x, y in blobs([11, 20])], nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    result = fedkeel.fit(model, clients, rounds=1, loss=loss, device=torch.device("cpu"))
    assert torch.equal(result.model.turns, model.turns)
    assert (result.model.net[0].weight.dtype, loss.weight.dtype) == (torch.float64, torch.float32)


def test_a_weighted_loss_is_not_mistaken_for_the_plain_one():
    clients = blobs([30])
    plain, smoothed, weighted = (
        flat(fedkeel.fit(mlp(), clients, rounds=1, loss=nn.CrossEntropyLoss(**options)).model)
        for options in ({}, {"label_smoothing": 0.3}, {"weight": torch.tensor([1.0, 0.1, 5])})
    )
    assert torch.equal(plain, flat(fedkeel.fit(mlp(), clients, rounds=1).model))
    assert min((plain - smoothed).norm(), (plain - weighted).norm()) > 1e-3


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"local_lr": 1e30}, "no client's update was finite"),
        ({"local_lr": 0.7}, "loss grew"),
        ({"server_lr": 1e38}, "overflowed"),
    ],
)
def test_a_diverged_run_stops_early_with_its_last_finite_model(tmp_path, settings, reason):
    clients = [(x, x.sum(1)) for x, _ in blobs([30] * 3)]
    with pytest.warns(fedkeel.RunWarning, match=f"diverged in round .*{reason}.*Try a smaller local.lr"):
        result = fedkeel.fit(seeded(nn.Linear, 6, 1), clients, rounds=500, test=clients, out=tmp_path, **settings)
    opened = fedkeel.load(tmp_path)
    assert result.status == opened.status == "diverged"
    assert len(opened.history) == opened.summary["rounds"] < 20
    assert all(tensor.isfinite().all() for tensor in opened.weights.values())
    for line in [*(tmp_path / "metrics.jsonl").read_text().splitlines(), (tmp_path / "summary.json").read_text()]:
        strict_json(line)


def test_steady_growth_is_divergence_long_before_it_overflows(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="norm grew"):
        result = affine(scalars(tmp_path, [1], [0], x0=[1]), rounds=100, lr=11, steps=1)
    assert (result.status, len(result.history)) == ("diverged", 13)


def test_a_loss_that_ends_far_above_its_start_is_pointed_out():
    with pytest.warns(fedkeel.RunWarning, match="training loss ended at"):
        result = fedkeel.fit(seeded(nn.Linear, 6, 3), [(blobs([90])[0][0], np.arange(90) % 3)], rounds=3, local_lr=300)
    assert result.status == "finished"


def test_bad_clients_alone_in_their_rounds_are_not_divergence():
    clients = [(x * np.nan if i < 10 else x, y) for i, (x, y) in enumerate(blobs([10] * 20))]
    with pytest.warns(fedkeel.RunWarning, match="client 0"):
        assert fedkeel.fit(mlp(), clients, rounds=200, clients_per_round=1).status == "finished"


def test_early_stopping_keeps_the_best_model_and_survives_resume(tmp_path):
    rng = np.random.default_rng(0)
    clients = [(x, np.where(rng.random(40) < 0.4, rng.integers(3, size=40), y)) for x, y in blobs([40] * 3)]
    settings = {"early_stopping_patience": 4, "data_validation_fraction": 0.3, "local_lr": 0.1}
    result = fedkeel.fit(mlp(), clients, rounds=500, **settings)
    losses = [line["validation_loss"] for line in result.history]
    best = int(np.argmin(losses)) + 1
    assert (result.status, len(losses), result.summary["model_round"]) == ("early_stopped", best + 4, best)
    assert result.final["validation_loss"] == min(losses)
    plain = fedkeel.fit(mlp(), clients, rounds=best, data_validation_fraction=0.3, local_lr=0.1)
    assert_same_bits(result.weights, plain.weights)

    fedkeel.fit(mlp(), clients, rounds=best + 2, out=tmp_path, **settings)
    resumed = fedkeel.fit(mlp(), clients, rounds=500, out=tmp_path, resume=True, **settings)
    assert len(resumed.history) == best + 4
    assert_same_bits(resumed.weights, result.weights)


def test_own_files_are_copied_and_the_model_loads_without_the_originals(tmp_path):
    (tmp_path / "parts_of_net.py").write_text("from torch import nn\nLayer = nn.Linear\n")
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom parts_of_net import Layer\n"
        "def net(outputs):\n    return Layer(2, outputs)\n"
        "def rows(n):\n    x = torch.randn(n, 2)\n    return x, x.sum(1)\n"
        "def loss(outputs, y):\n    return (outputs[:, 0] - y).abs().mean()\n"
    )
    (tmp_path / "e.toml").write_text(
        'rounds = 40\n[data]\nname = "mine.py:rows"\nargs = {n = 200}\n'
        '[model]\nname = "mine.py:net"\nargs = {outputs = 1}\nloss = "mine.py:loss"\n'
    )
    result = fedkeel.run(tmp_path / "e.toml", tmp_path / "run")
    assert result.final["test_rmse"] < 0.1
    assert_same_bits(fedkeel.run(tmp_path / "e.toml").weights, result.weights)
    (tmp_path / "mine.py").unlink()
    (tmp_path / "parts_of_net.py").unlink()
    assert_same_bits(fedkeel.load(tmp_path / "run").model.state_dict(), result.weights)


@pytest.mark.parametrize(
    "name", ["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "scaffold", "admm", "feddyn"]
)
def test_the_defaults_train(name):
    assert (
        fedkeel.run({"rounds": 30, "data": {"name": "digits"}, "algorithm": {"name": name}}).final["test_accuracy"]
        > 0.88
    )


@pytest.mark.parametrize(
    "model",
    [{"name": "linear"}, {"name": "lenet"}, {"name": "cnn", "channels": [8, 8]}, {"name": "resnet", "width": 4}],
    ids=str,
)
def test_each_built_in_model_learns_digits(model):
    rounds = {"lenet": 12, "resnet": 3}.get(model["name"], 6)
    experiment = {
        "rounds": rounds,
        "data": {"name": "digits"},
        "partition": {"clients": 2},
        "model": model,
        "local": {"lr": 0.1},
    }
    assert fedkeel.run(experiment).final["test_accuracy"] > 0.8


@pytest.mark.slow
def test_the_2nn_reaches_97_percent_within_twice_the_published_87_rounds(shared):
    tables = with_settings(read_tables("mnist-2nn"), [f"data.path={shared / 'data' / 'mnist'}", "rounds=174"])
    with open_run(tables, None, False) as run:
        assert any(line["test_accuracy"] >= 0.97 for line in run.rounds())


def test_a_score_from_only_some_sites_neither_wins_nor_costs_patience():
    patience = EarlyStopper(EarlyStopping(patience=1))
    assert not patience.should_stop({"validation_loss": 1.0}, "first", 1)
    assert not patience.should_stop({"validation_loss": 0.1, "sites_unscored": 1}, "second", 2)
    assert patience.best == "first"


def test_pooled_operators_are_scored_without_the_attackers(tmp_path):
    path = scalars(tmp_path, [1.0, 1.0, 1.0], [-1.0, -3.0, -8.0])
    result = affine(path, "centralized", rounds=20, lr=0.5, attack={"name": "sign_flip", "clients": 1})
    assert (result.model.item(), result.final["residual"]) == pytest.approx((4, 4 - 2))
