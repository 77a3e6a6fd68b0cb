"""`engine.name = "device"` against plain autograd, and what it refuses."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from device_models import MODELS, Calls, assert_same_training, built, clients_of, mlp, needs_runtime, vector
from PIL import Image
from torch import nn

import fedkeel
from fedkeel.ondevice import library

pytestmark = needs_runtime

on_devices = partial(fedkeel.fit, engine_name="device", rounds=2)
SLOW = {"seconds_per_step": {"distribution": "exponential", "mean": 1}}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    model, shape = built(name)
    assert_same_training(model, clients_of(shape, [7, 3]), rounds=1)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("fedprox", {"algorithm_mu": 0.7, "local_clip": 0.3, "local_weight_decay": 0.1, "local_steps": 7}),
        ("fedadam", {"local_momentum": 0.8, "local_nesterov": True, "clients_per_round": 2, "updates_clip": 0.1}),
        ("fedavgm", {"local_optimizer": "adamw", "local_lr": 0.01, "local_lr_decay": 0.5, "local_batch_size": 99}),
        ("fedacg", {"attack_name": "label_flip", "attack_clients": 1, "aggregator": "median"}),
        ("fedbuff", {"algorithm_buffer": 2, "rounds": 4, "clients_groups": [SLOW]}),
        ("fedavg", {"clients_groups": [{"ids": [0], "precision": "float16"}], "tolerance": 2e-3}),
        ("fedavg", {"privacy_noise": 0.1, "privacy_clip": 0.05, "privacy_delta": 0.01}),
        (
            "lippax_adaptive",
            {
                "rounds": 9,
                "server_lr": 1.0,
                "algorithm_decay": 0.2,
                "local_clip": 0.8,
                "local_weight_decay": 0.05,
                "clients_per_round": 3,
                "clients_failure_rate": 0.2,
                "clients_groups": [SLOW, {"ids": [1], "lam": 2, "noise_prior": 0.3}],
            },
        ),
        (
            "lippax_adaptive",
            {
                "clients_groups": [{"ids": [0], "precision": "float16"}],
                "updates_compress": "float16",
                "tolerance": 2e-3,
            },
        ),
    ],
)
def test_algorithms_and_settings(algorithm, settings):
    model, shape = built("mlp")
    assert_same_training(model, clients_of(shape), algorithm, **settings)


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_targets_for_each_output(loss):
    torch.manual_seed(0)
    assert_same_training(mlp(2), [(x, (x[:, :2] > 0).float()) for x, _ in clients_of((7,))], loss=loss)


def test_clients_that_are_made_on_demand():
    model, shape = built("mlp")
    clients = clients_of(shape, [4] * 5)
    assert_same_training(model, fedkeel.Population(lambda i: clients[i % 5], [4] * 1000), clients_per_round=3)


def test_more_rows_than_the_shuffle_holds_at_once_need_no_more_memory():
    model, shape = built("mlp")
    many = assert_same_training(model, clients_of(shape, [2500]), rounds=1, local_batch_size=700, local_epochs=2)
    assert many.summary["device"] == on_devices(model, clients_of(shape)).summary["device"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "mlp", "cnn", "lenet"])
def test_built_in_models_on_bytes(name, tmp_path):
    rng = np.random.default_rng(0)
    for i in range(30):
        (folder := tmp_path / "photos" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{i}.png")
    tables = {"rounds": 2, "data": {"name": "images", "path": str(tmp_path / "photos")}, "model": {"name": name}}
    tables |= {"partition": {"name": "iid", "clients": 2}, "local": {"lr": 0.01}}
    plain, found = (
        fedkeel.run(tables | {"engine": {"name": engine}}, out=tmp_path / engine) for engine in ("local", "device")
    )
    torch.testing.assert_close(found.weights, plain.weights, atol=1e-5, rtol=0)
    assert "peak bytes" in (tmp_path / "device" / "report.html").read_text()
    with pytest.raises(fedkeel.Error, match=r"data\.augment"):
        fedkeel.run(tables | {"engine": {"name": "device"}, "data": tables["data"] | {"augment": ["flip"]}})


def random_layer(rng, channels):
    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    window, groups = pair(1, 3), rng.choice([1, channels])
    pooling = window, pair(1, 2), tuple(rng.randint(0, side // 2) for side in window)
    convolution = nn.Conv2d(channels, groups * rng.randint(1, 5), window, pair(1, 2), pair(0, 2), pair(1, 2), groups)
    return rng.choice(
        [
            *[convolution.requires_grad_(rng.random() < 0.8)] * 4,
            nn.MaxPool2d(*pooling),
            nn.AvgPool2d(*pooling, count_include_pad=rng.random() < 0.5),
            nn.AdaptiveAvgPool2d(pair(1, 9)),
            rng.choice([nn.ReLU(), nn.Tanh(), nn.Dropout(0.2), nn.LeakyReLU(-0.3)]),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_random_chains(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, layers = (rng.randint(1, 3), rng.randint(5, 19), rng.randint(5, 19)), []
    x = torch.zeros(1, *shape)
    while len(layers) < 5 and min(x.shape[2:]) >= 5:
        layers.append(random_layer(rng, x.shape[1]))
        x = layers[-1](x)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(x.numel(), 3))
    algorithm = rng.choice(["fedprox", "lippax_adaptive"])
    assert_same_training(
        model, clients_of(shape, [19]), algorithm, rounds=1, server_lr=1.0, local_lr=0.02, local_batch_size=17
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("lippax_adaptive", {"clients_per_round": 3}),
        ("fedbuff", {"algorithm_buffer": 2, "clients_groups": [SLOW]}),
        ("lippax_adaptive", {"privacy_at": "client", "privacy_noise": 0.5, "privacy_delta": 0.01}),
    ],
)
def test_it_resumes_bit_for_bit(algorithm, settings, tmp_path):
    model, shape = built("mlp")
    fit = partial(on_devices, model, clients_of(shape), algorithm, horizon=6, **settings)
    unbroken = fit(rounds=6, engine_workers=1)
    fit(rounds=4, out=tmp_path / "run")
    assert torch.equal(vector(fit(rounds=6, out=tmp_path / "run", resume=True).weights), vector(unbroken.weights))
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["device"] == unbroken.summary["device"]


def test_peak_bytes_is_the_largest_block_and_the_bytes_up_are_the_replies(monkeypatch):
    visits, visit = [], library.visit
    monkeypatch.setattr(library, "visit", lambda *given: visits.append(visit(*given)) or visits[-1])
    model, shape = built("mlp")
    result = on_devices(model, clients_of(shape), clients_groups=[{"ids": [2], "precision": "float16"}])
    assert result.summary["device"]["peak_bytes"] == max(each.block_bytes for each in visits)
    assert result.history[-1]["bytes_up"] == sum(len(each.reply) for each in visits[-4:])


def test_noise_at_the_client_has_its_size_and_is_accounted_as_in_the_simulation():
    torch.manual_seed(0)
    model = nn.Linear(7, 1500)
    settings = {"privacy_at": "client", "privacy_noise": 2.0, "privacy_clip": 0.5, "privacy_delta": 0.01, "rounds": 3}
    clients = [(x, torch.zeros(len(x), 1500)) for x, _ in clients_of((7,))]
    plain, found = (fit(model, clients, **settings) for fit in (fedkeel.fit, on_devices))
    assert found.summary["privacy"] == plain.summary["privacy"]
    # Three rounds, each the mean of four independent draws.
    assert (vector(found.weights) - vector(model.state_dict())).std() == pytest.approx((3 / 4) ** 0.5, rel=0.03)


def test_the_server_halves_the_weight_of_a_device_that_had_to_fall_back():
    model, shape = built("mlp")
    groups = [{"ids": [0], "lr": 1e-6}]
    clients = clients_of(shape, [5, 5])
    result = on_devices(model, clients, "lippax_adaptive", rounds=1, updates_compress="float16", clients_groups=groups)
    assert result.records["weight"].to_pylist() == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"algorithm": name}, name) for name in ("scaffold", "fednova", "fedper", "fedsam", "centralized", "local")),
        ({"algorithm": "lippax_adaptive", "algorithm_correct_drift": True}, "correct_drift"),
        ({"dtype": "float64"}, "dtype"),
        ({"engine_kernel": "loop"}, "engine.kernel"),
        ({"local_momentum": 0.5, "local_keep_state": True}, "local.keep_state"),
        ({"local_accumulate": 2}, "local.accumulate"),
        ({"local_class_weight": "balanced"}, "local.class_weight"),
        ({"updates_compress": "topk"}, "topk"),
        ({"updates_normalize": True}, "updates.normalize"),
        ({"updates_secure": True}, "updates.secure"),
        ({"privacy_unit": "row", "privacy_noise": 1}, "privacy.unit"),
        ({"model_personal": ["3.*"]}, "model.personal"),
        ({"fine_tuning_epochs": 1}, "fine_tuning"),
        ({"constraints": [{"name": "ball", "radius": 1}]}, "constraints"),
        ({"rates": {"*bias": 0.5}}, "rates"),
        ({"game_name": "worst"}, "game"),
        ({"clients_groups": [{"gradient_noise": 0.1}]}, "gradient_noise"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss is one of your own"),
    ],
)
def test_settings_that_are_refused(settings, named, tmp_path):
    with pytest.raises(fedkeel.Error, match=named) as refused:
        on_devices(mlp(), clients_of((7,)), out=tmp_path / "run", **settings)
    assert "device" in str(refused.value) and not (tmp_path / "run").exists()


def with_a_backward_hook():
    model = mlp()
    model[3].register_full_backward_hook(lambda layer, inputs, outputs: (-inputs[0],))
    return model


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3).requires_grad_(False).eval()), "BatchNorm .* override"),
        (lambda: nn.Sequential(mlp(), nn.LayerNorm(3)), "layer_norm"),
        (lambda: nn.Sequential(mlp(), nn.PReLU()), "prelu"),
        (lambda: Calls(lambda m, x: m.a(x) + x[:, :3], a=mlp()), "__getitem__ is not a step in one chain"),
        (lambda: Calls(lambda m, x: m.a(x), a=mlp(), spare=nn.Linear(1, 1)), "no layer uses spare.weight"),
        (lambda: Calls(lambda m, x: m.a(m.b(m.b(x))), a=mlp(), b=nn.Linear(7, 7)), "share the parameter b.weight"),
        (lambda: Calls(lambda m, x: m.a(m.b(x).detach()), a=mlp(), b=nn.Linear(7, 7)), "gradient"),
        (lambda: Calls(lambda m, x: m.a(x) * len(x), a=mlp()), "size of the batch"),
        (lambda: Calls(lambda m, x: m.a(x) + torch.randn(3), a=mlp()), "random"),
        (lambda: Calls(lambda m, x: m.a(x) * m.n.mul_(0.9).clamp(max=0.1), a=mlp(), n=torch.ones(1)), "buffers"),
        (with_a_backward_hook, "cannot train this model"),
    ],
)
def test_models_that_are_refused(build, named):
    with pytest.raises(fedkeel.Error, match=named):
        on_devices(build(), clients_of((7,)))


def test_an_installation_without_a_compiler_says_so(monkeypatch):
    monkeypatch.setattr("fedkeel.transports.devices.settings.library", lambda: None)
    with pytest.raises(fedkeel.Error, match="Install a C compiler"):
        on_devices(mlp(), clients_of((7,)))


class WithAGap(torch.utils.data.Dataset):
    """Tensors with a NaN are refused at the start, but a Dataset's rows are read only as they are needed."""

    def __init__(self, x, y, gap):
        self.x, self.y = x.clone(), y
        self.x[-2, 0] = gap

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


@pytest.mark.parametrize("algorithm", ["fedavg", "lippax_adaptive"])
def test_a_client_with_a_gap_is_dropped_as_in_the_plain_simulation(algorithm):
    model, shape = built("mlp")
    gaps = 0, 0, float("nan")
    clients = [WithAGap(*rows, gap) for rows, gap in zip(clients_of(shape, [9, 8, 70]), gaps, strict=True)]
    with pytest.warns(fedkeel.RunWarning, match=r"dropped, from client 2 \(2 of 2") as caught:
        result = assert_same_training(model, clients, algorithm)
    assert len(caught) == 2
    assert [line["accepted"] for line in result.history[-2:]] == [2, 2]
