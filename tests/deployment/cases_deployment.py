"""Run by test_deployment.py. Every party is a real process, and sites reach the coordinator through nginx."""

import http.client
import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
import tomllib
from contextlib import ExitStack

import numpy as np
import pytest
import tomli_w
from isolated import only_inside
from transports.sites.in_process import assert_same_history, assert_same_models, quietly, simulated

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.core.options import as_table
from fedkeel.data.sources.table import Heart
from fedkeel.deployment.programs import is_listening, running
from fedkeel.deployment.rehearsal import Rehearsal
from fedkeel.transports.sites.bundle import bundle_for_sites
from support import blobs, cli, command

only_inside()


def until(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def status(port, authority, path):
    """The path is sent as it is written."""
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=ssl.create_default_context(cafile=authority))
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    return connection.getresponse().status


def test_a_rehearsal_gives_the_simulated_model_and_its_proxy_hides_the_control_api(tmp_path):
    x, y = (np.concatenate(part) for part in zip(*blobs([60, 50]), strict=True))
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=np.repeat(["ash", "St Elm"], [60, 50]))
    experiment = {"rounds": 2, "evaluate_every": 2, "dtype": "float64", "algorithm": {"name": "scaffold"}}
    experiment["data"] = {"name": "arrays", "path": str(tmp_path / "rows.npz")}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(experiment))
    out, hub = tmp_path / "out", tmp_path / "out" / "coordinator"
    with running(command("deploy", "rehearse", tmp_path / "study.toml", "--out", out), stdout=subprocess.PIPE) as run:
        until(lambda: (out / "logs").exists() or run.poll() is not None)
        port = int(tomllib.loads((out / "sites" / "ash" / "site.toml").read_text())["coordinator"].split(":")[1])
        until(lambda: is_listening(port) or run.poll() is not None)
        link_port = tomllib.loads((hub / "coordinator.toml").read_text())["link_port"]
        assert status(link_port, hub / "ca.crt", "/v1/control/list-nodes") == 200
        for path in (
            *("/v1/control/list-nodes", "/v1/control/start-run", "/v1/runtime/get-nodes", "/"),
            *("/v1/fleet/../control/list-nodes", "/v1/fleet/%2e%2e/control/list-nodes", "//v1/control/list-nodes"),
            "/v1/fleet/%252e%252e/control/list-nodes",
        ):
            assert status(port, hub / "ca.crt", path) in (401, 404), path
        assert status(port, hub / "ca.crt", "/v1/fleet/pull-messages") == 401
        printed = run.communicate()[0].decode()
    assert run.returncode == 0 and float(printed.split()[-1].rstrip(".")) < 1e-12
    ours = fedkeel.load(out / "run")
    assert_same_models(ours, simulated(experiment))
    assert (out / "run" / "report.html").exists()
    private = [hub, out / "logs", out / "sites" / "ash" / "runs", *(out / "sites" / "ash" / "runs").rglob("*")]
    assert not [path for path in private if path.stat().st_mode & 0o077]
    assert_same_models(fedkeel.load(next((out / "sites" / "ash" / "runs").iterdir())), ours)


def test_with_the_defaults_the_hospitals_withhold_rare_values_and_still_match_a_simulation(shared, tmp_path):
    experiment = {"rounds": 1, "dtype": "float64", "data": {"name": "heart", "path": str(shared / "data" / "heart")}}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(experiment))
    done = cli("deploy", "rehearse", "study.toml", cwd=tmp_path)
    assert done.returncode == 0 and "withheld rare values" in done.stdout
    assert float(done.stdout.split()[-1].rstrip(".")) < 1e-12


