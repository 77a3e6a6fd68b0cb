"""One speed workload as every tool's script sees it.

`speed.py` describes it as JSON in the variable WORKLOAD, which also reaches a tool's worker processes. Each script
prints one line of JSON.
"""

import gzip
import json
import os
import resource
import sys
from functools import cache
from pathlib import Path

import numpy as np

_given = json.loads(os.environ["WORKLOAD"])
NAME, MODEL, DATA = _given["name"], _given["model"], Path(_given["data"])
CLIENTS, COHORT, BATCH, LR, ROUNDS = (_given[key] for key in ("clients", "cohort", "batch", "lr", "rounds"))
# The peers are given the cohorts that fedkeel drew, since with unequal clients others would be other work.
COHORTS = _given.get("cohorts", [])[:ROUNDS]
WINDOW = 80


def _images(split):
    def read(kind, header):
        with gzip.open(DATA / f"{split}-{kind}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    shape = (1, 28, 28) if MODEL in ("cnn", "resnet") else (784,)
    x = read("images-idx3", 16).reshape(-1, *shape).astype(np.float32) / 255
    return x, read("labels-idx1", 8).astype(np.int64)


@cache
def speeches():
    """Windows of characters, their next characters and their speakers. Every tenth is held out."""
    texts = ["\n".join(lines) for lines in json.loads((DATA / "by_role.json").read_text()).values()]
    symbols = {symbol: i for i, symbol in enumerate(sorted(set("".join(texts))))}
    starts = [(who, at) for who, text in enumerate(texts) for at in range(0, len(text) - WINDOW, WINDOW)]
    windows = np.array([[symbols[symbol] for symbol in texts[who][at : at + WINDOW + 1]] for who, at in starts])
    held = np.arange(len(windows)) % 10 == 9
    train, test, speakers = windows[~held], windows[held], np.array(starts)[~held, 0]
    return {"x": train[:, :-1], "y": train[:, 1:], "client": speakers, "x_test": test[:, :-1], "y_test": test[:, 1:]}


@cache
def clients():
    """Each client's inputs and targets, by id."""
    if NAME == "lstm":
        x, y, owner = (speeches()[key] for key in ("x", "y", "client"))
    else:
        x, y = _images("train")
        iid = np.random.default_rng(0).permutation(len(y)) % CLIENTS if CLIENTS else None
        owner = np.load(DATA / "writers.npz")["train_writer"] if iid is None else iid
    return {int(client): (x[owner == client], y[owner == client]) for client in np.unique(owner)}


def test_rows():
    if NAME == "lstm":
        return speeches()["x_test"], speeches()["y_test"]
    return _images("t10k")


def report(marks, accuracy, rows=None, **more):
    """`marks` holds the clock before the first round and after each. The first round warms up."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    rows = rows or np.mean([sum(len(clients()[client][1]) for client in cohort) for cohort in COHORTS[1:]])
    figures = {"seconds": np.diff(marks)[1:].mean(), "rows": rows, "peak_mb": peak / 1e6, "accuracy": accuracy}
    print(json.dumps({key: float(value) for key, value in figures.items()} | more))
