"""Seconds a round for fedkeel, FedJAX, pfl, Flower's simulator and a plain loop, as ratios within one run.

The first run installs each peer in its own environment under benchmarks/.peers. Keep the machine idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).absolute().parent


@dataclass(frozen=True)
class Workload:
    """With no number of `clients`, the data has its own. The tools draw different batches, so their accuracies agree
    only within a `tolerance`, which is wider where a model is still leaving its first plateau.
    """

    model: str
    clients: int | None
    cohort: int
    batch: int
    rounds: int
    tolerance: float
    lr: float = 0.05
    data: str = "fashion"


WORKLOADS = {
    "logreg": Workload("logreg", 1000, 100, 10, rounds=40, tolerance=0.02),
    "mlp": Workload("mlp", 1000, 100, 10, rounds=30, tolerance=0.06),
    "cnn": Workload("cnn", 1000, 100, 10, rounds=15, tolerance=0.15),
    "silo": Workload("mlp", 10, 10, 50, rounds=8, tolerance=0.02),
    "resnet": Workload("resnet", 1000, 20, 10, rounds=9, tolerance=0.15),
    "lstm": Workload("lstm", None, 20, 10, rounds=10, tolerance=0.05, lr=1.0, data="shakespeare"),
    "writers": Workload("cnn", None, 50, 10, rounds=15, tolerance=0.15, data="mnist"),
}
DATA_FILES = {"fashion": "train-images-idx3-ubyte.gz", "mnist": "writers.npz", "shakespeare": "by_role.json"}
PEERS = {
    "fedjax": ["fedjax==0.0.17", "jax==0.10.2", "jaxlib==0.10.2", "dm-haiku==0.0.17", "optax==0.2.9"],
    "pfl": ["torch==2.13.0", "pfl==0.6.0"],
    "flower": ["torch==2.13.0", "flwr[simulation]==1.42.0"],
    "loop": [],
}
FLOWER_ROUNDS = 5
CLOSE = 1.3
NO_CALLS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
VARIANTS = {
    "no C kernel": (["logreg", "mlp", "cnn", "silo", "writers"], ["engine.kernel=stack"]),
    "unequal": (["logreg", "mlp", "cnn", "silo"], ["partition.name=dirichlet", "partition.alpha=0.1"]),
    "busy": (list(WORKLOADS), []),
}
ALGORITHMS = {"scaffold": ["mlp", "cnn"], "admm": ["mlp"], "ssf": ["mlp", "cnn"]}
"""Variants that are timed against FedAvg, and their workloads."""
SPIN_ON_ONE_CORE = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile True: pass"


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


def measure(tool, workload, settings=()):
    command, variables = [interpreter(tool)], {"JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as home:
        if tool == "pfl":
            processes = str(os.cpu_count())
            command += ["-m", "torch.distributed.run", "--nproc-per-node", processes, "--master-addr", "127.0.0.1"]
            variables["OMP_NUM_THREADS"] = "1"
        if tool == "flower":
            # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            variables |= NO_CALLS | {"HOME": home}
            workload = workload | {"rounds": FLOWER_ROUNDS}
        command += [HERE / "tools" / f"run_{tool}.py", *settings]
        variables["WORKLOAD"] = json.dumps(workload)
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not lines:
        sys.exit(f"{tool} failed on {workload['name']}:\n{done.stderr[-3000:]}")
    return json.loads(lines[-1])


def beside_a_busy_program(workload):
    with subprocess.Popen([sys.executable, "-c", SPIN_ON_ONE_CORE]) as busy:
        try:
            return measure("fedkeel", workload)
        finally:
            busy.kill()


def one_turn(workload, peers):
    ours = measure("fedkeel", workload)
    return {"fedkeel": ours} | {peer: measure(peer, workload | {"cohorts": ours["cohorts"]}) for peer in peers}


def compare_algorithms(workload, names, repeats):
    """Print each one's time as a multiple of FedAvg's in the same turn."""
    names = ["fedavg", *names]
    turns = [{name: measure("fedkeel", workload, [f"algorithm.name={name}"]) for name in names} for _ in range(repeats)]
    print(f"  {'algorithm':<22}{'ms a round':>11}{'this / fedavg':>15}{'peak MB':>9}{'accuracy':>10}  turns")
    for name in names:
        seconds, peak, accuracy = (
            statistics.median(turn[name][key] for turn in turns) for key in ("seconds", "peak_mb", "accuracy")
        )
        multiples = [turn[name]["seconds"] / turn["fedavg"]["seconds"] for turn in turns]
        speed, each = f"{1000 * seconds:>11.1f}{statistics.median(multiples):>15.2f}", map("{:.2f}".format, multiples)
        print(f"  {name:<22}{speed}{peak:>9.0f}{accuracy:>10.3f}  {' '.join(each)}")


def compare(workload, peers, variants, repeats):
    """Print one workload's table, and return whether the accuracies agree."""
    # The tools take turns, so that a slow minute on the machine falls on them all. Only close rivals go again.
    turns = [one_turn(workload, peers)]
    cost = {peer: turns[0][peer]["seconds"] / turns[0][peer]["rows"] for peer in peers}
    rivals = [peer for peer in peers if cost[peer] <= CLOSE * min(cost.values())]
    turns += [one_turn(workload, rivals) for _ in range(repeats - 1)]
    found = {tool: [turn[tool] for turn in turns if tool in turn] for tool in turns[0]}
    for name in variants:
        if name in VARIANTS and workload["name"] in VARIANTS[name][0]:
            run = beside_a_busy_program(workload) if name == "busy" else measure("fedkeel", workload, VARIANTS[name][1])
            found[f"fedkeel, {name}"] = [run]

    def median(tool, key):
        return statistics.median(run[key] for run in found[tool])

    # Flower's fewer rounds and another partition have other numbers of rows, so every time is scaled to fedkeel's.
    rows = median("fedkeel", "rows")
    times = {tool: [1000 * run["seconds"] * rows / run["rows"] for run in runs] for tool, runs in found.items()}
    ms = {tool: statistics.median(each) for tool, each in times.items()}
    fastest, floor = min(peers or ms, key=ms.get), measure("floor", workload)
    print(f"\n{workload['name']:<24}{'ms a round':>11}{f'{fastest} / this':>15}{'peak MB':>9}{'accuracy':>10}  turns")
    for tool in found:
        speed, each = f"{ms[tool]:>11.1f}{ms[fastest] / ms[tool]:>15.2f}", " ".join(f"{t:.1f}" for t in times[tool])
        print(f"  {tool:<22}{speed}{median(tool, 'peak_mb'):>9.0f}{median(tool, 'accuracy'):>10.3f}  {each}")
    least = 1000 * floor["seconds"] * rows
    distance = ms["fedkeel"] / least
    print(f"  At {floor['gflops']:.0f} GFLOP/s the floor is {least:.1f} ms; fedkeel takes {distance:.1f} times that.")
    set_ups = " ".join(f"{run['set_up']:.1f}" for run in found["fedkeel"])
    print(f"  Its kernel is {found['fedkeel'][0]['kernel']}. Seconds to read the data and set up, by turn: {set_ups}.")
    if algorithms := [name for name in variants if workload["name"] in ALGORITHMS.get(name, ())]:
        compare_algorithms(workload, algorithms, repeats)
    others = [median(peer, "accuracy") for peer in peers if peer != "flower"]
    gap = abs(median("fedkeel", "accuracy") - statistics.median(others)) if others else 0
    if gap > workload["tolerance"]:
        print(f"  The accuracies disagree, by {gap:.3f}.")
    sys.stdout.flush()
    return gap <= workload["tolerance"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="by default all whose data is there")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    variants = [*VARIANTS, *ALGORITHMS]
    parser.add_argument("--variants", nargs="*", choices=variants, default=variants, help="further fedkeel runs")
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many turns")
    debian = "/usr/share/datasets/fashion-mnist"
    parser.add_argument("--fashion", default=debian, help="Fashion-MNIST's .gz files; by default Debian's package")
    shared = Path(os.environ.get("FEDKEEL_SHARED", ""), "data")
    parser.add_argument(
        "--mnist", default=shared / "mnist", help="MNIST's .gz files, and writers.npz with each row's train_writer"
    )
    parser.add_argument(
        "--shakespeare", default=shared / "shakespeare", help="a folder with by_role.json: each speaker's speeches"
    )
    options, agreed = parser.parse_args(), []
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        folder = Path(getattr(options, workload.data)).absolute()
        if (folder / DATA_FILES[workload.data]).is_file():
            described = asdict(workload) | {"name": name, "data": str(folder)}
            agreed.append(compare(described, options.peers, options.variants, options.repeats))
        else:
            print(f"\n{name} is left out: give --{workload.data} a folder that holds {DATA_FILES[workload.data]}.")
            agreed += [False] * bool(options.workloads)
    sys.exit(0 if agreed and all(agreed) else 1)


if __name__ == "__main__":
    main()
