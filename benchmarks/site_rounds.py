"""The seconds of a round across real sites on loopback, and what the waiting parties cost when no run is on.

unshare -n -p -f --kill-child --mount-proc sh -c 'ip link set lo up; python benchmarks/site_rounds.py'
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.deployment.rehearsal import Rehearsal
from fedkeel.transports.sites.bundle import bundle_for_sites

ROWS = 100


def others():
    """How many other processes the namespace has, and the CPU seconds that they have used."""
    files = [path for path in Path("/proc").glob("[0-9]*/stat") if int(path.parent.name) not in (1, os.getpid())]
    fields = [path.read_text().rpartition(")")[2].split() for path in files]
    alive = [each for each in fields if each[0] != "Z"]
    return len(alive), sum(int(each[11]) + int(each[12]) for each in alive) / os.sysconf("SC_CLK_TCK")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10, help="The first is not counted, nor the last, which scores.")
    parser.add_argument("--idle", type=float, default=20, help="Seconds to settle, and then as many to measure.")
    sites, rounds, idle = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        x, y = rng.standard_normal((sites * ROWS, 784), np.float32), rng.integers(10, size=sites * ROWS)
        np.savez(folder / "rows.npz", x=x, y=y, client=np.repeat(np.arange(sites), ROWS))
        experiment = {"rounds": rounds, "evaluate_every": rounds, "model": {"name": "mlp", "hidden": [200, 200]}}
        experiment["data"] = {"name": "arrays", "path": str(folder / "rows.npz")}
        results = {"in one process": fedkeel.run(experiment)}
        rehearsal = Rehearsal(bundle_for_sites(read_tables(experiment)), folder / "deployment")
        with rehearsal.everyone():
            results["across sites"] = fedkeel.run(rehearsal.hub.experiment)
            time.sleep(idle)
            before = others()[1]
            time.sleep(idle)
            processes, after = others()
    size = results["across sites"].summary["parameters"]
    print(f"FedAvg on {sites} sites of {ROWS} rows, {size:,} parameters. Seconds a round:")
    for kind, result in results.items():
        seconds = [line["seconds"] for line in result.history[1:-1]]
        print(f"  {kind:16} {statistics.median(seconds):7.3f}  ({min(seconds):.3f} to {max(seconds):.3f})")
    print(f"Between runs: {processes} processes, which use {(after - before) / idle:.1%} of a core.")


if __name__ == "__main__":
    main()
