"""A site's folder and the commands with which it protects itself, without any of Flower's processes."""

import json
import shutil
import socket
from unittest import mock

import pytest
import tomli_w
from transports.sites.in_process import Sites, small
from transports.sites.site_files import images, speeches, tables
from typer.testing import CliRunner

from fedkeel.cli import app
from fedkeel.config.tables import read_tables
from fedkeel.deployment import dry_run, signing
from fedkeel.deployment.bundle import write_deployment
from fedkeel.deployment.folders import SiteFolder
from fedkeel.errors import Error, SiteError
from fedkeel.transports.sites import envelope
from fedkeel.transports.sites.bundle import bundle_for_sites
from fedkeel.transports.sites.held_code import HeldCode
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, Refusal
from fedkeel.transports.sites.run_config import references_by_key
from fedkeel.transports.sites.wire import header_of, tensors_of

ONE_STEP = {"rounds": 1, "local": {"steps": 1}}


def written(experiment, out):
    pytest.importorskip("flwr")
    return write_deployment(bundle_for_sites(read_tables(experiment)), out, "localhost", 8443, 8444)


def command(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)], catch_exceptions=False)


def dry(sites, name, runs=None):
    site = dry_run.Site(name, sites.bundle.tables, sites.bundle.files[name], runs or sites.folder / name, sites.limits)
    with mock.patch.object(socket.socket, "connect", side_effect=AssertionError):
        return dry_run.dry_run(site, sites.bundle.tables)


def twins(folder):
    """Two sites with one file's rows, as in a dry run."""
    experiment = tables(folder, rows=60)
    shutil.copy(folder / "north.csv", folder / "south.csv")
    return experiment | {"local": {"class_weight": "balanced"}, "scores": {"sensitivity": 0.5}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "experiment",
    [
        twins,
        slow(lambda folder: small(folder, **ONE_STEP, algorithm={"name": "scaffold"}, updates={"secure": True})),
        slow(lambda folder: small(folder, **ONE_STEP, algorithm={"name": "lightyear"})),
        slow(lambda folder: small(folder, **ONE_STEP, privacy={"epsilon": 3.0, "at": "client"})),
        slow(lambda folder: images(folder, masked=False)),
    ],
)
def test_a_dry_run_shows_what_a_run_sends(experiment, tmp_path):
    sites = Sites(experiment(tmp_path), tmp_path)
    name = sites.bundle.sites[-1]
    found = dry(sites, name)
    assert not (found["refused"] or found["stopped"] or (tmp_path / name).exists())
    sites.run()
    real = [(request, answer) for site, request, answer in sites.heard if site == name]
    shown = [each for each in found["sent"] if each["command"] == "run"]
    assert [each["topic"] for each in shown] == [request.topic for request, _ in real]
    for each, (request, answer) in zip(shown, real, strict=True):
        tensors = tensors_of(answer)
        assert {name: (told["shape"], told["bytes"]) for name, told in each["tensors"].items()} == {
            name: (list(tensor.shape), tensor.nbytes) for name, tensor in tensors.items()
        }
        assert all(told["masked"] == (request.secure_sum is not None) for told in each["tensors"].values())
        if request.topic in ("survey", "detail"):
            assert each["summary"] == json.loads(header_of(Answer, answer).body)
        if request.topic == "ready":
            told = json.loads(header_of(Answer, answer).body)
            assert each["summary"] | {"loss": None} == told | {"loss": None}
        if "test/rows" in tensors:
            assert each["tensors"]["test/rows"]["values"] == tensors["test/rows"].flatten().tolist()


@pytest.mark.slow
def test_a_dry_run_spends_no_budget_and_knows_what_is_spent(tmp_path):
    sites = Sites(small(tmp_path, **ONE_STEP, privacy={"epsilon": 3.0, "at": "client"}), tmp_path, total_epsilon=3.1)
    assert not dry(sites, "elm")["refused"]
    sites.run()
    spent = (tmp_path / "elm/privacy.json").read_bytes()
    assert [each["reason"] for each in dry(sites, "elm")["refused"]] == ["budget spent"]
    assert (tmp_path / "elm/privacy.json").read_bytes() == spent


@pytest.mark.slow
def test_a_dry_run_goes_on_where_only_other_sites_name_a_label(tmp_path):
    experiment = tables(tmp_path, lambda site, row: "ab"[row < 3 or (site == "south" and row < 30)], rows=60)
    found = dry(Sites(experiment, tmp_path, min_rows=10), "north")
    assert found["sent"][1]["summary"]["labels"].keys() == {"a"} and "only if another site" in found["notes"][1]
    assert not found["refused"] and "conclude" in [each["topic"] for each in found["sent"]]
    assert dry(Sites(speeches(tmp_path), tmp_path / "speakers"), "north")["sent"][0]["summary"]["characters"]


@pytest.mark.slow
def test_the_dry_run_in_words_and_what_policy_refuses(tmp_path):
    _, sites = written(tables(tmp_path, rows=60), tmp_path / "out")
    site = sites["north"]
    before = sorted(site.path.rglob("*"))
    arguments = "dry-run", site.path, "--data", tmp_path / "north.csv"
    shown = command(*arguments).stdout
    assert "levels.ward" in shown and "histogram" in shown and "refuses none" in shown
    with (site.path / site.file).open("a") as settings:
        settings.write("require_secure = true\nclass_counts = false\n")
    done = command(*arguments, "--json", "--set", "local.class_weight=balanced")
    found = json.loads(done.stdout)
    assert [each["reason"] for each in found["refused"]] == ["require_secure", "class_counts"]
    assert done.exit_code == 2 and not found["sent"] and sorted(site.path.rglob("*")) == before


