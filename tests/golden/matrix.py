"""The cases for the local engine. A name is a list of `FEATURES` joined by `+`, unless it has a function of its own.

Only the public interface is used, so that the same cases run on any version of the code.
"""

import copy
from functools import partial

import numpy as np
import torch
from golden.snapshot import fixed_entropy, outcome
from torch import nn

import fedkeel

OWN = "../inputs/own.py"
ALGORITHMS = [
    *("admm", "balance", "centralized", "ditto", "dual_averaging", "extragradient", "fedadagrad", "fedadam", "fedavg"),
    *("fedavgm", "feddyn", "fednova", "fedprox", "fedsub", "fedyogi", "gossip", "lightyear", "lippax"),
    *("lippax_adaptive", "local", "ogda", "scaffold", "scclip", "ssf"),
]
RULES = ["afa", "asmr", "centered_clip", "cfl", "geometric_median", "krum", "median", "multi_krum", "ramp"]
RULES += ["trimmed_mean"]
ATTACKS = ["alie", "dynamic", "ipm", "label_flip", "mimic", "nan", "noise", "random", "sign_flip"]
KERNELS = ["compiled", "stack", "graph", "batched", "loop"]


def data(name, file=None, **keys):
    return {"data": {"name": name} | ({"path": f"../inputs/{file}"} if file else {}) | keys}


def model(name, **keys):
    return {"model": {"name": name} | keys}


BASE = {"rounds": 3, "evaluate_every": 2, "device": "cpu", "engine.workers": 1, "local.batch_size": 6}
# By default checkpoints go by the clock, and they decide how the records are cut into files.
BASE |= {"checkpoint_every": 2} | data("arrays", "labels.npz") | model("mlp", hidden=[5])
NO_MODEL = {"model": None, "local.batch_size": None, "local.steps": 3, "dtype": "float64"}

