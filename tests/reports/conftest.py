import csv
import shutil

import numpy as np
import pytest
from reports.pages import AWKWARD_NAMES

import fedkeel
from support import experiment_in


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A FedAdam run on four sites. Tests that change it take `copy`."""
    folder = tmp_path_factory.mktemp("finished")
    fedkeel.run(experiment_in(folder, algorithm={"name": "fedadam"}), folder / "run")
    return folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("report*"))


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A run whose folder, clients and labels have names that a page, a chart or a spreadsheet could obey."""
    folder, rng = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0)
    with (folder / "rows.csv").open("w", newline="") as file:
        rows = [(name, AWKWARD_NAMES[i % 10], rng.normal()) for name in AWKWARD_NAMES for i in range(20)]
        csv.writer(file).writerows([("site", "kind", "x"), *rows])
    data = {"name": "table", "path": str(folder / "rows.csv"), "target": "kind", "client": "site"}
    return fedkeel.run({"rounds": 2, "data": data}, folder / "<i onclick=hit()>run").folder
