"""Fairness, the worst client or task, and the GAN, against formulas and a general solver."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.core import streams
from fedkeel.core.training import Work
from fedkeel.problems.games.gan import energy_distance
from fedkeel.runs.opening import open_run
from support import assert_same_bits, experiment_in

CORRECTED = {"name": "extragradient", "correct_drift": True}
RNG = np.random.default_rng(0)
CLIENT = np.repeat([0, 1, 2, 3], [60, 100, 40, 40])
# Client 0 has only group 0, and client 1 only group 1. Group 0's positives are the harder to tell.
GROUP = np.where(CLIENT < 2, CLIENT, RNG.integers(2, size=240))
Y = (RNG.random(240) < 0.25 + 0.35 * GROUP).astype(int)
X = np.stack([RNG.standard_normal(240) + 1.5 * Y, GROUP - 0.5], 1)


def on_rows(folder, game, rounds=1, arrays=None, **tables):
    np.savez(folder / "rows.npz", **{"x": X, "y": Y, "client": CLIENT, "group": GROUP} | (arrays or {}))
    data = {"name": "arrays", "path": str(folder / "rows.npz"), "test_fraction": 0.0}
    common = {"dtype": "float64", "model": {"name": "linear"}, "algorithm": CORRECTED, "evaluate_every": rounds}
    return {"rounds": rounds, "data": data, "game": game, **common, **tables}


def mean_operator(experiment, point, by_batches):
    """Over every client: from one epoch of the oracle's batches, or from a pass over all rows."""
    with open_run(read_tables(experiment), None, False) as run:
        problem, rows, values = run.problem, run.problem.clients.rows, []
        for client in range(len(rows)):
            one = np.array([client])
            work = Work(one, np.ones(1), problem.clients.steps_per_epoch[one], streams.derive(1, one))
            oracle, at = problem.trainer.oracle(work, {}), torch.tensor(point)[None]
            batches = [oracle(at, batch)[1] for batch in range(work.steps[0])]
            values.append(torch.cat(batches).mean(0) if by_batches else problem.trainer.gradients(work, at, {})[1][0])
    return rows @ torch.stack(values).numpy() / rows.sum()


@pytest.mark.parametrize("by_batches", [True, False])
@pytest.mark.parametrize("rate", ["error", "false_negative", "false_positive", "positive"])
def test_the_fair_operator_is_the_pooled_lagrangians_though_batches_lack_a_group(rate, by_batches, tmp_path):
    weights, high, low, centre = np.array([0.8, 0.4, -0.5]), np.array([0.3, 0.1]), np.array([0.05, 0.2]), 0.3
    inputs = np.column_stack([X, np.ones(len(X))])
    p = expit(inputs @ weights)
    counts = {"false_negative": Y == 1, "false_positive": Y == 0}.get(rate, Y >= 0)
    flip = np.ones(len(Y)) if rate == "positive" else 1 - 2 * Y
    members = [counts & (g == GROUP) for g in (0, 1)]
    rates = np.array([((flip * (p - 0.5)) > 0)[rows].mean() for rows in members])
    slopes = np.array([(inputs * (flip * p * (1 - p))[:, None])[rows].mean(0) for rows in members])
    excess = rates - centre - (high - low).sum()
    model = inputs.T @ (p - Y) / len(Y) + (high - low) @ slopes
    game, tables = {"name": "fair", "equal": rate, "bound": 0.1}, {"local": {"batch_size": 20}}
    experiment = on_rows(tmp_path, game, model={"name": "linear", "loss": "bce"}, **tables)
    found = mean_operator(experiment, np.concatenate([weights, high, low, [centre]]), by_batches)
    assert np.allclose(found, np.concatenate([model, 0.05 - excess, 0.05 + excess, [(low - high).sum()]]))


def missed(result, rows):
    return 1 - result.predict(X[rows])["prediction"].to_numpy().mean()