# Dotted keys. A key without a dot replaces its whole table, and None removes it.
FEATURES = {
    **{name: {"algorithm.name": name} for name in ALGORITHMS},
    **{name: {"aggregator.name": name} for name in RULES},
    **{name: {"attack.name": name} for name in ATTACKS},
    **{name: {"engine.kernel": name} for name in KERNELS},
    **{name: {"partition": {"name": name, "clients": 5}} for name in ("shards", "dirichlet", "quantity", "features")},
    **{f"by_{name}": {"clients.per_round": 4, "clients.sampling": name} for name in ("size", "reliability", "quality")},
    **{f"weigh_{name}": {"clients.weighting": name} for name in ("uniform", "size", "reliability", "quality")},
    "lightyear": {"algorithm.name": "lightyear", "data.validation_fraction": 0.3},
    "own_algorithm": {"algorithm.name": f"{OWN}:Pulled", "algorithm.args": {"pull": 0.5}},
    "crash": {"algorithm.name": f"{OWN}:Crashing", "rounds": 5},
    "lbfgs": {"algorithm.solver": "lbfgs", "local": None, "rounds": 2},
    "l1": {"algorithm.l1": 0.01},
    "converging": {"algorithm.tolerance": 10.0, "algorithm.local_tolerance": 0.5},
    "correct_drift": {"algorithm.correct_drift": True},
    "average": {"algorithm.iterate": "average"},
    "remember": {"algorithm.remember": True},
    "smoothing": {"algorithm.smoothing": 0.1},
    "coordinates": {"algorithm.projector": "coordinates"},
    "full_score": {"algorithm.score": "full", "algorithm.guard": False},
    "schedule": {"server.warmup": 2, "server.schedule": "cosine", "local.lr_decay": 0.9},
    "some": {"clients.per_round": 4},
    "lost": {"clients.failure_rate": 0.3},
    "all_lost": {"clients.failure_rate": 1.0},
    "exclude": {"clients.exclude": ["elm"]},
    "stragglers": {"clients.groups": [{"fewer_rows_than": 15, "steps": 1, "lr": 0.02, "failure_rate": 0.4}]},
    "devices": {"clients.groups": [{"ids": ["bay"], "gradient_noise": 0.01, "precision": "float16", "steps": 3}]},
    "disagreeing": {"clients.groups": [{"agreement_below": 0.5, "lr": 0.01}]},
    "momentum": {"local.momentum": 0.5, "local.weight_decay": 0.01, "local.epochs": 2},
    "adam": {"local.optimizer": "adam"},
    "steps": {"local.steps": 4},
    "gradient_clip": {"local.clip": 0.1},
    "clip": {"updates.clip": 0.03},
    "normalize": {"updates.normalize": 0.1},
    "float16": {"updates.compress": "float16"},
    "topk": {"updates.compress": "topk", "updates.keep": 0.3},
    "topk_few": {"updates.compress": "topk", "updates.keep": 0.02},
    "buckets": {"aggregator.bucket_size": 2, "aggregator.mix_nearest": True},
    "faulty": {"aggregator.faulty": 1},
    "too_faulty": {"aggregator.faulty": 4},
    "two_attackers": {"attack.clients": ["ash", "fir"]},
    "central": {"privacy.noise": 0.1, "privacy.clip": 0.1},
    "local_privacy": {"privacy.noise": 0.1, "privacy.clip": 0.1, "privacy.at": "client"},
    "at_client": {"privacy.at": "client"},
    "epsilon": {"privacy.epsilon": 8.0, "privacy.clip": 0.1},
    "small_budget": {"privacy.epsilon": 12.0, "privacy.noise": 1.5, "rounds": 20},
    "secret": {"privacy.secret": True},
    "public_summaries": {"privacy.public_summaries": True},
    "personal": {"model.personal": ["*.bias"]},
    "local_buffers": {"model.buffers": "local"},
    "early": {"early_stopping.patience": 1, "early_stopping.min_delta": 10.0, "evaluate_every": 1, "rounds": 5},
    "best": {"early_stopping.metric": "accuracy", "evaluate_every": 1},
    "validation": {"data.validation_fraction": 0.25},
    "diverging": {"local.lr": 1e12, "rounds": 6},
    "overflowing": {"server.lr": 1e30},
    "ring": {"graph.name": "ring"},
    "random_graph": {"graph.name": "random", "graph.degree": 3},
    "ball": {"constraints": [{"name": "ball", "radius": 1.0}]},
    "box": {"constraints": [{"name": "box", "lower": -0.2, "upper": 0.2, "on": "*.weight"}]},
    "simplex": {"constraints": [{"name": "simplex", "on": "x[0:3]"}, {"name": "nonnegative", "on": "x[3:4]"}]},
    "rates": {"rates": {"*bias": 0.5}},
    "worst": {"game.name": "worst"},
    "worst_class": {"game.name": "worst", "game.over": "class"},
    "fair": {"game.name": "fair"} | data("arrays", "groups.npz"),
    "gan": {"game.name": "gan", "game.hidden": [4], "game.latent": 3},
    "operator": {"game": {"name": f"{OWN}:operator", "start": [1.0, 1.0], "solution": [0.0, 0.0]}, "model": None},
    "saddle": {"game": {"name": f"{OWN}:saddle", "start": [1.0, 1.0], "adversary": [0.5, 0.0]}, "model": None},
    "float64": {"dtype": "float64", "seed": 7},
    "ray": {"engine.name": "ray"},
    "threads": {"engine.workers": 2},
    "on_disk": {"engine.state_memory_mb": 0},
    "no_memory": {"engine.memory_mb": 0.001},
    "unknown_key": {"local.rate": 0.1},
    "linear": model("linear"),
    "mlp": model("mlp", hidden=[6, 5], dropout=0.2),
    "deep": model("mlp", hidden=[6, 5]),
    "cnn": model("cnn", channels=[2, 3], width=5),
    "lstm": model("lstm", width=3),
    "resnet": model("resnet", width=2),
    "unet": model("unet", width=2, depth=1) | data("arrays", "masks.npz"),
    **{name.lower(): model(f"{OWN}:{name}") for name in ("normed", "frozen", "Residual", "Branching")},
    "own_loss": {"model.loss": f"{OWN}:smoothed"},
    "own_data": data(f"{OWN}:rows"),
    "pooled": data("arrays", "pooled.npz"),
    "groups": data("arrays", "groups.npz"),
    "quantities": data("arrays", "quantities.npz"),
    "table": data("table", "tables", target="kind", group="sex"),
    "table_regression": data("table", "tables", target="dose"),
    "images": data("images", "images", size=8, channels=1, augment=["flip", "shift", "brightness"]),
    "text": data("text", "texts", length=8) | model("lstm", width=3, embedding=2),
    "leaf": data("leaf", "leaf.json", shape=[1, 4, 4]),
    "flat": data("leaf", "leaf.json"),
    "affine": data("affine", "affine.npz") | NO_MODEL,
    "bilinear": data("bilinear", clients=5, size=3) | NO_MODEL,
    "monotone": data("strongly_monotone", clients=5, size=3) | NO_MODEL,
    "regression": data("matrix_regression", clients=5, rows=12, features=10, outputs=2) | {"model": None},
    "gaussians": data("two_gaussians", rows=80, features=4) | {"model": None},
    "many": data("two_gaussians", rows=900, features=4) | {"partition.clients": 150, "rounds": 2},
    # Two rounds, and then the rest after resuming.
    "resume": {"rounds": 4, "horizon": 4},
}