def test_a_dry_run_holds_all_planned_rounds_to_the_total(tmp_path):
    experiment = small(
        tmp_path, rounds=10, local={"steps": 1, "batch_size": 40}, privacy={"unit": "row", "epsilon": 3.0}
    )
    found = dry(Sites(experiment, tmp_path, total_epsilon=2), "elm")
    assert [each["reason"] for each in found["refused"]] == ["total_epsilon"] and "leaves 2" in found["log"][-1]


def test_a_dry_run_says_which_count_includes_rare_values(tmp_path):
    experiment = tables(tmp_path, extra=lambda site, row: {"age": 54 if row < 30 else row // 5}, rows=60)
    _, sites = written(experiment, tmp_path / "out")
    shown = command("dry-run", sites["north"].path, "--data", tmp_path / "north.csv").stdout
    (line,) = (line for line in shown.splitlines() if "Not a true count" in line)
    assert "levels.age" in line and 'the one for "54" includes every row' in line


def site_folder(path, policy=""):
    path.mkdir(parents=True, exist_ok=True)
    (path / "site.toml").write_text(tomli_w.dumps({"name": "elm", "coordinator": "localhost:8443"}) + policy)
    return SiteFolder(path)


def test_a_misspelt_key_gets_a_suggestion_and_an_old_file_the_defaults(tmp_path):
    assert site_folder(tmp_path, "min_rows = 5").limits == Limits(min_rows=5)
    with pytest.raises(Error, match=r"require_secur is not a known key. Did you mean require_secure?"):
        _ = site_folder(tmp_path, "require_secur = true").limits
    with pytest.raises(Error, match=r"site.toml: privacy_unit .* Did you mean row?"):
        _ = site_folder(tmp_path, 'privacy_unit = "rows"').limits


def test_an_operator_sees_who_asks_for_what_and_reads_the_log(tmp_path):
    sites = Sites(small(tmp_path, **ONE_STEP), tmp_path)
    sites.limits = Limits(min_rows=1, approve_runs=True)
    sites.restart("elm")
    site = site_folder(tmp_path / "site", "approve_runs = true")
    site.records.symlink_to(tmp_path / "records/elm")

    def decline(seconds):
        shown = command("approve", site.path).stdout
        assert f" on {socket.gethostname()} at " in shown and "seed  7, and here 0" in shown
        assert "elm has declined" in command("decline", site.path, shown.split()[1].rstrip(":")).stdout

    with mock.patch("fedkeel.transports.sites.rpc.time.sleep", decline), pytest.raises(SiteError, match="declined"):
        sites.run(seed=7)
    assert command("approve", site.path).stdout == "No run is waiting.\n"
    events = [json.loads(line)["event"] for line in command("audit", site.path, "--json").stdout.splitlines()]
    assert events == ["started", "started", "began", "refused", "declined", "refused"]
    assert "The hashes of 6 lines form an unbroken chain" in command("audit", site.path).stdout
    run = sites.heard[0][1].terms.run
    assert "declined" in command("audit", site.path, "--run", run).stdout
    for typed, advice in ((run[:-1], "Did you mean"), ("nope", "The latest is")):
        with pytest.raises(Error, match=f"{advice} {run}"):
            command("audit", site.path, "--run", typed)
    site.audit_log.write_text(site.audit_log.read_text().replace('"seed": 7', '"seed": 0'))
    with pytest.raises(Error, match="line 3 does not match"):
        command("audit", site.path)


def test_a_folder_without_signing_keys_signs_with_its_certificate(tmp_path):
    experiment = small(tmp_path)
    (hub, sites), (other, _) = written(experiment, tmp_path / "ours"), written(experiment, tmp_path / "theirs")
    site = sites["elm"]

    def outcome(signer):
        try:
            return envelope.opened(signer.signed(b"request"), signing.trusted_by(site)).content
        except Refusal as refusal:
            return refusal.reason

    assert hub.signing_key.stat().st_mode & 0o077 == 0
    assert [outcome(signing.signer_of(each)) for each in (hub, other)] == [b"request", "bad signature"]
    for path in (hub.signing_key, other.signing_key, site.coordinator_key):
        path.unlink()
    ours, theirs = signing.signer_of(hub), signing.signer_of(other)
    assert outcome(ours) == b"request"
    forgers = theirs, envelope.Signer(theirs.key, ours.certificate), envelope.Signer(ours.key)
    assert set(map(outcome, forgers)) == {"bad signature"}
    with pytest.raises(Refusal, match="no signature"):
        envelope.opened(b"request", signing.trusted_by(site))


def test_a_folder_holds_its_codes_hashes_from_the_start_or_from_its_first_use(tmp_path):
    (tmp_path / "net.py").write_text("import helper\n")
    (tmp_path / "helper.py").write_text("")
    site = written(small(tmp_path, model={"name": f"{tmp_path}/net.py:build"}), tmp_path / "out")[1]["elm"]
    as_written = site.code_hashes.read_text()
    assert "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855  code/helper.py" in as_written
    site.code_hashes.unlink()
    signing.held_hashes(site)
    assert site.code_hashes.read_text() == as_written
    moved = SiteFolder(site.path.rename(tmp_path / "moved"))
    references = references_by_key(read_tables(moved.experiment))
    assert len(HeldCode(references, signing.held_hashes(moved)).hashes) == 2
    (moved.path / "code/helper.py").write_text("# Changed.")
    with pytest.raises(Error, match=r"helper.py does not match its hash in code.sha256"):
        HeldCode(references, signing.held_hashes(moved))
