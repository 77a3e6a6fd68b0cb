"""A workload in fedkeel, with the model as a user's own and with default records and checkpoints.

Further arguments are `KEY=VALUE` changes to the experiment.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import workload as w

from fedkeel.runs.run import open_run
from fedkeel.runs.tables import read_tables, with_settings

experiment = {
    # The last round is always evaluated, so it is one more, and is not timed.
    "rounds": w.ROUNDS + 1,
    "evaluate_every": 10**9,
    "device": "cpu",
    "data": {"name": "fashion_mnist", "path": w.DATA},
    "partition": {"name": "iid", "clients": w.CLIENTS},
    "model": {"name": f"{Path(__file__).with_name('nets.py')}:{w.NAME}"},
    "clients": {"per_round": w.COHORT},
    "local": {"lr": w.LR, "batch_size": w.BATCH},
}
tables = with_settings(read_tables(experiment), sys.argv[4:])
with tempfile.TemporaryDirectory() as folder, open_run(tables, Path(folder), resume=False) as run:
    marks = [perf_counter()]
    for line in run.rounds():
        marks.append(perf_counter())
        if line["round"] == w.ROUNDS:
            break
    result = run.finish()
    rows = result.records["rows"].to_numpy()[w.COHORT :].sum() / (w.ROUNDS - 1)
    w.report(marks, result.final["test_accuracy"], rows=float(rows))