def experiment(name, *changes):
    tables = {}
    for settings in (BASE, *(FEATURES[part] for part in name.removeprefix("refused-").split("+")), *changes):
        for dotted, value in settings.items():
            table, _, key = dotted.rpartition(".")
            place = tables.setdefault(table, {}) if table else tables
            place[key] = copy.deepcopy(value)
            if value is None:
                del place[key]
    return tables


def run(name, *changes):
    tables, parts = experiment(name, *changes), name.split("+")
    with fixed_entropy(1):
        if "resume" in parts:
            fedkeel.run(tables | {"rounds": 2}, "run")
        if "crash" in parts:
            try:
                fedkeel.run(tables, "run")
            except BaseException as failure:
                assert type(failure).__name__ == "Crash", failure
    with fixed_entropy(2):
        return outcome(fedkeel.run(tables, "run", resume="resume" in parts or "crash" in parts))


NAMES = [
    *ALGORITHMS,
    *(f"{rule}+{attack}" for rule, attack in zip(RULES, [*ATTACKS, "sign_flip"], strict=True)),
    *(f"{network}+flat+{kernel}" for network in ("linear", "deep") for kernel in KERNELS),
    *"""
    cnn cnn+batched cnn+loop lstm lstm+loop resnet unet normed normed+loop frozen residual residual+batched branching
    images+cnn+graph mlp+compiled mlp+loop refused-mlp+graph
    scaffold+mlp+stack fedprox+flat+graph adam+mlp+batched momentum+gradient_clip+loop own_loss float64+threads
    own_algorithm+own_data affine+admm+lbfgs admm+l1+some admm+converging dual_averaging+l1+average
    ssf+coordinates+some+regression fedsub+normed+personal fedadam+schedule admm+gaussians
    some lost all_lost by_size by_reliability+lost by_quality weigh_uniform+exclude weigh_reliability+lost
    weigh_quality fednova+stragglers devices disagreeing momentum adam steps+gradient_clip
    scaffold+some+lost feddyn+some+lost scaffold+on_disk+some ditto+some+lost lippax_adaptive+devices+some
    many+scaffold+threads many+median
    clip normalize float16 topk topk_few+clip topk+some+lost scaffold+topk+lost scaffold+float16 fedadam+normalize+topk
    normed+topk personal+float16
    central local_privacy epsilon+some epsilon+at_client+some+lost small_budget central+secret+some
    central+fedadam+lost local_privacy+median local_privacy+topk central+personal central+normed+local_buffers
    central+ditto central+table+public_summaries central+sign_flip central+extragradient+worst central+float16
    median+buckets krum+faulty+lost trimmed_mean+normed+noise median+topk+alie afa+some+sign_flip+two_attackers
    centered_clip+fedavgm+clip nan nan+scaffold label_flip+personal ipm+clip random+normed
    personal personal+scaffold+some normed+local_buffers normed+ditto normed+scaffold+lost normed+fedadam+some
    gossip+ring gossip+lost+random_graph balance+sign_flip scclip+alie+ring lightyear+full_score+noise
    lightyear+normed+lost gossip+nan gossip+diverging local+normed local+label_flip centralized+momentum+validation
    centralized+early centralized+gan
    affine+scaffold affine+extragradient+simplex bilinear+lippax+smoothing bilinear+ogda+remember+some
    monotone+extragradient+correct_drift+average monotone+lippax_adaptive+correct_drift+ball affine+gossip
    ball box+fedadam rates worst+extragradient worst_class+lippax fair+extragradient gan+ogda operator+extragradient
    saddle+extragradient+lost worst+median
    table table_regression+personal images+cnn text leaf+cnn quantities groups pooled+shards pooled+dirichlet
    pooled+quantity pooled+features
    early best+fedadam diverging overflowing diverging+scaffold+linear+quantities
    resume+scaffold+some+lost resume+fedadam+schedule resume+topk+by_quality resume+central+secret+some
    resume+local_privacy resume+afa+dynamic resume+centered_clip resume+normed+local_buffers+personal resume+ditto
    resume+lightyear+ring resume+admm+on_disk resume+worst+extragradient resume+best resume+ssf resume+local
    resume+centralized resume+frozen crash+some+lost crash+topk+on_disk
    scaffold+momentum refused-scaffold+median refused-scaffold+central refused-central+median
    refused-central+normed refused-central+by_quality refused-central+table refused-central+early refused-admm+topk
    refused-gossip+topk refused-gossip+central gossip+personal refused-gossip+early refused-gossip+median
    refused-local+clip refused-centralized+some refused-ring refused-local_buffers refused-personal+early
    refused-median+weigh_size refused-krum+too_faulty refused-lightyear+linear refused-ssf+ball
    refused-feddyn+schedule admm+gan refused-lstm+compiled refused-branching+batched refused-normed+stack
    refused-no_memory refused-unknown_key refused-affine+label_flip refused-fedsub+some
    """.split(),  # noqa: SIM905
]


