"""Run by test_deployment.py. Every party is a real process, and sites reach the coordinator through nginx."""

import http.client
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tomli_w
from deployment.consortium import certificate, issue, pem
from isolated import only_inside
from transports.sites.eavesdropping import found_in, recorded_replies
from transports.sites.in_process import assert_same_history, assert_same_models, quietly, simulated

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.core.options import as_table
from fedkeel.data.sources.table import Heart
from fedkeel.deployment.bundle import write_deployment
from fedkeel.deployment.certificates import certificates_in, client_context
from fedkeel.deployment.fingerprints import own_fingerprint
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.keys import read_private_key
from fedkeel.deployment.programs import environment, free_ports, is_listening, require_flower, running
from fedkeel.deployment.reach import _RelayChannel
from fedkeel.deployment.rehearsal import Rehearsal
from fedkeel.transports.sites.audit_log import entries
from fedkeel.transports.sites.bundle import bundle_for_sites
from fedkeel.transports.sites.envelope import Signer, unverified_content
from fedkeel.transports.sites.messages import Request
from fedkeel.transports.sites.signatures import new_key
from fedkeel.transports.sites.wire import header_of, with_header
from support import blobs, cli, command

only_inside()
require_flower()


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def status(port, authority, path):
    """The path is sent as it is written."""
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=ssl.create_default_context(cafile=authority))
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    return connection.getresponse().status


def test_a_rehearsal_gives_the_simulated_model_and_its_proxy_hides_the_control_api(tmp_path):
    x, y = (np.concatenate(part) for part in zip(*blobs([60, 50]), strict=True))
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=np.repeat(["ash", "St Elm"], [60, 50]))
    experiment = {"rounds": 2, "evaluate_every": 2, "dtype": "float64", "algorithm": {"name": "scaffold"}}
    experiment["model"] = {"name": "linear"}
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


def altered(change, value, *arguments):
    return [sys.executable, "-P", Path(__file__).with_name("altered.py"), change, value, *arguments]


def written_with_own_certificates(folder):
    """They name localhost alone, so not the address at which Flower's own programs meet."""

    def write(bundle, out, host, port, link_port):
        return write_deployment(bundle, out, "localhost", port, link_port, issue(folder, "localhost"))

    return mock.patch("fedkeel.deployment.rehearsal.write_deployment", write)


@pytest.fixture(scope="module")
def hospitals(shared, tmp_path_factory):
    """One deployment for all that follows, under the consortium's own certificates. One key comes late."""
    experiment = heart(shared, algorithm={"name": "scaffold"}, model={"name": "linear"})
    folder = tmp_path_factory.mktemp("heart")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        # A killed party cannot remove its temporary folder.
        patch.setenv("TMPDIR", stack.enter_context(tempfile.TemporaryDirectory()))
        patch.setenv("no_proxy", "*")
        with written_with_own_certificates(folder):
            # With a min_rows of 1 the sites withhold nothing, so that their preprocessing is a simulation's.
            rehearsal = Rehearsal(bundle_for_sites(read_tables(experiment)), folder / "out", min_rows=1)
        (rehearsal.hub.keys / "processed.va.pub").unlink()
        stack.enter_context(rehearsal.service())
        rehearsal.await_service()
        for name in rehearsal.sites:
            stack.enter_context(rehearsal.site(name))
        yield rehearsal, experiment, stack


def await_connections(rehearsal):
    shutil.copy(rehearsal.sites["processed.va"].public_key, rehearsal.hub.keys)
    with closing(rehearsal.hub.control()) as control:
        until(lambda: [node.status for node in control.nodes().values()].count("online") == len(rehearsal.sites))


def run_on(rehearsal, experiment, out=None):
    tables = bundle_for_sites(read_tables(experiment)).tables.values
    tables["engine"]["deployment"] = str(rehearsal.hub.path)
    with quietly():
        return fedkeel.run(tables, out)


