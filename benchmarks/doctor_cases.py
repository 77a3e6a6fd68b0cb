"""Small runs with a planted fault, each beside the same run without it, and healthy runs. doctor.py scores them."""

import gzip
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from fedkeel.config.tables import read_tables, with_values
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import RawData
from fedkeel.data.partitions import Dirichlet, Iid, Quantity, Shards

FASHION = Path("/usr/share/datasets/fashion-mnist")
ROWS, TEST_SHARE = 2200, 0.35
IMAGES, TABLES = ("digits", "mnist", "fashion", "femnist"), ("adult", "heart")

BATCH_NORM = """from torch import nn


def build(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, outputs))
"""
MODELS = {
    "linear": {"name": "linear"},
    "mlp": {"name": "mlp", "hidden": [32]},
    "wide": {"name": "mlp", "hidden": [96]},
    "cnn": {"name": "cnn", "channels": [4, 8], "width": 32},
}


def halved(images):
    return images.reshape(-1, 1, 14, 2, 14, 2).mean((3, 5)) / 255


@cache
def rows_of(name):
    data = Path(os.environ["FEDKEEL_SHARED"]) / "data"
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return digits.images[:, None] / 16, digits.target
    if name in ("mnist", "fashion"):
        folder = FASHION if name == "fashion" else data / "mnist"
        x, y = (
            gzip.decompress((folder / f"t10k-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
        )
        return halved(np.frombuffer(x, np.uint8, offset=16)), np.frombuffer(y, np.uint8, offset=8)
    if name == "femnist":
        with np.load(data / "femnist" / "femnist_subset.npz") as arrays:
            digit = arrays["y"] < 10
            return halved(255 - arrays["x"][digit]), arrays["y"][digit]
    if name == "heart":
        with np.load(data / "heart" / "flamby_split.npz") as arrays:
            return (arrays["x"] - arrays["x"].mean(0)) / arrays["x"].std(0), arrays["y"]
    cells = np.loadtxt(data / "adult" / "adult.data", str, delimiter=",", max_rows=10_000)
    numbers = cells[:, [0, 4, 10, 11, 12]].astype(float)
    kinds = [cells[:, [column]] == np.unique(cells[:, column]) for column in (1, 5, 6, 7, 8, 9)]
    return np.hstack([(numbers - numbers.mean(0)) / numbers.std(0), *kinds]), cells[:, 14] == " >50K"


@dataclass(frozen=True)
class Setting:
    """Clients, what is wrong with their rows, and dotted settings. Test rows are only ever changed by `shift`."""

    settings: dict = field(default_factory=dict)
    split: object = field(default_factory=Iid)
    rows: int = ROWS
    noisy_labels: float = 0.0
    shift: float = 0.0
    spoil: str = ""
    spoilt: tuple = ()
    operator: tuple = ()

    def but(self, settings=None, **changes):
        return Setting(**vars(self) | changes | {"settings": self.settings | (settings or {})})


def write_rows(path, setting, data, seed):
    rng, (x, y) = np.random.default_rng(seed), rows_of(data)
    chosen = rng.permutation(len(y))[: max(setting.rows, ROWS)]
    x, y, classes = x[chosen].astype(np.float32), y[chosen].astype(np.int64), int(y.max()) + 1
    owner = setting.split.owners(RawData(tensor_examples(x, y, data)), rng)
    test = rng.random(len(y)) < (TEST_SHARE if setting.rows == ROWS else 1 - setting.rows / len(y))
    test[np.unique(owner, return_index=True)[1]] = False
    if setting.shift:
        # Each site's instrument has its own offset for each input.
        x = x + setting.shift * x.std() * rng.standard_normal((owner.max() + 1, *x.shape[1:]), np.float32)[owner]
    arrays = {"x_test": x[test], "y_test": y[test], "client_test": owner[test]}
    x, y, owner = x[~test], y[~test], owner[~test]
    y = np.where(rng.random(len(y)) < setting.noisy_labels, rng.integers(classes, size=len(y)), y)
    spoilt = np.isin(owner, setting.spoilt)
    if setting.spoil == "labels":
        y[spoilt] = (y[spoilt] + 1) % classes
    elif setting.spoil:
        x[spoilt] *= float(setting.spoil)
    np.savez(path, x=x, y=y, client=owner, **arrays)
    return int(np.prod(x.shape[1:])), classes


def write_operators(path, curvature, turning, difference, seed):
    """Eight clients whose matrices have a symmetric part and a skew one of these sizes."""
    rng, clients, half = np.random.default_rng(seed), 8, 4
    couplings = np.linalg.qr(rng.standard_normal((half, half)))[0] * rng.uniform(0.7, 1.3, half)
    skew = np.block([[0 * couplings, couplings], [-couplings.T, 0 * couplings]])
    scales = curvature * np.exp(difference * rng.uniform(-1, 1, (clients, 2 * half)))
    offsets = rng.standard_normal(2 * half) + difference * rng.standard_normal((clients, 2 * half))
    np.savez(path, A=scales[:, None] * np.eye(2 * half) + turning * skew, b=offsets)


def experiment(setting, data, model, seed, folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "rows.npz"
    tables = {"rounds": 40, "seed": seed, "local": {"lr": 0.1}, "engine": {"workers": 1}}
    if setting.operator:
        write_operators(path, *setting.operator, seed)
        tables |= {"rounds": 60, "dtype": "float64", "data": {"name": "affine", "path": str(path)}}
        tables["local"]["steps"] = 5
    else:
        inputs, outputs = write_rows(path, setting, data, seed)
        tables |= {"data": {"name": "arrays", "path": str(path)}, "model": MODELS.get(model)}
        if model == "batchnorm":
            (folder / "net.py").write_text(BATCH_NORM)
            tables["model"] = {"name": f"{folder / 'net.py'}:build", "args": {"inputs": inputs, "outputs": outputs}}
    return with_values(read_tables(tables), setting.settings).values


def algorithm(name, **keys):
    return {"algorithm.name": name} | {key.replace("_", ".", 1): value for key, value in keys.items()}


PLAIN, SKEWED, UNEQUAL = Setting(), Setting(split=Dirichlet(alpha=0.5)), Setting(split=Quantity(alpha=2.0))
ADAM, YOGI = SKEWED.but(algorithm("fedadam")), SKEWED.but(algorithm("fedyogi"))
MOMENTUM = SKEWED.but(algorithm("fedavgm", server_lr=0.5))
ADMM, SCAFFOLD = SKEWED.but(algorithm("admm")), SKEWED.but(algorithm("scaffold"))
LONG = Setting({"local.epochs": 5, "rounds": 25})
MANY = Setting({"rounds": 50, "local.epochs": 2}, Shards(clients=20, per_client=2))
NORMED = Setting({"rounds": 20, "local.batch_size": 32, "local.lr": 0.2}, Iid(clients=5))
SMALL = Setting({"rounds": 60, "local.epochs": 4, "evaluate_every": 1}, Iid(clients=4), rows=500)
BOWL = Setting(algorithm("scaffold"), operator=(1, 0, 1))
LOOKING_AHEAD = algorithm("extragradient", algorithm_correct_drift=True, local_lr=0.3)


@dataclass(frozen=True)
class Plant:
    """`sound` is the run without the fault, whose score the fix should win back."""

    cause: str
    name: str
    sound: Setting
    faulty: Setting
    models: tuple = ("mlp", "linear")
    data: tuple = IMAGES + TABLES
    clients: tuple = ()


def changed(cause, name, sound, settings, models=("mlp", "linear"), data=IMAGES + TABLES):
    return Plant(cause, name, sound, sound.but(settings), models, data)


def attacked(name, sound, clients, **keys):
    faulty = sound.but({"attack": {"name": name, "clients": list(clients), **keys}})
    return Plant("outlier_clients", f"{name} by {len(clients)}", sound, faulty, clients=clients)


def spoilt(name, sound, spoil, clients, models=("mlp", "linear")):
    return Plant("outlier_clients", name, sound, sound.but(spoil=spoil, spoilt=clients), models, clients=clients)


def split_up(name, sound, split):
    return Plant("client_drift", name, sound, sound.but(split=split), ("mlp",), IMAGES)


def sampled(name, sound, cohort):
    return changed("sampling_noise", name, sound, {"clients.per_round": cohort}, data=IMAGES)


def shifted(shift):
    sound = NORMED.but({"model.buffers": "local"}, shift=shift)
    return changed("batchnorm_shift", f"offsets of {shift}", sound, {"model.buffers": "average"}, ("batchnorm",))


def overfit(noise):
    faulty = SMALL.but(noisy_labels=noise)
    return Plant("overfitting", f"{noise:.0%} noise", faulty.but({"rounds": 6}), faulty, ("wide",), (*IMAGES, "adult"))


def game(name, operator, rate):
    sound = Setting(LOOKING_AHEAD, operator=operator)
    return Plant("rotation", name, sound, Setting({"local.lr": rate}, operator=operator), (None,), ("affine",))


PLANTS = [
    changed("local_lr_too_high", "rate 3", PLAIN, {"local.lr": 3.0}, ("mlp", "cnn")),
    changed("local_lr_too_high", "rate 30, skewed", SKEWED, {"local.lr": 30.0}, ("mlp",)),
    changed("local_lr_too_high", "rate 8, FedAdam", ADAM, {"local.lr": 8.0}, ("mlp",)),
    changed("local_lr_too_high", "rate 1.5, quadratics", BOWL, {"local.lr": 1.5}, (None,), ("affine",)),
    changed("local_lr_too_low", "rate 0.002", UNEQUAL, {"local.lr": 0.002}, ("mlp", "cnn")),
    changed("local_lr_too_low", "rate 0.0001, skewed", SKEWED, {"local.lr": 1e-4}),
    changed("local_lr_too_low", "rate 0.00001, FedYogi", YOGI, {"local.lr": 1e-5}),
    changed("server_lr_too_high", "FedAvg at 8", SKEWED, {"server.lr": 8.0}, ("mlp",)),
    changed("server_lr_too_high", "FedAvg at 40", PLAIN, {"server.lr": 40.0}),
    changed("server_lr_too_high", "FedAvgM at 10", MOMENTUM, {"server.lr": 10.0}, ("mlp",)),
    changed("server_lr_too_high", "FedAdam at 1", ADAM, {"server.lr": 1.0}, ("mlp", "cnn")),
    split_up("one shard", LONG, Shards(per_client=1)),
    split_up("Dirichlet 0.02", LONG, Dirichlet(alpha=0.02)),
    split_up("two shards", LONG.but({"local.lr": 0.2, "rounds": 15}), Shards(per_client=2)),
    changed("client_drift", "quadratics", BOWL, algorithm("fedavg"), (None,), ("affine",)),
    attacked("sign_flip", SKEWED, (2, 7)),
    attacked("noise", PLAIN, (0, 4, 5), scale=3.0),
    attacked("random", ADAM, (3, 8)),
    attacked("label_flip", PLAIN, (1, 3, 6, 9)),
    spoilt("inputs 100 times larger", SKEWED, "100", (4,), ("mlp",)),
    spoilt("labels off by one at 4 sites", PLAIN, "labels", (0, 2, 5, 8)),
    changed("second_moment", "no memory or floor", ADAM, {"server.beta2": 0.0, "server.tau": 1e-9}),
    changed("second_moment", "short memory", ADAM, {"server.beta2": 0.3, "server.tau": 1e-6}, ("mlp",)),
    changed("second_moment", "floor of 1", ADAM, {"server.tau": 1.0}),
    sampled("1 of 20", MANY, 1),
    sampled("2 of 20", MANY, 2),
    sampled("3 of 40", MANY.but(split=Dirichlet(clients=40, alpha=0.05)), 3),
    shifted(1.0),
    shifted(3.0),
    overfit(0.3),
    overfit(0.5),
    changed("admm_penalty", "rho 40", ADMM, {"algorithm.rho": 40.0, "algorithm.balance": False}),
    changed("admm_penalty", "rho 8", ADMM, {"algorithm.rho": 8.0, "algorithm.balance": False}, data=IMAGES),
    changed("admm_penalty", "rho 0.0001", ADMM.but(split=Shards()), {"algorithm.rho": 1e-4}, ("mlp",), IMAGES),
    game("bilinear", (0, 1, 0), 0.1),
    game("weakly monotone", (0.05, 1, 0.5), 0.3),
]

HEALTHY = [
    ("IID", PLAIN, ("mlp", "linear", "cnn")),
    ("Dirichlet 0.5", SKEWED, ("linear", "mlp")),
    ("unequal", UNEQUAL, ("mlp", "linear")),
    ("FedAdam", ADAM, ("mlp", "linear")),
    ("FedYogi", YOGI, ("linear", "mlp")),
    ("FedAvgM", MOMENTUM, ("mlp", "linear")),
    ("SCAFFOLD", SCAFFOLD, ("mlp", "linear")),
    ("ADMM", ADMM, ("linear", "mlp")),
    ("half a round, lost replies", PLAIN.but({"clients.per_round": 5, "clients.failure_rate": 0.1}), ("mlp",)),
    ("BatchNorm", NORMED, ("batchnorm",)),
    ("local BatchNorm, shifted", NORMED.but({"model.buffers": "local"}, shift=1.0), ("batchnorm",)),
    ("a median against noise", PLAIN.but({"attack.name": "noise", "aggregator.name": "median"}), ("mlp",)),
    ("quadratics", BOWL, (None,)),
    ("a game", Setting(LOOKING_AHEAD, operator=(0.05, 1, 0.5)), (None,)),
]
