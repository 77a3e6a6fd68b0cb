"""Secure aggregation between sites, through real bytes: the result, what the coordinator sees, kills and resumes."""

import itertools
import json

import numpy as np
import pytest
import torch
from transports.sites.eavesdropping import found_in, recorded_replies
from transports.sites.in_process import (
    Sites,
    assert_as_simulated,
    assert_same_history,
    assert_same_models,
    nearly,
    simulated,
    small,
)

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.secure import primitives
from fedkeel.transports.sites.signatures import new_key
from fedkeel.transports.sites.wire import header_of, pack, tensors_of
from support import blobs, normed_model

SECURE = {"updates": {"secure": True}}
SCAFFOLD = {"algorithm": {"name": "scaffold"}, "local": {"steps": 2}, **SECURE}


class Crash(BaseException):
    pass


def round_of(request):
    return request.secure_sum.round if request.secure_sum else None


def is_masking(request, round, topic="train"):
    return request.topic == topic and round_of(request) == round and bool(request.secure_sum.keys)


def once(condition, act):
    """A `meddle` that gives what `act` returns, the first time that the condition holds."""
    done = []

    def meddle(site, request, answer):
        if done or not condition(site, request):
            return [answer]
        done.append(True)
        return act(site, answer)

    return meddle


def crash(site, answer):
    raise Crash


@pytest.fixture
def streams(monkeypatch):
    """The key of every mask that anybody expands."""
    keys = []
    stream = primitives.stream
    monkeypatch.setattr(primitives, "stream", lambda key, words: keys.append(key) or stream(key, words))
    return keys


def test_the_result_is_the_simulations_and_no_reply_is_among_the_bytes(tmp_path):
    experiment = small(tmp_path, **SCAFFOLD)
    sites = Sites(experiment, tmp_path)
    ours = sites.run()
    with recorded_replies() as numbers:
        theirs = simulated(experiment)
    assert_same_models(ours, theirs, 1e-11)
    assert ours.summary["secure_aggregation"] == {"masked": True}
    assert ours.summary["scores"]["accuracy"] == pytest.approx(theirs.summary["scores"]["accuracy"])
    assert ours.summary["scores"].keys() >= theirs.summary["scores"].keys()
    assert "by_site" not in ours.summary["scores"]
    assert found_in(b"".join(answer for _, _, answer in sites.heard), numbers) == 0

    after_set_up = [(request, answer) for _, request, answer in sites.heard if request.topic not in ("survey", "ready")]
    sent = torch.cat([words.ravel() for _, answer in after_set_up for words in tensors_of(answer).values()])
    assert sent.dtype == torch.int64
    assert (sent.abs() > 2**40).all()
    # One exchange for the keys, and then one a round.
    assert [round_of(request) for request, _ in after_set_up if request.topic == "train"][::4] == [1, 1, 2, 3]

    unmasked = Sites(small(tmp_path, **SCAFFOLD | {"updates": {}}), tmp_path / "plain")
    unmasked.run()
    assert found_in(b"".join(answer for _, _, answer in unmasked.heard), numbers) > 500


