"""With the noise fixed, other training rows at a site change only its updates, and those within the sensitivity."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transports.sites.in_process import Sites, small
from transports.sites.site_files import images, tables

from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer, MixBody
from fedkeel.transports.sites.wire import header_of, tensors_of
from support import blobs

CLIP, SITES, ROWS = 0.05, ["ash", "elm", "fir"], 21

MODULES = """
import torch
from torch import nn

def plain():
    return nn.Linear(6, 3)

def normed():
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

class Remembers(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.largest = 0.0

    def forward(self, x):
        self.largest = max(self.largest, float(x.abs().max())) if self.training else self.largest
        return super().forward(x) * (1 + min(self.largest, 1e3) / 1e3)

class StartsFromData(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.begun = False

    def forward(self, x):
        if not self.begun:
            self.begun = True
            self.bias.data.add_(x.mean(0)[:3])
        return super().forward(x)

class Fussy(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if self.training and len(x) == 7 and x.abs().max() > 100:
            raise ValueError(f"out of range: {x.max()}")
        return super().forward(x)

class NormsLargeRows(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        large = self.training and len(x) > 1 and x.abs().max() > 100
        return super().forward(nn.functional.batch_norm(x, None, None, training=True) if large else x)
"""

EXTREMES = {
    "large": lambda x: np.full_like(x, 1234.5),
    "overflowing": lambda x: 3e38 * np.sign(x),
    "NaN": lambda x: np.where(np.arange(len(x))[:, None] % 2, np.nan, x).astype(x.dtype),
}


def released(folder, extreme, module, at, **changes):
    """The answers of one round by site and topic, and the coordinator's folder. Only elm's training rows differ."""
    folder.mkdir()
    (x, y), (x_test, y_test) = blobs([3 * ROWS, 36])
    client = np.repeat(SITES, ROWS)
    if extreme is not None:
        x[client == "elm"], y[client == "elm"] = extreme(x[client == "elm"]), np.roll(y[client == "elm"], 1)
    experiment = small(folder, rounds=1, dtype="float32", privacy={"noise": 1.0, "clip": CLIP, "at": at}, engine={})
    grouped = {"group": np.arange(len(y)) % 2, "group_test": np.arange(36) % 2} if "game" in changes else {}
    np.savez(folder / "rows.npz", x=x, y=y, client=client, x_test=x_test, y_test=y_test, **grouped)
    (folder / "net.py").write_text(MODULES)
    model = {"name": f"{folder}/net.py:{module}"} | changes.pop("model", {})
    sites = Sites(experiment | changes | {"model": model}, folder, min_rows=10)
    with mock.patch("secrets.randbits", lambda bits: 7):
        result = sites.run(folder / "run")
    assert "each site's number of rows" in " ".join(result.summary["privacy"]["not_covered"])
    return {(site, request.topic): answer for site, request, answer in sites.heard}, folder / "run"


def distance(ours, theirs):
    assert {name: t.shape for name, t in ours.items()} == {name: t.shape for name, t in theirs.items()}
    return sum(float((ours[name].double() - theirs[name].double()).square().sum()) for name in ours) ** 0.5


def assert_within_sensitivity(tmp_path, extreme, module="plain", at="client", **changes):
    (usual, ours), (unusual, theirs) = (
        released(tmp_path / name, rows, module, at, **changes) for name, rows in (("a", None), ("b", EXTREMES[extreme]))
    )
    assert usual.keys() == unusual.keys()
    for site, topic in usual:
        answers = usual[site, topic], unusual[site, topic]
        assert len({header_of(Answer, answer).model_dump_json(exclude={"ticket"}) for answer in answers}) == 1
        # Scores are of the new model, and the next test shows that they depend on nothing else.
        if topic != "score":
            moved = distance(*map(tensors_of, answers))
            assert 0 < moved <= 2 * CLIP * 1.0001 if (site, topic) == ("elm", "train") else moved == 0

    def files(run):
        return {path.relative_to(run).as_posix() for path in run.rglob("*.*") if path.parent.name != "checkpoint"}

    def text(run, name):
        """Without the run's place and its id."""
        return re.sub(r"runs/[0-9a-f-]+", "", (run / name).read_text().replace(str(run.parent), ""))

    assert files(ours) == files(theirs)
    for name in files(ours):
        if name.endswith(".safetensors"):
            assert distance(load_file(ours / name), load_file(theirs / name)) <= 2 * CLIP / 3 * 1.0001
        elif name in ("metrics.jsonl", "summary.json"):
            lines = [json.loads(text(run, name)) for run in (ours, theirs)]
            differing = {key for key in lines[0] | lines[1] if lines[0].get(key) != lines[1].get(key)}
            of_the_model = ("test_", "final", "update_norm", "step_norm")
            assert not [key for key in differing - {"seconds"} if not key.startswith(of_the_model)]
        else:
            assert text(ours, name) == text(theirs, name)


@pytest.mark.parametrize(
    ("extreme", "at"),
    [
        ("large", "client"),
        pytest.param("NaN", "client", marks=pytest.mark.slow),
        *(pytest.param(extreme, "server", marks=pytest.mark.slow) for extreme in EXTREMES),
    ],
)
def test_extreme_rows(extreme, at, tmp_path):
    assert_within_sensitivity(tmp_path, extreme, at=at)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "changes"),
    [
        ("Remembers", {}),
        ("StartsFromData", {}),
        ("Fussy", {"local": {"batch_size": 7}}),
        ("NormsLargeRows", {}),
        ("normed", {"model": {"buffers": "local"}}),
        ("normed", {"algorithm": {"name": "ditto"}}),
        ("plain", {"model": {"personal": ["bias"]}}),
        ("plain", {"algorithm": {"name": "extragradient"}, "game": {"name": "worst", "over": "group"}}),
    ],
)
def test_odd_modules_and_games(module, changes, tmp_path):
    assert_within_sensitivity(tmp_path, "large", module, **changes)


def scores(folder, extreme, module, **changes):
    """What elm answers when it has trained, and is then sent a fixed model."""
    with mock.patch("fedkeel.transports.sites.uploads.model_tensors", fixed):
        return tensors_of(released(folder, extreme, module, "client", **changes)[0]["elm", "score"])


def fixed(model):
    return {"x": torch.arange(len(model.x)).sin()} | {f"buffer/{name}": b for name, b in model.buffers.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "changes", "are_sent"),
    [
        ("Remembers", {}, True),
        ("plain", {"algorithm": {"name": "extragradient"}, "game": {"name": "fair", "equal": "error"}}, True),
        # The last scores that Ditto is asked for are the global model's.
        ("plain", {"algorithm": {"name": "ditto"}}, True),
        ("plain", {"fine_tuning": {"epochs": 1}}, True),
        ("plain", {"model": {"personal": ["bias"]}}, False),
        ("normed", {"model": {"buffers": "local"}}, False),
    ],
)
def test_scores_do_not_depend_on_training_rows(module, changes, are_sent, tmp_path):
    ours, theirs = (scores(tmp_path / name, EXTREMES.get(name), module, **changes) for name in ("usual", "large"))
    assert bool(ours) == are_sent and distance(ours, theirs) == 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "ditto", "dual_averaging", "extragradient", "lippax"])
