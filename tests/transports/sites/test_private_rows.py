"""DP-SGD at sites, and the preprocessing of tables that it covers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transports.sites.in_process import Sites, assert_same_models, simulated, small
from transports.sites.site_files import tables

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, tensors_of

ROW = {"unit": "row", "epsilon": 3.0}
STATED = {
    "labels": {"no": ["no"], "yes": ["yes"]},
    "bounds": {"weight": [40, 120], "seen": ["2020-01-01", "2020-01-29"]},
    "categories": {"smokes": ["No", "Yes"], "ward": ["A", "B"]},
}


def ledger(folder, site="north"):
    return json.loads((folder / site / "privacy.json").read_text())


def assert_counts_agree(folder, result):
    for site, told in result.summary["privacy"]["clients"].items():
        (releases,) = ledger(folder, site).values()
        steps = [release for release in releases if "round" in release]
        assert {(each["rate"], each["noise"]) for each in steps} == {(told["sampling_rate"], told["noise"])}
        assert sum(each.get("steps", 1) for each in steps) == told["steps"]


def quick(folder, **changes):
    """Its batches take all rows, for which the accounting costs nothing."""
    return small(folder, privacy=ROW, model={"name": "linear"}, local={"batch_size": 40, "steps": 2}) | changes


def again(sites, like, tensors=None, site="north", **changes):
    """The site's answer to an earlier request with these changes."""
    return sites.ask(site, like.model_copy(update=changes), tensors or {})


def last(sites, topic, site="north"):
    return [(request, answer) for name, request, answer in sites.heard if (name, request.topic) == (site, topic)][-1]


@pytest.mark.slow
def test_with_the_same_secret_sites_give_the_simulations_scaffold_and_its_count(tmp_path, monkeypatch):
    monkeypatch.setattr(HiddenRandomness, "from_system", lambda: HiddenRandomness([7], is_cryptographic=True))
    changes = {"algorithm": {"name": "scaffold"}, "clients": {"per_round": 3}, "privacy": ROW | {"secret": True}}
    changes["local"] = {"batch_size": 8}
    experiment = quick(tmp_path, **changes)
    sites = Sites(experiment, tmp_path)
    ours, theirs = sites.run(), simulated(experiment)
    assert_same_models(ours, theirs)
    assert ours.summary["privacy"]["clients"] == theirs.summary["privacy"]["clients"]
    assert_counts_agree(tmp_path, ours)
    assert all(name.startswith("upload/") for name in tensors_of(last(sites, "train", "ash")[1]))


def test_a_site_keeps_to_its_own_noise_and_pays_for_every_new_answer(tmp_path):
    experiment = tables(tmp_path, **STATED) | {"horizon": 3, "privacy": ROW, "local": {"batch_size": 40, "steps": 2}}
    sites = Sites(experiment, tmp_path, total_epsilon=3.2)
    sites.run()
    request, _ = last(sites, "train")
    (first,) = ledger(tmp_path)[request.terms.run]
    body = json.dumps(json.loads(request.body) | {"noise": 0.01, "steps": 1})
    shorter = request.terms.model_copy(update={"tables": request.terms.tables | {"horizon": 1}})

    def ask(x, **changes):
        model = {"message/x": torch.full((20,), x, dtype=torch.float64)}
        return again(sites, request, model, **{"body": body, "terms": shorter} | changes)

    answer = tensors_of(ask(0.0))
    sites.restart("north")
    torch.testing.assert_close(tensors_of(ask(0.0)), answer, rtol=0, atol=0)
    assert header_of(Answer, ask(1.0, body=json.dumps(json.loads(body) | {"steps": 3}))).refusal == "failed"
    assert header_of(Answer, ask(2.0)).refusal == "budget spent"
    assert [each["noise"] for each in ledger(tmp_path)[request.terms.run]] == [first["noise"]] * 3
    with pytest.raises(SiteError, match="total_epsilon"):
        sites.run(engine={"attempts": 1})


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "secure"), [({}, True), ({"quorum": 3}, False)])
def test_rounds_that_are_run_again_cost_nothing(tmp_path, engine, secure):
    sites = Sites(quick(tmp_path, algorithm={"name": "admm"}, updates={"secure": secure}), tmp_path)

    def crash(site, request, answer):
        if request.topic == "train" and json.loads(request.body)["round"] == 3 and site == "fir":
            raise OSError("the coordinator's machine has failed")
        return [answer]

    usual, sites.meddle = sites.meddle, crash
    with pytest.raises(fedkeel.Error):
        sites.run(tmp_path / "run", engine=engine)
    sites.meddle, before = usual, len(sites.heard)
    sites._waiting.clear()
    for site in sites.workers:
        sites.restart(site)
    result = sites.run(tmp_path / "run", resume=True, engine=engine)
    assert result.status == "finished"
    assert_counts_agree(tmp_path, result)
    rounds = {json.loads(request.body)["round"] for _, request, _ in sites.heard[before:] if request.topic == "train"}
    assert rounds == {3} or not engine


