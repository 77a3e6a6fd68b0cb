"""A site's own file decides which runs it takes part in, and which code it runs."""

import hashlib
import json
from unittest import mock

import pytest
from transports.sites.in_process import Sites, small

from fedkeel.config.parse import parse
from fedkeel.config.tables import read_tables
from fedkeel.errors import Error, SiteError
from fedkeel.transports.sites import audit_log, held_code, policy
from fedkeel.transports.sites.approval import Approvals
from fedkeel.transports.sites.bundle import bundle_for_sites
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, refusals
from fedkeel.transports.sites.wire import header_of

OWN_NOISE = {"privacy": {"epsilon": 2.0, "delta": 1e-5, "at": "client"}}
SECURE = {"updates": {"secure": True}}
QUICK = {"rounds": 1, "local": {"steps": 1}}


@pytest.mark.parametrize(
    ("limits", "changes", "keys"),
    [
        ({}, {}, []),
        ({"require_secure": True}, {}, ["require_secure"]),
        ({"require_secure": True, "min_sites": 4}, SECURE, []),
        ({"min_sites": 5}, SECURE, ["min_sites"]),
        ({"min_sites": 5}, {}, []),
        ({"class_counts": False}, {"local": {"class_weight": "balanced"}}, ["class_counts"]),
        ({"max_epsilon": 2, "max_delta": 1e-5, "privacy_unit": "client"}, OWN_NOISE, []),
        ({"max_epsilon": 1.9, "max_delta": 9e-6}, OWN_NOISE, ["max_epsilon", "max_delta"]),
        ({"privacy_unit": "row"}, OWN_NOISE, ["privacy_unit"]),
        ({"max_epsilon": 9}, {}, ["max_epsilon"]),
        ({"max_epsilon": 9}, {"privacy": {"epsilon": 1.0}}, ["max_epsilon"]),
        ({"max_epsilon": 9}, {"privacy": {"noise": 50.0, "at": "client"}}, ["max_epsilon"]),
    ],
)
def test_each_breach_names_its_key_at_both_ends(limits, changes, keys, tmp_path):
    experiment = parse(bundle_for_sites(read_tables(small(tmp_path, **changes)), list("abcd")).tables)
    found = policy.breaches(experiment, Limits(**limits))
    assert [each.reason for each in found] == keys
    assert all(each.reason in str(each) and each.reason in refusals()[each.reason] for each in found)


def test_nothing_leaves_for_a_run_against_policy(tmp_path):
    sites = Sites(small(tmp_path, **OWN_NOISE), tmp_path, max_epsilon=1.0)
    with pytest.raises(SiteError, match=r"elm: .* within max_epsilon"):
        sites.run()
    assert {header_of(Answer, answer).body for _, _, answer in sites.heard} == {"{}"}
    assert not (tmp_path / "elm").exists() and [path.name for path in tmp_path.glob("records/elm/*")] == ["audit.jsonl"]
    assert "privacy.epsilon = 2.0" in [*audit_log.entries(tmp_path / "records/elm/audit.jsonl")][-1]["why"]


def test_a_coordinator_cannot_switch_secure_aggregation_off(tmp_path, caplog):
    with pytest.raises(SiteError, match="elm: its copy of the experiment"):
        Sites(small(tmp_path, **SECURE), tmp_path).run(updates={})
    assert "This site's experiment has updates.secure" in caplog.text


def test_a_run_waits_for_approval_of_just_its_settings(tmp_path, caplog):
    sites = Sites(small(tmp_path, **QUICK), tmp_path)
    sites.limits = Limits(min_rows=1, approve_runs=True)
    sites.restart("elm")
    approvals, pauses = Approvals(tmp_path / "records/elm"), []

    def operator(decision):
        def after_five_pauses(seconds):
            pauses.append(seconds)
            if len(pauses) % 5 == 0:
                approvals.decide(approvals.read()[-1].id, decision)

        return mock.patch("fedkeel.transports.sites.rpc.time.sleep", after_five_pauses)

    with operator("approved"):
        result = sites.run(tmp_path / "run", horizon=2, seed=7, engine={"attempts": 1})
    assert len(pauses) == 5 and caplog.text.count("Waiting for approval at elm.") == 1
    assert "set_aside" not in result.history[0]
    (first,) = approvals.read()
    assert first.changes == {"horizon": [1, 2], "seed": [0, 7]}
    train = next(request for _, request, _ in sites.heard if request.topic == "train")
    beyond = train.model_copy(update={"body": json.dumps(json.loads(train.body) | {"round": 2})})
    assert header_of(Answer, sites.ask("elm", beyond, {})).refusal == "other terms"

    sites.restart("elm")
    with operator("declined"), pytest.raises(SiteError, match=r"elm: .* has declined these settings"):
        sites.run(tmp_path / "run", resume=True, horizon=2, seed=7, rounds=2)
    assert [(each.run, each.status) for each in approvals.read()] == [(first.run, "approved"), (first.run, "declined")]
    logged = [*audit_log.entries(tmp_path / "records/elm/audit.jsonl")]
    assert [each["round"] for each in logged if (each["event"], each.get("topic")) == ("sent", "train")] == [1]
    about_approval = [each.get("reason", each["event"]) for each in logged if "id" in each or "reason" in each]
    assert about_approval == [
        "awaiting approval",
        "approved",
        "other terms",
        "awaiting approval",
        "declined",
        "declined",
    ]
    with pytest.raises(Error, match="No run has asked"):
        approvals.decide("nonsense", "approved")