@pytest.mark.slow
def test_the_gap_settles_at_its_bound(tmp_path):
    local, game = {"lr": 0.5, "steps": 2, "batch_size": 100}, {"name": "fair", "bound": 0.1}
    plain = fedkeel.run(on_rows(tmp_path, None, 40, local=local))
    fair = fedkeel.run(on_rows(tmp_path, game, 100, {"client": np.arange(240) // 60}, local=local))
    before, after = (missed(r, (Y == 1) & (GROUP == 0)) - missed(r, (Y == 1) & (GROUP == 1)) for r in (plain, fair))
    assert before > 0.25 and after == pytest.approx(0.1, abs=0.06)
    assert fair.final["train_false_negative_gap"] == pytest.approx(after)
    assert list(fair.weights) == ["1.weight", "1.bias"]


@pytest.mark.slow
@pytest.mark.parametrize("over", ["client", "group", "output"])
def test_the_worst_loss_is_the_least_possible(over, tmp_path):
    x = X[:, :1]
    y = np.stack([x[:, 0] * (1 + CLIENT / 2) + GROUP, X[:, 1] * 3], 1)[:, : 1 + (over == "output")]
    parts = {"client": CLIENT, "group": GROUP}.get(over)

    def losses(weights):
        errors = np.square(x * weights[: y.shape[1]] + weights[y.shape[1] : 2 * y.shape[1]] - y)
        return errors.mean(0) if parts is None else np.bincount(parts, errors[:, 0]) / np.bincount(parts)

    below = {"type": "ineq", "fun": lambda v: v[-1] - losses(v)}
    best = minimize(lambda v: v[-1], np.ones(2 * y.shape[1] + 1), method="SLSQP", constraints=below, tol=1e-10).fun
    tables = {"local": {"lr": 0.06, "steps": 3, "batch_size": 100}, "rates": {"adversary.weights": 2}}
    result = fedkeel.run(on_rows(tmp_path, {"name": "worst", "over": over}, 70, {"x": x, "y": y}, **tables))
    reached = losses(torch.cat([part.flatten() for part in result.weights.values()]).numpy()).max()
    assert reached == pytest.approx(best, rel=0.02)
    assert result.final[f"train_loss_worst_{over}"] == pytest.approx(reached)
    assert float(result.adversary["weights"].sum()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("game", "model", "kernels"),
    [
        ({"name": "fair", "equal": ["false_negative", "positive"]}, {"name": "mlp", "hidden": [5], "dropout": 0.2}, 2),
        ({"name": "worst", "over": "class"}, {"name": "lenet"}, 2),
        ({"name": "gan", "latent": 3, "hidden": [4]}, {"name": "mlp", "hidden": [5]}, 1),
    ],
)
def test_every_kernel_gives_the_plain_loops_result(game, model, kernels, tmp_path):
    arrays = {"x": np.random.default_rng(1).random((240, 1, 16, 16))} if model["name"] == "lenet" else {}
    tables = {"model": model, "local": {"batch_size": 45}}
    loop, *others = (
        fedkeel.run(on_rows(tmp_path, game, 1, arrays, engine={"kernel": kernel}, **tables))
        for kernel in ("loop", "batched", "stack")[: kernels + 1]
    )
    for other in others:
        torch.testing.assert_close(other.weights | other.adversary, loop.weights | loop.adversary, rtol=0, atol=1e-12)
        assert other.final == pytest.approx(loop.final)


@pytest.mark.parametrize("game", [{"name": "fair"}, {"name": "worst"}, {"name": "gan", "latent": 2}])
def test_a_game_resumes_and_loads(game, tmp_path):
    tables = {"model": {"name": "mlp", "hidden": [4]}, "clients": {"per_round": 3, "failure_rate": 0.2}}
    experiment = on_rows(tmp_path, game, 4, local={"steps": 2}, horizon=4, **tables)
    whole = fedkeel.run(experiment)
    fedkeel.run(experiment | {"rounds": 2}, out=tmp_path / "run")
    fedkeel.run(experiment, out=tmp_path / "run", resume=True)
    loaded = fedkeel.load(tmp_path / "run")
    assert_same_bits(loaded.model.state_dict() | loaded.adversary, whole.weights | whole.adversary)
    assert_same_bits(loaded.weights, whole.weights)
    assert loaded.predict(X[:5]) == whole.predict(X[:5])


def test_other_groups_are_other_data(tmp_path):
    fedkeel.run(on_rows(tmp_path, {"name": "fair"}), out=tmp_path / "run")
    with pytest.raises(fedkeel.Error, match="groups"):
        fedkeel.run(on_rows(tmp_path, {"name": "fair"}, 2, {"group": 1 - GROUP}), out=tmp_path / "run", resume=True)


@pytest.mark.parametrize("dropped", [[], ["sex"]])
def test_a_tables_group_column_scores_any_run_whether_or_not_it_is_an_input(dropped, tmp_path):
    for name, rows in (("own", slice(0, None, 2)), ("held", slice(1, None, 2))):
        lines = [
            f"{x:.4f},{'FM'[g]},{('no', 'yes')[y]}" for x, g, y in zip(X[rows, 0], GROUP[rows], Y[rows], strict=True)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["score,Sex,hired", *lines]))
    data = {"name": "table", "path": tmp_path / "own.csv", "test_path": tmp_path / "held.csv", "target": "hired"}
    experiment = {"rounds": 3, "data": data | {"group": "sex", "drop": dropped}, "model": {"name": "linear"}}
    result = fedkeel.run(experiment | {"local": {"lr": 0.5}})
    assert result.weights["1.weight"].shape[1] == (1 if dropped else 3)
    said, true, group = np.array(result.predict(tmp_path / "held.csv")["prediction"]) == "yes", Y[1::2], GROUP[1::2]
    wrong = said != true
    rates = {"error": (wrong, True), "positive": (said, True)}
    rates |= {"false_negative": (wrong, true == 1), "false_positive": (wrong, true == 0)}
    for rate, (event, counts) in rates.items():
        women, men = (event[counts & (group == g)].mean() for g in (0, 1))
        assert result.final[f"test_{rate}_gap"] == pytest.approx(abs(women - men))
    assert result.final["test_accuracy_worst_group"] == pytest.approx(min(1 - wrong[group == g].mean() for g in (0, 1)))
    with pytest.raises(fedkeel.Error, match=r"gender.*data\.group"):
        fedkeel.run(experiment | {"data": data | {"group": "gender"}})


def test_an_ordinary_model_stays_within_its_constraints_and_reports_its_residual(tmp_path):
    constraints = [{"name": "box", "on": "*.weight", "lower": 0, "upper": 0.3}]
    tables = {"constraints": constraints, "model": {"name": "linear", "loss": "bce"}, "algorithm": {"name": "scaffold"}}
    result = fedkeel.run(on_rows(tmp_path, None, 40, local={"lr": 1.0, "steps": 2, "batch_size": 100}, **tables))

    def loss(v):
        return np.logaddexp(0, (1 - 2 * Y) * (X @ v[:2] + v[2])).mean()

    best = minimize(loss, np.zeros(3), bounds=[(0, 0.3), (0, 0.3), (None, None)], tol=1e-12).x
    assert np.allclose(torch.cat([part.flatten() for part in result.weights.values()]), best, atol=1e-4)
    assert result.final["residual"] < 1e-4 < result.final["stability"]


def test_the_energy_distance_of_two_pairs_of_points():
    # Across the pairs the distances are 3, 7, 2 and 6. Within them, 1 and 4.
    assert energy_distance(torch.tensor([[0.0], [1]]), torch.tensor([[3.0], [7]])) == pytest.approx(2 * 4.5 - 1 - 4)


@pytest.mark.slow
def test_a_gan_learns_where_all_its_clients_rows_lie(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((240, 2)) * 0.5 + [2, -1]
    tables = {"local": {"lr": 0.1, "steps": 5, "batch_size": 30}, "algorithm": {"name": "extragradient"}}
    result = fedkeel.run(on_rows(tmp_path, {"name": "gan", "latent": 2, "hidden": [16]}, 100, {"x": x}, **tables))
    made = result.predict(rng.standard_normal((500, 2))).to_pandas().to_numpy()[:, 1:]
    # The last generator circles the data, and the first stood near 0.
    assert np.allclose(made.mean(0), [2, -1], atol=0.4) and np.allclose(made.std(0), 0.5, atol=0.3)


@pytest.mark.slow
def test_the_fairness_example_halves_the_gap_on_adult(shared):
    fair = read_tables("fair-adult").values
    fair["data"]["path"] = str(shared / "data" / "adult")
    plain = fair | {"game": None, "algorithm": {"name": "fedavg"}}
    fair, plain = (fedkeel.run(experiment).final for experiment in (fair, plain))
    assert fair["test_false_negative_gap"] < plain["test_false_negative_gap"] / 2
    assert fair["test_accuracy"] > plain["test_accuracy"] - 0.01


@pytest.mark.parametrize(
    ("game", "arrays", "message"),
    [
        ({"name": "fair"}, {"group": 0 * GROUP}, "two groups or more"),
        ({"name": "fair"}, {"y": X[:, 0]}, "needs a classifier"),
        ({"name": "fair"}, {"y": CLIENT}, "with 4 classes"),
        ({"name": "fair"}, {"group": GROUP[1:]}, "group should have one id for each of 240 rows"),
        ({"name": "fair", "equal": "false_negatives"}, {}, "Did you mean false_negative"),
        ({"name": "fair", "bound": -0.1}, {}, "bound should be"),
        ({"name": "worst", "over": "output"}, {}, "several targets"),
        ({"name": "worst", "over": "class"}, {"y": X[:, 0]}, "one label a row"),
        ({"name": "worst"}, {"client": 0 * CLIENT}, "two of them or more"),
        ({"name": "gan"}, {"x": CLIENT[:, None]}, "rows of floats"),
        ({"name": "fairness"}, {}, "Did you mean fair"),
    ],
)
def test_refused_before_training(game, arrays, message, tmp_path):
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.run(on_rows(tmp_path, game, 1, arrays))


@pytest.mark.parametrize("algorithm", ["local", "centralized", "admm", "ssf", "dual_averaging", "gossip"])
def test_other_kinds_of_algorithm_play_or_say_why_not(algorithm, tmp_path):
    experiment = experiment_in(tmp_path, game={"name": "worst"}, algorithm={"name": algorithm}, rounds=2)
    if algorithm == "ssf":
        with pytest.raises(fedkeel.Error, match="constraints"):
            fedkeel.run(experiment)
    else:
        first, second = (line["test_loss_worst_client"] for line in fedkeel.run(experiment).history)
        assert second < first


@pytest.mark.parametrize("game", [None, {"name": "worst", "over": "group"}])
def test_an_excluded_clients_rows_count_in_no_measure(game, tmp_path):
    tables = {"clients": {"exclude": [3]}, "local": {"steps": 1, "batch_size": 100}}
    experiment = on_rows(tmp_path, game, **tables)
    experiment["data"]["test_fraction"] = 0.2
    sound = fedkeel.run(experiment).final
    on_rows(tmp_path, game, arrays={"x": np.where(CLIENT[:, None] == 3, 50 * X, X)})
    assert {"residual", "stability", "test_loss_worst_group"} <= sound.keys()
    assert fedkeel.run(experiment).final == pytest.approx(sound)


def test_groups_come_as_a_third_array_in_python():
    clients = [(X[rows], Y[rows], np.array(["f", "m"])[GROUP[rows]]) for rows in (CLIENT == 0, CLIENT == 1)]
    model, settings = torch.nn.Linear(2, 2), {"rounds": 2, "game_name": "fair"}
    result = fedkeel.fit(model, clients, test=(X[::-1], Y[::-1], list(np.array(["f", "m"])[GROUP[::-1]])), **settings)
    said = result.predict(X)["prediction"].to_numpy()
    assert result.final["test_positive_gap"] == pytest.approx(abs(said[GROUP == 0].mean() - said[GROUP == 1].mean()))
    for changed, test, message in (
        ([clients[0], (X, Y)], None, "Client 1 should be"),
        ([clients[0], (X, Y, GROUP[1:])], None, "one group for each row"),
        (clients, (X, Y), "or neither"),
    ):
        with pytest.raises(fedkeel.Error, match=message):
            fedkeel.fit(model, changed, test=test, **settings)
