"""The commands of docs/published.md, and the example that is too large to run."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import fedkeel
from fedkeel.config.tables import read_tables

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def in_benchmarks(program, *arguments):
    """In a process of its own, since the scripts import one another by names that the tests use too."""
    done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def claims(commands, *options):
    """For each command, its table's rows."""
    program = f"import sys, published\nfor each in {commands}: published.main([*each.split(), *sys.argv[1:]])"
    tables = re.split(r"\| Claim \| \w+ \| Ours \| Verdict \|\n", in_benchmarks(program, *options))[1:]
    return [[line.strip("| ").split(" | ") for line in table.splitlines()[1:]] for table in tables]


def assert_prints(rows_by_command, *options):
    tables = claims(list(rows_by_command), "--tiny", *options)
    assert [len(rows) for rows in tables] == list(rows_by_command.values())
    assert all(len(row) == 4 and all(row) and row[-1] == "not judged" for rows in tables for row in rows)


def test_the_entries_on_made_up_rows_run(tmp_path):
    assert_prints({"admm": 3, "ssf regression": 3, "lippax_adaptive": 7}, "--out", tmp_path)


def test_the_entries_on_real_rows_run(shared, tmp_path):
    commands = {"flamby pooled": 1, "mcmahan shards numpy": 2, "bucketing krum-buckets": 1, "ssf network savings": 6}
    assert_prints(commands | {"lightyear": 4}, "--out", tmp_path, "--data", shared / "data")


def test_pfllibs_split_has_the_counts_that_it_prints_for_mnist(shared):
    program = """
import sys, numpy as np, pathlib, papers.pfllib as entry
files = [next(pathlib.Path(sys.argv[1]).glob(f"{part}-labels*")) for part in ("train", "t10k")]
labels = np.concatenate([entry.read_idx(file, 1) for file in files])
print(np.bincount(labels[entry.owners(labels) == 1]).tolist())
"""
    assert in_benchmarks(program, shared / "data" / "mnist") == "[5, 0, 27, 0, 0, 19, 335, 0, 6, 107]\n"


def test_flambys_federated_rows_hold(shared, tmp_path):
    (rows,) = claims(["flamby fedavg scaffold fedyogi"], "--out", tmp_path, "--data", shared / "data")
    assert [row[-1] for row in rows] == ["holds"] * 3


def test_our_heart_rows_are_flambys(shared, tmp_path):
    program = "import sys, pathlib; from papers import bench, flamby\n"
    program += "flamby.write_rows(bench.Bench(*map(pathlib.Path, sys.argv[1:]), False))"
    in_benchmarks(program, shared / "data", tmp_path)
    with np.load(tmp_path / "rows.npz") as ours, np.load(shared / "data/heart/flamby_split.npz") as theirs:
        for end, rows in (("", ~theirs["is_test"]), ("_test", theirs["is_test"])):
            np.testing.assert_allclose(ours[f"x{end}"], theirs["x_site_normalised"][rows], rtol=1e-4, atol=1e-5)
            assert ours[f"y{end}"].tolist() == theirs["y"][rows].tolist()


def test_the_cifar_example_is_resnet_110_and_takes_a_step(tmp_path):
    records = np.random.default_rng(0).integers(100, size=(6, 2 + 3 * 32 * 32), dtype=np.uint8)
    records[0, 1] = 99
    (tmp_path / "train.bin").write_bytes(records[:4].tobytes())
    (tmp_path / "test.bin").write_bytes(records[4:].tobytes())
    example = read_tables("ssf-cifar100").values
    small = {
        "rounds": 1,
        "data": example["data"] | {"path": tmp_path},
        "partition": example["partition"] | {"clients": 2},
    }
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        result = fedkeel.run(example | small)
    shapes = [weight.shape for weight in result.model.parameters() if weight.dim() > 1]
    assert sum(shape[2:] != (1, 1) for shape in shapes) == 110
    assert shapes[-1] == (100, 64)
    assert result.status == "finished"
    assert result.history[0]["accepted"] == 2
    assert result.history[0]["step_norm"] > 0
