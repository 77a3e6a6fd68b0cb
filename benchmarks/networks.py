"""The presets for networks against FedAvg and its variants with momentum, at equal upload.

Each run's scores are kept under --out, so this can be stopped and started again.
"""

import argparse
import json
import statistics
import warnings
from pathlib import Path

import numpy as np
from rates import best_rate

import fedkeel
from fedkeel.examples.study import print_header, print_row
from fedkeel.factory.reuse import KeptRows

PRESET = {"preset": "network"}
# Name: (changes to the experiment, rounds as a multiple of FedAvg's for the same upload).
METHODS = {
    "FedAvg": ({"algorithm": {"name": "fedavg"}}, 1),
    "ADMM, preset": ({"algorithm": {"name": "admm", **PRESET}}, 1),
    "SCAFFOLD, preset": ({"algorithm": {"name": "scaffold", **PRESET}}, 1),
    "SSF, preset": ({"algorithm": {"name": "ssf", **PRESET}}, 5),
    "Look-ahead alone": ({"algorithm": {"name": "fedavg"}, "server": {"lookahead": 0.85}}, 1),
    "FedAvgM": ({"algorithm": {"name": "fedavgm"}}, 1),
    "FedAdam": ({"algorithm": {"name": "fedadam"}}, 1),
    "FedACG": ({"algorithm": {"name": "fedacg"}}, 1),
    "Pooled": ({"algorithm": {"name": "centralized"}}, 1),
}
MAIN_METHODS = list(METHODS)[:5]
SEEDS = 3
LAST_EVALUATIONS = 4
ROUNDS_BETWEEN_EVALUATIONS = 3


def tasks(options):
    """Name: (experiment, methods, the learning rate from which the search starts)."""
    fashion = {
        "rounds": 120,
        "data": {"name": "fashion_mnist", "path": str(options.fashion), "validation_fraction": 0.03},
        "partition": {"name": "dirichlet", "clients": 20, "alpha": 0.1},
        "model": {"name": "lenet"},
        "local": {"steps": 20, "batch_size": 10},
    }
    sampled = fashion | {"partition": fashion["partition"] | {"clients": 100}, "clients": {"per_round": 10}}
    femnist = {"name": "arrays", "path": str(options.out / "femnist.npz"), "validation_fraction": 0.1}
    synthetic = {"name": "synthetic", "validation_fraction": 0.1}
    others = {"rounds": 60, "clients": {"per_round": 10}, "local": fashion["local"]}
    batch_norm = {"rounds": 30, "model": {"name": "resnet", "width": 4}, "local": {"steps": 10, "batch_size": 10}}
    return {
        "all": (fashion, list(METHODS), 0.1),
        "sampled": (sampled, list(METHODS)[:-1], 0.1),
        "femnist": (others | {"data": femnist, "model": {"name": "lenet"}}, MAIN_METHODS, 0.1),
        "synthetic": (others | {"data": synthetic, "model": {"name": "mlp", "hidden": [64]}}, MAIN_METHODS, 0.025),
        "batchnorm": (sampled | batch_norm, MAIN_METHODS[:4], None),
    }


def write_femnist(options):
    """With dark backgrounds and a client for each writer."""
    options.out.mkdir(parents=True, exist_ok=True)
    with np.load(options.data / "femnist" / "femnist_subset.npz") as arrays:
        x = 1 - arrays["x"][:, None].astype(np.float32) / 255
        np.savez(options.out / "femnist.npz", x=x, y=arrays["y"], client=arrays["writer"], split=arrays["split"])


def scores(file, experiment):
    """Mean accuracies over the last evaluations, in percent."""
    if not file.exists():
        result = fedkeel.run(experiment)
        last = [line for line in result.history if "test_accuracy" in line][-LAST_EVALUATIONS:]
        found = {
            name: 100 * statistics.mean(line[f"{name}_accuracy"] for line in last) for name in ("validation", "test")
        }
        upload = sum(line["bytes_up"] for line in result.history)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found | {"diverged": result.status == "diverged", "upload": upload}))
    return json.loads(file.read_text())


def measure(folder, experiment, method, first_lr, workers):
    """The local learning rate is chosen with the first seed.

    FedAvg gets its server's chosen too, and with all the seeds, since the best rates for one can ruin another.
    """
    changes, factor = METHODS[method]
    local = dict(experiment["local"])
    if method == "Pooled":
        local["steps"] *= experiment["partition"]["clients"]
    schedule = {"rounds": factor * experiment["rounds"], "evaluate_every": factor * ROUNDS_BETWEEN_EVALUATIONS}

    def run(lr, server_lr, seed=0):
        tables = {"seed": seed, "local": local | {"lr": lr}, "engine": {"workers": workers}}
        tables |= {"server": {"lr": server_lr}} if server_lr != 1 else {}
        return scores(folder / f"{lr}-{server_lr}-{seed}.json", experiment | changes | schedule | tables)

    def cost(lr, server_lr):
        runs = [run(lr, server_lr, seed) for seed in range(SEEDS if method == "FedAvg" else 1)]
        return -sum(found["validation"] for found in runs if not found["diverged"])

    def best_server_lr(lr):
        return best_rate(lambda rate: cost(lr, rate), 1, lowest=1) if method == "FedAvg" else 1

    lr, server_lr = 0.05, 1
    if first_lr is not None:
        lr = best_rate(lambda rate: cost(rate, best_server_lr(rate)), first_lr)
        server_lr = best_server_lr(lr)
    return lr, server_lr, [run(lr, server_lr, seed) for seed in range(SEEDS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=("all", "sampled", "femnist", "synthetic", "batchnorm"))
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--data", type=Path, default="data", help="the folder that holds femnist/")
    parser.add_argument("--out", type=Path, default="runs/networks")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore", fedkeel.RunWarning)
    if "femnist" in options.tasks:
        write_femnist(options)
    print_header("Task", "Method", "Learning rates", "MB up", "Test accuracy", "Diverged")
    for task in options.tasks:
        experiment, methods, first_lr = tasks(options)[task]
        for method in methods:
            with KeptRows().in_use():
                lr, server_lr, runs = measure(
                    options.out / task / method, experiment, method, first_lr, options.workers
                )
            test = [run["test"] for run in runs]
            accuracy = f"{statistics.mean(test):.1f} ± {statistics.stdev(test):.1f}"
            diverged = sum(run["diverged"] for run in runs)
            print_row([task, method, f"{lr}, {server_lr}", f"{runs[0]['upload'] / 1e6:.1f}", accuracy, str(diverged)])


if __name__ == "__main__":
    main()
