"""Faults are planted in small runs, and the doctor has to name them."""

import json
import shlex
import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

import fedkeel
from fedkeel.cli import app
from fedkeel.config.tables import read_tables, with_settings, with_values
from fedkeel.diagnosis.examination import examine
from fedkeel.diagnosis.screening import verdict
from fedkeel.runs.opening import open_run
from fedkeel.runs.progress import run_with_progress
from support import QUADRATICS, blobs, mlp

SITES = ["ash", "elm", "fir", "oak", "yew"]
CLASSES = 5
NET = """from torch import nn

def build():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 5))
"""


def train(folder, settings=None, change=lambda arrays: None, rounds=12):
    """`change` may edit the arrays before they are saved."""
    (x, y), (x_test, y_test) = blobs([400, 200], classes=CLASSES, seed=1)
    arrays = {"x": x, "y": y, "client": np.resize(SITES, 400)}
    arrays |= {"x_test": x_test, "y_test": y_test, "client_test": np.resize(SITES, 200)}
    change(arrays)
    folder.mkdir(exist_ok=True)
    np.savez(folder / "rows.npz", **arrays)
    tables = {"rounds": rounds, "data": {"name": "arrays", "path": str(folder / "rows.npz")}}
    tables |= {"model": {"name": "mlp", "hidden": [16]}, "local": {"lr": 0.1}, "engine": {"workers": 1}}
    with open_run(with_values(read_tables(tables), settings or {}), folder / "run", False) as run:
        run_with_progress(run, show=False, catch_signals=False)
    return folder / "run"


def causes(diagnosis):
    return [(finding.cause, *finding.clients) for finding in diagnosis.findings]


def by_label(arrays):
    arrays["client"] = np.array(SITES)[arrays["y"]]


def hard_and_by_label(arrays):
    by_label(arrays)
    for name in ("x", "x_test"):
        arrays[name] += 2


def mislabelled(arrays):
    arrays["y"] = (arrays["y"] + (arrays["client"] == "fir")) % CLASSES


def in_other_units(arrays):
    arrays["x"][arrays["client"] == "elm"] *= 100


def shifted(arrays):
    offsets = 3 * np.random.default_rng(0).standard_normal((len(SITES), 6), np.float32)
    for name in ("x", "x_test"):
        arrays[name] += np.resize(offsets, arrays[name].shape)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"local.lr": 20.0}, ("local_lr_too_high",)),
        slow({"server.lr": 50.0}, ("server_lr_too_high",)),
        ({"attack": {"name": "sign_flip", "clients": ["ash", "fir", "oak"]}}, ("outlier_clients", "ash", "fir", "oak")),
        slow({"attack": {"name": "nan", "clients": ["oak"]}}, ("outlier_clients", "oak")),
        slow({"attack": {"name": "label_flip", "clients": ["elm"]}}, ("outlier_clients", "elm")),
        slow({"attack.name": "noise", "algorithm.name": "gossip"}, ("outlier_clients", "yew")),
        slow({"server.lr": 0.01}, ("server_lr_too_low",)),
        slow({"updates.clip": 1e-3}, ("over_regularised",)),
        slow({"algorithm.name": "fedadam", "server.tau": 10.0, "rounds": 30}, ("second_moment",)),
        slow({"algorithm.name": "admm", "algorithm.rho": 100.0}, ("admm_penalty",)),
        slow({"local.lr": 1e-4, "model.personal": ["3.*"]}, ("local_lr_too_low",)),
    ],
    ids=str,
)
def test_a_planted_setting_is_named(tmp_path, settings, expected):
    diagnosis = examine(train(tmp_path, settings))
    assert causes(diagnosis) == [expected]
    assert diagnosis.findings[0].confirmed


