"""Small problems and helpers that many tests share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedkeel

REFERENCE = Path(__file__).parent / "reference"
QUADRATICS = REFERENCE / "quadratics.npz"


def affine(path, algorithm="fedavg", *, rounds, lr=0.1, steps=5, out=None, **tables):
    """Run on an affine file in float64. `algorithm` is a name or a table."""
    experiment = {
        "rounds": rounds,
        "dtype": "float64",
        "data": {"name": "affine", "path": str(path)},
        "algorithm": {"name": algorithm} if isinstance(algorithm, str) else algorithm,
        **tables,
        "local": {"lr": lr, "steps": steps, **tables.get("local", {})},
    }
    return fedkeel.run(experiment, out=out)


def scalars(folder, curvatures, offsets, **arrays):
    """A file of one-dimensional clients with gradients `curvature * x + offset`."""
    path = folder / "scalars.npz"
    np.savez(path, A=np.reshape(curvatures, (-1, 1, 1)), b=np.reshape(offsets, (-1, 1)), **arrays)
    return path


def quadratics():
    """The reference problem's matrices, offsets and population weights."""
    with np.load(QUADRATICS) as arrays:
        weights = arrays.get("weights", np.ones(len(arrays["b"])))
        return arrays["A"], arrays["b"], weights / weights.sum()


def relative_error(x, l2=0.0):
    matrices, offsets, p = quadratics()
    solution = np.linalg.solve(np.tensordot(p, matrices, 1) + l2 * np.eye(offsets.shape[1]), -p @ offsets)
    return np.linalg.norm(x.numpy() - solution) / np.linalg.norm(solution)


def blobs(sizes, shape=(6,), classes=3, seed=0):
    """Clients of these sizes, whose classes can be told apart."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((classes, *shape))
    labels = [rng.integers(classes, size=size) for size in sizes]
    return [((centres[y] + 0.5 * rng.standard_normal((len(y), *shape))).astype(np.float32), y) for y in labels]


def seeded(build, *args):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build(*args)


def mlp(*between, inputs=6, width=16, outputs=3):
    return seeded(lambda: nn.Sequential(nn.Linear(inputs, width), *between, nn.ReLU(), nn.Linear(width, outputs)))


def flat(module):
    return torch.cat([parameter.detach().reshape(-1) for parameter in module.parameters()])


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert torch.equal(ours[name], theirs[name]), name


def untimed(history):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in history]


def command(*arguments):
    return [sys.executable, "-m", "fedkeel", *map(str, arguments)]


def cli(*arguments, cwd=None):
    return subprocess.run(command(*arguments), cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def experiment_in(folder, **changes):
    """A small experiment on an `.npz` file that is written in `folder`."""
    x, y = (np.concatenate(part) for part in zip(*blobs([40, 25, 30, 15]), strict=True))
    np.savez(folder / "rows.npz", x=x, y=y, client=np.repeat(["ash", "elm", "fir", "oak"], [40, 25, 30, 15]))
    data = {"name": "arrays", "path": str(folder / "rows.npz")}
    return {"rounds": 6, "data": data, "model": {"name": "mlp", "hidden": [8]}} | changes


NORMED = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
"""


def normed_model(folder):
    """The `[model]` of a network with BatchNorm for `experiment_in`."""
    (folder / "normed.py").write_text(NORMED)
    return {"name": f"{folder / 'normed.py'}:build"}