@pytest.mark.slow
def test_stated_preprocessing_is_the_same_everywhere_and_sites_tell_only_their_columns(tmp_path):
    experiment = tables(tmp_path, **STATED) | {"privacy": ROW}
    sites = Sites(experiment, tmp_path / "sites")
    sites.run(tmp_path / "a")
    warnings = simulated(experiment, tmp_path / "b").summary["warnings"]
    assert any('"c", which data.categories does not list' in warning for warning in warnings)
    ours, theirs = (json.loads((tmp_path / run / "preprocessing.json").read_text()) for run in "ab")
    assert ours == theirs
    found = [(each["kind"], each["mean"], each["scale"], each["levels"]) for each in ours["features"]]
    assert found == [
        ("date", 18276, 7, []),
        ("boolean", 0.5, 0.5, []),
        ("category", 0, 1, ["a", "b"]),
        ("number", 80, 20, []),
    ]
    request, answer = last(sites, "survey")
    assert json.loads(header_of(Answer, answer).body) == {"names": ["seen", "smokes", "ward", "weight"], "groups": None}
    prying = again(sites, request, topic="detail", body='{"levels": ["ward"], "labels": true}')
    assert header_of(Answer, prying).refusal
    summary = again(sites, last(sites, "ready")[0], body='{"columns": [0]}')
    assert header_of(Answer, summary).refusal == "other terms"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"labels": None}, "data.labels is required.*public_summaries"),
        ({"categories": None}, '"smokes" holds numbers.*data.categories'),
        ({"bounds": {"seen": STATED["bounds"]["seen"]}}, 'data.bounds lacks "weight".*summary_share'),
        ({"bounds": {"wieght": [0, 1]}}, "Did you mean weight"),
        ({"bounds": {"weight": [3, 3]}}, "lower first"),
    ],
)
def test_what_is_not_stated_is_named(tmp_path, changes, reason):
    keys = {key: value for key, value in (STATED | changes).items() if value is not None}
    with pytest.raises(fedkeel.Error, match=reason):
        simulated(tables(tmp_path, **keys) | {"privacy": ROW})


def summarised(folder, **data):
    rng = np.random.default_rng(1)

    def extra(site, row):
        return {"debt": f"{rng.normal(-5000, 800):.0f}", "who": f"p{row // 2}"}

    keys = {"bounds": {"seen": STATED["bounds"]["seen"]}, "categories": STATED["categories"], "subject": "who"}
    experiment = tables(folder, lambda site, row: 300 + row % 100, extra, 3000, task="regression", **keys | data)
    return experiment | {"privacy": ROW | {"summary_share": 0.3}, "local": {"steps": 1, "batch_size": 50}}


def assert_near_the_truth(run):
    fitted = json.loads((run / "preprocessing.json").read_text())
    found = {each["name"]: (each["mean"], each["scale"]) for each in fitted["features"]}
    found["y"] = fitted["target_mean"], fitted["target_scale"]
    for name, (mean, scale) in {
        "debt": (-5000, 800),
        "weight": (70, 9),
        "seen": (18275.5, 8),
        "y": (349.5, 29),
    }.items():
        assert found[name][0] == pytest.approx(mean, abs=scale / 2)
        assert scale / 2 < found[name][1] < 2 * scale
    return found


@pytest.mark.slow
def test_noisy_summaries_are_paid_for_once_in_a_simulation(tmp_path):
    from plugins.privacy.test_rows import recomputed

    experiment = summarised(tmp_path) | {"horizon": 2}
    experiment["privacy"] |= {"secret": True}
    simulated(experiment, tmp_path / "run")
    first = assert_near_the_truth(tmp_path / "run")
    with pytest.warns(fedkeel.RunWarning):
        privacy = fedkeel.run(experiment | {"rounds": 2}, tmp_path / "run", resume=True).summary["privacy"]
    assert assert_near_the_truth(tmp_path / "run") == first
    for own in privacy["clients"].values():
        assert own["sampling_rate"] == 50 / 1200
        assert 2.99 < own["epsilon"] <= 3
        assert own["epsilon"] == pytest.approx(recomputed(own, before=[privacy["summary_noise"]]), rel=0.01)


