"""A round of the field's usual models, in fedkeel and in a plain loop that has a process for each core.

The loop pays nothing to combine its processes' sums. The rows are random. Keep the machine idle.

The time to compile is that from the call of `fit` to the end of the first round, less a usual round. So it includes
the rest of the set-up. It is taken in new processes: cold with an empty FEDKEEL_CACHE, and cached with the filled one.
"""

import argparse
import copy
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from tools import floor

import fedkeel

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SPAWN = multiprocessing.get_context("spawn")
HORIZON, LR, VOCABULARY = 1000, 1e-3, 2000


class Workload(NamedTuple):
    """`shape` is that of a row, or its number of tokens. `local` has further keys of an experiment's `[local]`."""

    build: Callable[[], torch.nn.Module]
    shape: tuple[int, ...] | int
    classes: int
    clients: int
    rows_each: int
    batch: int
    local: dict

    def model_and_clients(self):
        torch.manual_seed(0)
        rows, shape = self.rows_each, self.shape

        def client():
            x = torch.randint(VOCABULARY, (rows, shape)) if isinstance(shape, int) else torch.randn(rows, *shape)
            return x, torch.randint(self.classes, (rows,))

        return self.build(), [client() for _ in range(self.clients)]


class Timing(NamedTuple):
    round: float
    set_up: float
    kernel: str


def workloads_in(file):
    # New processes inherit the path, and so find the models.
    sys.path.append(str(file.absolute().parent))
    return {name: Workload(*entry) for name, entry in importlib.import_module(file.stem).USUAL.items()}


def share_of_a_plain_round(workload, core):
    torch.set_num_threads(1)
    model, clients = workload.model_and_clients()
    options = dict(workload.local)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[
        options.pop("optimizer", "sgd")
    ]
    net = copy.deepcopy(model)
    began = perf_counter()
    total = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for x, y in clients[core::CORES]:
        net.load_state_dict(model.state_dict())
        optimizer = kind(net.parameters(), lr=LR, foreach=True, **options)
        for rows in torch.randperm(len(x)).split(workload.batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        torch._foreach_add_(total, [parameter.detach() for parameter in net.parameters()])
    return perf_counter() - began


def plain_round(workload, rounds, pool):
    jobs = [(workload, core) for core in range(CORES)]
    return statistics.median([max(pool.starmap(share_of_a_plain_round, jobs, 1)) for _ in range(rounds)][1:])


def fit(workload, rounds, cache):
    os.environ["FEDKEEL_CACHE"] = cache
    model, clients = workload.model_and_clients()
    local = {
        f"local_{key}": value for key, value in (workload.local | {"lr": LR, "batch_size": workload.batch}).items()
    }
    # Naming it imports it, which is not timed.
    train = fedkeel.fit
    marks = [perf_counter()]
    clock = [lambda line, model: marks.append(perf_counter())]
    result = train(
        model, clients, rounds=rounds, horizon=HORIZON, device="cpu", callbacks=clock, progress=False, **local
    )
    usual = statistics.median(line["seconds"] for line in result.history[1:])
    return Timing(usual, marks[1] - marks[0] - usual, result.summary["kernel"].partition(":")[0])


def fit_in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(fit, *arguments).result()


def compare(name, workload, options, pool, rate):
    """Print one workload's line, and return its speed-up."""
    with tempfile.TemporaryDirectory() as cache:
        cold = fit_in_a_new_process(workload, options.rounds, cache)
        # The two take turns, so that a slow minute on the machine falls on both.
        turns = [
            (fit_in_a_new_process(workload, options.rounds, cache), plain_round(workload, options.rounds, pool))
            for _ in range(options.repeats)
        ]
    ours, loop = map(statistics.median, zip(*((timing.round, plain) for timing, plain in turns), strict=True))
    cached = statistics.median(timing.set_up for timing, _ in turns)
    model, clients = workload.model_and_clients()
    least = floor.flops_a_row(model, *clients[0]) * workload.rows_each * workload.clients / rate
    times = "".join(f"{1000 * seconds:>12.1f}" for seconds in (ours, loop, least))
    each = " ".join(f"{plain / timing.round:.2f}" for timing, plain in turns)
    print(
        f"  {name:<16}{cold.kernel:<10}{times}{loop / ours:>10.2f}{cold.set_up:>9.2f}{cached:>10.2f}  {each}",
        flush=True,
    )
    return loop / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    files = sorted(Path(__file__).with_name("models").glob("*.py"))
    parser.add_argument("--groups", nargs="+", type=Path, default=files, help="files like those in models/")
    parser.add_argument("--workloads", nargs="+", help="by default all")
    parser.add_argument("--rounds", type=int, default=5, help="in each turn, of which the first warms up")
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many turns")
    options = parser.parse_args()
    if options.rounds < 2 or options.repeats < 1:
        parser.error("it takes at least two rounds and one turn")
    groups = {file.stem: workloads_in(file) for file in options.groups}
    known = [name for workloads in groups.values() for name in workloads]
    if unknown := {*(options.workloads or ())} - {*known}:
        parser.error(f"there is no workload {min(unknown)}; the choices are {', '.join(known)}")
    rate = floor.flops_a_second()
    print(f"{CORES} cores. The floors are at {rate / 1e9:.0f} GFLOP/s. Cold and cached are the times to compile.")
    with SPAWN.Pool(CORES) as pool:
        for group, workloads in groups.items():
            if names := [name for name in workloads if name in (options.workloads or known)]:
                print(
                    f"\n{group:<18}kernel      fedkeel ms     loop ms    floor ms  speed-up   cold s  cached s  turns"
                )
                ratios = [compare(name, workloads[name], options, pool, rate) for name in names]
                print(
                    f"  The geometric mean is {statistics.geometric_mean(ratios):.2f}, and the least {min(ratios):.2f}."
                )


if __name__ == "__main__":
    main()
