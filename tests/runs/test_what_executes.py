"""Which commands and functions execute the user's Python, as docs/run-folder.md lists them."""

import importlib.util
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from typer.testing import CliRunner

import fedkeel
from fedkeel.cli import app

pytestmark = pytest.mark.slow

FILES = {
    "loader": """
import numpy as np
def load():
    x = np.random.default_rng(0).normal(size=(60, 3)).astype("f")
    return {"a": (x, np.arange(60) % 2), "b": (-x, np.arange(60) % 2)}
""",
    "model": "import torch\ndef build():\n    return torch.nn.Linear(3, 2)\n",
    "loss": "import torch\ndef loss(outputs, y):\n    return torch.nn.functional.cross_entropy(outputs, y)\n",
    "algorithm": "import fedkeel\nclass Own(fedkeel.FedAvg):\n    pass\n",
}
EXPERIMENT = {
    "rounds": 1,
    "data": {"name": "loader.py:load"},
    "model": {"name": "model.py:build", "loss": "loss.py:loss"},
    "algorithm": {"name": "algorithm.py:Own"},
    "server": {"lr": 0.5},
    "engine": {"kernel": "loop", "workers": 1},
}
ORIGINALS = {f"study/{name}.py" for name in FILES}
needs_flower = pytest.mark.skipif(not importlib.util.find_spec("flwr"), reason="needs the extra flower")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with an experiment and its run. Each of its files notes its own path when it is executed."""
    (study := tmp_path_factory.mktemp("executed") / "study").mkdir()
    note = f"with open({str(study / 'executed')!r}, 'a') as notes:\n    print(__file__, file=notes)\n"
    for name, text in FILES.items():
        (study / f"{name}.py").write_text(note + text)
    (study / "study.toml").write_text(tomli_w.dumps(EXPERIMENT))
    np.savez(study / "rows.npz", x=np.zeros((20, 3), "f"), y=np.arange(20) % 2)
    fedkeel.run(study / "study.toml", study / "run")
    return study


@pytest.fixture
def executed(study, monkeypatch):
    """Gives the files that have been executed since the test began, each with its folder's name."""
    monkeypatch.chdir(study)
    shutil.rmtree(study / "out", ignore_errors=True)
    (study / "executed").write_text("")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fedkeel.RunWarning)
        yield lambda: {"/".join(Path(line).parts[-2:]) for line in (study / "executed").read_text().splitlines()}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run run --out out", ORIGINALS),
        ("doctor run", ORIGINALS),
        ("data run", {"study/loader.py"}),
        ("data study.toml", {"study/loader.py"}),
        ("predict run rows.npz", {"code/model.py"}),
        ("report run", set()),
        ("init rows.npz --out new.toml", set()),
        pytest.param("deploy write run --host localhost --out out", {"study/loader.py"}, marks=needs_flower),
        pytest.param("deploy write study.toml --host localhost --sites a,b --out out", set(), marks=needs_flower),
    ],
)
def test_commands(command, expected, executed):
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    assert executed() == expected


def test_a_result_executes_only_the_copy_of_the_models_file_and_only_for_the_module(executed):
    result = fedkeel.load("run")
    assert result.weights and result.history and result.final and len(result.records) and not len(result.links)
    assert not result.adversary and not list(result.models)
    fedkeel.report("run")
    assert executed() == set()
    assert result.model.in_features == 3
    assert executed() == {"code/model.py"}
    assert len(fedkeel.load("run", result.model).predict(np.zeros((2, 3), "f"))) == 2
    assert len(Path("executed").read_text().splitlines()) == 1


def test_describe_executes_only_the_loader(executed):
    assert len(fedkeel.describe("run")["clients"]) == 2
    assert executed() == {"study/loader.py"}
