"""How often the doctor names a planted fault, stays silent on a healthy run, and wins the lost score back.

Thresholds were set with --development. The default cases have other seeds, and add Fashion-MNIST and FEMNIST.
Each case keeps its result under --out, so this can be stopped and started again. It needs FEDKEEL_SHARED.
"""

import argparse
import itertools
import json
import math
import shutil
from pathlib import Path

from doctor_cases import HEALTHY, PLANTS, Plant, experiment

from fedkeel.config.tables import read_tables
from fedkeel.diagnosis.examination import examine
from fedkeel.diagnosis.screening import verdict
from fedkeel.runs.opening import open_run
from fedkeel.runs.progress import run_with_progress

DEVELOPMENT = ("digits", "adult", "mnist", "heart"), 0
HELD_OUT = ("fashion", "digits", "femnist", "adult", "mnist"), 1000
LEAST_LOSS = 0.04
"""A plant that costs less than this, in accuracy or in fifths of a power of ten of the residual, did not take."""


def cases(data_sets, first_seed, each):
    """Every plant and every healthy run `each` times, going round the data sets and the models."""
    healthy = [Plant("healthy", name, setting, setting, models) for name, setting, models in HEALTHY]
    for turn, (number, plant) in itertools.product(range(each), enumerate(PLANTS + healthy)):
        if turn and plant.faulty.operator and plant.cause != "rotation":
            continue
        usable = ["affine"] if plant.faulty.operator else [name for name in data_sets if name in plant.data]
        data = usable[(each * number + turn) % len(usable)]
        models = [model for model in plant.models if model != "cnn" or data not in ("adult", "heart")]
        yield plant, data, models[turn % len(models)], first_seed + each * number + turn


def score(final):
    if "residual" not in final:
        return final["test_accuracy"]
    return -math.log10(min(max(final["residual"] or 1, 1e-5), 1)) / 5


def train(tables, out=None):
    """As fedkeel.run does, without the time that a report would take."""
    with open_run(read_tables(tables), out, False) as run:
        return run_with_progress(run, show=False, catch_signals=False)


def play(plant, data, model, seed, folder, fix):
    shutil.rmtree(folder, ignore_errors=True)
    faulty = train(experiment(plant.faulty, data, model, seed, folder), out=folder / "run")
    result = {"cause": plant.cause, "case": f"{plant.name}; {data}, {model}", "faulty": score(faulty.final)}
    if plant.cause != "healthy":
        result["sound"] = score(train(experiment(plant.sound, data, model, seed, folder / "sound")).final)
        if result["sound"] - result["faulty"] < LEAST_LOSS:
            return result | {"took": False}

    def is_right(findings):
        if plant.cause == "healthy" or not findings:
            return plant.cause == "healthy" and not findings
        return findings[0].cause == plant.cause and set(findings[0].clients) == set(map(str, plant.clients))

    result |= {"took": True, "records_right": is_right(verdict(folder / "run").findings)}
    diagnosis = examine(folder / "run", fix=fix and plant.cause != "healthy")
    result |= {"right": is_right(diagnosis.findings), "found": [[f.cause, *f.clients] for f in diagnosis.findings]}
    if fix and plant.cause != "healthy":
        fixed = score(diagnosis.fix["after"]) if diagnosis.fixed else result["faulty"]
        result["recovered"] = (fixed - result["faulty"]) / (result["sound"] - result["faulty"])
    return result


def print_table(results):
    def tally(some, test):
        return f"{sum(map(test, some))} of {len(some)}"

    took = [result for result in results if result["took"]]
    planted = [result for result in took if result["cause"] != "healthy"]
    groups = {cause: [r for r in planted if r["cause"] == cause] for cause in dict.fromkeys(p.cause for p in PLANTS)}
    groups["all planted"] = planted
    groups["on Fashion-MNIST and FEMNIST"] = [r for r in planted if "fashion" in r["case"] or "femnist" in r["case"]]
    groups["healthy"] = [result for result in took if result["cause"] == "healthy"]
    print("\n| Cases | Right | Right from records alone | 80% recovered |\n| --- | --- | --- | --- |")
    for name, some in groups.items():
        recovered = tally([r for r in some if "recovered" in r], lambda r: r["recovered"] >= 0.8)
        right, unaided = tally(some, lambda r: r["right"]), tally(some, lambda r: r["records_right"])
        print(f"| {name} | {right} | {unaided} | {recovered} |")
    print(f"\n{len(results) - len(took)} plants cost under {LEAST_LOSS} and were left out.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/doctor"))
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--no-fix", action="store_true")
    arguments = parser.parse_args()
    results = []
    for plant, data, model, seed in cases(*(DEVELOPMENT if arguments.development else HELD_OUT), each=2):
        folder = (arguments.out / str(seed)).absolute()
        if not (kept := folder / "result.json").exists():
            kept.write_text(json.dumps(play(plant, data, model, seed, folder, not arguments.no_fix)))
        results.append(json.loads(kept.read_text()))
        print(seed, results[-1], flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
