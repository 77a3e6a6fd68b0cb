"""Logs in TensorBoard and MLflow, read back with their own libraries."""

import os
import shutil
import sys

import pytest

import fedkeel
from fedkeel.reports import trackers
from support import experiment_in


def crash_and_extend(tmp_path, tracker):
    """Rounds 4 and 5 are logged, lost with their checkpoint, and run again on the way to round 7."""
    experiment, run = experiment_in(tmp_path), tmp_path / "run"
    fedkeel.run(experiment | {"rounds": 3}, run)
    shutil.copytree(run / "checkpoint", tmp_path / "checkpoint")
    fedkeel.run(experiment | {"rounds": 5}, run, resume=True, log_to=tracker)
    shutil.copytree(tmp_path / "checkpoint", run / "checkpoint", dirs_exist_ok=True)
    result = fedkeel.run(experiment | {"rounds": 7}, run, resume=True, log_to=[tracker])
    return [(line["round"], pytest.approx(line["train_loss"], 1e-6)) for line in result.history]


@pytest.mark.slow
def test_tensorboard_has_each_round_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    expected = crash_and_extend(tmp_path, "tensorboard")
    events = reader.EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train_loss")] == expected
    assert len(expected) == 7


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_round_once_and_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    monkeypatch.chdir(tmp_path)
    expected, client = crash_and_extend(tmp_path, "mlflow"), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train_loss")) == expected
    assert (run.info.status, run.data.params["local.lr"], run.data.tags["resumed.rounds"]) == ("FINISHED", "0.05", "7")
    assert run.data.metrics["final_test_accuracy"] == fedkeel.load(tmp_path / "run").final["test_accuracy"]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_a_tracker_that_fails_is_dropped_and_the_run_goes_on(tmp_path, monkeypatch):
    class Full:
        def __init__(self, folder, settings):
            pass

        def catch_up(self, history):
            raise OSError("no space")

    monkeypatch.setitem(trackers.TRACKERS, "full", Full)
    with pytest.warns(fedkeel.RunWarning, match="its log in full stops early.*no space") as caught:
        result = fedkeel.run(experiment_in(tmp_path), tmp_path / "run", log_to="full")
    assert (len(caught), result.status, len(result.history)) == (1, "finished", 6)


def test_a_log_that_cannot_be_kept_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    experiment, out = experiment_in(tmp_path), tmp_path / "run"
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(
        fedkeel.Error, match=r"^To log to mlflow, install an extra: pip install 'PATH/TO/fedkeel\[mlflow\]'$"
    ):
        fedkeel.run(experiment, out, log_to="mlflow")
    with pytest.raises(fedkeel.Error, match="Did you mean tensorboard"):
        fedkeel.run(experiment, out, log_to="tensorbord")
    monkeypatch.setitem(trackers.TRACKERS, "any", None)
    with pytest.raises(fedkeel.Error, match="name a run folder"):
        fedkeel.run(experiment, log_to="any")
    assert not out.exists()
