"""The seconds of a round across sites on loopback, beside those of a bare Flower app on the same nodes.

unshare -n -p -f --kill-child --mount-proc sh -c 'ip link set lo up; python benchmarks/flower_rounds.py'
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.deployment.folders import CONNECTION
from fedkeel.deployment.programs import flwr
from fedkeel.deployment.rehearsal import Rehearsal
from fedkeel.transports.sites.bundle import bundle_for_sites

ROWS = 100


def bare(rehearsal, folder, rounds, size):
    (app := folder / "bare").mkdir()
    shutil.copy(Path(__file__).with_name("flower_bare.py"), app)
    components = {"serverapp": "flower_bare:server", "clientapp": "flower_bare:client"}
    config = {"rounds": rounds, "size": size, "out": str(out := folder / "seconds.json")}
    tool = {"flwr": {"app": {"publisher": "fedkeel", "components": components, "config": config}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps({"project": {"name": "bare", "version": "1.0.0"}, "tool": tool}))
    with rehearsal.hub.flower_home() as home:
        flwr(home, "run", app, CONNECTION)
    deadline = time.monotonic() + 120 * (rounds + 1)
    while not (out.exists() and out.stat().st_size):
        if time.monotonic() > deadline:
            raise SystemExit(f"The bare app did not finish:\n{rehearsal.output('coordinator service')}")
        time.sleep(0.5)
    return json.loads(out.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6, help="The first is not counted.")
    sites, rounds = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        x, y = rng.standard_normal((sites * ROWS, 784), np.float32), rng.integers(10, size=sites * ROWS)
        np.savez(folder / "rows.npz", x=x, y=y, client=np.repeat(np.arange(sites), ROWS))
        experiment = {"rounds": rounds, "evaluate_every": rounds, "model": {"name": "mlp", "hidden": [200, 200]}}
        experiment["data"] = {"name": "arrays", "path": str(folder / "rows.npz")}
        seconds = {"in one process": [line["seconds"] for line in fedkeel.run(experiment).history]}
        rehearsal = Rehearsal(bundle_for_sites(read_tables(experiment)), folder / "deployment")
        with rehearsal.everyone():
            result = fedkeel.run(rehearsal.hub.experiment)
            seconds["across sites"] = [line["seconds"] for line in result.history]
            seconds["bare Flower app"] = bare(rehearsal, folder, rounds, size := result.summary["parameters"])
    print(f"FedAvg on {sites} sites of {ROWS} rows, {size:,} parameters. Seconds a round:")
    medians = {kind: statistics.median(each[1:]) for kind, each in seconds.items()}
    for kind, each in seconds.items():
        print(f"  {kind:16} {medians[kind]:7.3f}  ({min(each[1:]):.3f} to {max(each[1:]):.3f})")
    print(f"Across sites over bare: {medians['across sites'] / medians['bare Flower app']:.2f}")


if __name__ == "__main__":
    main()