def test_hospitals_are_refused_until_their_keys_are_registered_and_both_ends_say_so(hospitals, tmp_path):
    rehearsal = hospitals[0]
    digits = own_fingerprint(rehearsal.sites["processed.va"])
    until(lambda: "does not know this site's key" in rehearsal.output("site processed.va"))
    assert digits in rehearsal.output("site processed.va")
    with running(command("run", rehearsal.hub.experiment, "--out", tmp_path / "run"), stderr=subprocess.PIPE) as run:
        waiting = "for processed.va (survey): keys/ has no key for it yet"
        until(lambda: (log := rehearsal.hub.logs / "run.log").exists() and waiting in log.read_text())
        await_connections(rehearsal)
        assert waiting in run.communicate()[1].decode() and run.returncode == 0
    assert f"Registered processed.va. Its fingerprint: {digits}" in (rehearsal.hub.logs / "serve.log").read_text()
    assert rehearsal.output("coordinator service").count("Turned away a key") == 1
    assert "Not connected" not in rehearsal.output("site processed.cleveland")
    requests = (rehearsal.hub.logs / "access.log").read_text()
    assert '127.0.0.1 "POST /v1/fleet/activate-node HTTP/1.1" 200' in requests and "pull-messages" not in requests


def test_hospitals_are_one_process_each_and_open_no_port(hospitals):
    tables = [Path(f"/proc/net/{name}").read_text().splitlines()[1:] for name in ("tcp", "unix")]
    listening = {f"socket:[{row.split()[9]}]" for row in tables[0] if row.split()[3] == "0A"}
    assert len(listening) == 2
    listening |= {f"socket:[{row.split()[6]}]" for row in tables[1] if row.split()[3] == "00010000"}
    for name in hospitals[0].sites:
        process = Path(f"/proc/{hospitals[0].parties[f'site {name}'].pid}")
        parents = {path.read_text().rpartition(")")[2].split()[1] for path in Path("/proc").glob("[0-9]*/stat")}
        assert process.name not in parents
        assert not listening & {path.resolve().name for path in (process / "fd").iterdir()}


def test_hospitals_keep_their_updates_secret_while_a_site_and_then_the_coordinator_are_killed(hospitals, tmp_path):
    (rehearsal, plain, stack), rounds = hospitals, 12
    await_connections(rehearsal)
    experiment, out = plain | {"rounds": rounds, "updates": {"secure": True}}, tmp_path / "run"
    changes = "--set", f"rounds={rounds}", "--set", "updates.secure=true"
    train = altered("record", tmp_path / "received", "run", rehearsal.hub.experiment, *changes, "--out", out)

    def await_answers(site, count):
        def answers():
            assert run.poll() is None
            return rehearsal.output(f"site {site}").count("Answered train")

        enough = answers() + count
        until(lambda: answers() >= enough)

    with running(train, start_new_session=True) as run:
        # Each falls after a site has written new state, of which the coordinator may have yet to hear.
        await_answers("processed.hungarian", 3)
        kill(rehearsal.parties["site processed.hungarian"])
        stack.enter_context(rehearsal.site("processed.hungarian"))
        await_answers("processed.hungarian", 4)
        kill(run)
        kill(rehearsal.parties["coordinator service"])
    assert fedkeel.load(out).summary["status"] == "running" and 2 <= len(fedkeel.load(out).history) < rounds
    until(lambda: "cannot be reached" in rehearsal.output("site processed.cleveland"))
    stack.enter_context(rehearsal.service())
    rehearsal.await_service()
    assert subprocess.run([*train, "--resume"]).returncode == 0
    with recorded_replies() as numbers:
        ours, theirs = fedkeel.load(out), simulated(experiment)
    assert_same_models(ours, theirs, 1e-8)
    assert_same_history(ours, theirs)
    assert [line["accepted"] for line in ours.history] == [4] * rounds
    received = (tmp_path / "received").read_bytes()
    assert len(received) > sum(each.nbytes for each in numbers if each.dtype == np.int64)
    assert found_in(received, numbers) == 0

    # The same recording and search do find the updates of a run without masks.
    unmasked = altered("record", tmp_path / "plain", "run", rehearsal.hub.experiment, "--out", tmp_path / "other")
    assert subprocess.run(unmasked).returncode == 0
    assert found_in((tmp_path / "plain").read_bytes(), numbers) > 100


