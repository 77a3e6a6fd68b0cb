import json
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedkeel
from fedkeel.data.sources.arrays import Arrays
from fedkeel.studies import ranking
from fedkeel.studies.measure import Measure
from support import experiment_in, scalars, untimed


def halving(folder, **changes):
    """Two clients with the gradient x - 1, from x = 0. At a rate of eta the residual in round t is |1 - eta|^t."""
    data = {"name": "affine", "path": str(scalars(folder, [1.0, 1.0], [-1.0, -1.0]))}
    return {"rounds": 12, "dtype": "float64", "data": data, "local": {"lr": 0.5, "steps": 1}} | changes


def test_rounds_and_bytes_to_a_target_match_the_closed_form(tmp_path):
    variants = {"fedavg": {}, "scaffold": {}, "slow": {"local.lr": 0.1}, "wild": {"local": {"lr": 1e200}}}
    comparison = fedkeel.compare(halving(tmp_path), variants, seeds=2, target=0.01)
    lines = comparison.summary["variants"]
    # 2^-7 is the first power under 0.01, and each of two clients sends one float64, or for SCAFFOLD two.
    assert [lines[name]["rounds_to_target"] for name in variants] == [7, 7, None, None]
    assert [lines[name]["bytes_up_to_target"] for name in variants] == [7 * 16, 7 * 32, None, None]
    assert (lines["fedavg"]["mean"], lines["fedavg"]["std"]) == (2**-12, 0)
    assert lines["slow"]["mean"] == pytest.approx(0.9**12)
    assert [lines[name]["diverged"] for name in variants] == [0, 0, 0, 2]
    assert "never" in str(comparison) and "2 of 2" in str(comparison)


