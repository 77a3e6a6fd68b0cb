"""With the noise fixed, one client's rows change what a private run releases by no more than the sensitivity."""

import json
import re
import stat
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from agreement import needs_compiled
from awkward import AWKWARD, Layer, around, put_back_hooks, rows
from torch import nn
from torch.ao.quantization import MinMaxObserver
from zoo import Forward, specimen

import fedkeel
from support import assert_same_bits, experiment_in, seeded

CLIP, CLIENTS = 0.1, 5
EXTREMES = {
    "large": lambda x, y: (x * 0 + 1234.5, y.flip(0)),
    "far from zero": lambda x, y: (10 * x + 1e5, y),
    "not finite": lambda x, y: (x * torch.nan, y),
    "many": lambda x, y: (30 * x.repeat(70, *[1] * (x.dim() - 1)), y.repeat(70)),
}
MODELS = "checkpoint", "model", "adversary"
FROM_THE_MODEL = {"update_norm", "step_norm"}


def released(folder):
    """Every file outside the checkpoint, but for the times and what follows from the model."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    found = {name: path.read_bytes() for name, path in files.items() if not name.startswith(MODELS)}
    summary = json.loads(found.pop("summary.json"))
    lines = [json.loads(line) for line in found.pop("metrics.jsonl").splitlines()]
    kept = [{key: value for key, value in line.items() if key not in {"seconds", *FROM_THE_MODEL}} for line in lines]
    # The page is made from the other files, and draws those figures.
    words = re.sub(rb"[^a-z ]{2,}|[\w+/=\\]{24,}", b"", found.pop("report.html").partition(b"<script")[0])
    return found | {"summary": summary | {"seconds": 0}, "metrics": kept, "page": words}


def assert_within_sensitivity(tmp_path, model, clients, extreme, at="server", **settings):
    weights, files = [], []
    for name, first in ("usual", clients[0]), ("extreme", EXTREMES[extreme](*clients[0])):
        private = {"privacy_noise": 1.0, "privacy_clip": CLIP, "privacy_at": at, "local_lr": 0.5}
        result = fedkeel.fit(model, [first, *clients[1:]], rounds=1, out=tmp_path / name / "run", **private | settings)
        weights.append(safetensors.torch.load_file(result.folder / "model.safetensors") | result.adversary)
        files.append(released(tmp_path / name / "run"))
    assert files[0] == files[1]
    change = torch.cat([(weights[0][name].double() - weights[1][name].double()).flatten() for name in weights[0]])
    # Other rows in place of a client's are a removal and an addition.
    assert 0 < change.norm() <= 2 * CLIP / len(clients) * 1.001


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        pytest.param("wide mlp", "compiled", marks=needs_compiled),
        pytest.param("wide mlp", "stack", marks=pytest.mark.slow),
        pytest.param("skip connection", "batched", marks=pytest.mark.slow),
        pytest.param("skip connection", "graph", marks=[needs_compiled, pytest.mark.slow]),
        pytest.param("branches on data", "auto", marks=pytest.mark.slow),
    ],
)
def test_on_every_kernel(tmp_path, name, kernel, extreme):
    model, clients = specimen(name, sizes=[9] * CLIENTS)
    clients, at = [(torch.tensor(x), torch.tensor(y)) for x, y in clients], ("server", "client")[len(extreme) % 2]
    assert_within_sensitivity(tmp_path, model, clients, extreme, at, engine_kernel=kernel)


def remembers(m, x, linear):
    m.last, earlier = x.detach().mean(0), m.last
    return linear(x + earlier)


def rare_batch_norm(m, x, linear):
    return linear(nn.functional.batch_norm(x, None, None, training=True) if x.abs().max() > 100 else x)


class LazyCentre(nn.modules.lazy.LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.centre.materialize(x.shape[1:])
        self.centre.data.copy_(x.mean(0))

    def forward(self, x):
        return x - self.centre


ODD = {
    "remembers a batch": lambda: Layer(remembers, last=0),
    "lazy, from data": LazyCentre,
    "batch norm for some rows": lambda: Layer(rare_batch_norm),
    **{name: AWKWARD[name] for name in ("initialises from data", "assigns weight.data", "keeps a plain tensor")},
    **{name: AWKWARD[name] for name in ("keeps a maximum in place", "keeps a maximum in a list")},
}


@pytest.mark.filterwarnings("ignore:Training changes the buffer 1.ready")
@pytest.mark.parametrize("name", ODD)
def test_on_odd_modules(tmp_path, name):
    put_back_hooks(model := around(ODD[name]))
    assert_within_sensitivity(tmp_path, model, rows([11] * CLIENTS), "large")


def test_on_a_module_that_cannot_take_made_up_rows(tmp_path):
    model = seeded(lambda: Forward(lambda m, x: m.a(x) if x.abs().max() > 1 else None, a=nn.Linear(6, 3)))
    assert_within_sensitivity(tmp_path, model, rows([10] * CLIENTS), "large")


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "extragradient"},
        {"algorithm": "lippax"},
        {"updates_compress": "topk"},
        {"game_name": "worst"},
        {"local_batch_size": 200},
    ],
    ids=str,
)
@pytest.mark.slow
def test_with_other_features(tmp_path, settings):
    assert_within_sensitivity(tmp_path, around(nn.ReLU), rows([11] * CLIENTS), "many", **settings)


def test_the_largest_label_does_not_show_in_the_summary():
    def shapes(largest):
        clients = rows([9] * 3)
        clients[0][1][0] = largest
        return fedkeel.fit(nn.Linear(6, 9), clients, rounds=1, privacy_noise=1.0).summary["shapes"]

    assert shapes(0) == shapes(7)


@pytest.mark.parametrize(
    "layer", [MinMaxObserver, AWKWARD["moves a frozen parameter"], AWKWARD["assigns buffer.data"]], ids=range(3)
)
def test_whatever_follows_the_rows_outside_the_update_is_refused(layer):
    with pytest.raises(fedkeel.Error, match="does not cover buffers that follow the data"):
        fedkeel.fit(around(layer), rows([9, 9]), rounds=1, privacy_noise=1.0)


class Counting(nn.Linear):
    def __init__(self, dtype):
        super().__init__(6, 3)
        self.register_buffer("steps", torch.zeros((), dtype=dtype))

    def forward(self, x):
        if self.training:
            self.steps += True
        return super().forward(x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_counter_that_is_not_sent_gets_a_warning(dtype):
    settings = {"rounds": 3, "local_steps": 2, "privacy_noise": 1.0}
    with pytest.warns(fedkeel.RunWarning, match="changes the buffer steps, but a private run sends no buffer"):
        assert fedkeel.fit(Counting(dtype), rows([9, 9]), **settings).model.steps == 0
    kept = fedkeel.fit(Counting(dtype), rows([9, 9]), model_buffers="local", **settings)
    assert [model.steps.item() for model in kept.models.values()] == [torch.tensor(6).to(dtype).item()] * 2


@pytest.mark.parametrize("bound", [{"privacy_noise": 0.01, "privacy_clip": CLIP}, {"updates_clip": CLIP}])
def test_a_norm_whose_factors_cancel(bound):
    y, model = torch.stack([torch.ones(200), -torch.ones(200)]), nn.Linear(200, 200, bias=False)
    nn.init.zeros_(model.weight)
    for seed in range(4):
        x = 10 * torch.randn(2, 200, generator=torch.Generator().manual_seed(seed)) + 1e5
        one, none = (fedkeel.fit(model, [(s * x, y)], rounds=1, engine_kernel="stack", **bound) for s in (1, 0))
        assert (one.weights["weight"] - none.weights["weight"]).norm() == pytest.approx(CLIP, rel=1e-3)


def test_a_label_that_one_client_alone_has_may_not_shape_a_built_in_model(tmp_path):
    experiment = experiment_in(tmp_path, rounds=1, privacy={"noise": 1.0})
    experiment["data"]["test_fraction"] = 0
    outside = fedkeel.run(experiment).summary["privacy"]["not_covered"]
    assert {"the largest label, which the model's shape follows", "the seconds that each round took"} <= {*outside}
    arrays = dict(np.load(tmp_path / "rows.npz"))
    arrays["y"][0] = 7
    np.savez(tmp_path / "rows.npz", **arrays)
    with pytest.raises(fedkeel.Error, match="follows the largest label, and client ash alone decides that"):
        fedkeel.run(experiment)


def reading(member):
    @dataclass(frozen=True)
    class Curious(fedkeel.FedAvg):
        def round(self, server, cohort):
            cohort.note(seen=getattr(cohort, member).float().mean())
            return super().round(server, cohort)

    return Curious()


@pytest.mark.parametrize(
    ("member", "settings"),
    [
        ("steps", {}),
        ("steps", {"local_steps": 2, "clients_groups": [{"fewer_rows_than": 7, "steps": 1}]}),
        ("lr", {"clients_groups": [{"fewer_rows_than": 7, "lr": 0.5}]}),
        ("last_round", {"clients_per_round": 1}),
    ],
)
def test_an_algorithm_cannot_read_row_counts_or_cohorts(member, settings):
    with pytest.raises(fedkeel.Error, match=rf"privacy .*cohort\.{member}"):
        fedkeel.fit(around(), rows([5, 9]), reading(member), rounds=1, privacy_noise=1.0, **settings)
    result = fedkeel.fit(around(), rows([5, 9]), reading(member), rounds=1, privacy_noise=1.0, local_steps=2)
    assert "seen" in result.history[0]


def test_an_update_that_would_get_no_noise_is_refused():
    @dataclass(frozen=True)
    class Later(fedkeel.FedAvg):
        def client(self, local, mine, message):
            more = {"loss": local.evaluate(message.x)[0][:, None]} if local.context.round > 1 else {}
            return fedkeel.Reply(updates={"dx": local.descend(message.x), **more})

    with pytest.raises(fedkeel.Error, match="needs the same updates from every client in every round"):
        fedkeel.fit(around(), rows([5, 9]), Later(), rounds=2, privacy_noise=1.0)


def test_attackers_who_overhear_the_updates_void_the_guarantee():
    with pytest.warns(fedkeel.RunWarning, match="Epsilon does not hold against these attackers"):
        result = fedkeel.fit(around(), rows([5] * 6), rounds=1, privacy_noise=1.0, attack_name="alie", attack_clients=2)
    assert any("overhear" in item for item in result.summary["privacy"]["not_covered"])


def test_only_its_owner_can_read_the_secret(tmp_path):
    fedkeel.fit(around(), rows([5]), "ditto", rounds=1, privacy_noise=1.0, privacy_secret=True, out=tmp_path / "run")
    for path in tmp_path / "run" / "checkpoint", tmp_path / "run" / "checkpoint" / "state.safetensors":
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_no_row_reaches_the_start_of_a_run_without_privacy_either():
    model = seeded(lambda: nn.Sequential(MinMaxObserver(), nn.Linear(6, 3)))
    with pytest.warns(fedkeel.RunWarning, match="Every reply was lost"):
        result = fedkeel.fit(model, rows([9]), rounds=1, clients_failure_rate=1.0)
    assert_same_bits(result.weights, model.state_dict())