def test_hospitals_refuse_to_speak_for_one_patient(shared, tmp_path):
    (tmp_path / "study.toml").write_text(tomli_w.dumps(heart(shared, "[ch]*")))
    done = cli("deploy", "rehearse", "study.toml", "--set", "data.test_fraction=0.999", cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "processed.hungarian: it has fewer training rows than the min_rows" in done.stderr
    assert not (tmp_path / "rehearsal" / "run").exists()


def heart(shared, files="*", **changes):
    data = {"name": "table"} | as_table(Heart().table()) | {"path": f"{shared}/data/heart/processed.{files}.data"}
    # Left unset, it is what each algorithm needs.
    del data["validation_fraction"]
    return {"rounds": 3, "evaluate_every": 3, "checkpoint_every": 1, "dtype": "float64", "data": data} | changes


def kill(process):
    """With all that it started, and no chance to take its leave."""
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture(scope="module")
def hospitals(shared, tmp_path_factory):
    experiment = heart(shared, algorithm={"name": "scaffold"}, model={"name": "linear"})
    with ExitStack() as stack:
        # A killed party cannot remove its temporary folder.
        temporary = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("TMPDIR", temporary)
        # With a min_rows of 1 the sites withhold nothing, so that their preprocessing is a simulation's.
        rehearsal = Rehearsal(
            bundle_for_sites(read_tables(experiment)), tmp_path_factory.mktemp("heart") / "out", min_rows=1
        )
        (rehearsal.hub.keys / "processed.va.pub").unlink()
        stack.enter_context(rehearsal.service())
        rehearsal.await_service()
        for name in rehearsal.sites:
            stack.enter_context(rehearsal.site(name))
        yield rehearsal, experiment, stack


def test_hospitals_are_refused_until_their_keys_are_registered(hospitals):
    rehearsal = hospitals[0]
    until(lambda: "Not connected" in rehearsal.output("site processed.va"))
    assert "Failed to initialize the connection" in rehearsal.output("site processed.va")
    assert "Not connected" not in rehearsal.output("site processed.cleveland")
    shutil.copy(rehearsal.sites["processed.va"].public_key, rehearsal.hub.keys)
    until(lambda: "Registered processed.va" in rehearsal.output("coordinator service"))


def test_hospitals_give_the_simulated_result_after_a_site_and_then_the_coordinator_are_killed(hospitals, tmp_path):
    (rehearsal, experiment, stack), out = hospitals, tmp_path / "run"
    train = command("run", rehearsal.hub.experiment, "--out", out)

    def trained(site, rounds):
        assert run.poll() is None
        return rehearsal.output(f"site processed.{site}").count("Answered train") >= rounds

    with running(train, start_new_session=True) as run:
        # Each falls after a site has written new state, of which the coordinator has yet to hear.
        until(lambda: trained("hungarian", 2))
        kill(rehearsal.parties["site processed.hungarian"])
        stack.enter_context(rehearsal.site("processed.hungarian"))
        until(lambda: trained("cleveland", 3))
        kill(run)
        kill(rehearsal.parties["coordinator service"])
    assert fedkeel.load(out).summary["status"] == "running" and len(fedkeel.load(out).history) == 2
    stack.enter_context(rehearsal.service())
    rehearsal.await_service()
    assert subprocess.run([*train, "--resume"]).returncode == 0
    ours, theirs = fedkeel.load(out), simulated(experiment)
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)
    assert [line["accepted"] for line in ours.history] == [4, 4, 4]


@pytest.mark.parametrize("algorithm", ["fedadam", "ssf", "admm", "lippax", "lightyear"])
def test_hospitals_run_each_other_family(algorithm, hospitals, shared):
    """On two of them, since Flower starts a process for each message."""
    changes = {"rounds": 2, "algorithm": {"name": algorithm}, "model": {"name": "mlp", "hidden": [8]}}
    experiment = heart(shared, "[ch]*", **changes)
    tables = bundle_for_sites(read_tables(experiment)).tables.values
    tables["engine"]["deployment"] = str(hospitals[0].hub.path)
    with quietly():
        ours, theirs = fedkeel.run(tables), simulated(experiment)
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)
