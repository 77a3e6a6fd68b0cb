"""Every defence against every attack, on MNIST's writers pooled into 8 clients, or LIGHTYEAR on axon micrographs.

    python benchmarks/defences.py mnist FOLDER     # the IDX files and writers.npz
    python benchmarks/defences.py axons FOLDER

It prints Markdown tables of the honest clients' test score.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from figures import percent
from mnist_files import read_mnist

import fedkeel
from fedkeel.examples.study import print_header, print_row

CLIENTS, ROWS_EACH, COMMON_TEST_ROWS = 8, 1000, 2000
ATTACKS = ("noise", "sign_flip", "random", "dynamic", "label_flip")
HEADLINE = [("none", 0), ("sign_flip", 3), ("sign_flip", 7), ("dynamic", 5), ("label_flip", 5)]
SKEWED = [("none", 0), ("sign_flip", 3), ("label_flip", 3)]

LIGHTYEAR = {"algorithm.name": "lightyear"}
OURS = {
    "Guarded": LIGHTYEAR,
    "Published": LIGHTYEAR | {"algorithm.guard": False},
    "Gamma 1": LIGHTYEAR | {"algorithm.gamma": 1.0},
    "Alone": {"algorithm.name": "local"},
}
BASELINES = {name: {"algorithm.name": name} for name in ("fedavg", "fedprox", "ditto", "gossip", "balance", "scclip")}
BASELINES |= {
    name: {"aggregator.name": name, "aggregator.faulty": 2} for name in ("krum", "multi_krum", "trimmed_mean")
}
BASELINES |= {
    name: {"aggregator.name": name} for name in ("afa", "asmr", "cfl", "median", "geometric_median", "centered_clip")
}


def informed(faulty, ids):
    """LIGHTYEAR's step, among exactly the honest clients."""
    if faulty == len(ids) - 1:
        return OURS["Alone"]
    accept_all = LIGHTYEAR | {"algorithm.score": "none", "algorithm.guard": False}
    return accept_all | {"clients.exclude": ids[len(ids) - faulty :]}


def finals(experiment, variants, attack, faulty, seeds, ids):
    attacked = experiment | ({"attack": {"name": attack, "clients": faulty}} if faulty else {})
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        found = fedkeel.compare(attacked, {"Informed": informed(faulty, ids)} | variants, seeds=seeds, workers=1)
    return {label: [run.final for run in runs] for label, runs in found.runs.items()}


def scores(runs, key):
    return [run[key] for run in runs if run.get(key) is not None]


def table(title, experiment, variants, cells, seeds=1, key="test_accuracy", ids=None):
    """Returns each cell's runs."""
    print(f"\n{title}\n")
    print_header("Attack", "Faulty", "Informed", *variants)
    found = {}
    for attack, faulty in cells:
        found[attack, faulty] = runs = finals(experiment, variants, attack, faulty, seeds, ids or [*range(CLIENTS)])
        print_row([attack, faulty, *(percent(scores(each, key)) for each in runs.values())])
    return found


def write_mnist(folder, scratch):
    """Rows drawn at random and halved in size, once with and once without a test set that all clients share."""

    x, y = read_mnist(folder, "train")
    x = (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255).astype(np.float32)
    writer = np.unique(np.load(folder / "writers.npz")["train_writer"], return_inverse=True)[1]
    own, common, _ = np.split(
        np.random.default_rng(0).permutation(len(y)), np.cumsum([CLIENTS * ROWS_EACH, COMMON_TEST_ROWS])
    )
    np.savez(scratch / "own.npz", x=x[own], y=y[own], client=writer[own] % CLIENTS)
    fewer = own[: len(own) * 2 // 5]
    np.savez(scratch / "common.npz", x=x[fewer], y=y[fewer], x_test=x[common], y_test=y[common])


def mnist(folder, scratch, seeds):
    write_mnist(folder, scratch)
    experiment = {
        "rounds": 12,
        "evaluate_every": 12,
        "data": {"name": "arrays", "path": scratch / "own.npz", "test_fraction": 0.6, "validation_fraction": 0.08},
        "model": {"hidden": [64]},
        "local": {"lr": 0.2, "lr_decay": 0.9, "batch_size": 10},
        "engine": {"workers": 1},
    }
    table(f"Headline, {seeds} seeds", experiment, OURS | BASELINES, HEADLINE, seeds)
    skewed = experiment | {"partition": {"name": "dirichlet", "clients": CLIENTS, "alpha": 0.1, "min_rows": 120}}
    few = OURS | {name: BASELINES[name] for name in ("fedavg", "krum", "balance")}
    table(f"Dirichlet(0.1), each client's own test rows, {seeds} seeds", skewed, few, SKEWED, seeds)
    common = {"name": "arrays", "path": scratch / "common.npz", "validation_fraction": 0.2}
    table(f"Dirichlet(0.1), a common test set, {seeds} seeds", skewed | {"data": common}, few, SKEWED, seeds)
    cells = [("none", 0), *((attack, faulty) for attack in ATTACKS for faulty in (1, 3, 5, 7))]
    grid = table("The grid, one seed", experiment, OURS | BASELINES, cells)
    print("\nMean over the cells with attackers\n")
    print_header("Defence", "Precision", "Recall")
    for label in OURS | BASELINES:
        runs = [run for (_, faulty), cell in grid.items() for run in cell[label] if faulty]
        columns = [scores(runs, key) for key in ("defence_precision", "defence_recall")]
        if all(columns):
            print_row([label, *(f"{np.mean(values):.2f}" for values in columns)])


def axon_experiment(folder):
    return {
        "rounds": 12,
        "evaluate_every": 12,
        "data": {"name": "images", "path": folder, "tile": 64, "channels": 1, "validation_fraction": 0.1},
        "model": {"name": "unet", "loss": "cross_entropy_dice"},
        "local": {"lr": 0.005, "batch_size": 4, "steps": 10, "optimizer": "adam"},
    }


def axons(folder, seeds):
    experiment = axon_experiment(folder)
    ids = [client["id"] for client in fedkeel.describe(experiment)["clients"]]
    variants = {"Guarded": LIGHTYEAR, "Published": OURS["Published"], "Alone": OURS["Alone"], "fedavg": {}}
    table("Dice", experiment, variants, [("noise", 5)], seeds, "test_dice", ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["mnist", "axons"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, help="by default 3 for MNIST and 1 for the axons")
    options = parser.parse_args()
    if options.study == "axons":
        axons(options.folder, options.seeds or 1)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            mnist(options.folder, Path(scratch), options.seeds or 3)
