"""Every pair of features either trains and resumes exactly, or is refused with a reason before anything is written.

The slow suite runs a fixed part of the cases. With FEDKEEL_EVERY_PAIR=1 it runs them all.
"""

import itertools
import os
import runpy
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from covering import covering, pairs_in

import fedkeel
from fedkeel.config import catalogue
from fedkeel.config.tables import read_tables
from fedkeel.errors import ExperimentError
from fedkeel.runs.opening import open_run
from support import assert_same_bits, blobs, experiment_in, untimed

PAGE = runpy.run_path(str(Path(__file__).parents[2] / "docs/generators/combinations.py"))
ALGORITHMS = {name.replace("`", ""): settings for name, settings in PAGE["ALGORITHMS"].items()}
FEATURES, refusal, with_settings = PAGE["FEATURES"], PAGE["refusal"], PAGE["with_settings"]
EVERY = 1 if os.environ.get("FEDKEEL_EVERY_PAIR") else 11
SIZES = [22, 17, 20, 16, 19, 24, 18, 21]

NORMED_NAME = "normed.py:build"
NORMED = """
from torch import nn

def build(inputs=16, outputs=3):
    layers = nn.Flatten(), nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, outputs)
    layers[1].bias.requires_grad_(False)
    return nn.Sequential(*layers)
"""

SMALL = {
    "mlp": {"hidden": [8], "dropout": 0.1},
    "cnn": {"channels": [2, 4], "width": 8},
    "lstm": {"width": 4},
    "resnet": {"width": 2},
    "unet": {"width": 2, "depth": 1},
}
WITH_BATCH_NORM = "resnet", NORMED_NAME
UNFIT_MODELS = dict.fromkeys(["lightyear", "moon", "fedper", "fedrep"], ("linear",))
UNFIT_MODELS |= dict.fromkeys(["fedlc", "fedntd", "feddf", "backdoor"], ("unet",)) | {"fedproto": ("linear", "unet")}


def features(*labels):
    return {"": {}} | {label: FEATURES[label] for label in labels}


FACTORS = {
    "algorithm": {"fedavg": ALGORITHMS["fedavg"]} | ALGORITHMS,
    "model": {
        name: {"model.name": name} | {f"model.{key}": value for key, value in SMALL.get(name, {}).items()}
        for name in ["linear", "mlp", NORMED_NAME, *catalogue.models()]
    },
    "aggregator": {"": {}} | {name: {"aggregator.name": name} for name in catalogue.aggregators()},
    "attack": {"": {}}
    | {name: {"attack.name": name} for name in catalogue.attacks()}
    # At its usual strength it makes an undefended LeNet diverge.
    | {"noise": {"attack.name": "noise", "attack.scale": 0.05}},
    "privacy": features("Central privacy", "Local privacy"),
    "updates": features("Update clip", "Normalize", "float16", "Top-k", "Secure aggregation"),
    "personal": features("Personal layers"),
    "buffers": features("Local buffers"),
    "sampling": features("Some clients", "Sampling by size", "Sampling by merit")
    | {"reliability": {"clients.per_round": 5, "clients.sampling": "reliability"}},
    "weighting": features("Weighting by merit") | {"uniform": {"clients.weighting": "uniform"}},
    "lost": {"": {}, "Lost replies": {"clients.failure_rate": 0.15}} | features("Deadline"),
    "clients": {
        "": {},
        "exclude": {"clients.exclude": ["0"]},
        "device": {"clients.groups": [{"ids": ["1"], "gradient_noise": 0.01, "precision": "float16", "steps": 3}]},
    },
    "local": features("Momentum", "Gradient clip")
    | {"adam": {"local.optimizer": "adam"}, "steps": {"local.steps": 2}}
    | features("Accumulation")
    | {"kept": {"local.keep_state": True, "local.momentum": 0.5, "local.nesterov": True}},
    "fine-tuning": features("Fine-tuning"),
    "constraints": features("Rates")
    | {"ball": {"constraints": [{"name": "ball", "radius": 3.0}]}}
    | {"box": {"constraints": [{"name": "box", "lower": -0.3, "upper": 0.3}]}},
    "game": features("Bounded game"),
}


def settings_of(case):
    return [FACTORS[factor][value] for factor, value in case.items()]


