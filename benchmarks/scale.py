"""How time and memory grow: with the population, with the size of a job, and against the estimate of memory.

Each job is a whole run with a folder and a report, in a process of its own.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CODE = """
import numpy as np
import torch

import fedkeel


def make(index):
    rng = np.random.default_rng(index)
    x = rng.standard_normal((20, 60), np.float32) + rng.standard_normal(60, np.float32)
    return x, x[:, :10].argmax(1)


def clients(size):
    return fedkeel.Population(make, np.full(size, 20))


def held(size):
    return [make(index) for index in range(size)]


def mostly_frozen():
    frozen = torch.nn.Sequential(torch.nn.Linear(60, 10_000), torch.nn.Linear(10_000, 10_000)).requires_grad_(False)
    return torch.nn.Sequential(frozen, torch.nn.Linear(10_000, 10))
"""


def job(population, cohort, rounds, hidden=(), data="clients", **tables):
    source = {"name": f"clients.py:{data}", "args": {"size": population}}
    return {
        "rounds": rounds,
        "evaluate_every": 10,
        "data": {"name": data, "clients": population} if data == "synthetic" else source,
        "model": {"name": "mlp", "hidden": list(hidden)} if hidden else {"name": "linear"},
        "clients": {"per_round": cohort},
    } | tables


def in_this_process(experiment):
    import psutil

    import fedkeel
    from fedkeel.runs import memory

    found, check = {}, memory.check_run

    def checking(setup, server, has_folder):
        parts = memory.parts(setup, server, has_folder)
        found["estimate"] = psutil.Process().memory_info().rss + sum(part.bytes for part in parts)
        check(setup, server, has_folder)

    # Imports would otherwise flatter the ratios.
    fedkeel.run(job(4, 2, 1, data="held"), "warm-up")
    memory.check_run, began = checking, time.perf_counter()
    history = fedkeel.run(experiment, "run").history
    return found | {
        "whole": time.perf_counter() - began,
        "round": statistics.median(line["seconds"] for line in history),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def measured(experiment):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "clients.py").write_text(CODE)
        command = [sys.executable, Path(__file__).absolute(), "--job", json.dumps(experiment)]
        return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def population():
    header("Job", "Clients", "Median round", "Whole run", "Peak")
    jobs = {
        "FedAvg": {"rounds": 20},
        "SCAFFOLD, sampled by size": {
            "rounds": 20,
            "algorithm": {"name": "scaffold"},
            "clients": {"per_round": 1000, "sampling": "size"},
        },
        "FedAvg on `synthetic`": {"rounds": 9, "data": "synthetic"},
    }
    for name, settings in jobs.items():
        for size in (10_000, 1_000_000):
            found = measured(job(size, 1000, **settings))
            times = f"{1000 * found['round']:.0f} ms", f"{found['whole']:.1f} s"
            row(name, f"{size:,}", *times, f"{found['peak'] / 1e9:.2f} GB")


def growth():
    header("Ten times the", "From", "To", "Ratio")

    def widths(*hidden, cohort=20, rounds=20):
        return [(f"{71 * h + 10:,}", job(100, cohort, rounds, [h], data="held", local={"lr": 0.001})) for h in hidden]

    pairs = {
        "cohort": [(f"{n:,}", job(20_000, n, 10)) for n in (1000, 10_000)],
        "rounds": [(f"{n:,}", job(100, 20, n, data="held")) for n in (500, 5000)],
        "parameters, compiled kernel": widths(1400, 14_000),
        "parameters, from the compiled kernel to `stack`": widths(5000, 50_000),
        "parameters, `stack` kernel": widths(15_000, 150_000, cohort=10, rounds=10),
    }
    for name, pair in pairs.items():
        times = [measured(experiment)["whole"] for _, experiment in pair]
        cells = [f"{label}: {seconds:.2f} s" for (label, _), seconds in zip(pair, times, strict=True)]
        row(name, *cells, f"{times[1] / times[0]:.1f}")


def memory():
    header("Job", "Estimate", "Peak")
    large, small = {"hidden": [4000, 4000], "data": "held"}, {"hidden": [1000, 1000], "data": "held"}
    jobs = {
        "FedAdam, 4 clients, 16 million parameters": job(4, 4, 2, **large, algorithm={"name": "fedadam"}),
        "SCAFFOLD, 200 clients, 1 million": job(200, 100, 3, **small, algorithm={"name": "scaffold"}),
        "Median of 200 updates, 1 million": job(200, 200, 2, **small, aggregator={"name": "median"}),
        "Gossip, 60 peers, 1 million": job(60, 60, 2, **small, algorithm={"name": "gossip"}, graph={"name": "ring"}),
        "400 MB frozen, 4 workers": job(4, 4, 2, data="held", model={"name": "clients.py:mostly_frozen"}),
    }
    for name, experiment in jobs.items():
        found = measured(experiment | {"engine": {"workers": 4 if "workers" in name else 2}})
        row(name, *(f"{found[key] / 1e9:.2f} GB" for key in ("estimate", "peak")))


def main():
    tables = {table.__name__: table for table in (population, growth, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="by default, all")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(in_this_process(options.job)))
        return
    for name in [options.table] if options.table else tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
