"""A site obeys only what its coordinator has signed for it, once, and whatever it refuses costs it nothing."""

import json
import random
import time
from unittest import mock

import pytest
import torch
from transports.sites.in_process import Sites, assert_same_models, simulated, small

from fedkeel.errors import SiteError
from fedkeel.transports.sites import audit_log, gate
from fedkeel.transports.sites.envelope import Signer, unverified_content
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, Request
from fedkeel.transports.sites.signatures import new_key
from fedkeel.transports.sites.wire import header_of, pack, tensors_of


class Tapped(Sites):
    """It keeps the bytes of each request, and `before` may do something first."""

    def __init__(self, *arguments, **limits):
        super().__init__(*arguments, **limits)
        self.requests, self.before = [], lambda site, request: None

    def send(self, site, request, seconds):
        self.requests.append((site, header_of(Request, unverified_content(request)).topic, request))
        self.before(site, request)
        super().send(site, request, seconds)

    def of(self, site, topic):
        return [request for each, about, request in self.requests if (each, about) == (site, topic)]

    def refusal(self, message):
        return header_of(Answer, self.workers["elm"].answer(message)).refusal

    def state(self):
        """All that elm has on its disk, but for its log."""
        paths = [*(self.folder / "elm").rglob("*"), *(self.folder / "records/elm").rglob("*")]
        return {path: path.is_file() and path.read_bytes() for path in paths if path.name != "audit.jsonl"}

    def logged(self):
        return list(audit_log.entries(self.folder / "records/elm/audit.jsonl"))


def scaffold(folder, **changes):
    return small(folder, **{"algorithm": {"name": "scaffold"}, "rounds": 2, "local": {"steps": 1}} | changes)


@pytest.fixture(scope="module")
def after_a_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    sites = Tapped(scaffold(folder), folder)
    sites.run()
    return sites


def anew(sites, topic="train", tensors=None, **changes):
    """The content of a request that elm has had, as a newer one."""
    content = unverified_content(sites.of("elm", topic)[-1])
    request = header_of(Request, content).model_copy(update={"ticket": time.time_ns()} | changes)
    return pack(request, tensors_of(content) if tensors is None else tensors)


def in_a_new_run(sites, topic, **changes):
    terms = header_of(Request, anew(sites)).terms.model_copy(update={"run": "ab"})
    return sites.signer.signed(anew(sites, topic, terms=terms, **changes))


BAD = [
    ("unsigned", lambda sites: anew(sites)),
    ("unsigned", lambda sites: b""),
    ("bad signature", lambda sites: Signer(sites.keys["ash"]).signed(anew(sites))),
    ("bad signature", lambda sites: sites.signer.signed(anew(sites))[:-1] + b"\x01"),
    ("bad signature", lambda sites: sites.signer.signed(anew(sites)).replace(b'"steps":1', b'"steps":9')),
    ("misaddressed", lambda sites: sites.signer.signed(anew(sites, site="ash"))),
    ("misaddressed", lambda sites: sites.of("oak", "conclude")[0]),
    ("replayed", lambda sites: sites.of("elm", "train")[0]),
    ("replayed", lambda sites: sites.of("elm", "ready")[0]),
    ("malformed request", lambda sites: sites.signer.signed(b"nonsense")),
    ("malformed request", lambda sites: sites.signer.signed(anew(sites)[:-3])),
    ("malformed request", lambda sites: sites.signer.signed(anew(sites, body="[]", saved_round=99))),
    ("malformed request", lambda sites: in_a_new_run(sites, "ready", body="{}")),
    ("malformed request", lambda sites: sites.signer.signed(anew(sites, command="data"))),
    ("other version", lambda sites: sites.signer.signed(anew(sites, version="0.0.0"))),
    ("failed", lambda sites: in_a_new_run(sites, "train", base=0, tensors={"message/x": torch.zeros(1)})),
]


@pytest.mark.parametrize(("reason", "message"), BAD)
def test_a_bad_request_is_named_and_logged_and_changes_nothing(reason, message, after_a_run, caplog):
    before = after_a_run.state()
    assert after_a_run.refusal(message(after_a_run)) == reason
    assert after_a_run.state() == before
    last = after_a_run.logged()[-1]
    assert (last["event"], last["reason"]) == ("refused", reason) and f"({reason})" in caplog.text


def test_no_changed_byte_goes_unnoticed_and_nothing_unsigned_is_parsed(after_a_run):
    rng, message = random.Random(0), after_a_run.signer.signed(anew(after_a_run))
    with mock.patch.object(gate, "header_of") as parse, mock.patch.object(gate, "tensors_of") as load:
        for place in [*range(0, 130, 3), *rng.sample(range(len(message)), 30)]:
            changed = bytearray(message)
            changed[place] ^= 1 << rng.randrange(8)
            assert after_a_run.refusal(bytes(changed)) in ("unsigned", "bad signature")
    assert not parse.called and not load.called


def test_a_restart_forgets_no_request_and_the_latest_may_be_repeated_for_a_while(after_a_run):
    sites = after_a_run
    sites.limits = Limits(min_rows=1, max_request_mb=1)
    sites.restart("elm")
    assert {sites.refusal(request) for site, _, request in sites.requests[:-4] if site == "elm"} == {"replayed"}
    (latest,) = sites.of("elm", "conclude")
    assert sites.refusal(latest) is None
    with mock.patch("time.time", return_value=time.time() + 3 * 600 + 1):
        assert sites.refusal(latest) == "replayed"
    assert sites.refusal(sites.signer.signed(anew(sites, tensors={"x": torch.zeros(1 << 18)}))) == "large request"


@pytest.mark.slow
def test_forged_requests_are_named_at_the_coordinator_and_spoil_no_run(tmp_path, caplog):
    sites = Tapped(experiment := scaffold(tmp_path), tmp_path)

    def forge(site, request):
        content = unverified_content(request)
        if site == "elm" and b'"train"' in content:
            for forged in (content, Signer(sites.keys["ash"]).signed(content), sites.of("elm", "survey")[0]):
                sites._waiting.append((site, sites.workers[site].answer(forged)))

    sites.before = forge
    ours = sites.run(engine={"attempts": 1})
    assert_same_models(ours, simulated(experiment))
    assert not any("set_aside" in line for line in ours.history)
    assert "Site elm has refused 1 request (bad signature)" in caplog.text
    named = [(each["site"], each["reason"]) for each in audit_log.entries(sites.audit_log) if "reason" in each]
    assert named == [("elm", "unsigned"), ("elm", "bad signature"), ("elm", "replayed")] * 2


def test_a_coordinator_with_another_key_is_told_so_at_once(tmp_path):
    sites = Sites(small(tmp_path), tmp_path)
    sites.signer = Signer(new_key())
    with pytest.raises(SiteError, match="elm: the request was altered, or not signed with the key"):
        sites.run()
    assert len(sites.heard) == 4 and not (tmp_path / "elm").exists()
    assert json.loads(sites.audit_log.read_text().splitlines()[-1])["reason"] == "bad signature"
