import json

import numpy as np
import pytest

import fedkeel
from fedkeel.cli.studies import read_ranges
from fedkeel.config import catalogue
from fedkeel.config.tables import read_tables
from fedkeel.studies.candidates import check_candidates
from fedkeel.studies.measure import Measure
from fedkeel.studies.spaces import search_spaces
from support import QUADRATICS, blobs, experiment_in, scalars

OWN = """
from dataclasses import dataclass
import fedkeel

@dataclass(frozen=True, kw_only=True)
class Mine(fedkeel.FedAvg):
    pull: float = 0.2
    beta: float = 0.5
    off: float = 0.0
    times: int = 2

    def check(self):
        if self.pull > 1:
            raise ValueError("too strong")
"""


def line(folder, lr, rounds=8):
    """One client with the gradient x - 1, from x = 0. The residual in round t is |1 - local.lr * server.lr|^t."""
    data = {"name": "affine", "path": str(scalars(folder, [1.0], [-1.0]))}
    return {"rounds": rounds, "dtype": "float64", "data": data, "local": {"lr": lr, "steps": 1}}


def test_the_search_nears_the_known_best_rate_prunes_and_writes_what_repeats_it(tmp_path):
    tuning = fedkeel.tune(line(tmp_path, 0.01), trials=16, out=tmp_path / "out", workers=1)
    steps = [trial.settings["local.lr"] * trial.settings["server.lr"] for trial in tuning.trials]
    assert steps[0] == 0.01
    for trial, step in zip(tuning.trials, steps, strict=True):
        assert trial.score == pytest.approx(abs(1 - step) ** trial.rounds, abs=1e-15)
    assert tuning.best.number == np.argmin(np.abs(1 - np.array(steps)))
    assert abs(1 - steps[tuning.best.number]) < 0.5
    pruned = [trial for trial in tuning.trials if trial.status == "pruned"]
    assert pruned and all(trial.rounds < 8 for trial in pruned)
    assert fedkeel.run(tmp_path / "out" / "best.toml").final == tuning.result.final
    assert tuning.result.final["residual"] == tuning.best.score


def test_diverging_trials_are_survived_even_the_first(tmp_path):
    tuning = fedkeel.tune(line(tmp_path, 1e200), trials=6, search={"local.lr": [1e200, 0.5], "server.lr": None})
    assert tuning.trials[0].status == "diverged"
    assert (tuning.best.settings, tuning.best.score) == ({"local.lr": 0.5}, 2**-8)
    with pytest.warns(fedkeel.RunWarning, match="diverged"):
        hopeless = fedkeel.tune(line(tmp_path, 1e200), trials=2, search={"local.lr": (1e199, 1e201)})
    assert hopeless.result.status == "diverged" and "No trial" in hopeless.notes[0]


def test_with_a_target_the_soonest_trial_wins(tmp_path):
    # 0.2^40 and 0.1^40 both leave x at exactly 1, so the last residuals tie.
    experiment, search = line(tmp_path, 0.8, rounds=40), {"local.lr": [0.9], "server.lr": None}
    assert fedkeel.tune(experiment, trials=2, search=search).best.number == 0
    soonest = fedkeel.tune(experiment, trials=2, search=search, target=2e-6)
    assert [trial.reached for trial in soonest.trials] == [10, 6] and soonest.best.number == 1


def test_test_rows_play_no_part_in_the_choice(tmp_path):
    (x, y), (x_test, y_test) = blobs([60, 20])
    found = []
    for shift in (0, 1):
        np.savez(tmp_path / "rows.npz", x=x, y=y, x_test=x_test, y_test=(y_test + shift) % 3)
        experiment = {"rounds": 2, "data": {"name": "arrays", "path": str(tmp_path / "rows.npz")}}
        small = {"model": {"name": "linear"}, "partition": {"name": "iid", "clients": 2}}
        found.append(fedkeel.tune(experiment | small, trials=5, workers=1))
    assert found[0].trials == found[1].trials and found[0].best == found[1].best
    assert found[0].result.final["test_accuracy"] > 0.6 > 0.3 > found[1].result.final["test_accuracy"]
    assert found[0].metric == "validation_accuracy" and found[0].experiment["data"]["validation_fraction"] == 0.1


def test_a_search_that_was_cut_anywhere_or_extended_takes_the_same_course(tmp_path):
    experiment, out = line(tmp_path, 0.01, rounds=4), tmp_path / "out"
    whole = fedkeel.tune(experiment, trials=14, workers=1)
    fedkeel.tune(experiment, trials=11, out=out, workers=1)
    lines = (out / "trials.jsonl").read_text().splitlines(keepends=True)
    # As if trial 10 had ended before trials 8 and 9. Its error shows that it is not run again.
    (out / "trials.jsonl").write_text("".join(lines[:8]) + json.dumps(json.loads(lines[10]) | {"error": "kept"}))
    resumed = fedkeel.tune(experiment, trials=14, out=out, workers=1).trials
    assert resumed[10].error == "kept"
    assert resumed[:10] + resumed[11:] == whole.trials[:10] + whole.trials[11:]

    for changes, message in [({"search": {"server.lr": None}}, "server.lr"), ({"target": 0.1}, "target")]:
        with pytest.raises(fedkeel.Error, match=f"cannot be resumed.*{message}"):
            fedkeel.tune(experiment, out=out, **changes)
    (out / "trials.jsonl").write_text("[1]")
    with pytest.raises(fedkeel.Error, match=r"trials\.jsonl is corrupt"):
        fedkeel.tune(experiment, out=out)
    scalars(tmp_path, [2.0], [-1.0])
    with pytest.raises(fedkeel.Error, match="data has changed"):
        fedkeel.tune(experiment, out=out)


