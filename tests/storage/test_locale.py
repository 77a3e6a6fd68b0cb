"""A run folder is UTF-8, in its names and in its text, whatever the locale."""

import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import fedkeel
from fedkeel.storage.writer import experiment_text

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
RUN = """
import json, fedkeel
fedkeel.run("e.toml", "run")
fedkeel.run("e.toml", "run", resume=True)
print(json.dumps({client: model.in_features for client, model in fedkeel.load("run").models.items()}))
"""


@pytest.mark.slow
def test_clients_and_folders_beyond_ascii_under_an_ascii_locale(tmp_path):
    (folder := tmp_path / "études").mkdir()
    np.savez(folder / "rows.npz", x=np.eye(20), y=np.arange(20) // 10, client=["Zürich", "서울"] * 10)
    (folder / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(20, 2)\n")
    tables = 'data = {name = "arrays", path = "rows.npz"}\nmodel.name = "net.py:build"\nalgorithm.name = "local"'
    (folder / "e.toml").write_text(f'rounds = 1\nengine.kernel = "loop"\n{tables}\n')
    done = subprocess.run([sys.executable, "-c", RUN], cwd=folder, env=os.environ | ASCII, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    assert json.loads(done.stdout) == {"Zürich": 20, "서울": 20}
    assert {path.stem for path in (folder / "run" / "models").iterdir()} == {"Zürich", "서울"}
    written = tomllib.loads((folder / "run" / "experiment.toml").read_text("utf-8"))
    assert written["data"]["path"] == str(folder / "rows.npz")


def test_a_path_that_is_not_utf_8_is_named():
    with pytest.raises(fedkeel.Error, match=r'this is not: path = "/\\xe9tudes"$'):
        experiment_text({"rounds": 1, "data": {"name": "arrays", "path": "/\udce9tudes", "seed": 1}})
