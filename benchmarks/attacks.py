"""Test accuracy of FedAvg on the bundled digits, under every attack and with every aggregator."""

import argparse
import warnings

import fedkeel
from fedkeel.config import catalogue
from fedkeel.examples.study import print_header, print_row

CLIENTS = 10


def accuracy(aggregator, attack, options):
    skew = {"name": "dirichlet", "alpha": options.alpha} if options.alpha else {"name": "iid"}
    experiment = {
        "rounds": 30,
        "evaluate_every": 30,
        "seed": options.seed,
        "data": {"name": "digits"},
        "partition": {"clients": CLIENTS, **skew},
        "model": {"name": "mlp", "hidden": [32]},
        "local": {"lr": 0.1},
        "aggregator": aggregator,
        "attack": attack,
    }
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        result = fedkeel.run(experiment, progress=False)
    if all(line.get("skipped") for line in result.history):
        return "no round"
    return "diverged" if result.status == "diverged" else f"{100 * result.final['test_accuracy']:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=3, help=f"attackers among the {CLIENTS} clients")
    parser.add_argument("--alpha", type=float, help="Dirichlet skew of the labels; by default none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mix-nearest", action="store_true")
    parser.add_argument("--attacks", nargs="+", default=catalogue.attacks(), choices=catalogue.attacks())
    options = parser.parse_args()
    attacks = {"none": {"name": "nan", "clients": 0}}
    attacks |= {name: {"name": name, "clients": options.faulty} for name in options.attacks}
    print_header("Aggregator", *attacks)
    for name in catalogue.aggregators():
        keys = {} if name == "mean" else {"faulty": options.faulty, "mix_nearest": options.mix_nearest}
        print_row([name, *(accuracy({"name": name, **keys}, attack, options) for attack in attacks.values())])


if __name__ == "__main__":
    main()
