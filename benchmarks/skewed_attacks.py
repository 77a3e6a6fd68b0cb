"""Robust rules on Fashion-MNIST split by Dirichlet(0.1), where a fifth of the clients attack.

Every score is on the one official test set, and is the mean of the last three evaluations.
"""

import argparse
import statistics
import warnings
from pathlib import Path

from figures import percent

import fedkeel
from fedkeel.examples.study import print_header, print_row

LAST_EVALUATIONS = 3

SETTINGS = {
    "mlp": {"model": {"name": "mlp", "hidden": [32]}},
    "lenet": {"model": {"name": "lenet"}},
    "sampled": {
        "model": {"name": "mlp", "hidden": [32]},
        "rounds": 100,
        "partition": {"name": "dirichlet", "clients": 100, "alpha": 0.1},
        "clients": {"per_round": 10},
    },
}
SERVERS = {"plain": {}, "lookahead": {"server": {"momentum": 0.85, "lookahead": True}}}
ATTACKS = {
    "none": None,
    "sign_flip": {"name": "sign_flip"},
    "negated": {"name": "sign_flip", "target": "update", "scale": 1},
    "alie": {"name": "alie"},
    "ipm": {"name": "ipm"},
    "mimic": {"name": "mimic"},
    "label_flip": {"name": "label_flip"},
}
METHODS = ("oracle", "uniform_oracle", "mean", "screened_mean", "centered_clip", "mixed_median")


def experiment(setting, data):
    return {
        "rounds": 60,
        "evaluate_every": 5,
        "data": {"name": "fashion_mnist", "path": data, "validation_fraction": 0.03},
        "partition": {"name": "dirichlet", "clients": 20, "alpha": 0.1},
        "local": {"steps": 20, "batch_size": 10, "lr": 0.05},
        "engine": {"workers": 1},
    } | SETTINGS[setting]


def score(tables, seed):
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        result = fedkeel.run(tables | {"seed": seed}, progress=False)
    if result.status == "diverged":
        return None
    scores = [line["test_accuracy"] for line in result.history if "test_accuracy" in line]
    return statistics.mean(scores[-LAST_EVALUATIONS:])


def cell(tables, seeds):
    scores = [score(tables, seed) for seed in range(seeds)]
    return f"{scores.count(None)} diverged" if None in scores else percent(scores)


def row(tables, method, attacks, seeds):
    population = tables["partition"]["clients"]
    attackers = population // 5
    clients = tables.get("clients", {})
    if method in ("oracle", "uniform_oracle"):
        # The mean of the honest clients, which no attack reaches.
        honest = clients | {"exclude": list(range(population - attackers, population))}
        if method == "uniform_oracle":
            honest["weighting"] = "uniform"
        found = cell(tables | {"clients": honest}, seeds)
        return ["" if attack == "none" else found for attack in attacks]

    aggregator = {"name": method}
    if method == "mixed_median":
        aggregator = {"name": "median", "mix_nearest": True, "faulty": clients.get("per_round", population) // 5}
    cells = []
    for attack in attacks:
        attacked = {} if attack == "none" else {"attack": ATTACKS[attack] | {"clients": attackers}}
        cells.append(cell(tables | {"aggregator": aggregator} | attacked, seeds))
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    options = parser.parse_args()
    print_header("Server", "Method", *options.attacks)
    for server in options.servers:
        tables = experiment(options.setting, options.data) | SERVERS[server]
        for method in options.methods:
            print_row([server, method, *row(tables, method, options.attacks, options.seeds)])


if __name__ == "__main__":
    main()
