"""`compare` and `tune` as commands: several processes, kills, and exit statuses."""

import json
import signal
import subprocess
import time

import pytest
import tomli_w
from typer.testing import CliRunner

import fedkeel
from fedkeel.cli import app
from support import QUADRATICS, cli, command, experiment_in


@pytest.mark.slow
def test_two_workers_killed_and_resumed_end_as_one_unbroken_worker(tmp_path):
    experiment, out = experiment_in(tmp_path, rounds=8), tmp_path / "runs" / "study-compare"
    (tmp_path / "study.toml").write_text(tomli_w.dumps(experiment))
    options = "--algorithms", "fedadam,scaffold", "--seeds", 1, "--tune", "--trials", 10
    killed = subprocess.Popen(command("compare", "study.toml", *options, "--workers", 2), cwd=tmp_path)
    while not any(len(journal.read_text().splitlines()) > 4 for journal in out.glob("*/*/trials.jsonl")):
        assert killed.poll() is None
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL
    assert json.loads((out / "comparison.json").read_text())["status"] == "running"

    resumed = cli("compare", "study.toml", *options, "--workers", 2, "--resume", cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert "trial 0 " not in resumed.stderr and "Tuned fedadam: local.lr=" in resumed.stdout
    unbroken = fedkeel.compare(
        experiment, ["fedadam", "scaffold"], seeds=1, tune=True, trials=10, workers=1, out=tmp_path / "one"
    )
    assert json.loads((out / "comparison.json").read_text()) == unbroken.summary
    for label in unbroken.runs:
        for file in ("search-0/trials.jsonl", "seed-0/model.safetensors"):
            assert (out / label / file).read_bytes() == (tmp_path / "one" / label / file).read_bytes()


def test_tune_exits_with_3_only_if_every_trial_diverged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = {"rounds": 3, "data": {"name": "affine", "path": str(QUADRATICS)}, "local": {"lr": 1e30}}
    (tmp_path / "wild.toml").write_text(tomli_w.dumps(experiment))
    hopeless, rescued = (
        CliRunner().invoke(app, ["tune", "wild.toml", "--trials", "2", "--search", f"local.lr={rate}"])
        for rate in (1e31, 0.01)
    )
    assert (hopeless.exit_code, rescued.exit_code) == (3, 0)
    assert "Warning: The run diverged" in hopeless.stderr and "as given, diverged" in rescued.stdout
    assert fedkeel.load("runs/wild-tune-2/trial-1").status == "finished"
