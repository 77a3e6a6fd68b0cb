import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats
from torch import nn

import fedkeel
from support import affine, assert_same_bits, blobs, cli, experiment_in, mlp, scalars, untimed


def renyi_epsilon(noise, rate, rounds, delta=1e-5):
    """A second accountant: the divergence by quadrature, and the conversion of Balle et al. 2020, theorem 21."""

    def epsilon(order):
        def log_integrand(x):
            mixture = np.logaddexp(math.log(1 - rate + 1e-300), math.log(rate) + (2 * x - 1) / (2 * noise**2))
            return stats.norm.logpdf(x, scale=noise) + order * mixture

        grid = np.linspace(-12 * noise, order + 12 * noise, 4001)
        peak = (logs := log_integrand(grid)).max()
        divergence = (peak + math.log(integrate.simpson(np.exp(logs - peak), x=grid))) / (order - 1)
        return rounds * divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)

    return optimize.minimize_scalar(epsilon, bounds=(1.1, 80), method="bounded").fun


def exact_gaussian_epsilon(mu, delta=1e-5):
    """Balle and Wang 2018, theorem 8. No valid accountant can report less."""

    def excess(e):
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu) - delta

    return optimize.brentq(excess, 0, 200)


@pytest.fixture
def twenty(tmp_path):
    return scalars(tmp_path, [1.0] * 20, np.linspace(-1, 1, 20))


@pytest.fixture
def still(tmp_path):
    """Clients that never move, so that the model is nothing but noise."""
    np.savez(tmp_path / "still.npz", A=np.zeros((4, 600, 600), np.float32), b=np.zeros((4, 600)))
    return tmp_path / "still.npz"


@pytest.mark.parametrize(("noise", "per_round"), [(1.0, 2), (2.0, 10), (5.0, 20)])
def test_epsilon_agrees_with_a_second_accountant(twenty, noise, per_round):
    history = affine(twenty, rounds=30, steps=1, privacy={"noise": noise}, clients={"per_round": per_round}).history
    for round in (1, 7, 30):
        assert history[round - 1]["epsilon"] == pytest.approx(renyi_epsilon(noise, per_round / 20, round), rel=0.01)


def test_epsilon_is_a_close_upper_bound_on_the_exact_one(twenty):
    reported = affine(twenty, rounds=16, steps=1, privacy={"noise": 4.0}).final["epsilon"]
    assert 1 <= reported / exact_gaussian_epsilon(16**0.5 / 4) < 1.1


def test_noise_at_the_client_counts_its_own_visits_at_twice_the_clip(twenty):
    settings = {"rounds": 12, "steps": 1, "clients": {"per_round": 5}}
    visits = np.unique(affine(twenty, **settings).records["client"], return_counts=True)[1].max()
    private = affine(twenty, privacy={"noise": 6.0, "at": "client"}, **settings)
    assert private.final["epsilon"] == pytest.approx(renyi_epsilon(3.0, 1, visits), rel=0.01)


@pytest.mark.parametrize(
    ("at", "clients", "scale"),
    [
        ("server", {}, 1 / 4),
        ("server", {"per_round": 1}, 1),
        ("server", {"failure_rate": 1.0}, 1 / 4),
        ("client", {}, 1 / 4**0.5),
    ],
)
def test_the_noise_has_the_stated_scale_in_every_round(still, at, clients, scale):
    result = affine(still, rounds=9, steps=1, privacy={"noise": 3.0, "clip": 0.5, "at": at}, clients=clients)
    expected = 1.5 * scale
    assert [line["step_norm"] / 600**0.5 for line in result.history] == pytest.approx([expected] * 9, rel=0.1)
    assert stats.kstest(result.model.numpy() / (3 * expected), "norm").pvalue > 0.01


