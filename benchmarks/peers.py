"""What scoring a peer costs LIGHTYEAR, and how a peer-to-peer round grows with its links."""

import statistics
import subprocess
import sys
import time

import numpy as np
import torch

import fedkeel
from fedkeel.algorithms.alignment import Alignment
from fedkeel.config import catalogue
from fedkeel.config.parse import Given
from fedkeel.config.tables import read_tables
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
        examine = problem.trainer.peer_evaluator(fedkeel.Lightyear().traits().examines, np.arange(2))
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


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_size(*map(int, sys.argv[1:]))
        sys.exit()
    print_header("Model", "Validation rows", "Forward pass, ms", "Scoring a peer, in forward passes")
    for name, rows in [*((name, rows) for name, (_, _, rows) in MODELS.items()), ("mlp", 32)]:
        scoring(name, rows)
    print()
    print_header("Peers", "Degree", "Models sent", "Seconds a round", "ms a model", "Peak MB")
    # A process each, so that each has its own peak.
    for peers, degree in ((100, 4), (100, 16), (400, 4)):
        subprocess.run([sys.executable, __file__, str(peers), str(degree)], check=True)