OTHER_SERVER = """
import json, pathlib
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])
    reasons = [reply.error.reason if reply.has_error() else "obeyed" for reply in replies]
    pathlib.Path(context.run_config["out"]).write_text(json.dumps(reasons))
"""


@pytest.mark.parametrize("name", ["marker", "fedkeel-relay"])
def test_hospitals_turn_down_another_app_and_go_on_serving(name, hospitals, tmp_path):
    rehearsal, experiment, _ = hospitals
    await_connections(rehearsal)
    app, marker, told = tmp_path / "app", tmp_path / "marker", tmp_path / "told.json"
    app.mkdir()
    (app / "other_server.py").write_text(OTHER_SERVER)
    (app / "other_client.py").write_text(f"open({str(marker)!r}, 'w').close()\napp = None\n")
    components = {"serverapp": "other_server:app", "clientapp": "other_client:app"}
    tool = {"flwr": {"app": {"publisher": "fedkeel", "components": components, "config": {"out": str(told)}}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps({"project": {"name": name, "version": "1.0.0"}, "tool": tool}))
    hub = rehearsal.hub
    link = {"address": f"127.0.0.1:{hub.settings['link_port']}", "root-certificates": str(hub.link_authority)}
    (tmp_path / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "here", "here": link}}))
    subprocess.run(["flwr", "run", app, "here"], env=environment(tmp_path), check=True)
    until(lambda: told.exists() and told.stat().st_size)

    refusal = f"The app 'fedkeel/{name}', with the hash"
    assert [refusal in reason for reason in json.loads(told.read_text())] == [True] * 4
    for site in rehearsal.sites.values():
        assert refusal in (site.logs / "site.log").read_text()
        last = list(entries(site.audit_log))[-1]
        assert (last["event"], last["reason"]) == ("refused", "other app") and refusal in last["why"]
    until(lambda: f"The app 'fedkeel/{name}' was submitted" in rehearsal.output("coordinator service"))
    assert [entry["app"] for entry in entries(hub.audit_log) if entry["event"] == "other app"][-1] == f"fedkeel/{name}"
    once = experiment | {"rounds": 1}
    assert_same_models(run_on(rehearsal, once), simulated(once))
    assert not marker.exists()


def test_hospitals_turn_down_a_site_that_poses_as_the_coordinator(hospitals, caplog):
    """Between two rounds, with the coordinator's own request made out to discard the state that the site has."""
    from flwr.app import Message, Metadata

    from fedkeel.deployment.flower_internals import Fleet
    from fedkeel.deployment.payload import wrapped

    rehearsal, experiment, _ = hospitals
    await_connections(rehearsal)
    poser, victim = rehearsal.sites["processed.va"], rehearsal.sites["processed.cleveland"]
    key, send, earlier = read_private_key(poser.key), _RelayChannel.send, []

    def state():
        files = [path for folder in (victim.runs, victim.records) for path in folder.rglob("*") if path.is_file()]
        return {path: path.read_bytes() for path in files if path != victim.audit_log}

    def refusals():
        return [entry["reason"] for entry in entries(victim.audit_log) if entry["event"] == "refused"]

    def pose(genuine):
        content = unverified_content(genuine)
        header = header_of(Request, content)
        forged = with_header(content, header.model_copy(update={"ticket": header.ticket + 1, "base": 0, "saved": 0}))
        with closing(rehearsal.hub.control()) as control:
            nodes, run = control.nodes(), control.runs()[-1].run_id
        before, known = state(), len(refusals())
        address, tls = poser.settings["coordinator"], client_context(certificates_in(poser.authority))
        with closing(Fleet(address, tls, key)) as fleet:
            fleet._node.node_id = nodes["processed.va"].node_id
            for request in (forged, Signer(key).signed(forged), earlier[0]):
                to = nodes["processed.cleveland"].node_id
                metadata = Metadata(run, "", 1, to, "", "", time.time(), 600, "query")
                fleet.send(Message(wrapped(request), metadata=metadata))
        until(lambda: len(refusals()) == known + 3)
        assert refusals()[known:] == ["unsigned", "bad signature", "replayed"]
        assert state() == before and any(path.is_relative_to(victim.runs) for path in before)

    def sending(channel, site, request, seconds):
        if site == "processed.cleveland" and header_of(Request, unverified_content(request)).topic == "train":
            if len(earlier) == 2:
                pose(request)
            earlier.append(request)
        send(channel, site, request, seconds)

    with mock.patch.object(_RelayChannel, "send", sending):
        assert_same_models(run_on(rehearsal, experiment), simulated(experiment))
    assert len(earlier) == 3
    for reason in ("unsigned", "bad signature", "replayed"):
        assert f"Site processed.cleveland has refused 1 request ({reason})" in caplog.text