@pytest.mark.parametrize("algorithm", ["fedavg", {"name": "extragradient", "iterate": "average"}, "lippax_adaptive"])
@pytest.mark.parametrize("offset", [1e6, 1e200])
def test_no_client_moves_the_model_by_more_than_the_clip_over_the_cohort(tmp_path, algorithm, offset):
    def model(last):
        path, privacy = scalars(tmp_path, [0.0] * 4, [0.1, 0.2, 0.3, last], weights=[1, 1, 1, 50]), {"noise": 1.0}
        return affine(path, algorithm, rounds=1, server={"lr": 1.0}, privacy=privacy | {"clip": 0.2}).model.item()

    shift = abs(model(offset) - model(0))
    assert shift <= 0.2 / 4 + 1e-12
    # An update too large to measure is dropped, which is as private.
    assert shift > 0.02 or offset == 1e200


def test_cohorts_are_poisson_samples(tmp_path):
    # Each sampled client adds the same clipped amount, far above the noise, so a step counts them.
    path, privacy = scalars(tmp_path, [0.0] * 40, [100.0] * 40), {"noise": 0.01}
    history = affine(path, rounds=200, steps=1, clients={"per_round": 10}, privacy=privacy).history
    sizes = np.round([10 * line["step_norm"] for line in history])
    assert sizes.mean() == pytest.approx(10, abs=0.6)
    assert sizes.var() == pytest.approx(40 * 0.25 * 0.75, rel=0.3)
    assert {line["bytes_up"] for line in history} == {80}


@pytest.mark.parametrize("at", ["server", "client"])
def test_the_budget_lasts_for_the_horizon_and_stops_an_extension(tmp_path, at):
    experiment = experiment_in(tmp_path, privacy={"epsilon": 4.0, "at": at})
    fedkeel.run(experiment | {"rounds": 3, "horizon": 6}, tmp_path / "run")
    resumed, unbroken = fedkeel.run(experiment, tmp_path / "run", resume=True), fedkeel.run(experiment)
    assert_same_bits(resumed.weights, unbroken.weights)
    assert [line["epsilon"] for line in resumed.history] == [line["epsilon"] for line in unbroken.history]
    assert (resumed.status, 3.99 < resumed.final["epsilon"] <= 4) == ("finished", True)
    extended = fedkeel.run(experiment | {"rounds": 50}, tmp_path / "run", resume=True)
    assert (extended.status, len(extended.history)) == ("budget_spent", 6)


def test_a_given_noise_stops_at_the_budget(twenty):
    result = affine(twenty, rounds=100, steps=1, privacy={"noise": 5.0, "epsilon": 3.0})
    last = len(result.history)
    assert result.status == "budget_spent"
    assert renyi_epsilon(5, 1, last) <= 3 < renyi_epsilon(5, 1, last + 1) * 1.01


