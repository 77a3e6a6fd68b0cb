"""What a small run imports, each in a new process."""

import subprocess
import sys

import pytest

HEAVY = {
    *("sklearn", "scipy", "plotly.graph_objs", "matplotlib", "optuna", "joblib", "networkx", "openpyxl"),
    *("dp_accounting", "sympy", "torch._dynamo", "torch._inductor", "ray", "flwr"),
}
RUNS = """
import contextlib, gc
from fedkeel.cli import main

for experiment in "digits", "table.toml":
    sys.argv = ["fedkeel", "run", experiment, "--set", "rounds=2"]
    with contextlib.suppress(SystemExit):
        main()
assert gc.isenabled()

import fedkeel, torch

rows = torch.randn(9, 2), torch.arange(9) % 2
assert len(fedkeel.fit(torch.nn.Linear(2, 2), [rows, rows], rounds=2, test=rows).records) == 4
"""
EXPERIMENT = """
rounds = 2
data = { name = "table", path = "table.csv", target = "outcome", client = "site" }
model = { name = "mlp" }
"""


def imported_by(program, folder):
    command = [sys.executable, "-c", f"import sys\n{program}\nprint(*sys.modules)"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {*done.stdout.splitlines()[-1].split()}


def test_small_runs_and_their_reports_import_nothing_heavy_that_they_do_not_use(tmp_path):
    rows = [f"s{i % 3},{i / 7 if i % 11 else ''},{'abc'[i % 5 % 3]},{'yn'[i % 2]}\n" for i in range(90)]
    (tmp_path / "table.csv").write_text("".join(["site,dose,kind,outcome\n", *rows]))
    (tmp_path / "table.toml").write_text(EXPERIMENT)
    assert imported_by(RUNS, tmp_path) & HEAVY == set()
    assert {page.parent.name for page in tmp_path.glob("runs/*/report.html")} == {"digits", "table"}


def test_the_coordinators_service_and_its_relay_import_no_torch(tmp_path):
    pytest.importorskip("flwr")
    program = "from fedkeel.deployment import registry, server_app, service"
    assert imported_by(program, tmp_path) & {"torch", "pyarrow"} == set()
