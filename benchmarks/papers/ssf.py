"""Subspace SCAFFOLD (Zhu, Huang, Xu and Li, arXiv 2604.25467): its orderings, and what it is said to save."""

import time
from itertools import pairwise

from figures import is_ahead, percent

import fedkeel
from papers.bench import Claim, count, rounds_to

CIFAR = {"SCAFFOLD": 52.92, "SSF": 45.43, "FedAvg": 34.35, "FedSub": 23.17}
DISTANCE = 0.001


def regression(bench):
    def run(name, **changes):
        common = {"rounds": bench.size(500), "evaluate_every": 5, "algorithm.name": name}
        label = "-".join([name, *map(str, changes.values())])
        return bench.run(
            label, "ssf-regression", common | {f"algorithm.{key}": value for key, value in changes.items()}
        )

    scaffold, ssf, fedavg, fedsub = (rounds_to(run(name.lower()), DISTANCE) for name in CIFAR)
    says = f"Regression, rounds to within {DISTANCE:g}: SSF at r/d = 0.2 against"
    yield Claim(f"{says} SCAFFOLD", "near", f"{count(ssf)} against {count(scaffold)}", ssf <= 2 * scaffold)
    ours = f"{count(ssf)} against {count(fedavg)} and {count(fedsub)}"
    yield Claim(f"{says} FedAvg and FedSub", "ahead", ours, ssf < min(fedavg, fedsub))
    diverged = run("fedsub", ratio=0.5).status == "diverged"
    yield Claim("Regression: FedSub at r = 50", "NaN", "NaN" if diverged else "finite", diverged)


def small_network(bench, name):
    """In place of ResNet-110 on CIFAR-100, which is the example ssf-cifar100."""
    return {
        "rounds": bench.size(60),
        "evaluate_every": 60,
        "data": {"name": "mnist", "path": bench.file("mnist"), "validation_fraction": 0.05},
        "partition": {"name": "dirichlet", "clients": 20, "alpha": 0.1},
        "model": {"name": "mlp", "hidden": [64]},
        "local": {"steps": 20, "batch_size": 10},
        "algorithm": {"name": name.lower()},
    }


def accuracies(bench, name):
    """The rate is chosen on the first seed's validation rows. The test rows are MNIST's own, for every seed."""

    def run(rate, seed=0):
        return bench.run(f"{name}-{rate:g}-{seed}", small_network(bench, name), {"local.lr": rate, "seed": seed})

    def error(rate):
        return 1 if (found := run(rate)).status == "diverged" else 1 - found.final["validation_accuracy"]

    rate = bench.rate(error, 0.1)
    return [run(rate, seed).final["test_accuracy"] for seed in bench.seeds(3)]


def network(bench):
    scores = {name: accuracies(bench, name) for name in CIFAR}
    for first, second in pairwise(CIFAR):
        published, ours = (
            f"{CIFAR[first]} against {CIFAR[second]}",
            f"{percent(scores[first])} against {percent(scores[second])}",
        )
        yield Claim(f"Network: {first} is ahead of {second}", published, ours, is_ahead(scores[first], scores[second]))


def seconds(experiment, rounds):
    """On the processor, without the start-up."""
    marks = [time.process_time()]
    for each in (1, 1 + rounds):
        fedkeel.run(experiment | {"rounds": each})
        marks.append(time.process_time())
    return marks[2] - 2 * marks[1] + marks[0]


def savings(bench):
    costs = []
    for name in ("ssf", "scaffold"):
        experiment = small_network(bench, name)
        run = bench.run(name, experiment, {"rounds": 1})
        state = sum(path.stat().st_size for path in (bench.out / name / "checkpoint").iterdir())
        costs.append((run.history[0]["bytes_up"], state, seconds(experiment, bench.size(60))))
    for what, ssf, scaffold in zip(("upload", "memory for state", "processor time"), *costs, strict=True):
        yield Claim(f"SSF's {what}, as a share of SCAFFOLD's", "less", f"{ssf / scaffold:.2g}", ssf < 0.9 * scaffold)


PARTS = {"regression": regression, "network": network, "savings": savings}