def test_secret_noise_differs_between_runs_and_not_within_one_that_is_resumed(tmp_path):
    experiment = experiment_in(tmp_path, privacy={"noise": 1.0, "secret": True}, horizon=6)
    fedkeel.run(experiment | {"rounds": 2}, tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    one, copy = (fedkeel.run(experiment, tmp_path / name, resume=True) for name in ("one", "copy"))
    assert untimed(one.history) == untimed(copy.history)
    assert one.history[0]["step_norm"] != fedkeel.run(experiment).history[0]["step_norm"]
    assert not any("seed" in item for item in one.summary["privacy"]["not_covered"])


def test_nothing_about_a_client_is_written_outside_the_checkpoint(tmp_path):
    experiment = experiment_in(tmp_path, privacy={"noise": 1.0}, clients={"per_round": 2})
    result = fedkeel.run(experiment | {"attack": {"name": "nan", "clients": 0}}, tmp_path / "run")
    assert result.records.num_rows == 0
    assert not {"train_loss", "clients", "accepted", "operator_calls", "worst_client"} & {*result.history[-1]}
    assert result.summary["data_sha256"] is None
    for path in (tmp_path / "run").rglob("*"):
        if path.is_file() and "checkpoint" not in path.parts:
            assert not any(f'"{name}"'.encode() in path.read_bytes() for name in ("elm", "fir", "oak")), path
    assert {path.name for path in (tmp_path / "run").iterdir()} <= {
        *("checkpoint", "experiment.toml", "metrics.jsonl", "model.safetensors", "summary.json", "report.html", ".lock")
    }


def test_batch_norm_is_refused_unless_it_stays_with_the_client():
    model, clients = mlp(nn.BatchNorm1d(16)), blobs([20, 20])
    with pytest.raises(fedkeel.Error, match="BatchNorm's statistics"):
        fedkeel.fit(model, clients, rounds=1, privacy_noise=1.0)
    result = fedkeel.fit(model, clients, rounds=1, privacy_noise=1.0, model_buffers="local")
    assert "each client's own model" in result.summary["privacy"]["not_covered"]
    assert not torch.equal(*(model[1].running_mean for model in result.models.values()))


def test_fitted_preprocessing_needs_the_users_word(tmp_path):
    (tmp_path / "rows.csv").write_text("age,ill\n" + "".join(f"{20 + i},{i % 2}\n" for i in range(60)))
    experiment = {"rounds": 1, "data": {"name": "table", "path": str(tmp_path / "rows.csv"), "target": "ill"}}
    with pytest.raises(fedkeel.Error, match="public_summaries = true"):
        fedkeel.run(experiment | {"privacy": {"epsilon": 1.0}})
    result = fedkeel.run(experiment | {"privacy": {"epsilon": 1.0, "public_summaries": True}})
    assert "the fitted preprocessing" in result.summary["privacy"]["not_covered"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"algorithm": {"name": "scaffold"}}, "its increments"),
        ({"algorithm": {"name": "lippax", "correct_drift": True}}, "its increments"),
        ({"algorithm": {"name": "fednova"}}, "step counts"),
        ({"algorithm": {"name": "gossip"}}, "no updates to a server"),
        ({"algorithm": {"name": "dual_averaging", "l1": 0.1}}, "Set local.steps"),
        ({"aggregator": {"name": "median"}}, "scaled for a sum"),
        ({"clients": {"weighting": "size"}}, "depends on clients' data"),
        ({"early_stopping": {}}, "scores that have no noise"),
        ({"privacy": {"clip": 1.0}}, "privacy.epsilon is required"),
        ({"privacy": {"epsilon": 1.0, "noise": 0.5}}, "in one round"),
    ],
)
def test_what_would_escape_the_guarantee_is_refused(tmp_path, changes, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.run(experiment_in(tmp_path, privacy={"noise": 1.0}) | changes)


def test_dual_averaging_without_a_regulariser_may_count_in_epochs(tmp_path):
    # With a batch that holds all of a client's rows, an epoch is a step.
    private = experiment_in(tmp_path, privacy={"noise": 0.1, "secret": False}, algorithm={"name": "dual_averaging"})
    epoch, step = (fedkeel.run(private | {"local": {key: 1, "batch_size": 1000}}) for key in ("epochs", "steps"))
    torch.testing.assert_close(epoch.weights, step.weights)


@pytest.mark.slow
def test_the_command_line_reports_a_spent_budget(tmp_path):
    done = cli("run", "digits", "--set", "privacy.epsilon=2", "--set", "privacy.noise=4", "--out", tmp_path / "run")
    assert (done.returncode, "privacy budget was spent" in done.stdout, "absl" in done.stderr) == (0, True, False)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["status"] == "budget_spent"


@pytest.mark.parametrize("own", [{"model_personal": ["2"]}, {"algorithm": "ditto"}])
def test_a_client_whose_own_state_is_spoilt_still_sends_its_noise(own):
    x, y = blobs([20])[0]
    x[3] = np.nan
    result = fedkeel.fit(mlp(), [(x, y)], rounds=1, privacy_noise=50.0, privacy_at="client", **own)
    assert result.history[0]["step_norm"] > 50
    assert all(parameter.isfinite().all() for parameter in result.models["0"].parameters())
