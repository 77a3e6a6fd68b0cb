"""Every run imports the files beside the user's afresh, and copies them."""

import importlib
import os
import sys

import pytest
import torch
from transports.sites.in_process import Sites, quietly, simulated

import fedkeel
from fedkeel.core.usercode import UserCode
from fedkeel.errors import SiteError
from fedkeel.storage import checkpoint
from fedkeel.storage.folder import RunFolder
from support import experiment_in

NET = """import torch
{top}
class Net(torch.nn.Linear):
    def forward(self, x):
        {inside}
        return super().forward(x) * gain.K
def build():
    return Net(6, 3)
"""
WAYS = {
    "top": ("import gain", "pass", "gain.py"),
    "folder": ("from parts.inner import gain", "pass", "parts/inner/gain.py"),
    "function": ("", "import gain", "gain.py"),
    "folder in a function": ("", "from parts import gain", "parts/gain.py"),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        # Cached bytecode cannot tell apart files of one size and time.
        os.utime(folder / name, (1e9, 1e9))


def study(folder, way):
    top, inside, helper = WAYS[way]
    write(folder, {"net.py": NET.format(top=top, inside=inside), helper: "K = 1"})
    return experiment_in(folder.parent, rounds=1, dtype="float64", model={"name": f"{folder}/net.py:build"}), helper


def gain_of(model):
    x = torch.ones(6, dtype=torch.float64)
    return round((model(x)[0] / torch.nn.Linear.forward(model, x)[0]).item())


@pytest.fixture
def session(tmp_path, monkeypatch):
    """A script or notebook in the folder of the user's files."""
    monkeypatch.syspath_prepend(tmp_path / "own")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("gain", "parts")]:
        del sys.modules[name]


@pytest.mark.parametrize("way", WAYS)
def test_each_run_has_the_helper_as_it_was_at_its_start(way, tmp_path, session):
    experiment, helper = study(tmp_path / "own", way)
    name = helper.removesuffix(".py").replace("/", ".")
    path = list(sys.path)
    first = simulated(experiment, tmp_path / "1")
    write(tmp_path / "own", {helper: "K = 2"})
    second = simulated(experiment, tmp_path / "2")
    for k, result in enumerate((first, second), 1):
        assert (tmp_path / f"{k}" / "code" / helper).read_text() == f"K = {k}"
        assert gain_of(result.model) == gain_of(fedkeel.load(tmp_path / f"{k}").model) == k
    assert (sys.modules.get(name), sys.path) == (None, path)
    with pytest.raises(fedkeel.Error, match=r"the file gain\.py has changed"):
        fedkeel.run(experiment, tmp_path / "1", resume=True)


@pytest.mark.parametrize("way", WAYS)
def test_a_helper_that_the_caller_has_imported_is_used_as_it_is_and_copied(way, tmp_path, session):
    experiment, helper = study(tmp_path / "own", way)
    importlib.invalidate_caches()
    importlib.import_module(helper.removesuffix(".py").replace("/", ".")).K = 5
    result = simulated(experiment, tmp_path / "run")
    assert gain_of(result.model) == 5 and "had already imported" in str(result.summary["data_notes"])
    assert (tmp_path / "run" / "code" / helper).read_text() == "K = 1"
    with pytest.warns(fedkeel.RunWarning, match="other outputs than the one that was trained"):
        assert gain_of(fedkeel.load(tmp_path / "run").model) == 1


def test_a_function_imports_the_bytes_that_were_copied(tmp_path):
    files = {
        "net.py": "def k():\n    import parts.a\n    return parts.a.k()\ndef unused():\n    import broken",
        "parts/a.py": "def k():\n    from .b import K\n    return K",
        "parts/b.py": "K = 1",
        "broken.py": "(",
    }
    write(tmp_path, files)
    k = (code := UserCode()).load(f"{tmp_path}/net.py:k")
    assert set(code.sources) == {tmp_path / name for name in files}
    write(tmp_path, {"parts/b.py": "K = 2"})
    assert k() == 1


def test_libraries_are_not_displaced_and_a_failure_leaves_nothing(tmp_path):
    net = "import json, torch, gain\nassert json.dumps and torch.nn\n1 / 0"
    write(tmp_path, {"net.py": net, "json.py": "", "torch/notes.txt": "", "gain.py": ""})
    before = list(sys.path), list(sys.meta_path)
    with pytest.raises(fedkeel.Error, match="ZeroDivisionError"):
        UserCode().load(f"{tmp_path}/net.py:build")
    assert (sys.path, sys.meta_path) == before
    assert "gain" not in sys.modules


def test_a_checkpoint_that_does_not_know_the_helper_resumes(tmp_path):
    experiment, _ = study(tmp_path / "own", "function")
    simulated(experiment, tmp_path / "run")
    state, notes = checkpoint.load(path := RunFolder(tmp_path / "run").checkpoint)
    del notes["identity"]["hashes"]["file gain.py"]
    checkpoint.save(path, state, notes)
    with quietly():
        assert fedkeel.run(experiment, tmp_path / "run", resume=True).status == "finished"


@pytest.mark.slow
def test_a_site_refuses_if_a_helper_that_a_function_imports_differs(tmp_path, caplog):
    sites = Sites(study(tmp_path / "hub", "function")[0], tmp_path / "sites")
    other, helper = study(tmp_path / "elm", "function")
    write(tmp_path / "elm", {helper: "K = 2"})
    sites.restart("elm", sites.tables(model=other["model"]))
    with pytest.raises(SiteError, match="elm: its copy of the experiment has another"):
        sites.run()
    assert f"This site's {tmp_path / 'elm' / helper} differs" in caplog.text


@pytest.mark.parametrize("first", ["data", "net"])
def test_the_named_files_share_their_modules_and_each_other(first, tmp_path):
    files = {
        "gain.py": "K = 1",
        "data.py": "import gain\nSEEN = []\ndef rows():\n    gain.K = 5\n    SEEN.append(7)",
        "net.py": "import gain\nfrom data import SEEN\ndef rows():\n    return gain.K, SEEN",
    }
    write(tmp_path, files)
    (code := UserCode()).load(f"{tmp_path}/{first}.py:rows")
    code.load(f"{tmp_path}/data.py:rows")()
    assert code.load(f"{tmp_path}/net.py:rows")() == (5, [7])
    assert {path.name for path in code.hashes(f"{tmp_path}/data.py:rows")} == {"data.py", "gain.py"}


def test_a_model_that_reads_what_the_loader_set_warns_when_it_is_rebuilt(tmp_path):
    experiment, _ = study(tmp_path / "own", "top")
    loader = "import gain, torch\ndef rows():\n    gain.K = 5\n    return torch.randn(200, 6), torch.arange(200) % 3"
    write(tmp_path / "own", {"data.py": loader})
    result = fedkeel.run(experiment | {"data": {"name": f"{tmp_path}/own/data.py:rows"}}, tmp_path / "run")
    assert gain_of(result.model) == 5
    with pytest.warns(fedkeel.RunWarning, match="other outputs than the one that was trained"):
        assert gain_of(fedkeel.load(tmp_path / "run").model) == 1
