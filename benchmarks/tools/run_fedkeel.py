"""A workload in fedkeel, with the model as a user's own and with default records and checkpoints.

Arguments are `KEY=VALUE` changes to the experiment.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow
import workload as w

from fedkeel.config.tables import read_tables, with_settings
from fedkeel.runs.opening import open_run


def data_tables(folder):
    if w.NAME == "lstm":
        np.savez(folder / "speeches.npz", **w.speeches())
        return {"data": {"name": "arrays", "path": str(folder / "speeches.npz")}}
    if w.NAME == "writers":
        return {"data": {"name": "mnist", "path": str(w.DATA), "client": "writer"}}
    return {"data": {"name": "fashion_mnist", "path": str(w.DATA)}, "partition": {"name": "iid", "clients": w.CLIENTS}}


# PyArrow imports pandas, if it is installed, when first used: once, at the first checkpoint, and so no part of a round.
pyarrow.array([])
experiment = {
    # The last round is always evaluated, so it is one more, and is not timed.
    "rounds": w.ROUNDS + 1,
    # The length of a real run, by which a kernel's time to compile is judged.
    "horizon": 1000,
    "evaluate_every": 10**9,
    "device": "cpu",
    "model": {"name": f"{Path(__file__).with_name('nets.py')}:{w.MODEL}"},
    "clients": {"per_round": w.COHORT},
    "local": {"lr": w.LR, "batch_size": w.BATCH},
}
with tempfile.TemporaryDirectory() as folder:
    tables = with_settings(read_tables(experiment | data_tables(Path(folder))), sys.argv[1:])
    began = perf_counter()
    with open_run(tables, Path(folder) / "run", resume=False) as run:
        marks = [perf_counter()]
        for line in run.rounds():
            marks.append(perf_counter())
            if line["round"] == w.ROUNDS:
                break
        result = run.finish()
    rows = result.records["rows"].to_numpy()[w.COHORT :].sum() / (w.ROUNDS - 1)
    cohorts = np.array(result.records["client"].to_pylist(), int).reshape(w.ROUNDS, w.COHORT)
    set_up = marks[1] - began - np.diff(marks)[1:].mean()
    kernel = result.summary["kernel"].partition(":")[0]
    w.report(marks, result.final["test_accuracy"], rows, cohorts=cohorts.tolist(), set_up=set_up, kernel=kernel)
