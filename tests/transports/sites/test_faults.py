"""Sites that are late, wrong or forgetful, and a coordinator that dies."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transports.sites.in_process import Sites, assert_same_models, simulated, small

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, pack, tensors_of
from support import assert_same_bits

SCAFFOLD = {"algorithm": {"name": "scaffold"}}


class Crash(BaseException):
    pass


def altered(answer, change):
    tensors = tensors_of(answer)
    return pack(header_of(Answer, answer), {k: v for k, v in (tensors | change(tensors)).items() if v is not None})


def in_rounds(rounds, fault, who="elm", topic="train"):
    def meddle(site, request, answer):
        now = request.topic == topic and json.loads(request.body).get("round", 0) in rounds
        return fault(answer) if site == who and now else [answer]

    return meddle


DX = "upload/dx/values"
FAULTS = [
    ("late", lambda answer: []),
    ("failed", lambda answer: [b""]),
    ("malformed", lambda answer: [answer[:-3]]),
    ("malformed", lambda answer: [b"\xff" * 40]),
    ("malformed", lambda answer: [altered(answer, lambda sent: {DX: sent[DX][:-1]})]),
    ("malformed", lambda answer: [altered(answer, lambda sent: {DX: sent[DX].long()})]),
    ("malformed", lambda answer: [altered(answer, lambda sent: {"upload/dc/values": None})]),
    ("malformed", lambda answer: [altered(answer, lambda sent: {"counts": -sent["counts"]})]),
    ("malformed", lambda answer: [pack(Answer(ticket=0, refusal="row 7 is Ann Smith"), {})]),
    ("oversized", lambda answer: [altered(answer, lambda sent: {DX: torch.zeros(100_000)})]),
    ("non-finite", lambda answer: [altered(answer, lambda sent: {DX: sent[DX] * torch.inf})]),
    ("non-finite", lambda answer: [altered(answer, lambda sent: {"sound": sent["sound"] * 0})]),
]


def test_each_kind_of_bad_answer_is_named_and_changes_no_more_than_a_lost_one(tmp_path, caplog):
    experiment = small(tmp_path, **SCAFFOLD, rounds=len(FAULTS), evaluate_every=99, local={"steps": 1})
    sites, faults = Sites(experiment, tmp_path), iter(FAULTS)
    sites.meddle = in_rounds(range(1, 99), lambda answer: next(faults)[1](answer))
    ours = sites.run(engine={"quorum": 3})
    lost = simulated(experiment | {"clients": {"groups": [{"ids": ["elm"], "failure_rate": 1.0}]}})
    assert_same_models(ours, lost)
    assert [row["reason"] for row in ours.records.to_pylist() if row["client"] == "elm"] == [why for why, _ in FAULTS]
    assert ours.history[0]["set_aside"] == {"elm": "late"}
    assert "elm (malformed, in 7 rounds)" in " ".join(ours.summary["warnings"])
    assert "Set aside site elm (train): its answer was larger" in caplog.text and "Ann Smith" not in caplog.text


def test_repeated_and_late_answers_count_for_nothing_and_keep_the_books_equal(tmp_path):
    experiment = small(tmp_path, **SCAFFOLD, rounds=4)
    sites, delayed = Sites(experiment, tmp_path), []

    def meddle(site, request, answer):
        round = json.loads(request.body).get("round")
        if (site, round) == ("elm", 2):
            delayed.append(answer)
            return []
        return [*delayed, answer] if (site, round) == ("elm", 3) else [answer] * (1 + (site == "ash" and round == 1))

    sites.meddle = meddle
    ours = sites.run(tmp_path / "run", engine={"quorum": 3})
    assert [line.get("set_aside") for line in ours.history] == [{"ash": "repeated"}, *[{"elm": "late"}] * 2, None]
    assert [line["accepted"] for line in ours.history] == [4, 3, 4, 4]
    # SCAFFOLD's c is the weighted mean of the sites' own, which holds only if elm went back on round 2.
    newest = [max((tmp_path / site).glob("*/state/*.safetensors")) for site in sites.bundle.sites]
    rows = torch.tensor([row["rows"] for row in ours.records.to_pylist()[:4]], dtype=torch.float64)
    mean = rows / rows.sum() @ torch.cat([load_file(path)["state/algorithm/c"] for path in newest])
    torch.testing.assert_close(load_file(tmp_path / "run/checkpoint/state.safetensors")["simulation/server/c"], mean)


def test_short_of_a_quorum_a_site_is_asked_again_and_may_have_restarted(tmp_path):
    experiment = small(tmp_path, **SCAFFOLD)
    sites, answers = Sites(experiment, tmp_path), []

    def killed_once(answer):
        answers.append(answer)
        sites.restart("elm")
        return answers[1:]

    sites.meddle = in_rounds([2], killed_once)
    assert_same_models(sites.run(), simulated(experiment))
    assert len(answers) == 2 and answers[0] == answers[1]


def test_without_a_quorum_the_run_stops_and_later_resumes(tmp_path):
    experiment = small(tmp_path, **SCAFFOLD, checkpoint_every=1)
    sites = Sites(experiment, tmp_path)
    sites.meddle = in_rounds([2], lambda answer: [])
    with pytest.raises(SiteError, match=r"(?s)3 of 4 sites answered.*elm: it did not answer by the deadline"):
        sites.run(tmp_path / "run", engine={"attempts": 2})
    assert sum(site == "elm" and request.topic == "train" for site, request, _ in sites.heard) == 1 + 2
    sites.meddle = in_rounds([], None)
    assert_same_models(sites.run(tmp_path / "run", resume=True), simulated(experiment))


@pytest.mark.parametrize(
    "changes",
    [
        SCAFFOLD | {"early_stopping": {"patience": 9}, "evaluate_every": 3},
        pytest.param({"algorithm": {"name": "lightyear"}}, marks=pytest.mark.slow),
        pytest.param({"updates": {"compress": "topk"}}, marks=pytest.mark.slow),
    ],
)
def test_sites_follow_a_coordinator_back_to_its_checkpoint(changes, tmp_path):
    experiment = small(tmp_path, rounds=7, checkpoint_every=3, local={"steps": 2}, **changes)
    sites = Sites(experiment, tmp_path)

    def crash(answer):
        raise Crash

    sites.meddle = in_rounds([6], crash, "fir")
    with pytest.raises(Crash):
        sites.run(tmp_path / "run")
    assert all(len(list((tmp_path / site).glob("*/state/*.safetensors"))) <= 3 for site in sites.workers)
    sites.meddle, asked = in_rounds([], None), len(sites.heard)
    sites.restart("ash")
    assert_same_models(sites.run(tmp_path / "run", resume=True), simulated(experiment))
    assert not {request.topic for _, request, _ in sites.heard[asked:]} & {"survey", "ready"}


@pytest.mark.slow
def test_a_request_that_was_queued_before_a_crash_spoils_nothing(tmp_path):
    sites = Sites(small(tmp_path, **SCAFFOLD, rounds=4), tmp_path)
    sent, send = [], sites.send
    sites.send = lambda site, request, seconds: (sent.append((site, request)), send(site, request, seconds))
    sites.run(tmp_path / "run", rounds=3, horizon=4)
    stale = [request for site, request in sent if site == "elm" and b'"train"' in request]
    assert header_of(Answer, sites.workers["elm"].answer(stale[0])).refusal == "replayed"
    assert_same_bits(sites.run(tmp_path / "run", resume=True).weights, sites.run().weights)


@pytest.mark.parametrize("damage", ["removed", pytest.param("cut short", marks=pytest.mark.slow)])
def test_lost_state_is_said_loudly_at_both_ends(damage, tmp_path, caplog):
    sites = Sites(small(tmp_path, **SCAFFOLD), tmp_path)
    sites.run(tmp_path / "run", rounds=1, horizon=3)
    for path in (tmp_path / "elm").glob("*/state/*.safetensors"):
        shutil.rmtree(tmp_path / "elm") if damage == "removed" else path.write_bytes(path.read_bytes()[:-1])
        break
    with pytest.raises(SiteError, match="elm: IT HAS LOST ITS STATE"):
        sites.run(tmp_path / "run", resume=True)
    assert "THIS SITE HAS LOST ITS STATE" in caplog.text
    without = sites.run(tmp_path / "run", resume=True, engine={"quorum": 3})
    assert "elm (lost state, in 2 rounds)" in " ".join(without.summary["warnings"])


@pytest.mark.slow
def test_a_site_whose_rows_have_changed_does_not_go_on(tmp_path):
    sites = Sites(small(tmp_path), tmp_path)
    sites.run(tmp_path / "run", rounds=1, horizon=3)
    rows = dict(np.load(tmp_path / "rows.npz"))
    np.savez(tmp_path / "rows.npz", **rows | {"x": rows["x"] + 1})
    sites.restart("oak")
    with pytest.raises(SiteError, match="oak: its files have changed"):
        sites.run(tmp_path / "run", resume=True)


@pytest.mark.slow
def test_a_peer_that_misses_the_mixing_keeps_its_own_model(tmp_path):
    experiment = small(tmp_path, algorithm={"name": "gossip"}, rounds=1)
    sites = Sites(experiment, tmp_path)
    sites.meddle = in_rounds([1], lambda answer: [], topic="mix")
    ours, mixed = sites.run(engine={"quorum": 3}), simulated(experiment)
    alone = simulated(experiment | {"algorithm": {"name": "local"}})
    torch.testing.assert_close(ours.models["elm"].state_dict(), alone.models["elm"].state_dict())
    torch.testing.assert_close(ours.models["ash"].state_dict(), mixed.models["ash"].state_dict())
    assert {link["reason"] for link in ours.links.to_pylist() if link["client"] == "elm"} == {"lost"}


@pytest.mark.slow
def test_impossible_scores_are_left_out_and_the_folder_serves_as_any_other(tmp_path):
    sites = Sites(small(tmp_path), tmp_path)
    boast = in_rounds(
        [0], lambda answer: [altered(answer, lambda sent: {"test/right": sent["test/right"] + 99})], topic="score"
    )
    sites.meddle = boast
    ours = sites.run(tmp_path / "run", engine={"quorum": 3})
    assert ours.final["sites_unscored"] == 1 and ours.final["test_accuracy"] <= 1
    assert "answers were set aside from elm (malformed)" in " ".join(ours.summary["warnings"])
    assert "elm" in fedkeel.report(tmp_path / "run").read_text()
    assert "rests on the records alone" in " ".join(fedkeel.doctor(tmp_path / "run").notes)
    assert len(fedkeel.load(tmp_path / "run").predict(np.zeros((2, 6)))) == 2
    with pytest.raises(fedkeel.Error, match="cannot be resumed"):
        fedkeel.run(small(tmp_path), tmp_path / "run", resume=True)
    assert "path" not in read_tables(tmp_path / "run").values["data"]


def test_one_sites_nan_does_not_spoil_the_scores(tmp_path):
    def spoil(answer):
        return [altered(answer, lambda sent: {"test/loss": sent["test/loss"] * torch.nan})]

    sites = Sites(small(tmp_path, rounds=1), tmp_path)
    sites.meddle = in_rounds([0], spoil, topic="score")
    ours = sites.run()
    assert ours.final["test_loss"] > 0 and "elm (non-finite)" in " ".join(ours.summary["warnings"])