@pytest.mark.slow
def test_a_site_pays_for_its_noisy_summaries_and_gives_no_more(tmp_path, monkeypatch):
    secrets = iter(range(100))
    monkeypatch.setattr(HiddenRandomness, "from_system", lambda: HiddenRandomness([next(secrets)]))
    sites = Sites(summarised(tmp_path), tmp_path)
    result = sites.run(tmp_path / "run")
    assert_near_the_truth(tmp_path / "run")
    assert_counts_agree(tmp_path, result)
    (releases,) = ledger(tmp_path).values()
    precision = sum(each["noise"] ** -2 for each in releases if "answer" in each)
    assert precision**-0.5 == pytest.approx(result.summary["privacy"]["summary_noise"])
    request, answer = next((r, a) for site, r, a in sites.heard if site == "north" and "columns" in r.body)
    assert header_of(Answer, again(sites, request)).body == header_of(Answer, answer).body
    assert header_of(Answer, again(sites, request, body='{"columns": [0]}')).refusal == "budget spent"
    # No value is near zero, so the bins there hold the noise alone.
    histograms = np.array(json.loads(header_of(Answer, answer).body)["sums"])
    assert histograms[:, 42:80].std() == pytest.approx(releases[0]["noise"] * 3**0.5, rel=0.2)


@pytest.mark.slow
def test_public_summaries_still_give_the_fitted_preprocessing(tmp_path):
    privacy = Sites(tables(tmp_path) | {"privacy": ROW | {"public_summaries": True}}, tmp_path).run().summary["privacy"]
    assert "the fitted preprocessing" in privacy["not_covered"]


def stated(folder, **changes):
    return tables(folder, **STATED) | {"rounds": 4, "privacy": ROW, "local": {"batch_size": 40, "steps": 1}} | changes


@pytest.mark.parametrize("privacy", [ROW, ROW | {"summary_share": 0.2}])
def test_a_run_that_cannot_fit_is_refused_before_any_site_spends(tmp_path, caplog, privacy):
    sites = Sites(stated(tmp_path, privacy=privacy), tmp_path)
    sites.limits = replace(sites.limits, total_epsilon=2.5)
    sites.restart("south")
    with pytest.raises(SiteError, match=r"south.*planned steps.*total_epsilon"):
        sites.run()
    assert "which leaves 2.5" in caplog.text
    assert not any(
        releases for path in tmp_path.glob("*/privacy.json") for releases in ledger(tmp_path, path.parent).values()
    )


def test_only_the_rounds_that_will_be_run_are_held_to_the_total(tmp_path, caplog):
    """Half of the rounds spend about 3 over the root of 2, and two such runs are one of all rounds."""
    sites = Sites(stated(tmp_path, rounds=2, horizon=4), tmp_path, total_epsilon=2.5)
    spent = sites.run().summary["privacy"]["epsilon"]
    with pytest.raises(SiteError, match="planned steps"):
        sites.run()
    assert f"which leaves {2.5 - spent:.4g}" in caplog.text
    capped = stated(tmp_path, rounds=50, privacy=ROW | {"noise": 2.5})
    assert Sites(capped, tmp_path / "others", total_epsilon=3).run().status == "budget_spent"


@pytest.mark.parametrize(
    ("bounds", "found"),
    [
        ({}, None),
        ({"weight": [0, 1]}, "100% of them lie outside"),
        ({"weight": [0, 100_000]}, "fill less than 5%"),
        ({"seen": ["1990-01-01", "1999-01-01"]}, "from 2020-01-01 to 2020-01-24"),
    ],
)
def test_bounds_that_are_far_off_get_a_warning(tmp_path, bounds, found):
    experiment = tables(tmp_path, **STATED | {"bounds": STATED["bounds"] | bounds}) | {"privacy": ROW}
    told = [each["message"] for each in fedkeel.describe(experiment)["warnings"] if "data.bounds" in each["message"]]
    assert [found in each for each in told] == [True] * len(bounds)


def test_a_warning_on_bounds_is_for_the_caller_and_the_sites_own_log(tmp_path, caplog):
    experiment = stated(tmp_path, rounds=1)
    experiment["data"]["bounds"] = STATED["bounds"] | {"weight": [0, 1]}
    assert "lie outside" in str(simulated(experiment, tmp_path / "a").summary["warnings"])
    sites = Sites(experiment, tmp_path)
    sites.run(tmp_path / "b")
    assert "lie outside" in caplog.text
    written = [path.read_bytes() for path in tmp_path.glob("[ab]/**/*") if path.is_file()]
    assert not any(b"lie outside" in each for each in [*written, *(answer for _, _, answer in sites.heard)])