def suits_the_model(case):
    """The rules that can be told only from the model, said again here."""
    algorithm = case.get("algorithm")
    if case.get("model") in (*UNFIT_MODELS.get(algorithm, ()), *UNFIT_MODELS.get(case.get("attack"), ())):
        return False
    if case.get("model") not in WITH_BATCH_NORM:
        return not case.get("buffers") and algorithm != "fedbn"
    return not case.get("privacy") or bool(case.get("buffers")) or algorithm in ("ditto", "fedbn")


def completed(part):
    """Some pairs need a third feature: a model with buffers, buffers that stay, or a fixed number of steps."""
    with_buffers = {"model": NORMED_NAME}
    for needed in ({}, with_buffers, {"buffers": "Local buffers"}, {"algorithm": "ditto"}, {"local": "steps"}):
        if suits_the_model(case := needed | part) and refusal(*settings_of(case)) is None:
            return case
    return None


@cache
def design():
    return covering(FACTORS, completed, costly=["model", "game"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its rows are small images, which every model takes."""
    folder, client = tmp_path_factory.mktemp("pairs"), np.repeat(np.arange(len(SIZES)), SIZES)
    x, y = (np.concatenate(part) for part in zip(*blobs(SIZES, shape=(4, 4)), strict=True))
    np.savez(folder / "labels.npz", x=x, y=y, client=client)
    np.savez(folder / "masks.npz", x=x, y=np.digitize(x, [-0.5, 0.5]), client=client)
    (folder / "normed.py").write_text(NORMED)
    return folder


@pytest.fixture(autouse=True)
def short_exact_solves(monkeypatch):
    """On a network a solve takes every iteration that it may, which would be most of these tests' time."""
    monkeypatch.setattr("fedkeel.algorithms.admm.LBFGS_ITERATIONS", 3)


def needs_layers(values):
    name = values.get("algorithm", {}).get("name")
    return name == "fedbn" or "linear" in UNFIT_MODELS.get(name, ())


def experiment_of(folder, *changes):
    values = with_settings({"rounds": 3, "evaluate_every": 3}, *changes)
    values.setdefault("model", {}).setdefault("name", NORMED_NAME if needs_layers(values) else "linear")
    rows = "masks.npz" if values["model"]["name"] == "unet" else "labels.npz"
    values["data"] = {"name": "arrays", "path": folder / rows, "validation_fraction": 0.25}
    if ".py:" in values["model"]["name"]:
        values["model"]["name"] = str(folder / values["model"]["name"])
    return values


def run(experiment, out=None, resume=False, copy=None):
    """As `fedkeel.run`, but without the report page. `copy` gets the folder as a crash after round 2 would leave it."""
    with open_run(read_tables(experiment), out, resume) as opened:
        for line in opened.rounds():
            if copy and line["round"] == 2:
                shutil.copytree(out, copy)
        return opened.finish()


def all_weights(result):
    models = result.models or {"": result.model}
    weights = {f"{id} {name}": tensor for id, model in models.items() for name, tensor in model.state_dict().items()}
    return weights | {f"adversary {name}": tensor for name, tensor in result.adversary.items()}


def differ(one, other):
    one, other = all_weights(one), all_weights(other)
    return one.keys() != other.keys() or not all(torch.equal(one[name], other[name]) for name in one)


def assert_refused(experiment, out, *changes):
    """The reason has to name each side: by its table, a key or a value."""
    with pytest.raises(ExperimentError) as refused:
        fedkeel.run(experiment, out)
    assert not out.exists()
    reason = str(refused.value)
    for settings in filter(None, changes):
        words = {word for key in settings for word in key.split(".")} - {"name"}
        words |= {value for value in settings.values() if isinstance(value, str)}
        assert any(word in reason for word in words), (reason, settings)


def test_a_design_covers_the_allowed_pairs_in_few_cases():
    factors = dict.fromkeys("abcd", range(3))
    cases, refused = covering(factors, lambda part: None if (part.get("a"), part.get("b")) == (1, 2) else part)
    allowed = [
        dict(zip("abcd", row, strict=True)) for row in itertools.product(range(3), repeat=4) if row[:2] != (1, 2)
    ]
    assert set().union(*map(pairs_in, cases)) == set().union(*map(pairs_in, allowed))
    assert refused == [(("a", 1), ("b", 2))] and len(cases) <= 14


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
def test_allowed_pairs_train_and_resume_exactly(folder, tmp_path, subtests):
    for number, case in list(enumerate(design()[0]))[::EVERY]:
        with subtests.test(", ".join(filter(None, case.values()))):
            experiment, with_page = experiment_of(folder, {"checkpoint_every": 2}, *settings_of(case)), number % 55 == 0
            unbroken = run(experiment, tmp_path / str(number), copy=(crashed := tmp_path / f"{number} crashed"))
            resumed = (fedkeel.run if with_page else run)(experiment, crashed, resume=True)
            assert not [warning for warning in resumed.summary["warnings"] if "not written" in warning]
            # An earlier round that was run again would have another time.
            assert resumed.history[:2] == unbroken.history[:2]
            assert_same_bits(all_weights(resumed), all_weights(unbroken))
            assert untimed(resumed.history) == untimed(unbroken.history)
            assert unbroken.status == "finished", unbroken.summary["warnings"]
            assert not all(line.get("skipped") for line in unbroken.history)
            assert all(tensor.isfinite().all() for tensor in all_weights(unbroken).values())


@pytest.mark.slow
def test_other_pairs_are_refused_by_name(folder, tmp_path, subtests):
    for pair in design()[1]:
        with subtests.test(str(pair)):
            changes = settings_of(dict(pair))
            case = dict(pair)
            # These refusals say what the model lacks, whatever its name.
            is_unfit = any(case.get("model") in UNFIT_MODELS.get(value, ()) for value in case.values())
            named = settings_of({key: value for key, value in case.items() if not (is_unfit and key == "model")})
            assert_refused(experiment_of(folder, *changes), tmp_path / "run", *named)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(ALGORITHMS)[::EVERY])
def test_what_the_page_allows_changes_the_result(folder, name, subtests):
    for label, feature in FEATURES.items():
        # FedBN keeps all of this model's buffers anyway.
        if (
            "engine.name" in feature
            or (name, label) == ("fedbn", "Local buffers")
            or refusal(ALGORITHMS[name], feature)
        ):
            continue
        with subtests.test(label):
            has_buffers = label == "Local buffers" or name in ("lightyear", "fedbn")
            is_deep = needs_layers({"algorithm": {"name": name}})
            model = FACTORS["model"][NORMED_NAME if has_buffers else "mlp" if is_deep else "linear"]
            without = FEATURES["Some clients"] if "clients.sampling" in feature else {}
            plain = plain_run(folder, name, model["model.name"], tuple(without.items()))
            every = {"evaluate_every": 1} if label == "Early stopping" else {}
            changed = run(experiment_of(folder, ALGORITHMS[name], model, feature, every))
            # The baselines have no attackers to fear, and only leave them out of the scores.
            is_baseline = label == "Attack" and name in ("local", "centralized")
            assert changed.final != plain.final if is_baseline else differ(changed, plain)


@cache
def plain_run(folder, algorithm, model, settings):
    return run(experiment_of(folder, ALGORITHMS[algorithm], FACTORS["model"][model], dict(settings)))


@pytest.mark.parametrize("label", ["Personal layers", "Local buffers"])
def test_an_algorithm_whose_message_is_not_its_state_keeps_parts_with_the_clients(folder, label):
    result = run(
        experiment_of(folder, {"rounds": 1}, ALGORITHMS["fedsub"], FACTORS["model"][NORMED_NAME], FEATURES[label])
    )
    assert len(result.models) == len(SIZES)


def test_a_generator_ignores_neither_an_attack_nor_local_buffers(folder):
    gan = {"rounds": 1, "algorithm.name": "centralized"}, FEATURES["Free game"]
    plain, attacked = (run(experiment_of(folder, *gan, attack)).final for attack in ({}, FEATURES["Attack"]))
    assert plain["test_energy_distance"] != attacked["test_energy_distance"]
    with pytest.raises(ExperimentError, match="this model has none"):
        run(experiment_of(folder, FEATURES["Free game"], FEATURES["Local buffers"]))


@pytest.mark.parametrize("at", ["server", "client"])
def test_a_game_resumes_under_privacy_and_measures_nothing_on_training_rows(tmp_path, at):
    private = {"game": {"name": "worst"}, "privacy": {"noise": 0.1, "at": at}, "algorithm": {"name": "extragradient"}}
    experiment = experiment_in(tmp_path, rounds=2, horizon=2, **private)
    fedkeel.run(experiment | {"rounds": 1}, tmp_path / "run")
    resumed, unbroken = fedkeel.run(experiment, tmp_path / "run", resume=True), fedkeel.run(experiment)
    assert_same_bits(resumed.weights | resumed.adversary, unbroken.weights | unbroken.adversary)
    assert [key for key in resumed.final if not key.startswith("test_")] == ["epsilon"]
