"""What the page costs: after the digits example, and for 1,000 clients that all take part in 10,000 rounds.

The large folder is a real run of 50 rounds, whose metrics and records are repeated 200 times.
"""

import json
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.runs.opening import open_run
from fedkeel.runs.progress import run_with_progress

ROUNDS, REPEATS = 50, 200


def measure(title: str, folder: Path) -> None:
    began = time.perf_counter()
    page = fedkeel.report(folder)
    print(f"{title}: {time.perf_counter() - began:.2f} s, {page.stat().st_size / 1e6:.1f} MB", flush=True)


def stretch(folder: Path) -> None:
    result = fedkeel.load(folder)
    records, rounds = result.records, result.records["round"].to_numpy()
    for part in (folder / "records").glob("*.parquet"):
        part.unlink()
    with (folder / "metrics.jsonl").open("w") as metrics:
        for done in range(0, ROUNDS * REPEATS, ROUNDS):
            metrics.writelines(json.dumps(line | {"round": line["round"] + done}) + "\n" for line in result.history)
            later = records.set_column(0, "round", pa.array(rounds + done))
            parquet.write_table(later, folder / "records" / f"{done + 1:010}.parquet")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "digits"), Path(scratch, "large")
        # Without the page, so that the first measurement includes its imports.
        with open_run(read_tables("digits"), small, resume=False) as run:
            run_with_progress(run, show=False, catch_signals=False)
        measure("digits, with imports", small)
        measure("digits, again", small)
        tables = {"data": {"name": "synthetic", "clients": 1000}, "local": {"steps": 1}}
        fedkeel.run({"rounds": ROUNDS, "evaluate_every": 25, "algorithm": {"name": "fedadam"}, **tables}, large)
        stretch(large)
        measure("1,000 clients in each of 10,000 rounds", large)


if __name__ == "__main__":
    main()
