"""Seconds a round for fedkeel, FedJAX, pfl and a plain loop on four workloads, as ratios within one run.

The first run installs each peer in its own environment under benchmarks/.peers. Keep the machine idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).absolute().parent
ROUNDS = {"logreg": 40, "mlp": 40, "cnn": 50, "silo": 8}
PEERS = {
    "fedjax": ["fedjax==0.0.17", "jax==0.10.2", "jaxlib==0.10.2", "dm-haiku==0.0.17", "optax==0.2.9"],
    "pfl": ["torch==2.13.0", "pfl==0.6.0"],
    "loop": [],
}
UNEQUAL = ["partition.name=dirichlet", "partition.alpha=0.1"]
STATEFUL = {"mlp": ["scaffold", "admm", "ssf"], "cnn": ["scaffold", "ssf"]}
# The tools draw different initial weights and batches. LeNet leaves its first plateau at a round that
# depends on them, so its accuracies lie further apart.
ACCURACY_TOLERANCE = {"logreg": 0.02, "mlp": 0.04, "cnn": 0.1, "silo": 0.02}


def interpreter(tool):
    if not PEERS.get(tool):
        return sys.executable
    home = HERE / ".peers" / tool
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        print(f"Installing {tool} in {home}", file=sys.stderr)
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[tool]], check=True)
        (home / "installed").touch()
    return python


def measure(tool, workload, data, settings=()):
    command, environment = [interpreter(tool)], dict(os.environ, JAX_PLATFORMS="cpu")
    if tool == "pfl":
        processes = str(os.cpu_count())
        command += ["-m", "torch.distributed.run", "--nproc-per-node", processes, "--master-addr", "127.0.0.1"]
        environment["OMP_NUM_THREADS"] = "1"
    command += [HERE / "tools" / f"run_{tool}.py", workload, str(ROUNDS[workload]), data, *settings]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tool} failed on {workload}:\n{done.stderr[-3000:]}")
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def compare(workload, peers, data, repeats):
    """Print one workload's table, and return whether the accuracies agree."""
    cases = {"fedkeel": ("fedkeel", []), "fedkeel, Dirichlet(0.1)": ("fedkeel", UNEQUAL)}
    cases["fedkeel, no C kernel"] = ("fedkeel", ["engine.kernel=stack"])
    cases |= {f"fedkeel, {name}": ("fedkeel", [f"algorithm.name={name}"]) for name in STATEFUL.get(workload, [])}
    cases |= {peer: (peer, []) for peer in peers}
    # The tools take turns, so that a slow minute on the machine falls on them all.
    turns = [
        {name: measure(tool, workload, data, more) for name, (tool, more) in cases.items()} for _ in range(repeats)
    ]
    found = {name: {key: statistics.median(t[name][key] for t in turns) for key in turns[0][name]} for name in cases}
    fastest = min(peers, key=lambda peer: found[peer]["seconds"])
    print(f"\n{workload:<26}{'ms a round':>11}{f'{fastest} / this':>15}{'peak MB':>9}{'accuracy':>10}")
    for name, result in found.items():
        ratio = found[fastest]["seconds"] / result["seconds"]
        figures = f"{1000 * result['seconds']:>11.1f}{ratio:>15.2f}{result['peak_mb']:>9.0f}{result['accuracy']:>10.3f}"
        print(f"  {name:<24}{figures}")
    equal, unequal = (found[name]["seconds"] / found[name]["rows"] for name in list(cases)[:2])
    print(f"  Unequal clients cost {unequal / equal:.2f} times as much a row.", flush=True)
    gap = abs(found["fedkeel"]["accuracy"] - statistics.median(found[peer]["accuracy"] for peer in peers))
    if gap > ACCURACY_TOLERANCE[workload]:
        print(f"  The accuracies disagree, by {gap:.3f}.")
    return gap <= ACCURACY_TOLERANCE[workload]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many turns")
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="Fashion-MNIST's four .gz files; by default where Debian's dataset-fashion-mnist puts them",
    )
    options = parser.parse_args()
    if not (options.data / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{options.data} does not hold Fashion-MNIST. Install dataset-fashion-mnist, or give --data.")
    agreed = [compare(workload, options.peers, options.data, options.repeats) for workload in options.workloads]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
