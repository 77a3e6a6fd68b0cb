"""Operators and min-max losses that users bring."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedkeel
from support import assert_same_bits, blobs, experiment_in, mlp, seeded, untimed

TURN = torch.tensor([[0.5, 1.0], [-1.0, 0.5]], dtype=torch.float64)
POINTS = [np.random.default_rng(i).standard_normal((rows, 2)) + i for i, rows in enumerate((7, 12, 3))]
MEAN = torch.from_numpy(np.concatenate(POINTS).mean(0))
ZEROS = torch.zeros(2, dtype=torch.float64)
EXACT = {"algorithm_correct_drift": True, "local_batch_size": 20, "local_steps": 3, "local_lr": 0.2}


def turning(x, batch):
    return TURN @ x - batch.mean(0)


def by_autograd(x, batch):
    (gradient,) = torch.autograd.grad(x.requires_grad_() @ batch.mean(0), x)
    return TURN @ x - gradient


@pytest.mark.parametrize(
    ("operator", "kernel"), [(turning, "batched"), pytest.param(by_autograd, "loop", marks=pytest.mark.slow)]
)
def test_an_operator_reaches_its_root(operator, kernel):
    root = torch.linalg.solve(TURN, MEAN)
    result = fedkeel.solve(operator, ZEROS, POINTS, rounds=30, solution=root, **EXACT)
    assert torch.allclose(result.model, root, atol=1e-3)
    assert result.summary["kernel"].startswith(kernel) and not ZEROS.any()
    each = torch.stack([turning(result.model, torch.from_numpy(rows)) for rows in POINTS])
    assert result.final["distance"] == pytest.approx(float((result.model - root).norm() / root.norm()))
    assert result.final["residual"] == pytest.approx(float((TURN @ result.model - MEAN).norm()))
    assert result.final["stability"] == pytest.approx(each.norm(dim=1).numpy().std())


@pytest.mark.slow
def test_a_min_max_loss_reaches_its_saddle_in_a_ball():
    def loss(u, v, batch):
        return u @ u / 2 + v @ (batch.mean(0) - u)

    # u answers with v, and v then maximises <v, mean> - |v|^2 / 2 within its ball.
    ball = [{"name": "ball", "on": "adversary", "radius": 0.5}]
    result = fedkeel.solve(loss, ZEROS, POINTS, adversary=ZEROS, rounds=30, constraints=ball, **EXACT)
    for player in (result.model, result.adversary["x"]):
        assert torch.allclose(player, MEAN / MEAN.norm() / 2, atol=2e-3)


def robust(model, shift, batch):
    return nn.functional.cross_entropy(model(batch[0] + shift(batch[0])), batch[1])


def test_batched_clients_give_the_plain_loops_result_with_batch_norm_and_dropout():
    clients, model = blobs([21, 12, 9, 4, 1]), mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)).double()
    settings = {"adversary": seeded(nn.Linear, 6, 6), "test": clients[0], "rounds": 2, "local_batch_size": 5}
    batched, loop = (fedkeel.solve(robust, model, clients, engine_kernel=k, **settings) for k in ("batched", "loop"))
    torch.testing.assert_close(batched.weights | batched.adversary, loop.weights | loop.adversary)
    assert batched.final == pytest.approx(loop.final)
    assert batched.weights.keys() == model.state_dict().keys() and batched.weights["1.running_mean"].any()


@pytest.mark.slow
def test_random_draws_follow_the_seed_and_a_run_resumes(tmp_path):
    def noisy(x, batch):
        return turning(x, batch) + torch.randn_like(x)

    whole, other = (fedkeel.solve(noisy, ZEROS, POINTS, rounds=4, seed=seed, **EXACT) for seed in (0, 1))
    fedkeel.solve(noisy, ZEROS, POINTS, rounds=2, horizon=4, out=tmp_path, **EXACT)
    with pytest.raises(fedkeel.Error, match="has changed"):
        fedkeel.solve(lambda x, b: -noisy(x, b), ZEROS, POINTS, rounds=4, out=tmp_path, resume=True, **EXACT)
    fedkeel.solve(noisy, ZEROS, POINTS, rounds=4, out=tmp_path, resume=True, **EXACT)
    assert torch.equal(fedkeel.load(tmp_path).model, whole.model) and not torch.equal(whole.model, other.model)


def test_a_game_from_a_file_resumes_loads_and_predicts(tmp_path):
    (tmp_path / "game.py").write_text(
        "import torch\n"
        "def shift(): return torch.zeros(6)\n"
        "def loss(model, shift, batch, scale):\n"
        "    return torch.nn.functional.cross_entropy(model(batch[0] + scale * shift), batch[1])\n"
    )
    game = {"name": f"{tmp_path}/game.py:loss", "adversary": f"{tmp_path}/game.py:shift", "args": {"scale": 2}}
    box = {"name": "box", "on": "adversary", "lower": -0.01, "upper": 0.01}
    experiment = experiment_in(tmp_path, game=game | {"predicts": True}, constraints=[box], rates={"adversary": 3})
    whole = fedkeel.run(experiment)
    fedkeel.run(experiment | {"rounds": 3, "horizon": 6}, out=tmp_path / "run")
    saved = tmp_path / "run" / "experiment.toml"
    saved.write_text(saved.read_text().replace("rounds = 3", "rounds = 6"))
    fedkeel.run(saved, out=tmp_path / "run", resume=True)
    (tmp_path / "game.py").unlink()
    loaded = fedkeel.load(tmp_path / "run")
    assert_same_bits(loaded.weights | loaded.adversary, whole.weights | whole.adversary)
    assert untimed(loaded.history) == untimed(whole.history)
    assert 0 < loaded.adversary["x"].abs().max() <= 0.01
    plain = nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    safetensors.torch.load_model(plain, tmp_path / "run" / "model.safetensors")
    x = blobs([9])[0][0]
    assert loaded.predict(x)["prediction"].to_pylist() == plain(torch.from_numpy(x)).argmax(1).tolist()


def test_an_operator_from_a_file_uses_every_row(tmp_path):
    (tmp_path / "game.py").write_text("def pull(x, batch): return x - batch[0].mean(0)[:2]\n")
    game, local = {"name": f"{tmp_path}/game.py:pull", "start": [0, 0]}, {"lr": 1.0, "batch_size": 40}
    experiment = experiment_in(tmp_path, game=game, rounds=1, local=local)
    with pytest.raises(fedkeel.Error, match=r"model\.name would be ignored"):
        fedkeel.run(experiment)
    fedkeel.run(experiment | {"model": None}, out=tmp_path / "run")
    again = fedkeel.run(tmp_path / "run")
    assert np.allclose(again.model, np.load(tmp_path / "rows.npz")["x"].mean(0)[:2], atol=1e-6)


LINEAR = nn.Linear(2, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x, batch: x - batch, {}, r"shape of x, \[2\].*not shape \[12, 2\]"),
        (lambda x, batch: x.sum(), {}, r"not shape \[\]"),
        (lambda x, batch: None, {}, "not a NoneType"),
        (lambda x, batch: 1 / 0, {}, r"ZeroDivisionError.*test_own_games"),
        (lambda u, v, batch: u * v, {"adversary": ZEROS}, r"one number.*not shape \[2\]"),
        (lambda u, v, batch: batch.mean(), {"adversary": ZEROS}, "neither player"),
        (lambda u, v, batch: LINEAR(batch.float()).mean(), {"adversary": ZEROS}, "not being trained"),
        (turning, {"start": LINEAR}, "needs an adversary"),
        (turning, {"start": LINEAR, "adversary": LINEAR}, "share a parameter"),
        (turning, {"start": [0, np.nan]}, "only finite"),
        (turning, {"solution": [1.0]}, r"solution has shape \[1\]"),
        (turning, {"test": POINTS[0]}, "test would be ignored"),
        (turning, {"data_test_fraction": 0.5}, "would be ignored"),
        (turning, {"engine_kernel": "stack"}, "cannot be .stack. in this game"),
        (by_autograd, {"engine_kernel": "batched"}, "cannot run this game"),
        (turning, {"algorithm": fedkeel.ADMM(solver="lbfgs")}, "minimises a loss"),
        ("turning", {}, "should be a function"),
    ],
)
def test_refused_before_training(function, arguments, message):
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.solve(function, clients=POINTS, rounds=1, **{"start": ZEROS} | arguments)
