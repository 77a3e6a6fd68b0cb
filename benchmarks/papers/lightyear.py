"""LIGHTYEAR (Konstantin, Zachow and Mukhopadhyay, arXiv 2608.12108) with one honest client left."""

import numpy as np
from defences import BASELINES, OURS, axon_experiment
from figures import is_ahead, percent

import fedkeel
from papers.bench import Claim

METHODS = {name: (OURS | BASELINES)[name] for name in ("Published", "Guarded", "fedavg", "balance")}


def scores(bench, experiment, key, seeds, *names):
    rounds = {"rounds": bench.size(12)}
    return [
        [bench.run(f"{name}-{seed}", experiment, METHODS[name] | rounds | {"seed": seed}).final[key] for seed in seeds]
        for name in names
    ]


def femnist(bench):
    """The writers are pooled into 8 clients."""
    with np.load(bench.file("femnist/femnist_subset.npz")) as arrays:
        x, y, writers = (arrays[name][:: bench.size(1, 20)] for name in ("x", "y", "writer"))
    client = np.unique(writers, return_inverse=True)[1] % 8
    path = bench.write_arrays(x=1 - x[:, None] / np.float32(255), y=y.astype(np.int64), client=client)
    experiment = {
        "evaluate_every": 12,
        "data": {"name": "arrays", "path": path, "validation_fraction": 0.1},
        "model": {"name": "lenet"},
        "attack": {"name": "sign_flip", "clients": 7},
    }
    published, guarded, fedavg = scores(
        bench, experiment, "test_accuracy", bench.seeds(3), "Published", "Guarded", "fedavg"
    )
    for title, ours in (("LIGHTYEAR", published), ("with our guard it", guarded)):
        says = f"FEMNIST, sign flip by 7 of 8: {title} is ahead of FedAvg"
        yield Claim(says, "86.9 against 4.5", f"{percent(ours)} against {percent(fedavg)}", is_ahead(ours, fedavg))


def segmentation(bench):
    """Five animals' axons stand in for the ultrasound. The noise is that of the authors' code."""
    experiment = axon_experiment(bench.file("axon-sem"))
    ids = [client["id"] for client in fedkeel.describe(experiment)["clients"]]
    experiment["clients"] = {"exclude": ids[5:]}
    experiment["attack"] = {"name": "noise", "kind": "multiplicative", "scale": 1.205, "clients": ids[1:5]}
    experiment["local"]["steps"] = bench.size(experiment["local"]["steps"])
    ours, *others = scores(bench, experiment, "test_dice", bench.seeds(1), "Published", "fedavg", "balance")
    for title, theirs in zip(("FedAvg", "BALANCE"), others, strict=True):
        says = f"Dice, noise from 4 of 5: LIGHTYEAR is ahead of {title}"
        # With one seed there is no band, so it must lead by a quarter of the published gap.
        holds = 100 * (ours[0] - theirs[0]) >= (84.9 - 65.5) / 4
        yield Claim(says, "84.9 against at most 65.5", f"{percent(ours)} against {percent(theirs)}", holds)


PARTS = {"femnist": femnist, "segmentation": segmentation}
