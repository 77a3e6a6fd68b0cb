"""A run that is stopped, killed, starved of disk or extended ends with the bits of an unbroken one."""

import errno
import json
import os
import signal
import subprocess
import time
import warnings

import numpy as np
import pytest
import tomli_w
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from fedkeel.storage import checkpoint
from support import assert_same_bits, blobs, command, experiment_in, mlp, normed_model, untimed


def assert_same_run(ours, theirs):
    for mine, other in zip(*(r.models.values() or [r.model] for r in (ours, theirs)), strict=True):
        assert_same_bits(mine.state_dict(), other.state_dict())
    assert untimed(ours.history) == untimed(theirs.history)
    assert ours.records.equals(theirs.records)
    assert (ours.status, ours.final) == (theirs.status, theirs.final)


def busy(folder, name="scaffold", **changes):
    """An experiment with as many kinds of state as the algorithm allows."""
    traits = catalogue.algorithms()[name]().traits()
    experiment = experiment_in(folder, algorithm={"name": name}, model={"hidden": [8], "dropout": 0.1})
    if traits.uses_model:
        experiment["model"] = normed_model(folder)
        experiment["clients"] = {"per_round": 3, "failure_rate": 0.2}
    if not (traits.full_participation or traits.ignores):
        experiment["clients"] = {"per_round": 3, "failure_rate": 0.2, "sampling": "quality"}
        experiment["updates"] = (
            {} if traits.exact_uploads else {"compress": "float16" if traits.prompt_increments else "topk"}
        )
    if traits.peer_to_peer:
        experiment["clients"] = {"per_round": 3, "failure_rate": 0.2}
        experiment["data"] |= {"validation_fraction": 0.3}
    return experiment | changes


@pytest.mark.parametrize("name", catalogue.algorithms())
def test_an_extended_run_equals_an_unbroken_one(tmp_path, name):
    experiment = busy(tmp_path, name, horizon=6)
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    resumed = fedkeel.run(experiment | {"engine": {"workers": 1, "state_memory_mb": 0}}, tmp_path / "run", resume=True)
    assert_same_run(resumed, fedkeel.run(experiment))
    assert_same_run(fedkeel.load(tmp_path / "run"), resumed)


def test_an_extended_run_keeps_its_first_horizon(tmp_path):
    experiment = experiment_in(tmp_path, server={"schedule": "cosine"})
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    resumed = fedkeel.run(experiment, tmp_path / "run", resume=True)
    assert [line["server_lr"] for line in resumed.history] == pytest.approx([1, 0.75, 0.25, 0.25, 0.25, 0.25])
    assert_same_run(resumed, fedkeel.run(experiment | {"horizon": 3}))


class Crash(BaseException):
    """Nothing catches this, so nothing is tidied up after it."""


@pytest.mark.slow
@pytest.mark.parametrize("failure", [Crash(), OSError(errno.ENOSPC, "No space left on device")], ids=["crash", "full"])
def test_failing_at_any_write_leaves_a_run_that_resumes(tmp_path, monkeypatch, failure):
    experiment = busy(tmp_path, rounds=3, checkpoint_every=2, engine={"state_memory_mb": 0.002})
    unbroken, allowed = fedkeel.run(experiment), [0]

    def sync(descriptor):
        allowed[0] -= 1
        if allowed[0] == -1:
            raise failure

    monkeypatch.setattr(os, "fsync", sync)
    for writes in range(100):
        allowed[0], folder = writes, tmp_path / str(writes)
        try:
            # A page that cannot be written costs only a warning.
            with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
                fedkeel.run(experiment, folder)
            if allowed[0] >= 0:
                break
        except (Crash, fedkeel.Error) as raised:
            assert isinstance(raised, Crash) or f"Cannot write {folder}: No space left" in str(raised)
        assert_same_run(fedkeel.run(experiment, folder, resume=True), unbroken)
    assert 15 < writes < 99