@pytest.mark.parametrize(
    ("change", "settings", "expected"),
    [
        (mislabelled, {}, ("outlier_clients", "fir")),
        slow(in_other_units, {}, ("outlier_clients", "elm")),
        slow(hard_and_by_label, {"local.epochs": 5}, ("client_drift",)),
        slow(by_label, {"clients.per_round": 1, "local.epochs": 3, "rounds": 20}, ("sampling_noise",)),
        slow(shifted, {"model": {"name": "net.py:build"}, "local.batch_size": 32}, ("batchnorm_shift",)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_the_rows_is_named(tmp_path, monkeypatch, change, settings, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    assert causes(examine(train(tmp_path, settings, change)))[0] == expected


@pytest.mark.slow
def test_overfitting_is_named(tmp_path):
    def noisy(arrays):
        arrays["y"][::2] = np.random.default_rng(0).integers(CLASSES, size=200)
        for name, rows in (("x", 400), ("x_test", 200)):
            arrays[name] = np.hstack([arrays[name], np.random.default_rng(rows).standard_normal((rows, 40), "f")])

    run = train(tmp_path, {"model.hidden": [64], "local.epochs": 3}, noisy, rounds=40)
    assert causes(examine(run)) == [("overfitting",)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "local", "expected"),
    [
        ({"name": "bilinear", "clients": 4, "size": 3, "heterogeneity": 0.1}, {"lr": 0.4, "steps": 3}, "rotation"),
        ({"name": "affine", "path": str(QUADRATICS)}, {"lr": 0.1, "steps": 5}, "client_drift"),
    ],
)
def test_operators_are_diagnosed_by_their_residual(tmp_path, data, local, expected):
    fedkeel.run({"rounds": 50, "dtype": "float64", "data": data, "local": local}, out=tmp_path / "run")
    assert causes(examine(tmp_path / "run")) == [(expected,)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        slow({"algorithm.name": "fedyogi", "server.lr": 0.03, "rounds": 25}),
        slow({"attack.name": "noise", "aggregator.name": "median"}),
        slow({"attack.name": "noise", "clients.exclude": ["yew"]}),
        slow({"algorithm.name": "local"}),
    ],
    ids=str,
)
def test_a_healthy_run_gets_no_finding(tmp_path, settings):
    run = train(tmp_path, settings)
    assert verdict(run).healthy
    diagnosis = examine(run, fix=True)
    assert diagnosis.healthy
    assert diagnosis.fixed is None


@pytest.mark.slow
def test_the_fix_keeps_the_attack_and_repeats_when_it_is_run(tmp_path):
    attack = {"name": "noise", "clients": ["elm"], "scale": 5.0}
    run = train(tmp_path, {"attack": attack}, rounds=8)
    diagnosis = fedkeel.doctor(run, fix=True)
    assert attack.items() <= tomllib.loads(diagnosis.fixed.read_text())["attack"].items()
    assert diagnosis.fix["before"]["test_accuracy"] == fedkeel.load(run).final["test_accuracy"] < 0.7
    assert fedkeel.run(diagnosis.fixed).final["test_accuracy"] == diagnosis.fix["after"]["test_accuracy"] > 0.9
    assert verdict(run) == diagnosis


@pytest.mark.slow
def test_test_rows_decide_nothing(tmp_path):
    def scrambled(arrays):
        arrays["y_test"] = arrays["y_test"][::-1].copy()

    plain = examine(train(tmp_path / "a", {"local.lr": 20.0}, rounds=5), fix=True)
    other = examine(train(tmp_path / "b", {"local.lr": 20.0}, scrambled, rounds=5), fix=True)
    assert plain.fix["settings"] == other.fix["settings"]
    assert plain.controls == other.controls
    assert plain.fix["after"]["test_accuracy"] > other.fix["after"]["test_accuracy"] + 0.5


@pytest.mark.slow
def test_a_saved_diagnosis_lapses_when_the_run_goes_on(tmp_path):
    run = train(tmp_path, {"local.lr": 1e-4}, rounds=8)
    assert fedkeel.doctor(run).findings[0].confirmed
    fedkeel.run(with_values(read_tables(run), {"rounds": 9}).values, out=run, resume=True)
    assert [(finding.cause, finding.confirmed) for finding in verdict(run).findings] == [("local_lr_too_low", False)]


def interrupt(run):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"status": "interrupted"}))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda run: (run.parent / "rows.npz").unlink(), "rows.npz"),
        (lambda run: np.savez(run.parent / "rows.npz", x=np.eye(50, 6), y=np.arange(50) % 5), "no longer"),
        (interrupt, "interrupted"),
    ],
)
def test_without_controls_the_records_answer_and_say_so(tmp_path, spoil, reason):
    spoil(run := train(tmp_path, {"local.lr": 1e-4}))
    diagnosis = examine(run, fix=True)
    assert [(finding.cause, finding.confirmed) for finding in diagnosis.findings] == [("local_lr_too_low", False)]
    assert "Controls were not possible" in diagnosis.notes[0]
    assert reason in diagnosis.notes[0]
    assert "Nothing was fixed" in diagnosis.notes[1]


