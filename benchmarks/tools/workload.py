"""One speed workload as every tool's script sees it.

Each script is run as `python run_TOOL.py WORKLOAD ROUNDS DATA_FOLDER`, and prints one line of JSON.
"""

import gzip
import json
import resource
import sys
from pathlib import Path

import numpy as np

NAME, ROUNDS, DATA = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
CLIENTS, COHORT, BATCH = (10, 10, 50) if NAME == "silo" else (1000, 100, 10)
LR = 0.05


def load(split):
    """Fashion-MNIST, shuffled once, so that equal cuts of it are IID clients."""

    def read(kind, header):
        with gzip.open(DATA / f"{split}-{kind}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    x, y = read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)
    order = np.random.default_rng(0).permutation(len(y))
    x = x[order].astype(np.float32) / 255
    return x.reshape(-1, 1, 28, 28) if NAME == "cnn" else x, y[order].astype(np.int64)


def cohorts():
    rng = np.random.default_rng(1)
    return [rng.choice(CLIENTS, COHORT, replace=False).tolist() for _ in range(ROUNDS)]


def report(marks, accuracy, **more):
    """`marks` holds the clock before the first round and after each. The first round warms up."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = float(np.diff(marks)[1:].mean())
    print(json.dumps({"seconds": seconds, "peak_mb": peak / 1e6, "accuracy": float(accuracy), **more}))
