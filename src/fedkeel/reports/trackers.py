"""A run's metrics in TensorBoard or MLflow. A tracker is given the whole history, and sends what it still lacks."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from fedkeel.core.atomic_files import write_whole
from fedkeel.reports.recorded import numbers_in

History = Sequence[Mapping[str, Any]]

_MLFLOW_BATCH, _MLFLOW_SETTINGS_BATCH, _MLFLOW_LONGEST = 1000, 50, 6000
_MLFLOW_STATUS = {"interrupted": "KILLED", "diverged": "FAILED", "failed": "FAILED"}


class Tracker(Protocol):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None: ...

    def catch_up(self, history: History) -> None: ...

    def close(self, status: str, final: Mapping[str, Any]) -> None: ...


class TensorBoard:
    """The events are written afresh from round 1, so rounds that are run again after a crash never stand twice."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (folder / "tensorboard").glob("events.out.tfevents.*"):
            earlier.unlink()
        # `purge_step` has a TensorBoard that is already open forget what it read from those files.
        self._writer: Any = SummaryWriter(folder / "tensorboard", purge_step=1)
        self._sent = 0

    def catch_up(self, history: History) -> None:
        for line in history[self._sent :]:
            for key, value in numbers_in(line).items():
                if key != "round":
                    self._writer.add_scalar(key, value, line["round"])
        self._sent = len(history)
        self._writer.flush()

    def close(self, status: str, final: Mapping[str, Any]) -> None:
        self._writer.close()


class MLflow:
    """MLflow cannot forget a value, so a resumed run sends only later rounds. Repeated ones come out the same."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        # MLflow reads this as it is imported, and again at each call.
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        # Its own default would hold the run up for minutes while a server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        from mlflow.entities import Param, RunTag

        self._client, run = _mlflow_run(folder)
        self._id, self._sent = run.info.run_id, int(run.data.metrics.get("round", 0))
        self._client.update_run(self._id, "RUNNING")
        texts = [(_mlflow_key(key), str(value)[:_MLFLOW_LONGEST]) for key, value in settings.items()]
        for begin in range(0, len(texts), _MLFLOW_SETTINGS_BATCH):
            batch, known = texts[begin : begin + _MLFLOW_SETTINGS_BATCH], run.data.params
            # A parameter cannot change, but `rounds` does when a run is extended.
            tags = [RunTag(f"resumed.{key}", text) for key, text in batch if known.get(key, text) != text]
            self._client.log_batch(self._id, params=[Param(*pair) for pair in batch if pair[0] not in known], tags=tags)

    def catch_up(self, history: History) -> None:
        # The round comes last, so that it is only there if all of its line is.
        self._send(
            [
                (key, value, line["round"])
                for line in history[self._sent :]
                for key, value in sorted(numbers_in(line).items(), key=lambda item: item[0] == "round")
            ]
        )
        self._sent = max(self._sent, len(history))

    def _send(self, points: Sequence[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_key(key), value, now, step) for key, value, step in points]
        for begin in range(0, len(metrics), _MLFLOW_BATCH):
            self._client.log_batch(self._id, metrics[begin : begin + _MLFLOW_BATCH], synchronous=True)

    def close(self, status: str, final: Mapping[str, Any]) -> None:
        self._send([(f"final_{key}", value, self._sent) for key, value in numbers_in(final).items()])
        self._client.set_tag(self._id, "fedkeel.status", status)
        self._client.set_terminated(self._id, _MLFLOW_STATUS.get(status, "FINISHED"))


def _mlflow_key(key: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", key)[:240]


def _mlflow_run(folder: Path) -> tuple[Any, Any]:
    """A client, and the run that this folder was logged to before, or else a new one."""
    from mlflow import MlflowClient, MlflowException

    client, note = MlflowClient(), folder / "mlflow.json"
    if note.exists():
        try:
            run = client.get_run(json.loads(note.read_bytes())["run_id"])
            if run.info.lifecycle_stage == "active":
                return client, run
        except MlflowException as failure:
            if failure.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedkeel")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
    run = client.create_run(experiment, run_name=folder.name)
    write_whole(note, json.dumps({"run_id": run.info.run_id}).encode())
    return client, run


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow}