def test_each_run_is_the_plain_run_and_a_seed_gives_all_the_same_rows_and_cohorts(tmp_path):
    experiment = experiment_in(tmp_path, seed=5, rounds=3, clients={"per_round": 2})
    comparison = fedkeel.compare(experiment, ["fedavg", "scaffold"], seeds=2, out=tmp_path / "out")
    for name, runs in comparison.runs.items():
        alone = [fedkeel.run(experiment | {"seed": seed, "algorithm": {"name": name}}) for seed in (5, 6)]
        assert [untimed(run.history) for run in runs] == [untimed(run.history) for run in alone]
        line, scores = comparison.summary["variants"][name], [run.final["test_accuracy"] for run in alone]
        assert (line["mean"], line["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
        assert line["worst_client"] == pytest.approx(np.mean([run.final["test_accuracy_worst"] for run in alone]))

    def draws(name, seed):
        run = fedkeel.load(tmp_path / "out" / name / f"seed-{seed}")
        return run.summary["data_sha256"], sorted((row["round"], row["client"]) for row in run.records.to_pylist())

    assert draws("fedavg", 5) == draws("scaffold", 5) != draws("fedavg", 6) == draws("scaffold", 6)
    assert json.loads((tmp_path / "out" / "comparison.json").read_text()) == comparison.summary


def test_overrides_apply_to_their_variant_alone_and_dropped_keys_are_told(tmp_path):
    overrides = """
        [fedprox]
        algorithm.mu = 0.5
        [unclipped]
        updates = {}
        [spare]
        rounds = 1
    """
    experiment = halving(tmp_path, algorithm={"name": "fedadam"}, server={"beta2": 0.5}, updates={"clip": 9.0})
    assert fedkeel.run(experiment | {"compare": tomllib.loads(overrides)}).final == fedkeel.run(experiment).final
    experiment["compare"] = tomllib.loads(overrides)
    comparison = fedkeel.compare(experiment, "fedprox, unclipped", seeds=1, out=tmp_path / "out")
    prox, unclipped = (tomllib.loads((r.folder / "experiment.toml").read_text()) for (r,) in comparison.runs.values())
    assert (prox["algorithm"], prox["updates"]["clip"]) == ({"name": "fedprox", "mu": 0.5}, 9)
    assert (unclipped["server"]["beta2"], "clip" in unclipped["updates"]) == (0.5, False)
    assert list(comparison.summary["variants"]["fedprox"]["dropped"]) == ["server.beta2"]
    assert "dropped server.beta2" in str(comparison) and "'spare'" in str(comparison)


def test_if_one_variant_needs_validation_rows_all_train_without_them(tmp_path):
    experiment = experiment_in(tmp_path, rounds=1, partition={"name": "iid", "clients": 2})
    runs = fedkeel.compare(experiment, "fedavg,lightyear", seeds=1, out=tmp_path / "out").runs
    assert runs["fedavg"][0].summary["data_sha256"] == runs["lightyear"][0].summary["data_sha256"]
    assert "validation_accuracy" in runs["fedavg"][0].final


def test_under_privacy_it_warns_of_the_unaccounted_budget_and_gives_none_up_unasked(tmp_path):
    experiment = halving(tmp_path, rounds=1, privacy={"noise": 1.0})
    with pytest.raises(fedkeel.Error, match=r"privacy = \{\} in \[compare.local\]"):
        fedkeel.compare(experiment, ["fedavg", "local"])
    with pytest.warns(fedkeel.RunWarning, match="neither is accounted for"):
        runs = fedkeel.compare(experiment, {"fedavg": {}, "local": {"privacy": {}}}, seeds=1).runs
    assert ["epsilon" in run.history[0] for (run,) in runs.values()] == [True, False]


def test_the_rows_are_read_once_for_each_seed_and_afresh_by_the_next_comparison(tmp_path, monkeypatch):
    read, seeds = Arrays.read, []
    monkeypatch.setattr(Arrays, "read", lambda self, reading: seeds.append(reading.seed) or read(self, reading))
    for count in (2, 1):
        fedkeel.compare(experiment_in(tmp_path, rounds=1), ["fedavg", "fedprox", "fednova"], seeds=count, workers=1)
    assert seeds == [0, 1, 0]


def test_tuning_gives_equal_budgets_and_is_repeated_where_the_seed_draws_the_test_rows(tmp_path):
    variants = {"fedavg": {}, "fedprox": {"algorithm.mu": 0.25}}
    options = {"seeds": 2, "tune": True, "trials": 2, "workers": 1}
    comparison = fedkeel.compare(experiment_in(tmp_path, rounds=1), variants, out=tmp_path / "rows", **options)
    journals = sorted((tmp_path / "rows").glob("*/search-*/trials.jsonl"))
    assert [len(journal.read_text().splitlines()) for journal in journals] == [2] * 4
    assert set(comparison.runs["fedprox"][1].settings) == {"local.lr", "server.lr"}
    fedkeel.compare(halving(tmp_path, rounds=1), variants, out=tmp_path / "operators", **options)
    assert len(list((tmp_path / "operators").glob("*/search-*"))) == 2


def test_a_comparison_is_extended_but_not_changed(tmp_path):
    out = tmp_path / "out"
    first = fedkeel.compare(halving(tmp_path), ["fedavg"], seeds=1, out=out)
    wider = fedkeel.compare(halving(tmp_path, rounds=14), ["fedavg", "scaffold"], seeds=2, out=out)
    # Even the seconds are the same, so these rounds were not run again.
    assert wider.runs["fedavg"][0].history[:12] == first.runs["fedavg"][0].history
    assert wider.summary["variants"]["fedavg"]["mean"] == 2**-14
    with pytest.raises(fedkeel.Error, match=r"local\.lr was 0\.5 and is now 0\.2"):
        fedkeel.compare(halving(tmp_path, rounds=14), {"fedavg": {"local.lr": 0.2}}, out=out)
    with pytest.raises(fedkeel.Error, match="begun without --tune"):
        fedkeel.compare(halving(tmp_path, rounds=14), ["fedavg"], tune=True, out=out)
    assert json.loads((out / "comparison.json").read_text()) == wider.summary
    with pytest.raises(fedkeel.Error, match="other files"):
        fedkeel.compare(halving(tmp_path), ["fedavg"], out=tmp_path)


@pytest.mark.parametrize(
    ("algorithms", "options", "message"),
    [
        (None, {}, "Name what to compare"),
        (["scafold"], {}, "Did you mean scaffold"),
        (["fedavg", "fedavg"], {}, "named twice"),
        ([fedkeel.FedAvg], {}, "by its name"),
        (fedkeel.FedAvg, {}, "should list names"),
        (["fedavg"], {"tune": True, "search": {1: (0, 1)}}, "dotted keys"),
        ({"../up": {}}, {}, "cannot name a folder"),
        ({"a": {"seed": 1}}, {}, "same seeds"),
        ({"a": 3}, {}, "should be a table"),
        ({"fedavg": {}, "fedsub": {"local.momentum": 0.9}}, {}, "fedsub: local.momentum cannot"),
        (["fedavg"], {"seeds": 0}, "seeds should be"),
        (["fedavg"], {"target": float("nan")}, "target should be"),
        (["fedavg"], {"trials": 5}, "Add --tune"),
        (["fedavg"], {"metric": "accuracy"}, "These runs report: .*residual"),
        (["fedavg"], {"metric": "test_loss"}, "should be loss"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, algorithms, options, message):
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.compare(halving(tmp_path), algorithms, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


SCORES = st.lists(st.floats(0, 1e6), min_size=1, max_size=4)


@given(st.lists(st.lists(SCORES, min_size=1, max_size=3), min_size=1, max_size=5), st.sampled_from(["gap", "test_f1"]))
def test_half_of_the_variants_reach_the_usual_target_with_every_seed(variants, key):
    def outcome(scores):
        return ranking.Outcome(0, {"status": "finished"}, [{key: score} for score in scores], None, {})

    runs = {str(label): [outcome(scores) for scores in seeds] for label, seeds in enumerate(variants)}
    target = ranking.usual_target(runs, Measure(key))
    good = [all(min(s) <= target if key == "gap" else max(s) >= target for s in seeds) for seeds in variants]
    assert 2 * sum(good) >= len(good)