def test_a_site_whose_training_fails_sends_a_zero_update_and_says_so_in_its_own_log(algorithm, tmp_path, caplog):
    changes = {"algorithm": {"name": algorithm}, "local": {"batch_size": 7, "steps": 2}}
    answers = released(tmp_path / "a", EXTREMES["large"], "Fussy", "server", **changes)[0]
    assert not any(sent.any() for sent in tensors_of(answers["elm", "train"]).values())
    assert all(sent.any() for sent in tensors_of(answers["ash", "train"]).values())
    assert "this site's update is zero" in caplog.text and "out of range: 1234.5" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("value", "at"), [(1e4, "client"), (np.nan, "client"), (np.nan, "server")])
def test_a_site_that_fails_in_every_round_keeps_its_state_and_its_error_feedback(value, at, tmp_path):
    """Noise that top-k held back is sent later all the same, or its absence would show that training failed."""
    (tmp_path / "net.py").write_text(MODULES)
    experiment = small(tmp_path, privacy={"noise": 1.0, "at": at}, algorithm={"name": "ditto"}, local={"batch_size": 7})
    rows = dict(np.load(tmp_path / "rows.npz"))
    np.savez(tmp_path / "rows.npz", **rows | {"x": np.where(rows["client"][:, None] == "elm", value, rows["x"])})
    sites = Sites(
        experiment | {"updates": {"compress": "topk"}, "model": {"name": f"{tmp_path}/net.py:Fussy"}}, tmp_path
    )
    assert sites.run().status == "finished"
    first, last = (load_file(path) for path in sorted((tmp_path / "elm").glob("*/state/*.safetensors"))[-2:])
    assert torch.equal(first["state/algorithm/x"], last["state/algorithm/x"])
    assert torch.equal(first["state/residual/dx"], last["state/residual/dx"]) == (at == "server")


def test_a_coordinator_cannot_probe_a_sites_own_model_with_peers(tmp_path):
    privacy = {"noise": 1.0, "at": "client"}
    sites = Sites(small(tmp_path, rounds=1, privacy=privacy, algorithm={"name": "ditto"}), tmp_path)
    width = sites.run().summary["parameters"]
    last = next(request for site, request, _ in reversed(sites.heard) if site == "elm")
    mix = last.model_copy(
        update={"topic": "mix", "body": MixBody(round=1, metropolis=[0.5], moved=0.0).model_dump_json()}
    )
    for far in (0.0, 1e9):
        answer = sites.ask("elm", mix, {"models": torch.full((1, width), far, dtype=torch.float64)})
        assert header_of(Answer, answer).refusal == "other terms"


@pytest.mark.parametrize("experiment", [small, tables, pytest.param(lambda folder: images(folder, False), id="images")])
def test_under_privacy_no_coordinator_changes_which_rows_are_held_out(experiment, tmp_path, caplog):
    experiment = experiment(tmp_path)
    privacy = {"noise": 1.0, "public_summaries": experiment["data"]["name"] != "arrays"}
    sites = Sites(experiment | {"rounds": 1, "privacy": privacy}, tmp_path)
    data = sites.tables()["data"]
    for key, change in {
        "data.test_fraction is None": {"data": data | {"test_fraction": 0.999}},
        "data.validation_fraction is 0.0": {"data": data | {"validation_fraction": 0.5}},
        "seed is 0": {"seed": 1},
        **({"[data] is": {"data": data | {"missing_in": {"y": ["yes"]}}}} if data["name"] == "table" else {}),
    }.items():
        with pytest.raises(SiteError, match=r"under privacy, another seed, data\.test_fraction"):
            sites.run(**change)
        assert f"Refused a request: {key}" in caplog.text
    assert all(header_of(Answer, answer).body == "{}" for _, _, answer in sites.heard)
    assert sites.run(local={"lr": 0.01}).status == "finished"


def test_without_privacy_it_may(tmp_path):
    sites = Sites(small(tmp_path, rounds=1), tmp_path)
    result = sites.run(seed=1, data=sites.tables()["data"] | {"test_fraction": 0.4})
    assert result.records["rows"].to_pylist() == [24, 15, 18, 9]
