"""Features drawn at random: each draw trains and resumes exactly, or is refused before it writes anything."""

import random

import pytest

import fedkeel
from fedkeel.errors import ExperimentError
from fedkeel.runs import catalogue
from support import assert_same_bits, experiment_in, untimed

NORMED = """
from torch import nn

def build():
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 3)
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers)
"""


def features(rng, folder):
    (folder / "normed.py").write_text(NORMED)
    normed = {"name": f"{folder / 'normed.py'}:build"}
    models = [normed, normed | {"buffers": "local"}, normed | {"personal": ["1", "4.*"]}, {"personal": ["*.bias"]}]
    device = {"ids": ["elm"], "gradient_noise": 0.01, "precision": "float16", "steps": 2}
    return {
        "model": rng.choice(models),
        "aggregator": {"name": rng.choice(list(catalogue.aggregators()))},
        "attack": {"name": rng.choice(list(catalogue.attacks()))},
        "privacy": {"noise": 0.05, "at": rng.choice(["server", "client"])},
        "updates": rng.choice([{"clip": 0.3}, {"compress": "float16"}, {"compress": "topk"}, {"normalize": 0.1}]),
        "clients": rng.choice([{"per_round": 3, "failure_rate": 0.2}, {"exclude": ["ash"]}, {"groups": [device]}]),
        "constraints": [{"name": "ball", "radius": 2.0}],
    }


def all_weights(result):
    models = result.models or {"": result.model}
    return {f"{id} {name}": tensor for id, model in models.items() for name, tensor in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
@pytest.mark.parametrize("draw", range(3))
@pytest.mark.parametrize("name", catalogue.algorithms())
def test_a_combination_resumes_exactly_or_is_refused(tmp_path, name, draw):
    rng = random.Random(f"{name} {draw}")
    drawn = dict(rng.sample(list(features(rng, tmp_path).items()), 2 + draw % 2))
    experiment = experiment_in(tmp_path, rounds=3, horizon=3, algorithm={"name": name}, **drawn)
    experiment["model"] = ({} if "name" in experiment["model"] else {"hidden": [8]}) | experiment["model"]
    experiment["data"]["validation_fraction"] = 0.25
    try:
        fedkeel.run(experiment | {"rounds": 1}, tmp_path / "run")
    except ExperimentError as refusal:
        assert any(table in str(refusal) for table in drawn), refusal
        assert not (tmp_path / "run").exists()
        return
    resumed, unbroken = fedkeel.run(experiment, tmp_path / "run", resume=True), fedkeel.run(experiment)
    assert_same_bits(all_weights(resumed), all_weights(unbroken))
    assert untimed(resumed.history) == untimed(unbroken.history)
    assert not [warning for warning in resumed.summary["warnings"] if "not written" in warning]


@pytest.mark.parametrize("at", ["server", "client"])
def test_a_game_resumes_under_privacy_and_measures_nothing_on_training_rows(tmp_path, at):
    private = {"game": {"name": "worst"}, "privacy": {"noise": 0.1, "at": at}, "algorithm": {"name": "extragradient"}}
    experiment = experiment_in(tmp_path, rounds=2, horizon=2, **private)
    fedkeel.run(experiment | {"rounds": 1}, tmp_path / "run")
    resumed, unbroken = fedkeel.run(experiment, tmp_path / "run", resume=True), fedkeel.run(experiment)
    assert_same_bits(resumed.weights | resumed.adversary, unbroken.weights | unbroken.adversary)
    assert [key for key in resumed.final if not key.startswith("test_")] == ["epsilon"]
