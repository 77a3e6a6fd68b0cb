"""Run folders as the first release wrote them. Between them they have every kind of file and of state."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fedkeel

FIXTURES = Path(__file__).parent / "format-1"
EXPERIMENTS = {"run": "experiment.toml"} | {name: f"{name}.toml" for name in ("table", "peers", "game", "clipped")}

pytestmark = pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copy")


def states(result):
    return {name: model.state_dict() for name, model in (result.models or {"": result.model}).items()}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_opens_whole(copied, name):
    opened = fedkeel.load(copied / name)
    assert (opened.summary["format"], opened.status) == (1, "finished")
    assert opened.history == [json.loads(line) for line in (copied / name / "metrics.jsonl").read_text().splitlines()]
    assert set(opened.records["round"].to_pylist()) == (set() if name == "game" else {1, 2, 3})
    assert (len(opened.links) > 0, len(opened.adversary) > 0) == (name == "peers", name == "game")
    rows = copied / ("rows.csv" if name == "table" else "rows.npz")
    predicted = opened.predict(rows, client=next(iter(opened.models), None))["prediction"].to_pylist()
    assert predicted and set(predicted) <= ({"yes", "no"} if name == "table" else {0, 1, 2})
    assert "<html" in Path(fedkeel.report(copied / name)).read_text()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_resumes(copied, name):
    experiment = copied / EXPERIMENTS[name]
    experiment.write_text(experiment.read_text().replace("rounds = 3", "rounds = 6"))
    resumed, unbroken = fedkeel.run(experiment, copied / name, resume=True), fedkeel.run(experiment)
    assert resumed.history[:3] == fedkeel.load(FIXTURES / name).history and len(resumed.history) == 6
    # The first three rounds may have been run on another processor, which rounds differently.
    torch.testing.assert_close(states(resumed), states(unbroken), rtol=0, atol=1e-10)