@pytest.mark.slow
def test_code_that_has_changed_is_not_executed(tmp_path):
    (net := tmp_path / "net.py").write_text(NET)
    run = train(tmp_path, {"model": {"name": f"{net}:build"}}, rounds=1)
    net.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{NET}")
    assert "has changed" in examine(run).notes[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_private_run_gets_no_controls(tmp_path):
    diagnosis = examine(train(tmp_path, {"privacy": {"noise": 0.01, "delta": 1e-5, "clip": 1.0}}, rounds=3))
    assert "withheld" in diagnosis.notes[0]
    assert diagnosis.controls == []


def test_a_run_made_by_fit_gets_controls_if_its_objects_are_passed(tmp_path):
    model, clients = mlp(), blobs([60, 70, 80])
    result = fedkeel.fit(model, clients, fedkeel.Scaffold(), rounds=8, local_lr=1e-4, out=tmp_path / "run")
    assert "fedkeel.fit" in examine(result.folder).notes[0]
    (finding,) = fedkeel.doctor(result, model=model, clients=clients).findings
    assert (finding.cause, finding.confirmed) == ("local_lr_too_low", True)
    assert "no longer" in fedkeel.doctor(result, model=model, clients=clients[:2]).notes[0]


def test_bad_input_is_refused(tmp_path):

    unsaved = fedkeel.fit(mlp(), blobs([20]), rounds=1)
    for arguments, keywords, complaint in [
        (unsaved, {}, "out="),
        (tmp_path / "nowhere", {}, "no run folder"),
        (tmp_path, {}, "summary.json is missing"),
        (3, {}, "not a int"),
        (tmp_path, {"model": mlp()}, "needs both"),
        (train(tmp_path, rounds=1), {"model": mlp(), "clients": []}, "would be ignored"),
    ]:
        with pytest.raises(fedkeel.Error, match=complaint):
            fedkeel.doctor(arguments, **keywords)


def test_an_edited_folder_is_named(tmp_path):
    run = train(tmp_path, rounds=1)
    (run / "metrics.jsonl").write_text('{"round": 1, "train_loss": "low"}\n')
    with pytest.raises(fedkeel.Error, match="Cannot examine"):
        fedkeel.doctor(run)


def test_the_command_prints_one_object_whose_remedy_works(tmp_path):
    run = train(tmp_path, {"algorithm.name": "fedavgm", "server.lr": 100.0})
    done = CliRunner().invoke(app, ["doctor", str(run), "--json"])
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["healthy"], answer["fixed"]) == (0, False, None)
    assert {"cause": "server_lr_too_high", "clients": []}.items() <= answer["findings"][0].items()
    remedied = with_values(read_tables(run), answer["findings"][0]["remedy"])
    assert fedkeel.run(remedied.values).final["test_accuracy"] > 0.9


def test_a_clients_name_cannot_command_the_terminal_or_the_shell(tmp_path):
    name = "\x1b[2J'; rm x"

    def renamed(arrays):
        for key in ("client", "client_test"):
            arrays[key] = np.where(arrays[key] == "elm", name, arrays[key])

    interrupt(run := train(tmp_path, {"attack": {"name": "nan", "clients": [name]}}, renamed, rounds=2))
    printed = CliRunner().invoke(app, ["doctor", str(run)]).stdout
    assert "\x1b" not in printed
    flags = shlex.split(printed.partition("Remedy: ")[2].splitlines()[0])
    assert with_settings(read_tables(run), flags[1::2]).values["clients"]["exclude"] == [name]