def clients():
    with np.load("../inputs/labels.npz") as rows:
        x, y, client = rows["x"].reshape(-1, 16), rows["y"], rows["client"]
    return {str(name): (x[client == name], y[client == name]) for name in np.unique(client)}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 3))


def fit(algorithm, given=lambda rows: rows, **settings):
    rows, settings = clients(), settings | {"checkpoint_every": 2}
    result = fedkeel.fit(network(), given(rows), algorithm, rounds=3, test=rows["ash"], engine_workers=1, **settings)
    return outcome(result) | {"predictions": result.predict(rows["ash"][0][:3]).to_pylist()}


def on_demand(rows):
    parts = list(rows.values())
    return fedkeel.Population(lambda index: parts[index], [len(y) for _, y in parts])


def datasets(rows):
    return [torch.utils.data.TensorDataset(*map(torch.tensor, pair)) for pair in rows.values()]


def solve():
    rows = [x[:, :2] for x, _ in clients().values()]
    return outcome(fedkeel.solve(lambda x, batch: x - batch.mean(0), torch.ones(2), rows, rounds=3, engine_workers=1))


def resume_changed():
    fedkeel.run(experiment("fedavg"), "run")
    fedkeel.run(experiment("fedavg+momentum"), "run", resume=True)


def load():
    fedkeel.run(experiment("table+fedadam"), "run")
    loaded = fedkeel.load("run")
    return outcome(loaded) | {"predictions": loaded.predict("../inputs/tables/ash.csv").to_pylist()}


def compare(name, algorithms, **options):
    comparison = fedkeel.compare(experiment(name), algorithms, out="study", workers=1, **{"seeds": 1} | options)
    return comparison.summary


def tune():
    tuning = fedkeel.tune(experiment("fedadam+validation"), trials=4, out="study", workers=1)
    trials = [[trial.status, trial.score, trial.rounds, trial.settings] for trial in tuning.trials]
    return {"trials": trials, "notes": tuning.notes, "experiment": tuning.experiment}


def doctor(name, fix=False):
    fedkeel.run(experiment(name, {"rounds": 6}), "run")
    return fedkeel.doctor("run", fix=fix).as_dict()


CASES = {name: partial(run, name) for name in NAMES} | {
    "fit": partial(fit, fedkeel.FedYogi(lr=0.02), clients_per_round=4),
    "fit-folder": partial(fit, "scaffold", out="run", loss=nn.CrossEntropyLoss(label_smoothing=0.1)),
    "fit-datasets": partial(fit, "fedprox", datasets),
    "fit-population": partial(fit, "scaffold", on_demand, clients_per_round=3, out="run"),
    "refused-fit-population": partial(fit, "gossip", on_demand),
    "solve": solve,
    "refused-resume-changed": resume_changed,
    "load": load,
    "describe": lambda: fedkeel.describe(experiment("table")),
    "compare": partial(compare, "some", ["fedavg", "scaffold"], seeds=2),
    "compare-dropping": partial(compare, "fedadam+schedule+some+clip", ["fedadam", "gossip", "local", "centralized"]),
    "compare-dropping-rule": partial(compare, "median+sign_flip+topk", ["fedavg", "scclip", "local", "centralized"]),
    "compare-dropping-graph": partial(compare, "gossip+ring", ["gossip", "fedavg", "feddyn"]),
    "tune": tune,
    "doctor": partial(doctor, "sign_flip"),
    "doctor-fix": partial(doctor, "diverging", fix=True),
}
