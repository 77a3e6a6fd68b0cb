"""A new transform, sampler or transport is one new file. Each is put in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedkeel

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent.parent
NEW_FILES = {"signs.py": "plugins", "cyclic.py": "sampling", "lossy.py": "transports"}
OFFSETS = [-1.0, -2.0, 6.0, -4.0]

PROGRAM = f"""
import json, sys, tomllib
from pathlib import Path
import fedkeel
from support import affine, scalars
from in_process import Sites, simulated, small

folder = Path(sys.argv[1])
path = scalars(folder, [1.0] * 4, {OFFSETS})
def run(**tables):
    return affine(path, lr=0.5, steps=1, **tables)

cyclic = run(rounds=4, clients=dict(per_round=1, sampling="cyclic"))
run(rounds=1, signs=dict(size=0.2), out=folder / "run")
saved = tomllib.loads((folder / "run/experiment.toml").read_text())
experiment = small(folder, signs=dict(size=0.01), updates=dict(compress="float16"))
deployed, here = Sites(experiment, folder).run().weights, simulated(experiment).weights
print(json.dumps(dict(
    package=fedkeel.__file__,
    signs=run(rounds=1, signs=dict(size=0.2)).model.item(),
    resumed=fedkeel.run(saved | dict(rounds=2), folder / "run", resume=True).model.item(),
    at_sites=max(float((deployed[name] - here[name]).abs().max()) for name in here),
    cohorts=cyclic.records["client"].to_pylist(),
    cyclic=cyclic.model.item(),
    lossy=run(rounds=1, engine=dict(name="lossy", offline="2")).model.item(),
)))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    package = shutil.copytree(Path(fedkeel.__file__).parent, folder / "fedkeel")
    for name, place in NEW_FILES.items():
        shutil.copy(Path(__file__).parent / "examples" / name, package / place)
    helpers = next(TESTS.rglob("in_process.py")).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, TESTS, helpers)))}
    finished = subprocess.run([sys.executable, "-c", PROGRAM, folder], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)
    assert Path(results["package"]).parent == package
    return results


def test_a_transform_runs_resumes_and_deploys(found):
    # Three of the four clients move up, in both rounds.
    assert found["signs"] == pytest.approx(0.2 * (3 - 1) / 4)
    assert found["resumed"] == pytest.approx(2 * 0.2 * (3 - 1) / 4)
    assert found["at_sites"] < 1e-12


def test_a_sampler_chooses_the_cohorts(found):
    assert sorted(found["cohorts"]) == ["0", "1", "2", "3"]
    x = 0.0
    for client in found["cohorts"]:
        x -= 0.5 * (x + OFFSETS[int(client)])
    assert found["cyclic"] == pytest.approx(x)


def test_a_transport_carries_the_round(found):
    assert found["lossy"] == pytest.approx(-0.5 * np.delete(OFFSETS, 2).mean())
