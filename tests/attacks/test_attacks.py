"""What each attack sends."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedkeel
from fedkeel.attacks.attack import Attack, Scene
from fedkeel.core import streams
from fedkeel.core.discovery import discover

ATTACKS = discover("fedkeel.attacks", Attack)


def scene_of(moves, base, honest=None):
    moves, base = torch.tensor(moves).double(), torch.tensor(base).double()
    return Scene(
        moves=moves,
        base=base,
        keys=streams.derive(7, np.arange(len(moves))),
        fresh=lambda key: torch.full_like(moves[0], 1000 + key % 1000),
        honest=None if honest is None else torch.tensor(honest).double(),
        attackers=len(moves),
    )


@pytest.mark.parametrize(
    ("name", "keys", "sent"),
    [
        # The honest weights are (11, 22), from (10, 20). The others' moves have mean (2, 6) and deviation (1, 2).
        ("sign_flip", {}, [-21, -42]),
        ("sign_flip", {"scale": 2}, [-32, -64]),
        ("sign_flip", {"target": "update"}, [-10, -20]),
        ("sign_flip", {"target": "update", "scale": 1}, [-1, -2]),
        ("alie", {}, [0.5, 3]),
        ("ipm", {}, [-2, -6]),
        ("ipm", {"scale": 0.5}, [-1, -3]),
        ("mimic", {}, [1, 4]),
        ("label_flip", {}, [1, 2]),
        ("nan", {}, [np.nan, np.nan]),
    ],
)
def test_cases_worked_by_hand(name, keys, sent):
    scene = scene_of([[1, 2], [1, 2]], [10, 20], honest=[[1, 4], [3, 8]])
    np.testing.assert_allclose(ATTACKS[name](**keys).corrupt(scene), [sent, sent])


@pytest.mark.parametrize(("kind", "deviation"), [("additive", 0.5), ("multiplicative", 2)])
def test_noise_has_its_scale_and_differs_by_attacker(kind, deviation):
    sent = ATTACKS["noise"](scale=0.5, kind=kind).corrupt(scene_of(np.ones((2, 40_000)), np.full(40_000, 3)))
    assert sent.mean().item() == pytest.approx(1, abs=0.03)
    assert sent.std().item() == pytest.approx(deviation, rel=0.01)
    assert abs(torch.corrcoef(sent)[0, 1]) < 0.02


def test_random_weights_are_each_attackers_own():
    scene = scene_of([[1, 2], [1, 2]], [10, 20])
    weights = scene.base + ATTACKS["random"]().corrupt(scene)
    assert weights.tolist() == [[1000 + key % 1000] * 2 for key in scene.keys.tolist()]


def test_dynamic_draws_the_three_attacks_equally_often():
    scene = scene_of(np.ones((600, 2)), [10, 20])
    sent = ATTACKS["dynamic"]().corrupt(scene)
    counts = [int((ATTACKS[name]().corrupt(scene) == sent).all(1).sum()) for name in ("sign_flip", "noise", "random")]
    assert sum(counts) == 600
    assert min(counts) > 160


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize("honest", [0, 1, 4])
@pytest.mark.parametrize("base_shape", [(5,), (6, 5)])
def test_an_attacker_sends_the_same_in_any_block_and_changes_no_input(name, honest, base_shape):
    rng = np.random.default_rng(0)
    arrays = rng.random((6, 5)), rng.random(base_shape), rng.random((honest, 5))
    scene, attack = scene_of(*arrays), ATTACKS[name]()
    together = attack.corrupt(scene)
    assert together.isfinite().all() or name == "nan"
    for row in range(6):
        own = slice(row, row + 1)
        alone = replace(scene, moves=scene.moves[own], base=scene.base.expand(6, 5)[own], keys=scene.keys[own])
        np.testing.assert_array_equal(attack.corrupt(alone), together[own])
    assert all(map(np.array_equal, arrays, (scene.moves, scene.base, scene.honest)))


@pytest.mark.parametrize(("clients", "attackers"), [(0, []), (2, [1, 2]), (["ash", 7], [0, 2])])
def test_attackers_are_the_last_ones_or_those_named(clients, attackers):
    assert np.flatnonzero(ATTACKS["nan"](clients=clients).among(["ash", "elm", "7"])).tolist() == attackers


@pytest.mark.parametrize(
    ("clients", "complaint"),
    [(2, "no honest client"), (9, "no honest client"), (["ash", "elm"], "no honest"), (["elms"], "Did you mean elm")],
)
def test_impossible_attackers_are_refused(clients, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        ATTACKS["nan"](clients=clients).among(["ash", "elm"])
