"""Seconds that each robust rule takes to combine one round's updates, on the workers of a run."""

import argparse
import timeit

import numpy as np
import torch

from fedkeel.aggregation.rule import Replies, Rule
from fedkeel.core.discovery import discover
from fedkeel.core.state import State
from fedkeel.core.workers import WorkerPool

RULES = discover("fedkeel.aggregation.rules", Rule)


def seconds(rule, rows, engine, repeats):
    count, width = rows.shape
    replies = Replies(rows, torch.full((count,), 1 / count), np.arange(count), count, torch.ones(width), 0, engine.map)
    return np.median(timeit.repeat(lambda: rule.combine(replies, State()), number=1, repeat=repeats))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    numbers = torch.randn(10**8, generator=torch.Generator().manual_seed(0))
    cases = [(name, rule(), 100) for name, rule in RULES.items()]
    cases += [
        ("median, bucket_size 2", RULES["median"](bucket_size=2), 100),
        ("median, mix_nearest", RULES["median"](mix_nearest=True), 100),
        ("ramp", RULES["ramp"](), 1000),
    ]
    with WorkerPool(options.workers, numbers.device) as engine:
        print(f"{engine.workers} workers; float32; the median of {options.repeats} calls.\n")
        print("| Rule | Updates | Numbers in each | Seconds |\n| --- | --- | --- | --- |")
        for label, rule, count in cases:
            taken = seconds(rule, numbers.view(count, -1), engine, options.repeats)
            print(f"| {label} | {count:,} | {len(numbers) // count:,} | {taken:.2f} |", flush=True)


if __name__ == "__main__":
    main()
