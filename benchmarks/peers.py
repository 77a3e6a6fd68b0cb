"""LIGHTYEAR's costs, and what its guards win and lose.

    python benchmarks/peers.py                  # scoring a peer, and how a round grows with its links
    python benchmarks/peers.py skew FOLDER      # Dirichlet(0.1) clients, from the IDX files of MNIST or Fashion-MNIST
    python benchmarks/peers.py small FOLDER     # many such clients, some with too few validation rows
    python benchmarks/peers.py grid FOLDER      # the attack grid of defences.py, which also needs writers.npz

Accuracy is the honest clients', averaged over the last three rounds, with its spread over three seeds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from defences import ATTACKS, CLIENTS, COMMON_TEST_ROWS, ROWS_EACH, informed, write_mnist
from figures import percent
from mnist_files import read_mnist

import fedkeel
from fedkeel.algorithms.alignment import Alignment
from fedkeel.config import catalogue
from fedkeel.config.parse import Given
from fedkeel.config.tables import read_tables, with_values
from fedkeel.examples.study import print_header, print_row
from fedkeel.models.spec import Shapes
from fedkeel.runs.opening import open_run

# Name: (shape of a row, shape of its outputs, validation rows).
MODELS = {
    "mlp": ((784,), (10,), 256),
    "lenet": ((1, 28, 28), (10,), 256),
    "cnn": ((1, 28, 28), (10,), 64),
    "unet": ((1, 64, 64), (3, 64, 64), 8),
}

SEEDS = 3
LAST_ROUNDS = 3
TRAINING = {
    "rounds": 12,
    "evaluate_every": 1,
    "model": {"hidden": [64]},
    "local": {"lr": 0.2, "lr_decay": 0.9, "batch_size": 10},
    "engine": {"workers": 1},
}
GUARDS = {
    "`guard = true`": {"algorithm.name": "lightyear"},
    '`guard = "skew"`': {"algorithm.name": "lightyear", "algorithm.guard": "skew"},
}
METHODS = GUARDS | {
    "`guard = false`": {"algorithm.name": "lightyear", "algorithm.guard": False},
    "`local`": {"algorithm.name": "local"},
}
SKEWED = [("none", 0), ("sign_flip", 3), ("label_flip", 3), ("label_flip", 6), ("random", 5)]


def federation(name, clients, rows):
    inputs, outputs, _ = MODELS[name]
    x, y = torch.rand(rows, *inputs), torch.randint(outputs[0], (rows, *outputs[1:]))
    return catalogue.models()[name]().seeded(Shapes(inputs, outputs), None, 0), [(x, y)] * clients


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def scoring(name, rows):
    module, clients = federation(name, 2, 2 * rows)
    tables = read_tables({"rounds": 1, "data": {"validation_fraction": 0.5}})
    with open_run(tables, None, False, Given(module, None, clients, None, fedkeel.Lightyear())) as run, torch.no_grad():
        problem = run.problem
        examine = problem.trainer.peer_evaluator(fedkeel.Lightyear().traits().examines)
        own, held = (
            Alignment(examine(0, problem.model.initial, True).features),
            problem.supervised.federation.validation,
        )

        x, module = held.examples.take(held.of(0))[0], module.eval()

        def forward():
            module(x)

        pairs = [
            (seconds(forward), seconds(lambda: own.of(examine(0, problem.model.initial, True).features)))
            for _ in range(40)
        ]
    ratio = statistics.median(scored / plain for plain, scored in pairs)
    print_row([name, rows, f"{1000 * statistics.median(plain for plain, _ in pairs):.2f}", f"{ratio:.2f}"])


def one_size(peers, degree):
    import resource

    module, clients = federation("mlp", peers, 60)
    graph = {"graph_name": "random", "graph_degree": degree}
    result = fedkeel.fit(module, clients, "lightyear", rounds=3, data_validation_fraction=0.5, **graph)
    links, each = peers * degree, min(line["seconds"] for line in result.history)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print_row([peers, degree, links, f"{each:.2f}", f"{1000 * each / links:.2f}", f"{peak:.0f}"])


def costs():
    print_header("Model", "Validation rows", "Forward pass, ms", "Scoring a peer, in forward passes")
    for name, rows in [*((name, rows) for name, (_, _, rows) in MODELS.items()), ("mlp", 32)]:
        scoring(name, rows)
    print()
    print_header("Peers", "Degree", "Models sent", "Seconds a round", "ms a model", "Peak MB")
    # A process each, so that each has its own peak.
    for peers, degree in ((100, 4), (100, 16), (400, 4)):
        subprocess.run([sys.executable, __file__, "--size", str(peers), str(degree)], check=True)


def write_pooled(folder, scratch):
    """The rows that `write_mnist` draws, for data that has no writers."""
    x, y = read_mnist(folder, "train")
    x = (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(y))
    own, common, _ = np.split(order, np.cumsum([CLIENTS * ROWS_EACH, COMMON_TEST_ROWS]))
    fewer = own[: len(own) * 2 // 5]
    np.savez(scratch / "own.npz", x=x[own], y=y[own])
    np.savez(scratch / "common.npz", x=x[fewer], y=y[fewer], x_test=x[common], y_test=y[common])


def own_rows(scratch):
    return {"name": "arrays", "path": scratch / "own.npz", "test_fraction": 0.6, "validation_fraction": 0.08}


def runs_of(experiment, settings, attack, faulty):
    attacked = experiment | ({"attack": {"name": attack, "clients": faulty}} if faulty else {})
    tables = with_values(read_tables(attacked), settings)
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        return [fedkeel.run(tables.values | {"seed": seed}) for seed in range(SEEDS)]


def accuracies(runs):
    return [statistics.mean(line["test_accuracy"] for line in run.history[-LAST_ROUNDS:]) for run in runs]


def skew(scratch):
    partition = {"name": "dirichlet", "clients": CLIENTS, "alpha": 0.1, "min_rows": 120}
    common = {"name": "arrays", "path": scratch / "common.npz", "validation_fraction": 0.2}
    for title, data in (("All classes", common), ("Its own classes", own_rows(scratch))):
        experiment = TRAINING | {"data": data, "partition": partition}
        print_header(title, *(f"{attack} {faulty}" for attack, faulty in SKEWED))
        for label in ("Oracle", *METHODS):
            cells = []
            for attack, faulty in SKEWED:
                settings = METHODS.get(label) or informed(faulty, [*range(CLIENTS)])
                cells.append(percent(accuracies(runs_of(experiment, settings, attack, faulty))))
            print_row([label, *cells])
        print()


def small(scratch):
    """Only the clients that judge on their training rows are scored."""
    data = {"name": "arrays", "path": scratch / "common.npz", "validation_fraction": 0.1}
    partition = {"name": "dirichlet", "clients": 20, "alpha": 0.1, "min_rows": 10}
    experiment = TRAINING | {"data": data, "partition": partition}
    short = []
    for seed in range(SEEDS):
        with open_run(read_tables(experiment | {"seed": seed}), None, False) as run:
            judges = zip(run.problem.clients.ids, run.problem.trainer.judging_rows(), strict=True)
            short.append({client for client, rows in judges if rows == "training"})
    print(f"Clients with too few validation rows, by seed: {[len(clients) for clients in short]}\n")
    with np.load(data["path"]) as rows:
        x = torch.from_numpy(rows["x_test"])
        y = torch.from_numpy(rows["y_test"])

    def final_accuracy(run, clients):
        honest = clients - {*(run.summary.get("attack") or {}).get("clients", ())}
        return statistics.mean(float((run.models[client](x).argmax(1) == y).float().mean()) for client in honest)

    cells = [("none", 0), ("sign_flip", 4), ("label_flip", 4)]
    print_header("Their final models, all classes", *(f"{attack} {faulty}" for attack, faulty in cells))
    for label, settings in METHODS.items():
        runs = (runs_of(experiment, settings, *cell) for cell in cells)
        print_row([label, *(percent(map(final_accuracy, seeds, short)) for seeds in runs)])


def grid(scratch):
    experiment = TRAINING | {"data": own_rows(scratch)}
    print_header("Attack", "Faulty", *GUARDS, "The same links")
    for cell in [("none", 0), *((attack, faulty) for attack in ATTACKS for faulty in (1, 3, 5, 7))]:
        found = [runs_of(experiment, settings, *cell) for settings in GUARDS.values()]
        same = sum(one.links["weight"] == other.links["weight"] for one, other in zip(*found, strict=True))
        print_row([*cell, *(percent(accuracies(runs)) for runs in found), f"{same} of {SEEDS}"])


if __name__ == "__main__":
    studies = {"skew": skew, "small": small, "grid": grid}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", nargs="?", choices=studies)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--size", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.size:
        one_size(*options.size)
    elif options.study is None:
        costs()
    elif options.folder is None:
        parser.error(f"{options.study} needs the folder of the data")
    else:
        write = write_mnist if (options.folder / "writers.npz").exists() else write_pooled
        with tempfile.TemporaryDirectory() as scratch:
            write(options.folder, Path(scratch))
            studies[options.study](Path(scratch))
