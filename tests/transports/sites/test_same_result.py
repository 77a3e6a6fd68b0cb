"""Across sites, through real bytes, an experiment gives what its simulation gives."""

import numpy as np
import pytest
import torch
from agreement import needs_compiler
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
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
from fedkeel.config import catalogue
from fedkeel.deployment.comparison import largest_difference
from support import NORMED, blobs, normed_model

GAME = """
def operator(x, batch):
    return x - batch[0].mean(0)[:2] + x.flip(0) * x.new_tensor([1, -1])
"""


ALGORITHMS = [
    pytest.param(name, marks=() if name in ("admm", "lightyear", "lippax", "ssf") else pytest.mark.slow)
    for name, kind in catalogue.algorithms().items()
    if not (
        kind().traits().pooled or kind().traits().personal or kind().has_personalise or name in ("feddf", "fedbuff")
    )
]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm(name, tmp_path):
    ours, theirs = assert_as_simulated(small(tmp_path, algorithm={"name": name}), tmp_path)
    for kind in ("records", "links"):
        for our, their in zip(*(getattr(result, kind).to_pylist() for result in (ours, theirs)), strict=True):
            assert our == nearly(their)


KEEP_THEIR_MODELS = {name: {"algorithm": {"name": name}} for name in ("fedper", "fedrep", "fedbn", "fedproto", "ifca")}
KEEP_THEIR_MODELS["fine-tuning"] = {"fine_tuning": {"epochs": 2}, "algorithm": {"name": "diloco"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", KEEP_THEIR_MODELS)
def test_models_that_stay_at_their_sites(name, tmp_path):
    experiment = small(tmp_path, model=normed_model(tmp_path), **KEEP_THEIR_MODELS[name])
    ours, theirs = Sites(experiment, tmp_path).run(), simulated(experiment)
    assert_same_history(ours, theirs)
    assert not ours.models
    (kept,) = tmp_path.glob("**/oak/**/model.safetensors")
    torch.testing.assert_close(load_file(kept), theirs.models["oak"].state_dict(), rtol=1e-9, atol=1e-9)
    if name == "fine-tuning":
        assert largest_difference(ours, theirs) < 1e-9


@pytest.mark.slow
def test_a_coordinator_distils_on_rows_of_its_own(tmp_path):
    experiment = small(tmp_path, algorithm={"name": "feddf", "distil_steps": 2}, model=normed_model(tmp_path))
    np.save(tmp_path / "public.npy", blobs([30], seed=1)[0][0])
    assert_as_simulated(experiment | {"server": {"public_rows": str(tmp_path / "public.npy")}}, tmp_path)


def test_sites_with_too_few_rows_to_judge_their_peers_are_named(tmp_path):
    experiment = small(tmp_path, algorithm={"name": "lightyear", "guard": "skew"})
    experiment["data"] |= {"validation_fraction": 0.1, "test_fraction": 0.0}
    sizes = {"ash": 60, "elm": 30, "fir": 4, "oak": 3}
    x, y = (np.concatenate(part) for part in zip(*blobs(sizes.values()), strict=True))
    y[:60] %= 2
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=np.repeat(list(sizes), list(sizes.values())))
    ours, theirs = assert_as_simulated(experiment, tmp_path)
    training, alone = (warning for warning in theirs.summary["warnings"] if warning.startswith("Too few"))
    assert "2 clients: elm, fir." in training
    assert "1 client: oak." in alone
    assert {training, alone} <= {*ours.summary["warnings"]}


SETTINGS = {
    "sampled and lossy": {
        "algorithm": {"name": "scaffold"},
        "engine": {},
        "clients": {"per_round": 3, "failure_rate": 0.3},
    },
    "top-k as marks": {"algorithm": {"name": "scaffold"}, "updates": {"compress": "topk", "keep": 0.3}},
    "top-k as places": {"updates": {"compress": "topk", "keep": 0.02, "clip": 0.1}},
    "float16": {"updates": {"compress": "float16"}},
    "robust": {"aggregator": {"name": "median"}},
    "excluded": {"clients": {"exclude": ["elm"], "groups": [{"ids": ["oak"], "gradient_noise": 0.1, "steps": 2}]}},
    "early stopping": {"early_stopping": {"patience": 1, "min_delta": 5.0}},
    "constrained": {"constraints": [{"name": "ball", "radius": 1.0}]},
    "worst client": {"algorithm": {"name": "extragradient"}, "game": {"name": "worst"}},
    "worst class": {"algorithm": {"name": "lippax"}, "game": {"name": "worst", "over": "class"}},
    "gan": {"algorithm": {"name": "ogda"}, "game": {"name": "gan", "hidden": [4]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    assert_as_simulated(small(tmp_path, **SETTINGS[name]), tmp_path)


@pytest.mark.slow
@pytest.mark.slow
@needs_compiler
def test_compiled_steps(tmp_path):
    experiment = small(tmp_path, algorithm={"name": "scaffold"}, model=normed_model(tmp_path))
    _, simulation = assert_as_simulated(experiment | {"engine": {"kernel": "graph"}}, tmp_path)
    assert simulation.summary["kernel"].startswith("graph")


def test_a_fair_game_has_the_groups_of_all_sites(tmp_path):
    x, y = (np.concatenate(part) for part in zip(*blobs([40, 30, 30], classes=2), strict=True))
    group = np.concatenate([np.resize(["f", "m"], 40), np.resize(["m", "x"], 30), np.resize(["m"], 30)])
    experiment = small(tmp_path, algorithm={"name": "extragradient"}, game={"name": "fair"})
    np.savez(tmp_path / "rows.npz", x=x, y=y, group=group, client=np.repeat(["a", "b", "c"], [40, 30, 30]))
    ours, theirs = assert_as_simulated(experiment, tmp_path)
    assert "train_false_negative_gap" in ours.final
    torch.testing.assert_close(ours.adversary, theirs.adversary)


@pytest.mark.slow
def test_the_users_own_operator(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    game = {"name": f"{tmp_path}/game.py:operator", "start": [1.0, 1.0], "solution": [0.0, 0.0]}
    experiment = small(tmp_path, algorithm={"name": "extragradient"}, game=game)
    del experiment["model"]
    assert {"residual", "distance"} <= assert_as_simulated(experiment, tmp_path)[0].final.keys()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "lightyear"])
def test_buffers_and_dropout(algorithm, tmp_path):
    (tmp_path / "net.py").write_text(NORMED)
    assert_as_simulated(
        small(tmp_path, algorithm={"name": algorithm}, model={"name": f"{tmp_path}/net.py:build"}), tmp_path
    )


@pytest.mark.slow
@pytest.mark.parametrize("kept", [{"personal": ["4"]}, {"buffers": "local"}])
def test_what_is_personal_stays_at_its_site_and_predicts_there(kept, tmp_path):
    (tmp_path / "net.py").write_text(NORMED)
    experiment = small(tmp_path, model={"name": f"{tmp_path}/net.py:build"} | kept)
    sites, theirs = Sites(experiment, tmp_path), simulated(experiment)
    ours = sites.run(tmp_path / "run")
    assert_same_history(ours, theirs)
    assert not list((tmp_path / "run").glob("model*")) and "never leaves it" in ours.summary["warnings"][0]
    rows = blobs([5])[0][0]
    for site, model in theirs.models.items():
        (folder,) = (tmp_path / site).iterdir()
        own = fedkeel.load(folder)
        torch.testing.assert_close(own.weights, dict(model.state_dict()))
        assert own.predict(rows)["prediction"] == theirs.predict(rows, client=site)["prediction"]
        secret = own.weights["4.weight" if "personal" in kept else "1.running_mean"].numpy().tobytes()
        assert not any(secret in answer for _, _, answer in sites.heard)


def test_a_site_that_lacks_the_highest_labels_gets_the_whole_model(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import numpy as np\n"
        "def load():\n"
        "    x = np.random.default_rng(0).normal(size=(20, 3))\n"
        "    return {'low': (x, np.arange(20) % 2), 'high': (x + 1, np.arange(20) % 5)}\n"
    )
    experiment = small(tmp_path, data={"name": f"{tmp_path}/rows.py:load"})
    sites = Sites(experiment, tmp_path)
    (own := tmp_path / "own").mkdir()
    (own / "rows.py").write_text((tmp_path / "rows.py").read_text().replace(", 'high': (x + 1, np.arange(20) % 5)", ""))
    sites.restart("low", sites.tables(data={"name": f"{own}/rows.py:load"}))
    assert_same_models(sites.run(), simulated(experiment))


def test_a_round_has_the_mean_of_the_sites_own_auroc(tmp_path):
    train, test = blobs([30, 30], classes=2), [(x, np.roll(y, 1)) for x, y in blobs([40, 60], classes=2)]
    arrays = {"client": np.repeat(["a", "b"], 30), "client_test": np.repeat(["a", "b"], [40, 60])}
    for suffix, parts in (("", train), ("_test", test)):
        arrays |= {
            f"x{suffix}": np.concatenate([x for x, _ in parts]),
            f"y{suffix}": np.concatenate([y for _, y in parts]),
        }
    experiment = small(tmp_path, local={"lr": 1e-3})
    np.savez(tmp_path / "rows.npz", **arrays)
    ours = Sites(experiment, tmp_path).run()
    areas = [roc_auc_score(y, ours.model(torch.tensor(x).double()).softmax(1)[:, 1].detach()) for x, y in test]
    assert "test_auroc" not in ours.history[-1] and 0 < min(areas) < 1
    assert ours.final["test_auroc_mean"] == pytest.approx(np.mean(areas))


def test_integer_inputs_may_be_larger_than_any_token(tmp_path):
    experiment = small(tmp_path, rounds=1, local={"lr": 1e-22})
    rows = dict(np.load(tmp_path / "rows.npz"))
    np.savez(tmp_path / "rows.npz", **rows | {"x": (1e10 * np.abs(rows["x"])).astype(np.int64)})
    assert_same_models(Sites(experiment, tmp_path).run(), simulated(experiment))
