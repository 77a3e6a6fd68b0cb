"""Rules and attacks in whole runs."""

import numpy as np
import pytest
import torch
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from support import affine, assert_same_bits, blobs, flat, mlp, scalars, seeded, untimed

pytestmark = pytest.mark.filterwarnings("ignore:Updates that were not finite:fedkeel.RunWarning")

AGGREGATORS = [*catalogue.aggregators()]
RULES = [name for name in AGGREGATORS if name != "mean"]
ATTACKS = [*catalogue.attacks()]


def proposing(folder, proposals, rounds=1, **tables):
    """Clients that, from x = 0, step exactly to these values."""
    weights = {"weights": tables.pop("weights")} if "weights" in tables else {}
    path = scalars(folder, np.ones(len(proposals)), -np.array(proposals, float), **weights)
    return affine(path, rounds=rounds, lr=1.0, steps=1, **tables)


def fit(algorithm="fedavg", sizes=(30,) * 10, rounds=5, **settings):
    """The clients are called 0 to 9, and each has 30 test rows."""
    everything = blobs([*sizes, *[30] * len(sizes)], shape=(20,), classes=5)
    clients, test = everything[: len(sizes)], everything[len(sizes) :]
    model, settings = mlp(inputs=20, outputs=5), {"evaluate_every": rounds, "local_lr": 0.2} | settings
    for table in ("aggregator", "attack"):
        keys = settings.pop(table, {})
        settings |= {f"{table}_{key}": value for key, value in keys.items()}
    return fedkeel.fit(model, clients, algorithm, rounds=rounds, test=test, **settings)


def weights_of(result):
    return torch.stack([flat(model) for model in result.models.values() or [result.model]])


def rejections(result):
    return [(row["round"], row["client"], row["reason"]) for row in result.records.to_pylist() if row["rejected"]]


@pytest.mark.parametrize(
    ("aggregator", "proposals", "expected"),
    [
        ({"name": "trimmed_mean", "fraction": 0.25}, [1, 2, 3, 100], 2.5),
        ({"name": "median"}, [1, 2, 3, 100], 2.5),
        ({"name": "krum", "faulty": 1}, [0, 1, 3, 6, 100], 1),
        ({"name": "ramp"}, [-20, *range(1, 10)], 5),
    ],
)
def test_a_round_takes_the_rules_step(tmp_path, aggregator, proposals, expected):
    assert proposing(tmp_path, proposals, aggregator=aggregator).model.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("attack", "second"),
    [
        # In every round the honest clients propose 2 and 4, and the attacker's model is 6.
        ({"name": "sign_flip", "scale": 2}, (2 + 4 - 12) / 3),
        # Round 1 ends at -2, from where its honest update would be 6 + 2.
        ({"name": "sign_flip", "target": "update", "scale": 2}, (2 + 4 + (-2 - 2 * (6 + 2))) / 3),
        ({"name": "alie", "scale": 3}, (2 + 4 + 0) / 3),
        ({"name": "ipm"}, 0),
        ({"name": "nan"}, 3),
    ],
)
def test_two_rounds_of_an_attack_worked_by_hand(tmp_path, attack, second):
    assert proposing(tmp_path, [2, 4, 6], rounds=2, attack=attack).model.item() == pytest.approx(second)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["sign_flip", "noise", "random", "dynamic", "ipm"])