SETTINGS = {
    "duals": {"algorithm": {"name": "admm"}},
    "server optimiser": {"algorithm": {"name": "fedadam"}, "clients": {"per_round": 3, "failure_rate": 0.15}},
    "own weights": {"algorithm": {"name": "fednova"}},
    "personal layers": {"algorithm": {"name": "fedper"}},
    "own models": {"algorithm": {"name": "ditto"}},
    "worst class": {"algorithm": {"name": "lippax"}, "game": {"name": "worst", "over": "class"}},
    "clipped": {"algorithm": {"name": "scaffold"}, "updates": {"secure": True, "clip": 0.1}},
    "early stopping": {"early_stopping": {"patience": 1, "min_delta": 5.0}, "clients": {"exclude": ["elm"]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    experiment = small(tmp_path, **SECURE | SETTINGS[name])
    if "game" not in experiment:
        experiment["model"] = normed_model(tmp_path)
    ours, theirs = Sites(experiment, tmp_path).run(), simulated(experiment)
    assert_same_history(ours, theirs)
    for our, their in zip(ours.records.to_pylist(), theirs.records.to_pylist(), strict=True):
        assert our == nearly(their)
        assert our["loss"] is our["update_norm"] is our["cosine"] is None
    assert not ours.models
    if not theirs.models:
        assert_same_models(ours, theirs)


def test_a_site_out_of_range_sends_zeros_and_keeps_its_state(tmp_path, caplog):
    groups = [{"ids": ["elm"], "gradient_noise": 1e9}]
    experiment = small(tmp_path, **SCAFFOLD, clients={"groups": groups})
    ours = Sites(experiment, tmp_path).run()
    lost = small(tmp_path, **SCAFFOLD | {"updates": {}}, clients={"groups": [{"ids": ["elm"], "failure_rate": 1.0}]})
    assert_same_models(ours, simulated(lost))
    assert [(line["unusable"], line["accepted"]) for line in ours.history] == [(1, 3)] * 3
    assert any("In 3 of 3 rounds, first round 1, the secure sum lacks" in each for each in ours.summary["warnings"])
    assert "reply in round 2 is not finite, or has a number beyond 4.2e+06" in caplog.text


@pytest.mark.slow
def test_every_set_of_absent_sites_among_six(tmp_path):
    names = list("abcdef")
    absences = [set(each) for count in range(4) for each in itertools.combinations(names, count)]
    experiment = small(tmp_path, **SECURE, rounds=len(absences), evaluate_every=99, local={"steps": 1})
    x, y = (np.concatenate(part) for part in zip(*blobs([10] * 6), strict=True))
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=np.repeat(names, 10))

    def meddle(site, request, answer):
        is_absent = request.topic == "train" and site in absences[json.loads(request.body)["round"] - 1]
        return [] if is_absent else [answer]

    results = []
    for changes in ({}, {"updates": {}}):
        sites = Sites(experiment | changes, tmp_path / str(len(results)))
        sites.meddle = meddle
        results.append(sites.run(engine={"quorum": 3}))
    assert_same_models(*results)
    assert [line["accepted"] for line in results[0].history] == [6 - len(absent) for absent in absences]


@pytest.mark.parametrize("quorum", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_a_site_and_then_the_coordinator_are_killed_and_no_mask_is_used_twice(quorum, tmp_path, streams):
    experiment = small(tmp_path, **SCAFFOLD, rounds=4, evaluate_every=4, checkpoint_every=2)
    engine = {"quorum": quorum} if quorum else {}
    sites = Sites(experiment, tmp_path)
    dies = once(lambda site, request: site == "oak" and is_masking(request, 4), crash)
    restarts = once(lambda site, request: site == "elm" and is_masking(request, 2), lambda site, answer: [])

    def meddle(site, request, answer):
        if not restarts(site, request, answer):
            # Under a quorum its answer arrives, so that it is killed between the two exchanges.
            sites.restart(site)
            return [answer] if quorum else []
        return dies(site, request, answer)

    sites.meddle = meddle
    with pytest.raises(Crash):
        sites.run(tmp_path / "run", engine=engine)
    ours = sites.run(tmp_path / "run", resume=True, engine=engine)
    assert_same_models(ours, simulated(experiment), 1e-11)
    masked = {answer for _, request, answer in sites.heard if request.topic == "train" and tensors_of(answer)}
    first_words = [int(tensors_of(answer)["update/dx"][0]) for answer in masked]
    assert len(first_words) > 4 * 5
    assert min(np.diff(sorted(first_words))) > 2**44
    # A pair's mask is expanded by its two sites, and a self mask by its site and the coordinator.
    assert max(map(streams.count, streams)) == 2


def test_a_resumed_round_is_summed_over_the_same_sites_or_not_at_all(tmp_path):
    experiment = small(tmp_path, **SCAFFOLD, rounds=2, evaluate_every=9, checkpoint_every=9)
    sites = Sites(experiment, tmp_path)
    dies = once(lambda site, request: is_masking(request, 2), crash)
    sites.meddle = lambda site, request, answer: (
        [] if site == "elm" and round_of(request) else dies(site, request, answer)
    )
    with pytest.raises(Crash):
        sites.run(tmp_path / "run", engine={"quorum": 3})

    sites.meddle = lambda site, request, answer: [] if site == "fir" else [answer]
    with pytest.raises(SiteError, match="This secure sum needs ash, fir, oak, whatever"):
        sites.run(tmp_path / "run", resume=True, engine={"quorum": 3})
    sites.meddle = lambda site, request, answer: [answer]
    ours = sites.run(tmp_path / "run", resume=True, engine={"quorum": 3})
    assert [line["accepted"] for line in ours.history] == [3, 4]


def test_a_round_that_needed_all_is_not_retried_with_one_fewer(tmp_path):
    sites = Sites(small(tmp_path, **SECURE, rounds=2), tmp_path)
    sites.meddle = lambda site, request, answer: [] if site == "elm" and is_masking(request, 2) else [answer]
    for again in ({}, {"resume": True, "engine": {"quorum": 3}}):
        with pytest.raises(SiteError, match="This secure sum needs ash, elm, fir, oak"):
            sites.run(tmp_path / "run", **again)
        assert fedkeel.load(tmp_path / "run").summary["model_round"] == 1
    assert not any(request.topic == "unmask" for _, request, _ in sites.heard)


def test_words_that_do_not_follow_the_protocol_stop_the_run(tmp_path):
    def zeroed(site, answer):
        return [pack(header_of(Answer, answer), {name: each * 0 for name, each in tensors_of(answer).items()})]

    sites = Sites(small(tmp_path, **SECURE, rounds=1), tmp_path)
    sites.meddle = once(lambda site, request: is_masking(request, 1), zeroed)
    with pytest.raises(SiteError, match="masks did not cancel"):
        sites.run()


def test_a_site_needs_the_true_keys_of_all_others_and_enough_of_them(tmp_path):
    experiment = small(tmp_path, **SECURE, rounds=1)
    sites = Sites(experiment, tmp_path)
    sites.roster["oak"] = new_key().public_key()
    with pytest.raises(SiteError, match="ash: another site's session key is not signed"):
        sites.run()
    del sites.roster["oak"]
    with pytest.raises(SiteError, match="ash: secure aggregation needs every site's public key"):
        sites.run()
    assert not any(tensors_of(answer) for site, _, answer in sites.heard if site != "oak")
    with pytest.raises(SiteError, match="fewer sites than the min_sites"):
        Sites(experiment, tmp_path, min_sites=4).run(engine={"quorum": 3})


@pytest.mark.slow
def test_scores_in_large_units_and_a_site_that_withholds_its_final_scores(tmp_path):
    experiment = small(tmp_path, **SECURE, model={"name": "linear", "loss": "mse"}, local={"lr": 1e-9}, rounds=1)
    rows = dict(np.load(tmp_path / "rows.npz"))
    np.savez(tmp_path / "rows.npz", **rows | {"y": 1e8 * rows["x"][:, :1]})
    ours, theirs = assert_as_simulated(experiment, tmp_path)
    assert ours.summary["scores"]["rmse"] == pytest.approx(theirs.summary["scores"]["rmse"], rel=1e-9)
    assert ours.summary["scores"]["rmse"] > 1e7
    withheld = Sites(experiment, tmp_path, final_scores=False).run()
    assert "scores" not in withheld.summary
    assert any("lack the rows of 4 sites" in warning for warning in withheld.summary["warnings"])