def test_the_users_own_algorithm_gets_a_space_from_its_fields_and_may_refuse_a_trial(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    experiment = line(tmp_path, 0.1, rounds=1) | {"algorithm": {"name": f"{tmp_path}/mine.py:Mine"}}
    trials = fedkeel.tune(experiment, trials=12, workers=1).trials
    assert set(trials[1].settings) == {"local.lr", "server.lr", "algorithm.args.pull", "algorithm.args.beta"}
    assert all(trial.settings["algorithm.args.beta"] < 1 for trial in trials)
    too_strong = [trial.settings["algorithm.args.pull"] > 1 for trial in trials]
    assert any(too_strong) and [trial.status == "failed" for trial in trials] == too_strong


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ({"name": "fedadam"}, {"local.lr", "server.lr", "server.tau"}),
        ({"name": "fedprox"}, {"local.lr", "server.lr", "algorithm.mu"}),
        ({"name": "ditto"}, {"local.lr", "server.lr", "algorithm.lam"}),
        ({"name": "balance"}, {"local.lr", "algorithm.radius", "algorithm.step"}),
        ({"name": "ssf"}, {"local.lr", "server.lr"}),
        ({"name": "admm", "solver": "lbfgs"}, {"algorithm.rho"}),
    ],
)
def test_the_usual_keys(table, keys):
    tables = read_tables({"rounds": 1, "data": {"name": "affine", "path": str(QUADRATICS)}, "algorithm": table})
    assert set(search_spaces(check_candidates(tables, {"it": {}}, None, True)[0], {})[0]) == keys


@pytest.mark.slow
def test_every_algorithm_can_be_compared_and_tuned_on_the_same_rows(tmp_path):
    experiment = experiment_in(tmp_path, rounds=1, partition={"name": "iid", "clients": 2}, local={"steps": 3})
    experiment["engine"] = {"kernel": "loop"}
    # This model has no BatchNorm.
    names = [name for name in catalogue.algorithms() if name != "fedbn"]
    comparison = fedkeel.compare(experiment, names, seeds=1, tune=True, trials=2, workers=1, out=tmp_path / "out")
    assert len({run.summary["data_sha256"] for (run,) in comparison.runs.values()}) == 1
    assert all("local.lr" in run.settings for (run,) in comparison.runs.values())
    assert "failed" not in "".join(journal.read_text() for journal in tmp_path.glob("out/*/*/trials.jsonl"))


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (["local.lrr=0.1:1"], "Did you mean lr"),
        (["server.beta1=0.1:0.9"], "ignored by fedavg"),
        (["local.lr=1:0.1"], "from a low to a higher"),
        (["local.lr=a:b"], "from a low to a higher"),
        (["local.lr=-1,-2"], "greater than 0"),
        (["local.lr"], "--search takes"),
        (["data.test_fraction=0.1,0.2"], "not be comparable"),
        (["local.momentum="], "not searched anyway"),
        (["local.lr=", "server.lr="], "nothing to tune"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(tmp_path, search, message):
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.tune(line(tmp_path, 0.1, rounds=1), search=read_ranges(search), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_ranges_are_read_from_the_command_line():
    found = read_ranges(["a=1e-3:.5", "b=1:4", "c=sgd, adam", "d=true,2", "e="])
    assert found == {"a": (0.001, 0.5), "b": (1, 4), "c": ["sgd", "adam"], "d": [True, 2], "e": None}


def test_whole_ends_give_whole_numbers_only_to_a_key_that_takes_no_others(tmp_path):
    experiment = line(tmp_path, 0.1, rounds=1) | {"algorithm": {"name": "fedprox"}}
    search = read_ranges(["algorithm.mu=0:1", "local.steps=1:3"])
    drawn = [trial.settings for trial in fedkeel.tune(experiment, trials=4, search=search, workers=1).trials[1:]]
    assert all(0 < own["algorithm.mu"] < 1 and type(own["local.steps"]) is int for own in drawn)


@pytest.mark.parametrize("metric", ["defence_precision", "defence_recall"])
def test_a_defence_is_tuned_to_catch_more_attackers(metric):
    assert Measure(metric).cost({metric: 0.9}) < Measure(metric).cost({metric: 0.1})


@pytest.mark.parametrize("edit", [{"number": "one"}, {"settings": {"rounds": 3}}, {"curve": [3]}])
def test_an_edited_trial_is_refused_by_its_file(tmp_path, edit):
    experiment, out = line(tmp_path, 0.1, rounds=1), tmp_path / "out"
    fedkeel.tune(experiment, trials=1, out=out, workers=1)
    (out / "trials.jsonl").write_text(json.dumps(json.loads((out / "trials.jsonl").read_text()) | edit))
    with pytest.raises(fedkeel.Error, match=r"trials\.jsonl is corrupt"):
        fedkeel.tune(experiment, trials=6, out=out, workers=1)