def test_an_attacks_defaults_hurt_the_mean(attack):
    clean, attacked = (fit(attack={"name": attack, "clients": count}).final for count in (0, 3))
    assert attacked["test_loss"] > 2 * clean["test_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("name", RULES)
def test_every_rule_learns_under_every_attack(name, attack):
    # CFL drops one cluster a round, so it stops only attackers that resemble one another.
    count = 1 if name == "cfl" else 2
    result = fit(aggregator={"name": name, "faulty": 2}, attack={"name": attack, "clients": count})
    assert result.final["test_accuracy"] > 0.85


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_nan_client_is_dropped_and_named(tmp_path, name):
    with pytest.warns(fedkeel.RunWarning, match=r"client 4 \(2 of 2, first in round 1\)"):
        attacked = proposing(tmp_path, [1, 2, 4, 7, 3], rounds=2, aggregator={"name": name}, attack={"name": "nan"})
    assert attacked.model.item() == proposing(tmp_path, [1, 2, 4, 7], rounds=2, aggregator={"name": name}).model.item()
    assert {(1, "4", "non-finite"), (2, "4", "non-finite")} <= {*rejections(attacked)}


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("scale", [1e17, 1e30])
def test_a_huge_update_never_reaches_the_model(name, scale):
    result = fit(rounds=2, aggregator={"name": name, "faulty": 1}, attack={"name": "noise", "scale": scale})
    assert result.status == "finished"
    assert weights_of(result).abs().max() < 3


@pytest.mark.parametrize(
    ("tables", "complaint"),
    [
        ({"aggregator": {"name": "krum", "faulty": 2}}, "needs 7 replies a round, and there are 6"),
        ({"aggregator": {"name": "krum", "faulty": 1}, "clients": {"per_round": 4}}, "needs 5 .* are 4"),
        ({"aggregator": {"name": "krum", "faulty": 1}, "clients": {"exclude": [0, 1]}}, "needs 5 .* are 4"),
        ({"aggregator": {"name": "median", "faulty": 1, "bucket_size": 3}}, "needs 7 .* are 6"),
        ({"aggregator": {"name": "trimmed_mean", "fraction": 0.5}}, "aggregator.fraction should be less than 0.5"),
        ({"aggregator": {"name": "median"}, "clients": {"weighting": "size"}}, "buys nothing"),
        (
            {"aggregator": {"name": "median"}, "clients": {"sampling": "size", "per_round": 3}},
            "be asked in every round",
        ),
        ({"aggregator": {"name": "median"}, "algorithm": "scaffold"}, "cannot be used with scaffold"),
        ({"aggregator": {"name": "median"}, "algorithm": "fednova"}, "cannot be used with fednova"),
        ({"attack": {"name": "noise", "clients": 6}}, "no honest client"),
        ({"attack": {"name": "label_flip"}}, "class labels"),
    ],
)
def test_refusals_before_training(tmp_path, tables, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        proposing(tmp_path, range(6), **tables)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"clients": {"groups": [{"ids": [4], "failure_rate": 1.0}]}}, "lost"),
        ({"attack": {"name": "nan"}}, "non-finite"),
    ],
)
def test_a_round_left_with_too_few_replies_is_skipped(tmp_path, tables, reason):
    with pytest.warns(fedkeel.RunWarning, match="fewer replies than the aggregator needs"):
        result = proposing(tmp_path, [1, 2, 4, 7, 3], aggregator={"name": "krum", "faulty": 1}, **tables)
    assert result.model.item() == 0
    assert result.history[0]["skipped"]
    assert [why for _, _, why in rejections(result)] == ["too few"] * 4 + [reason]


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_a_huge_row_count_buys_nothing(tmp_path, name):
    tables = {"aggregator": {"name": name}, "attack": {"name": "sign_flip"}, "rounds": 2}
    plain, boasting = (proposing(tmp_path, [1, 2, 4, 7, 3], weights=[1, 1, 1, 1, n], **tables) for n in (1, 1e9))
    assert plain.model.item() == boasting.model.item()


@pytest.mark.parametrize("compress", ["none", "topk"])
def test_an_attacker_cannot_skip_clipping(tmp_path, compress):
    tables = {"updates": {"clip": 3.0, "compress": compress}, "attack": {"name": "sign_flip", "scale": 1e6}}
    assert proposing(tmp_path, [2, 2, 1], **tables).model.item() == pytest.approx((2 + 2 - 3) / 3)