def wait_for_round(process, folder, round):
    metrics, deadline = folder / "metrics.jsonl", time.monotonic() + 120
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= round):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_real_signals_and_a_second_process(tmp_path):
    experiment, folder = busy(tmp_path, rounds=100_000, horizon=20, checkpoint_every=7), tmp_path / "run"
    (tmp_path / "long.toml").write_text(tomli_w.dumps(experiment))
    reached = 0
    for number, code, status in ((signal.SIGKILL, -9, "running"), (signal.SIGINT, 130, "interrupted")):
        arguments = command("run", tmp_path / "long.toml", "--out", folder, "--resume")
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for_round(process, folder, reached + 17)
                with pytest.raises(fedkeel.Error, match="in use by another run"):
                    fedkeel.run(experiment, folder, resume=True)
                process.send_signal(number)
                assert "Traceback" not in process.communicate(timeout=120)[1]
            finally:
                process.kill()
        opened = fedkeel.load(folder)
        assert (process.returncode, opened.status) == (code, status)
        reached = len(opened.history)
    experiment["rounds"] = reached + 5
    assert_same_run(fedkeel.run(experiment, folder, resume=True), fedkeel.run(experiment))


def test_a_line_cut_off_by_a_crash_is_dropped(tmp_path):
    experiment = experiment_in(tmp_path)
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 4, "sec')
    assert len(fedkeel.load(tmp_path / "run").history) == 3
    fedkeel.run(experiment, tmp_path / "run", resume=True)
    assert_same_run(fedkeel.load(tmp_path / "run"), fedkeel.run(experiment))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"local": {"lr": 0.01}}, "local.lr was 0.05 and is now 0.01"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"horizon": 9}, "horizon was 6"),
        ({"dtype": "float64"}, "dtype"),
        ({"algorithm": {"name": "fedadam"}}, "algorithm.name was fedavg"),
        ({"engine": {"kernel": "loop"}}, "engine.kernel"),
        ({"updates": {"clip": 1.0}}, "updates.clip was not set"),
        ({"rounds": 5}, "has already run 6"),
    ],
)
def test_a_change_that_would_alter_the_result_is_refused(tmp_path, change, complaint):
    experiment = experiment_in(tmp_path)
    fedkeel.run(experiment, tmp_path / "run")
    before = contents(tmp_path / "run")
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.run(experiment | change, tmp_path / "run", resume=True)
    assert contents(tmp_path / "run") == before


def test_changed_data_or_code_is_refused_but_moved_files_are_not(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "net.py").write_text("from torch import nn\ndef build():\n    return nn.Linear(6, 3)\n")
    experiment = experiment_in(first, model={"name": "net.py:build"})
    (first / "e.toml").write_text(tomli_w.dumps(experiment | {"data": {"name": "arrays", "path": "rows.npz"}}))
    fedkeel.run(first / "e.toml", tmp_path / "run")
    moved = first.rename(tmp_path / "moved")
    assert fedkeel.run(moved / "e.toml", tmp_path / "run", resume=True).status == "finished"

    (moved / "net.py").write_text((moved / "net.py").read_text() + "# edited\n")
    with pytest.raises(fedkeel.Error, match=r"file net\.py has changed"):
        fedkeel.run(moved / "e.toml", tmp_path / "run", resume=True)
    arrays = dict(np.load(moved / "rows.npz"))
    arrays["x"][5, 0] += 1
    np.savez(moved / "rows.npz", **arrays)
    with pytest.raises(fedkeel.Error, match="data has changed"):
        fedkeel.run(moved / "e.toml", tmp_path / "run", resume=True)


def test_fit_refuses_to_resume_with_other_statistics_or_another_algorithm_of_the_same_name(tmp_path):
    def first():
        class Mine(fedkeel.FedAvg):
            pass

        return Mine()

    class Mine(fedkeel.FedAvg):
        def round(self, server, cohort):
            return server

    same = {"model": mlp(nn.BatchNorm1d(16)), "clients": blobs([20]), "algorithm": first()}
    fedkeel.fit(**same, rounds=1, out=tmp_path)
    for change in ({"model": mlp(nn.BatchNorm1d(16, momentum=0.9))}, {"algorithm": Mine()}):
        with pytest.raises(fedkeel.Error, match="has changed"):
            fedkeel.fit(**same | change, rounds=2, out=tmp_path, resume=True)


