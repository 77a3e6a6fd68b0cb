"""Sites' sums and histograms give a simulation's final scores."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from metrics.reviewers import assert_scores
from transports.sites import site_files
from transports.sites.in_process import Sites, simulated, small

import fedkeel
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, pack, tensors_of

ENDS = "_low", "_high"


def ill(site, row):
    return ["well", "ill"][(row % 3 == 0 and row % 7 > 0) or row % 11 == 0]


def table(folder, target=ill, **data):
    visits = {"extra": lambda site, row: {"who": f"{site}{row // 2}"}, "subject": "who"}
    return site_files.tables(folder, target, rows=120, test_fraction=0.3, **visits, **data)


def assert_alike(ours, theirs, binned=("auroc", "auprc", "calibration_error")):
    numbers = {key: value for key, value in theirs.items() if isinstance(value, int | float)}
    assert_scores(
        ours, {key: value for key, value in numbers.items() if not key.startswith(binned) and not key.endswith(ENDS)}
    )
    # An interval's degrees of freedom are judged within each site.
    assert_scores(ours, {key: value for key, value in numbers.items() if not key.startswith(binned)}, 0.005)
    assert_scores(ours, numbers, 0.02)
    if "auroc_binning_error" in ours:
        assert abs(ours["auroc"] - theirs["auroc"]) <= ours["auroc_binning_error"] + 1e-12 < 0.05


@pytest.mark.parametrize(
    "kind", ["two classes", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("quantity", "three classes"))]
)
def test_as_simulated(kind, tmp_path):
    experiment = {
        "two classes": lambda: table(tmp_path),
        "quantity": lambda: table(tmp_path, lambda site, row: row % 3 + row / 50, standardize_target=False),
        "three classes": lambda: small(tmp_path, rounds=1, algorithm={"name": "ditto"}),
    }[kind]()
    ours, theirs = Sites(experiment, tmp_path).run(), simulated(experiment)
    assert_alike(ours.scores, theirs.scores)
    for site, own in theirs.scores["by_site"].items():
        assert_alike(ours.scores["by_site"][site], own, "calibration_error")
    assert [ours.scores.get(key) for key in ("positive", "confusion")] == [
        theirs.scores.get(key) for key in ("positive", "confusion")
    ]
    assert ours.final.get("test_auroc") == ours.scores.get("auroc")


@pytest.mark.slow
def test_the_threshold_is_kept_by_the_coordinator_and_by_each_site(tmp_path):
    experiment = table(tmp_path, validation_fraction=0.3) | {"scores": {"sensitivity": 0.9}}
    ours, theirs = Sites(experiment, tmp_path).run(), simulated(experiment)
    threshold = ours.scores["threshold"]
    assert threshold == pytest.approx(theirs.scores["threshold"], abs=0.01) and threshold < 0.48
    (kept,) = (tmp_path / "north").glob("*/model.safetensors")
    for result in (ours, fedkeel.load(kept.parent)):
        found = result.predict(tmp_path / "north.csv").to_pydict()
        assert found["prediction"] == ["ill" if chance >= threshold else "well" for chance in found["probability_ill"]]


@pytest.mark.slow
def test_a_site_may_keep_its_histograms(tmp_path):
    sites = Sites(table(tmp_path), tmp_path)
    sites.limits = replace(sites.limits, final_scores=False)
    sites.restart("south")
    result = sites.run()
    assert list(result.scores["by_site"]) == ["north"] and "test_auroc" not in result.final
    assert any("lack the rows of south" in warning for warning in result.summary["warnings"])
    told = [tensors_of(answer) for site, request, answer in sites.heard if (site, request.topic) == ("south", "final")]
    assert {name for tensors in told for name in tensors} == {"withheld"}


def test_a_private_site_is_not_asked_and_would_not_tell(tmp_path):
    sites = Sites(small(tmp_path, rounds=1, privacy={"noise": 1.0}), tmp_path)
    assert sites.run().scores == {} and all(request.topic != "final" for _, request, _ in sites.heard)
    asked = next(request for _, request, _ in sites.heard if request.topic == "score")
    asked = asked.model_copy(update={"topic": "final", "body": '{"step": "test", "choices": {}}'})
    assert tensors_of(sites.ask("ash", asked, {})).keys() == {"withheld"}


def test_sums_that_cannot_be_are_set_aside(tmp_path):
    sites = Sites(small(tmp_path, rounds=1), tmp_path)
    changes = {
        "ash": ("histogram", lambda counts: counts + 1),
        "elm": ("squared_error", lambda sums: sums * np.nan),
        "fir": ("sizes", torch.zeros_like),
    }

    def meddle(site, request, answer):
        name, change = changes.get(site, ("", None))
        if request.topic != "final" or name not in (tensors := tensors_of(answer)):
            return [answer]
        return [pack(header_of(Answer, answer), tensors | {name: change(tensors[name])})]

    sites.meddle = meddle
    result = sites.run(engine={"quorum": 1})
    assert list(result.scores["by_site"]) == ["oak"] and result.scores["rows"] == 3
    assert any("lack the rows of ash, elm, fir" in warning for warning in result.summary["warnings"])