def test_buffers_go_by_the_median():
    clients = [(np.full((4, 6), level, np.float32), np.arange(4) % 3) for level in (1, 2, 3, 4, 1e6)]
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(6, momentum=1), nn.Linear(6, 3)))
    trained = fedkeel.fit(model, clients, rounds=1, aggregator_name="median").model
    assert trained[0].running_mean.tolist() == [3] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("aggregator", "attack"),
    [
        ("afa", "sign_flip"),
        ("centered_clip", "dynamic"),
        ("multi_krum", "alie"),
        ("median", "label_flip"),
        ("screened_mean", "ipm"),
    ],
)
def test_resuming_on_other_workers_equals_never_stopping(tmp_path, aggregator, attack):
    settings = {
        "aggregator": {"name": aggregator, "faulty": 1, "bucket_size": 1 if aggregator == "afa" else 2},
        "attack": {"name": attack, "clients": 2},
        "clients_failure_rate": 0.1,
        "evaluate_every": 1,
        "sizes": (30,) * 12,
    }
    fit(rounds=4, out=tmp_path, **settings)
    resumed, unbroken = (
        fit(rounds=10, out=tmp_path, resume=True, engine_workers=2, **settings),
        fit(rounds=10, **settings),
    )
    assert_same_bits(resumed.weights, unbroken.weights)
    assert untimed(resumed.history) == untimed(unbroken.history)
    assert resumed.records.equals(unbroken.records)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
@pytest.mark.parametrize("algorithm", ["fedadam", "scaffold", "ssf", "admm", "lippax", "lippax_adaptive", "local"])
def test_every_attack_works_with_every_kind_of_algorithm(algorithm):
    settings = {"rounds": 2, "local_lr": 0.05}
    clean = weights_of(fit(algorithm, **settings))
    for attack in ATTACKS:
        result = fit(algorithm, attack={"name": attack, "clients": 2}, **settings)
        found = weights_of(result)
        assert result.summary["attack"]["clients"] == ["8", "9"]
        assert found.isfinite().all(), attack
        # A client that trains alone hears from nobody.
        assert torch.equal(found[:8], clean[:8]) == (algorithm == "local"), attack


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "local", "centralized"])
def test_scores_are_over_honest_clients(algorithm):
    clients = blobs([30] * 4)
    # Nobody gets the attacker's test rows right.
    test = [*clients[:3], (clients[3][0], (clients[3][1] + 2) % 3)]
    settings = {"rounds": 5, "local_lr": 0.1, "attack_name": "label_flip"}
    result = fedkeel.fit(mlp(), clients, algorithm, test=test, **settings)
    models = [*result.models.values()] or [result.model] * 4
    right = [model(torch.from_numpy(x)).argmax(1).numpy() == y for model, (x, y) in zip(models, test, strict=True)]
    assert result.final["test_accuracy"] == pytest.approx(np.mean(right[:3]))
    assert np.mean(right) < np.mean(right[:3]) - 0.1


def test_label_flip_teaches_the_next_class():
    clients = blobs([60, 60])
    result = fedkeel.fit(mlp(), clients, "local", rounds=5, local_lr=0.2, attack_name="label_flip")
    for shift, (model, (x, y)) in enumerate(zip(result.models.values(), clients, strict=True)):
        assert np.mean(model(torch.from_numpy(x)).argmax(1).numpy() == (y + shift) % 3) > 0.9


def test_precision_and_recall_count_the_rules_decisions(tmp_path):
    # RAMP drops -100, an attacker's, and the honest 50 and 60. It keeps the other attacker's -1.
    tables = {"aggregator": {"name": "ramp", "faulty": 3}, "attack": {"name": "sign_flip", "clients": 2}}
    result = proposing(tmp_path, [2, 3, 4, 50, 60, 1, 100], **tables)
    assert (result.final["defence_precision"], result.final["defence_recall"]) == pytest.approx((1 / 3, 1 / 2))
    assert rejections(result) == [(1, client, "distrusted") for client in "346"]
    assert result.model.item() == pytest.approx(2)


def test_a_rule_that_chooses_nobody_has_no_precision(tmp_path):
    result = proposing(tmp_path, [1, 2, 3], aggregator={"name": "median"}, attack={"name": "sign_flip"})
    assert not {"defence_precision", "defence_recall"} & result.final.keys()
