"""The user's files are told apart, on resuming and across sites, even where they have one name."""

import hashlib
import shutil

import pytest
import tomli_w
from transports.sites.in_process import Sites, assert_same_models, quietly, simulated

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.storage import checkpoint
from fedkeel.storage.writer import RunWriter
from support import experiment_in

NET = "import torch\ndef build():\n    return torch.nn.Linear(6, 3)\n"
LOSS = "import torch\ndef build(outputs, y):\n    return torch.nn.functional.cross_entropy(outputs, y)\n"
PACKAGES = {"net.py": f"import pkg_a, pkg_b\n{NET}", "pkg_a/__init__.py": "A = 1\n", "pkg_b/__init__.py": "B = 2\n"}
FOLDERS = {"a/net.py": f"import util\n{NET}", "b/net.py": f"import util\n{LOSS}", "a/util.py": "", "b/util.py": "B = 2"}
MODELS = [(PACKAGES, {"name": "net.py:build"}), (FOLDERS, {"name": "a/net.py:build", "loss": "b/net.py:build"})]


def study(folder, files, model, **changes):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    experiment = experiment_in(folder.parent, rounds=1, dtype="float64", model=model, engine={"kernel": "loop"})
    (folder / "e.toml").write_text(tomli_w.dumps(experiment | changes))
    return folder / "e.toml"


def edited_copies(folder, files):
    for number, name in enumerate(files):
        copy = shutil.copytree(folder, folder.with_name(f"copy-{number}"))
        (copy / name).write_text(f"{files[name]}\n# edited\n")
        yield name, copy


@pytest.mark.parametrize(("files", "model"), MODELS)
def test_a_change_to_any_file_stops_a_resume_and_a_move_does_not(files, model, tmp_path):
    simulated(study(tmp_path / "first", files, model), tmp_path / "run")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    with quietly():
        assert fedkeel.run(moved / "e.toml", tmp_path / "run", resume=True).status == "finished"
    for name, copy in edited_copies(moved, files):
        with pytest.raises(fedkeel.Error, match=f"the file {name} has changed"):
            fedkeel.run(copy / "e.toml", tmp_path / "run", resume=True)


@pytest.mark.parametrize("kept", ["pkg_a/__init__.py", "pkg_b/__init__.py"])
def test_a_checkpoint_with_one_hash_for_two_files_resumes_and_is_held_to_it(kept, tmp_path):
    simulated(experiment := study(tmp_path / "first", *MODELS[0]), tmp_path / "run")
    state, notes = checkpoint.load(path := RunWriter(tmp_path / "run").checkpoint)
    hashes = {what: digest for what, digest in notes["identity"]["hashes"].items() if "__init__" not in what}
    notes["identity"]["hashes"] = hashes | {"file __init__.py": hashlib.sha256(PACKAGES[kept].encode()).hexdigest()}
    checkpoint.save(path, state, notes)
    _, copy = next(edited_copies(experiment.parent, {kept: PACKAGES[kept]}))
    with pytest.raises(fedkeel.Error, match=r"the file __init__\.py has changed"):
        fedkeel.run(copy / "e.toml", tmp_path / "run", resume=True)
    with quietly():
        assert fedkeel.run(experiment, tmp_path / "run", resume=True).status == "finished"


@pytest.mark.parametrize(("files", "model"), MODELS)
@pytest.mark.slow
def test_a_site_refuses_if_any_file_differs(files, model, tmp_path, caplog):
    sites = Sites(experiment := study(tmp_path / "first", files, model), tmp_path / "sites")

    def move_to(folder):
        sites.restart("elm", sites.tables(model={key: f"{folder}/{name}" for key, name in model.items()}))

    move_to(shutil.copytree(experiment.parent, tmp_path / "same"))
    assert_same_models(sites.run(), simulated(experiment))
    for name, copy in edited_copies(experiment.parent, files):
        move_to(copy)
        with pytest.raises(SiteError, match=r"elm: its copy of the experiment has another"):
            sites.run()
        assert f"This site's {copy / name} differs" in caplog.text


@pytest.mark.parametrize(("net", "loss"), [("Net.py", "net.py"), ("Pkg/net.py", "pkg/loss.py")])
def test_files_whose_copies_differ_only_in_case_are_refused_at_the_start(net, loss, tmp_path):
    experiment = study(
        folder := tmp_path / "first", {net: NET, loss: LOSS}, {"name": f"{net}:build", "loss": f"{loss}:build"}
    )
    if (folder / "E.TOML").exists():
        pytest.skip("needs a file system that tells case apart")
    first, second = (name.partition("/")[0] for name in (net, loss))
    with pytest.raises(fedkeel.Error, match=f"copies of .*{first} and .*{second} would have one name"):
        fedkeel.run(experiment, tmp_path / "run")
    assert RunWriter(tmp_path / "run").is_empty

    sources = {folder / name: (folder / name).read_bytes() for name in (net, loss)}
    study(tmp_path / "run" / "code", {net: NET, loss: LOSS}, {})
    assert list(RunWriter(tmp_path / "run").keep_code(sources).values()) == [f"code/{net}", f"code/{loss}"]
