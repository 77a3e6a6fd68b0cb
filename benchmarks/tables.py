"""How long a large table takes to be ready for training, and in how much memory.

    python benchmarks/tables.py [--rows 100000 1000000] [--style plain|european|parquet]

Each size runs `fedkeel run` for a single local step in a fresh process. So the time includes starting
Python, importing PyTorch, reading, preprocessing, scoring the test rows and writing the run folder.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

EXPERIMENT = """
rounds = 1
[data]
name = "table"
path = "{file}"
target = "outcome"
client = "site"
[local]
steps = 1
"""


def write_table(path, rows, style):
    """30 columns: 16 of decimals, 4 of whole numbers, 6 of words, a Boolean, a date, 20 sites and a target."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)

    def words(stem, count):
        return pa.array([f"{stem} {i}" for i in range(count)]).take(rng.integers(count, size=rows))

    columns = {
        f"level {i}": pa.array(rng.normal(100, 30, rows).round(4), mask=rng.random(rows) < 0.02) for i in range(16)
    }
    if style == "european":
        columns = {name: pc.replace_substring(cells.cast(pa.string()), ".", ",") for name, cells in columns.items()}
    columns |= {f"count {i}": rng.integers(1000, size=rows) for i in range(4)}
    columns |= {f"kind {i}": words("kind", 3 + 6 * i) for i in range(6)}
    columns |= {"smoker": rng.random(rows) < 0.3, "seen": np.datetime64("2015-01-01") + rng.integers(3000, size=rows)}
    table = pa.table(columns | {"site": words("site", 20), "outcome": words("stage", 2)})
    if style == "parquet":
        parquet.write_table(table, path)
    else:
        csv.write_csv(
            table, path, csv.WriteOptions(delimiter=";" if style == "european" else ",", quoting_style="none")
        )


def measure(rows, style):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = folder / ("table.parquet" if style == "parquet" else "table.csv")
        # In a process of its own, because a child's peak memory starts at its parent's.
        writer = multiprocessing.Process(target=write_table, args=(table, rows, style))
        writer.start()
        writer.join()
        (folder / "table.toml").write_text(EXPERIMENT.format(file=table.name))
        command = [sys.executable, "-m", "fedkeel", "run", str(folder / "table.toml"), "--out", str(folder / "run")]
        log = [(os.POSIX_SPAWN_OPEN, 1, folder / "log", os.O_WRONLY | os.O_CREAT, 0o600), (os.POSIX_SPAWN_DUP2, 1, 2)]
        began = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=log), 0)
        if status:
            sys.exit((folder / "log").read_text())
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return table.stat().st_size, time.perf_counter() - began, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--style", choices=["plain", "european", "parquet"], default="plain")
    arguments = parser.parse_args()
    print(f"{'rows':>10} {'file MB':>8} {'seconds':>8} {'peak MB':>8}")
    for rows in arguments.rows:
        size, seconds, peak = measure(rows, arguments.style)
        print(f"{rows:>10,} {size / 1e6:>8.0f} {seconds:>8.1f} {peak / 1e6:>8.0f}", flush=True)


if __name__ == "__main__":
    main()