def test_hospitals_stop_fetching_a_request_at_their_limit(hospitals, shared):
    rehearsal, _, stack = hospitals
    name = "processed.cleveland"
    site, written = rehearsal.sites[name], (rehearsal.sites[name].path / "site.toml").read_text()

    def restart(settings):
        rehearsal.parties[f"site {name}"].terminate()
        rehearsal.parties[f"site {name}"].wait()
        (site.path / "site.toml").write_text(settings)
        stack.enter_context(rehearsal.site(name))

    restart(f"max_request_mb = 1\n{written}")
    with pytest.raises(fedkeel.Error, match=f"{name}: .*max_request_mb"):
        run_on(rehearsal, heart(shared, "[ch]*", model={"name": "mlp", "hidden": [1000, 1000]}))
    assert "It is over this site's max_request_mb" in rehearsal.output(f"site {name}")
    restart(written)


@pytest.mark.parametrize("algorithm", ["fedadam", "ssf", "admm", "lippax", "lightyear"])
def test_hospitals_run_each_other_family(algorithm, hospitals, shared):
    changes = {"rounds": 2, "algorithm": {"name": algorithm}, "model": {"name": "mlp", "hidden": [8]}}
    experiment = heart(shared, "[ch]*", **changes)
    ours, theirs = run_on(hospitals[0], experiment), simulated(experiment)
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)


def test_hospitals_with_a_wrong_clock_are_told_so_while_the_coordinator_says_since_when(hospitals, tmp_path):
    rehearsal, experiment, stack = hospitals
    await_connections(rehearsal)
    site = rehearsal.sites["processed.va"]
    rehearsal.parties["site processed.va"].terminate()
    rehearsal.parties.pop("site processed.va").wait()
    data = "--data", experiment["data"]["path"].replace("*", "va")
    with running(altered("shift_clock", 90, "deploy", "site", site.path, *data)):
        until(lambda: "clock" in (site.logs / "site.log").read_text())
        briefly = "--set", "engine.deadline=5", "--set", "engine.attempts=1"
        done = cli("run", rehearsal.hub.experiment, *briefly, "--out", tmp_path / "run")
    told = (site.logs / "site.log").read_text().splitlines()[-1]
    ahead = re.search(r"clock is (\d+) s ahead of the coordinator's", told)
    assert abs(int(ahead[1]) - 90) <= 3 and "key" not in told
    assert done.returncode == 2 and "for processed.va (survey): it has been offline since" in done.stderr
    stack.enter_context(rehearsal.site("processed.va"))


def test_hospitals_name_what_is_wrong_with_a_certificate_or_an_address(hospitals, tmp_path, caplog):
    from fedkeel.deployment import connection

    rehearsal = hospitals[0]
    good = rehearsal.sites["processed.va"].authority.read_bytes()
    site = SiteFolder(tmp_path)
    for address, authority, words in [
        (f"localhost:{rehearsal.port}", pem(certificate("hub", "hub")), "is not from the authority"),
        (f"localhost:{rehearsal.port}", pem(certificate("root", "root", days=(-9, -2))), "has expired"),
        (f"127.0.0.1:{rehearsal.port}", good, "is for another name"),
        (f"127.0.0.1:{free_ports(1)[0]}", good, "cannot be reached"),
        (f"localhost:{rehearsal.port}", good, "does not know this site's key"),
    ]:
        (tmp_path / "site.toml").write_text(tomli_w.dumps({"name": "new", "coordinator": address}))
        site.authority.write_bytes(authority)
        with mock.patch.object(connection.Pauses, "next", side_effect=InterruptedError), suppress(InterruptedError):
            connection.stay_connected(site, new_key(), None)
        assert words in caplog.messages[-1]
