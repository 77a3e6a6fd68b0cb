"""Small made-up files, and short ways to read and train on them."""

import datetime
import sys

import numpy as np
import pytest
from PIL import Image

import fedkeel
from fedkeel.cli import main
from fedkeel.config.parse import parse
from fedkeel.config.tables import read_tables
from fedkeel.factory.setup import load_rows

HEADER = ["age", "weight", "cost", "town", "smoker", "seen", "sick"]


def patients(count=60, seed=0):
    """Rows of typed values, with None for a missing one. The old are sick."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        age = int(rng.integers(20, 90))
        weight = None if i % 7 == 3 else round(float(rng.normal(75, 12)), 1)
        town = ["Zürich", "Genève", "New York", "Zürich", None][i % 5]
        seen = datetime.date(2020, 1, 1) + datetime.timedelta(int(rng.integers(700)))
        cost = round(float(rng.uniform(10, 5000)), 2)
        rows.append([age, weight, cost, town, bool(i % 3), seen, "yes" if age > 55 else "no"])
    return rows


def as_text(rows, header=HEADER, separator=",", cell=str, gap="", end="\n"):
    lines = [] if header is None else [separator.join(header)]
    lines += [separator.join(gap if value is None else cell(value) for value in row) for row in rows]
    return end.join(lines) + end


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def table(path, target="sick", **keys):
    return {"name": "table", "path": str(path), "target": target, **keys}


def load(data, **tables):
    return load_rows(parse(read_tables({"rounds": 1, "data": data, **tables})))


def train(data, out=None, rounds=15, resume=False, **tables):
    return fedkeel.run({"rounds": rounds, "data": data, **tables}, out, resume)


def tensors(loaded):
    examples = loaded.federation.train.examples
    return tuple(part.numpy() for part in examples.take(np.arange(len(examples))))


def command(capsys, monkeypatch, *words):
    """The exit status, stdout and stderr of the command line, run in this process."""
    monkeypatch.setattr(sys, "argv", ["fedkeel", *map(str, words)])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capsys.readouterr()