def test_fit_refuses_to_resume_with_another_forward_pass_loss_or_frozen_layer(tmp_path):
    same = {"model": mlp(nn.Identity()), "clients": blobs([20]), "loss": nn.CrossEntropyLoss(label_smoothing=0.1)}
    fedkeel.fit(**same, rounds=1, out=tmp_path)
    partly_frozen = mlp(nn.Identity())
    partly_frozen[0].requires_grad_(False)
    for change in ({"model": mlp(nn.Tanh())}, {"model": partly_frozen}, {"loss": nn.MultiMarginLoss()}):
        with pytest.raises(fedkeel.Error, match="has changed"):
            fedkeel.fit(**same | change, rounds=2, out=tmp_path, resume=True)
    assert len(fedkeel.fit(**same, rounds=2, out=tmp_path, resume=True).history) == 2


@pytest.mark.parametrize("name", ["checkpoint/state.safetensors", "checkpoint/clients.bin", "metrics.jsonl"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_a_corrupt_checkpoint_is_named(tmp_path, name, damage):
    experiment = busy(tmp_path, rounds=2)
    fedkeel.run(experiment, tmp_path / "run")
    path = tmp_path / "run" / name
    data = bytearray(path.read_bytes())
    data[-10] ^= 0xFF
    path.unlink() if damage == "deleted" else path.write_bytes(data if damage == "flipped" else data[:100])
    before = contents(tmp_path / "run")
    with pytest.raises(fedkeel.Error, match=f"{path} is (corrupt|missing)"):
        fedkeel.run(experiment | {"rounds": 4}, tmp_path / "run", resume=True)
    assert contents(tmp_path / "run") == before


def test_a_folder_is_never_overwritten(tmp_path):
    experiment = experiment_in(tmp_path)
    fedkeel.run(experiment, tmp_path / "run")
    before = contents(tmp_path)
    with pytest.raises(fedkeel.Error, match="already holds a run"):
        fedkeel.run(experiment, tmp_path / "run")
    for resume in (False, True):
        for taken in (tmp_path, tmp_path / "rows.npz"):
            with pytest.raises(fedkeel.Error, match="is not a run folder"):
                fedkeel.run(experiment, taken, resume)
    assert contents(tmp_path) == before


def test_a_key_added_by_a_later_version_is_no_change_at_its_default(tmp_path):
    experiment, saved = experiment_in(tmp_path), tmp_path / "run" / "checkpoint" / "state.safetensors"
    fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run")
    state, notes = checkpoint.load(saved)
    del notes["identity"]["settings"]["local.lr_decay"]
    checkpoint.save(saved, state, notes)
    with pytest.raises(fedkeel.Error, match="lr_decay was not set"):
        fedkeel.run(experiment | {"local": {"lr_decay": 0.5}}, tmp_path / "run", resume=True)
    assert_same_run(fedkeel.run(experiment, tmp_path / "run", resume=True), fedkeel.run(experiment))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format": 99, "status": "finished"}))
    with pytest.raises(fedkeel.Error, match="needs a newer fedkeel"):
        fedkeel.load(tmp_path)


def test_missing_records_are_told_and_do_not_stop_the_run(tmp_path):
    experiment = experiment_in(tmp_path, rounds=2, horizon=6, checkpoint_every=1)
    fedkeel.run(experiment, tmp_path / "run")
    (tmp_path / "run" / "records" / "0000000002.parquet").unlink()
    with pytest.warns(fedkeel.RunWarning, match="1 of the 2 files in records/ are missing"):
        resumed = fedkeel.run(experiment | {"rounds": 3}, tmp_path / "run", resume=True)
    assert set(resumed.records["round"].to_pylist()) == {1, 3}
