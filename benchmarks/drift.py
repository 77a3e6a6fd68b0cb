"""Each method's accuracy by round and by byte, with LeNet on Fashion-MNIST split by Dirichlet(0.1).

Each rate is a comparison under --out, which resumes, so this can be stopped and started again.
"""

import argparse
from pathlib import Path

import fedkeel
from fedkeel.examples.study import print_header, print_row

# Name: (changes to the experiment, rounds as a multiple of SCAFFOLD's). Those that upload less get more
# rounds, up to the five times that SSF needs for the same upload.
METHODS = {
    "FedAvg": ({"algorithm": {"name": "fedavg"}}, 2),
    "FedProx": ({"algorithm": {"name": "fedprox"}}, 2),
    "FedDyn": ({"algorithm": {"name": "feddyn"}}, 2),
    "ADMM": ({"algorithm": {"name": "admm"}}, 2),
    "SCAFFOLD": ({"algorithm": {"name": "scaffold"}}, 1),
    "SCAFFOLD, float16": ({"algorithm": {"name": "scaffold"}, "updates": {"compress": "float16"}}, 2),
    "SCAFFOLD, top-k 0.17": ({"algorithm": {"name": "scaffold"}, "updates": {"compress": "topk", "keep": 0.17}}, 5),
    "SSF, ratio 0.2": ({"algorithm": {"name": "ssf", "ratio": 0.2}}, 5),
    "FedSub, ratio 0.2": ({"algorithm": {"name": "fedsub", "ratio": 0.2}}, 5),
    "Local": ({"algorithm": {"name": "local"}, "evaluate_every": 40}, 1),
    "Centralized": ({"algorithm": {"name": "centralized"}, "local": {"steps": 400}}, 1),
}
ROUNDS = 80
RATES = (0.05, 0.02, 0.01)


def experiment(options):
    return {
        "rounds": ROUNDS,
        "seed": options.seed,
        "evaluate_every": 20,
        "data": {"name": "fashion_mnist", "path": options.data, "validation_fraction": 0.03},
        "partition": {"name": "dirichlet", "clients": 20, "alpha": 0.1},
        "model": {"name": "lenet"},
        "local": {"steps": 20, "batch_size": 10},
    }


def tuned(options):
    """Each method's rate, lowered for as long as that helps on the validation rows, and its run."""
    best, methods = {}, list(options.methods)
    for lr in RATES:
        variants = {name: METHODS[name][0] | {"rounds": METHODS[name][1] * ROUNDS, "local.lr": lr} for name in methods}
        folder = options.out / f"lr-{lr}-seed-{options.seed}"
        for name, (run,) in fedkeel.compare(experiment(options), variants, seeds=1, out=folder).runs.items():
            score = -1 if run.status == "diverged" else run.final["validation_accuracy"]
            if name not in best or score >= best[name][0]:
                best[name] = score, lr, run
            elif best[name][0] > 0.5:
                methods.remove(name)
        if not methods:
            break
    return best


def accuracy(history, round):
    return f"{100 * history[round - 1]['test_accuracy']:.1f}" if round <= len(history) else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default="runs/drift")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    rounds, budgets = (40, 80, 160, 400), (20, 40, 80)
    unit = fedkeel.run(experiment(options) | {"rounds": 1, "algorithm": {"name": "scaffold"}}).history[0]["bytes_up"]
    titles = ["Method", "Rate", "MB up a round", "MB down", *(f"Round {r}" for r in rounds)]
    titles += [f"{budget * unit / 1e6:.0f} MB up" for budget in budgets]
    print_header(*titles)
    for name, (_, lr, result) in tuned(options).items():
        history, label = result.history, f"{name} (diverged)" if result.status == "diverged" else name
        up, down = history[1]["bytes_up"], history[1]["bytes_down"]
        cells = [label, str(lr), f"{up / 1e6:.2f}", f"{down / 1e6:.2f}", *(accuracy(history, r) for r in rounds)]
        # The evaluated round whose total upload is nearest to each budget.
        cells += [accuracy(history, 20 * round(budget * unit / up / 20)) if up else "" for budget in budgets]
        print_row(cells)


if __name__ == "__main__":
    main()