NET = """
import pathlib, torch
import helper
pathlib.Path(__file__).with_suffix(".ran").touch()
def build(width=2, file="ours.txt", options=None):
    return torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Linear(width, 3))
def other(**anything):
    raise SystemExit
"""
ROWS = """
import importlib
reader = importlib.import_module("".join(["re", "ader"]))
def load(path="ours"):
    return reader.read()
"""
READER = "import torch\ndef read():\n    return {'elm': (torch.randn(20, 6), torch.arange(20) % 3)}\n"


def own_code(folder):
    for name, source in {"net": NET, "helper": "", "rows": ROWS, "reader": READER}.items():
        (folder / f"{name}.py").write_text(source)
    return QUICK | {
        "data": {"name": f"{folder}/rows.py:load"},
        "model": {"name": f"{folder}/net.py:build", "args": {"file": "ours.txt"}},
        "engine": {"name": "flower", "sites": ["elm"], "kernel": "loop"},
    }


class OneSite(Sites):
    def restart(self, site, tables=None):
        self.bundle.files[site] = {}
        super().restart(site, tables)


@pytest.fixture(scope="module")
def with_own_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    sites = OneSite(own_code(folder), folder)
    sites.run(model=sites.tables()["model"] | {"args": {"file": "ours.txt", "width": 3, "options": "leaky_relu 0.1"}})
    return sites


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"name": "net.py:other"}},
        {"model": {"name": "rows.py:load"}},
        {"model": {"name": "reader.py:read"}},
        {"model": {"name": "../net.py:build"}},
        {"model": {"name": "torch.nn:Linear"}},
        {"model": {"name": "net.py:build", "loss": "net.py:build"}},
        {"model": {"name": "net.py:build", "args": {"file": "theirs.txt"}}},
        {"model": {"name": "net.py:build", "args": {"options": [{"deep": ["ours.txt"]}]}}},
        {"model": {"name": "net.py:build", "args": {"options": {"theirs.txt": 1}}}},
        {"model": {"name": "net.py:build", "weights": "theirs.safetensors"}},
        {"algorithm": {"name": "net.py:build"}},
        {"algorithm": {"name": "feddf"}, "server": {"public_rows": "theirs.csv"}},
        {"data": {"name": "images", "path": "theirs"}},
    ],
)
def test_a_coordinator_names_no_other_code_path_or_text(change, with_own_code):
    ready = next(request for _, request, _ in with_own_code.heard if request.topic == "ready")
    terms = ready.terms.model_copy(update={"tables": ready.terms.tables | change})
    answer = with_own_code.ask("elm", ready.model_copy(update={"terms": terms}), {})
    assert header_of(Answer, answer).refusal == "other terms"


def test_a_file_that_changed_is_not_run_but_the_loader_may_change(tmp_path):
    (hub := tmp_path / "hub").mkdir()
    (there := tmp_path / "there").mkdir()
    sites = OneSite(own_code(hub), tmp_path)
    tables = own_code(there)
    sites.restart("elm", tables)
    (there / "rows.py").write_text(ROWS + "# Ours.")
    (there / "helper.py").write_text("raise SystemExit")
    with pytest.raises(SiteError, match=r"elm: a .py file there does not have the hash"):
        sites.run()
    sites.restart("elm", tables)
    with pytest.raises(SiteError, match="elm: its copy of the experiment"):
        sites.run()
    assert not (there / "net.ran").exists()
    (there / "helper.py").write_text("")
    sites.restart("elm", tables)
    assert sites.run().status == "finished" and (there / "net.ran").exists()
    began = [each for each in audit_log.entries(tmp_path / "records/elm/audit.jsonl") if each["event"] == "began"]
    assert began[-1]["code"]["model.name net.py"] == hashlib.sha256(NET.encode()).hexdigest()


def test_the_hashes_are_read_as_sha256sum_and_editors_write_them(tmp_path):
    path, digest = tmp_path / "code.sha256", "ab" * 32
    path.write_bytes(f"\ufeff{digest.upper()}  code/a b.py\r\n\r\n{digest} *./c.py\r\n".encode())
    assert held_code.read_hashes(path) == {tmp_path / "code/a b.py": digest, tmp_path / "c.py": digest}
    path.write_text(json.dumps({"c.py": digest}))
    with pytest.raises(Error, match="Line 1 of"):
        held_code.read_hashes(path)
