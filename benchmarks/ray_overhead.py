"""What the Ray engine adds to a round, on the speed workloads and the same cores.

    python benchmarks/ray_overhead.py [--data FOLDER] [--workloads silo,mlp] [--rounds N]

The local engine is timed before Ray starts and after it has gone, so that Ray's idle processes do not slow it.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from fedkeel.config.tables import read_tables
from fedkeel.runs.opening import open_run
from fedkeel.transports.ray.session import session

WARM_UP = 2

parser = argparse.ArgumentParser()
parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--workloads", default="silo,mlp,logreg")
parser.add_argument("--rounds", type=int, default=10)
options = parser.parse_args()
workloads, cores = options.workloads.split(","), torch.get_num_threads()


def timed(workload, engine):
    """The seconds until every worker is ready, and those of each round, with its records."""
    clients, cohort, batch = (10, 10, 50) if workload == "silo" else (1000, 100, 10)
    experiment = {
        "rounds": 10**6,
        "evaluate_every": 10**9,
        "device": "cpu",
        "data": {"name": "fashion_mnist", "path": options.data},
        "partition": {"name": "iid", "clients": clients},
        "model": {"name": f"{Path(__file__).with_name('tools') / 'nets.py'}:{workload.replace('silo', 'mlp')}"},
        "clients": {"per_round": cohort},
        "local": {"lr": 0.05, "batch_size": batch},
        "engine": {"name": engine, "workers": cores},
    }
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, open_run(read_tables(experiment), Path(folder), False) as run:
        while engine == "ray" and run.server.transport.actors.ready < cores:
            time.sleep(0.05)
        marks, rounds = [time.perf_counter()], run.rounds()
        for _ in range(WARM_UP + options.rounds):
            line = next(rounds)
            marks.append(time.perf_counter())
    seconds = [end - start for start, end in zip(marks[WARM_UP:], marks[WARM_UP + 1 :], strict=False)]
    return marks[0] - began, seconds, line["train_loss"]


before = {workload: timed(workload, "local") for workload in workloads}
began = time.perf_counter()
with session(None, cores, "cpu"):
    print(f"{cores} cores. A private Ray took {time.perf_counter() - began:.1f} s to start.")
    on_ray = {workload: timed(workload, "ray") for workload in workloads}
for workload in workloads:
    after = timed(workload, "local")
    first, second, there = (1000 * statistics.median(found[1]) for found in (before[workload], after, on_ray[workload]))
    here = 1000 * statistics.median(before[workload][1] + after[1])
    print(
        f"{workload}: local {here:.0f} ms a round ({first:.0f} before, {second:.0f} after), Ray {there:.0f} ms "
        f"({there / here - 1:+.0%}). Actors took {on_ray[workload][0] - after[0]:.1f} s to start. "
        f"The last training losses differ by {abs(on_ray[workload][2] - after[2]):.1g}."
    )
