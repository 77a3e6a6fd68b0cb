import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel.algorithms.alignment import Alignment
from fedkeel.config.parse import Given
from fedkeel.config.tables import read_tables
from fedkeel.core.peers import PeerEvaluation, Peers
from fedkeel.metrics.peer_scores import RunningScore
from fedkeel.runs.opening import open_run
from fedkeel.tasks.losses import CrossEntropy
from support import blobs, flat, mlp, seeded


def true_agreement(models, x, parameters_of):
    """From whole Jacobians, with a row for each input row and pixel, and the outputs' kernels summed."""
    kernels = []
    for model in models:
        outputs = model.eval()(x).movedim(1, -1).flatten(0, -2)
        parameters = list(parameters_of(model))
        slopes = [torch.autograd.grad(value, parameters, retain_graph=True) for value in outputs.flatten()]
        jacobian = torch.stack([torch.cat([part.flatten() for part in slope]) for slope in slopes]).view(
            len(outputs), -1
        )
        centring = torch.eye(len(outputs), dtype=x.dtype) - 1 / len(outputs)
        kernel = centring @ jacobian @ jacobian.T @ centring
        kernels.append(kernel / kernel.norm())
    return float((kernels[0] * kernels[1]).sum())


def masks(sizes, side=3):
    rng = np.random.default_rng(0)
    images = [rng.standard_normal((size, 1, side, side)) for size in sizes]
    return [(x, (x[:, 0] > 0).astype(np.int64)) for x in images]


def segmenter():
    return seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 1)))


@pytest.mark.parametrize("score", ["last_layer", "full"])
@pytest.mark.parametrize("task", ["few rows", "many rows", "masks"])
def test_the_recorded_agreement_is_that_of_true_jacobians(task, score):
    model, clients = (segmenter(), masks([12, 12])) if task == "masks" else (mlp(width=8), blobs([24, 24]))
    clients = blobs([72, 72]) if task == "many rows" else clients
    values = {"rounds": 1, "dtype": "float64", "data": {"validation_fraction": 0.25}, "local": {"lr": 0.8, "epochs": 3}}
    trained = fedkeel.fit(
        model.double(), clients, "local", rounds=1, data_validation_fraction=0.25, local_lr=0.8, local_epochs=3
    )
    with open_run(
        read_tables(values), None, False, Given(model, None, clients, None, fedkeel.Lightyear(score=score))
    ) as run:
        list(run.rounds())
        held = run.problem.supervised.federation.validation
        x, link = held.examples.take(held.of(0))[0], run.finish().links.to_pylist()[0]
    expected = true_agreement(trained.models.values(), x, lambda m: (m if score == "full" else m[-1]).parameters())
    assert (link["client"], link["agreement"]) == ("0", pytest.approx(expected, abs=1e-9))
    assert expected < 0.9999


@given(st.integers(4, 12), st.integers(2, 9), st.integers(0, 99), st.floats(-15, 15))
def test_alignment_ignores_rotation_shift_and_scale(rows, width, seed, exponent):
    rng = np.random.default_rng(seed)
    features, other = torch.from_numpy(rng.standard_normal((2, rows, width))).float()
    rotation = torch.linalg.qr(torch.from_numpy(rng.standard_normal((width, width))))[0].float()
    alignment = Alignment(features)
    assert alignment.of((features @ rotation + 1) * 10**exponent) == pytest.approx(1, abs=1e-4)
    assert alignment.of(other) == pytest.approx(Alignment(other).of(features), abs=1e-4)
    assert alignment.of(torch.full_like(features, 0.1)) == alignment.of(features * torch.nan) == 0


def attacked(algorithm, **settings):
    *clients, test = blobs([100] * 5 + [300])
    return fedkeel.fit(
        mlp(), clients, algorithm, rounds=4, test=test, local_lr=0.2, data_validation_fraction=0.2, **settings
    )


def test_the_guard_stops_wrong_labels_that_the_kernel_cannot_see():
    flips = {"attack_name": "label_flip", "attack_clients": 4}
    published, guarded = (attacked(fedkeel.Lightyear(guard=guard), **flips) for guard in (False, True))
    assert (published.final["test_accuracy"] < 0.5, published.final["defence_recall"] < 0.5) == (True, True)
    assert guarded.final["defence_recall"] == guarded.final["defence_precision"] == 1
    assert guarded.final["test_accuracy"] == attacked("local", **flips).final["test_accuracy"] > 0.9


def test_wrong_labels_do_not_creep_in_when_training_is_slow():
    *clients, test = blobs([100] * 6 + [300])
    settings = {"attack_name": "label_flip", "attack_clients": 5, "local_lr": 0.004, "data_validation_fraction": 0.3}
    ours, alone = (
        fedkeel.fit(mlp(), clients, name, rounds=6, test=test, **settings) for name in ("lightyear", "local")
    )
    assert ours.final["test_loss"] == pytest.approx(alone.final["test_loss"], rel=0.01)


def test_honest_peers_are_accepted():
    assert np.mean(attacked("lightyear").links["accepted"].to_pylist()) > 0.6


class Described(Peers):
    """Neighbours with given scores and skills. Mixing does harm once the second has over `harmless` of the weight."""

    round, own_norm = 1, 1.0

    def __init__(self, exams, harmless):
        self.exams, self.harmless, self.distances = exams, harmless, torch.ones(len(exams))

    def examine(self, peer):
        score, skill = (0.9, 0.8) if peer is None else self.exams[peer]
        return PeerEvaluation(score, 1.0, None, lambda: skill)

    def rehearse(self, weights):
        return PeerEvaluation(0.9, 2.0 if weights[1] > self.harmless else 1.0, None, None)


@pytest.mark.parametrize(("harmless", "share"), [(1.0, 1), (0.15, 0.25), (0.01, 0)])
def test_a_skilled_peer_that_scores_badly_gets_the_largest_share_that_does_no_harm(harmless, share):
    near, other_classes, wrong_labels = (0.85, 0.0), (0.2, 0.5), (0.2, 0.3)
    trust = fedkeel.Lightyear(score="none").mix(Described([near, other_classes, wrong_labels], harmless))
    assert trust.weights.tolist() == pytest.approx(np.array([1, share, 0]) / (2 + share))
    assert trust.accepted.tolist() == [True, share > 0, False]


class Stranger(Peers):
    """One neighbour that scores 0. A mixture loses `costs` times its weight from a score of 0.9 and a skill of 0.8."""

    round, own_norm = 1, 1.0

    def __init__(self, skill, distance, coverage, costs):
        self.skill, self.distances, self.coverage, self.costs = skill, torch.tensor([distance]), coverage, costs

    def examine(self, peer):
        score, skill = (0.9, 0.8) if peer is None else (0.0, self.skill)
        return PeerEvaluation(score, 1.0, None, lambda: skill, coverage=self.coverage)

    def rehearse(self, weights):
        score, skill = (own - cost * float(weights[0]) for own, cost in zip((0.9, 0.8), self.costs, strict=True))
        return PeerEvaluation(score, 2.0, None, lambda: skill, coverage=self.coverage)


# Shares of 1, 1/2, 1/4 and 1/8 are weights of 1/2, 1/3, 1/5 and 1/9.
@pytest.mark.parametrize(
    ("skill", "distance", "coverage", "costs", "strict", "lenient"),
    [
        pytest.param(0.0, 0.9, 0.3, (0.15, 0), 0, 1 / 2, id="other classes"),
        pytest.param(0.0, 0.9, 0.3, (0.27, 0), 0, 1 / 3, id="0.135 is over the margin and 0.09 within"),
        pytest.param(0.0, 0.9, 0.3, (0.15, 0.1), 0, 1 / 9, id="skill falls, so at most a fifth of the margin"),
        pytest.param(0.5, 1.2, 0.3, (0.15, 0), 1 / 9, 1 / 2, id="skilled"),
        pytest.param(-0.1, 0.9, 0.3, (0, 0), 0, 0, id="wrong labels"),
        pytest.param(0.0, 1.2, 0.3, (0, 0), 0, 0, id="fresh weights"),
        pytest.param(0.5, 0.9, 0.8, (0, 0), 0, 0, id="the client has most classes"),
    ],
)
def test_what_the_guard_for_skew_lets_in(skill, distance, coverage, costs, strict, lenient):
    peers = Stranger(skill, distance, coverage, costs)
    weights = [fedkeel.Lightyear(score="none", guard=guard).mix(peers).weights.item() for guard in (True, "skew")]
    assert weights == pytest.approx([strict, lenient])


def test_the_guard_for_skew_changes_nothing_for_clients_with_every_class():
    flips = {"attack_name": "label_flip", "attack_clients": 3}
    usual, skew = (attacked(fedkeel.Lightyear(guard=guard), **flips) for guard in (True, "skew"))
    assert usual.links == skew.links
    assert usual.final == skew.final


def test_with_the_guard_for_skew_clients_of_one_class_learn_the_others():
    (x, y), test = blobs([300, 300])
    clients = [(x[y == label], y[y == label]) for label in range(3)]
    usual, skew = (
        fedkeel.fit(mlp(), clients, fedkeel.Lightyear(guard=guard, score="none"), rounds=8, test=test, local_lr=0.1)
        for guard in (True, "skew")
    )
    assert usual.final["test_accuracy"] == pytest.approx(1 / 3)
    assert skew.final["test_accuracy"] > 0.6


def test_the_guard_for_skew_is_refused_without_class_labels():
    x = np.random.default_rng(0).standard_normal((2, 50, 6)).astype(np.float32)
    for model, clients in ((mlp(outputs=1), [(rows, rows[:, :1]) for rows in x]), (segmenter(), masks([12, 12]))):
        with pytest.raises(fedkeel.Error, match='guard = "skew" would be ignored'):
            fedkeel.fit(model, clients, fedkeel.Lightyear(guard="skew"), rounds=1)


def with_warnings(sizes, algorithm, **settings):
    with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning):
        result = fedkeel.fit(mlp(), blobs(sizes), algorithm, **{"rounds": 2, "local_lr": 0.2} | settings)
    return result, [warning for warning in result.summary["warnings"] if warning.startswith("Too few")]


@pytest.mark.parametrize("score", ["last_layer", "full"])
def test_a_client_with_three_validation_rows_judges_on_its_training_rows_and_is_named(score):
    # A tenth of 30 rows is 3, of 35 is 4 and of 4 is none.
    result, (warning,) = with_warnings([35, 30, 4], fedkeel.Lightyear(score=score), local_lr=0.01)
    assert "training rows, which is stricter, at 2 clients: 1, 2." in warning
    for link in result.links.to_pylist():
        right = link["own_score"] * {"0": 4, "1": 27, "2": 4}[link["client"]]
        assert right == pytest.approx(round(right), abs=1e-4)
    assert any(0 < link["own_score"] * 3 % 1 < 0.99 for link in result.links.to_pylist() if link["client"] == "1")


def test_on_training_rows_it_accepts_the_honest_and_refuses_wrong_labels():
    result, _ = with_warnings([30, 100, 100], "lightyear", rounds=4, attack_name="label_flip")
    accepted = {link["peer"] for link in result.links.to_pylist() if link["client"] == "0" and link["accepted"]}
    assert accepted == {"1"}


@pytest.mark.parametrize("guard", [True, False, "skew"])
def test_a_client_with_three_rows_in_all_trains_alone_and_is_named(guard):
    result, (warning,) = with_warnings([50, 3, 50], fedkeel.Lightyear(guard=guard, threshold=0))
    alone, _ = with_warnings([50, 3, 50], "local", data_validation_fraction=0.1)
    assert "no neighbour's model is mixed in, at 1 client: 1." in warning
    torch.testing.assert_close(flat(result.models["1"]), flat(alone.models["1"]))


def test_small_clients_and_the_guard_for_skew_resume(tmp_path):
    sizes, algorithm = [60, 30, 8, 3], fedkeel.Lightyear(guard="skew")
    whole, named = with_warnings(sizes, algorithm, rounds=4)
    with_warnings(sizes, algorithm, out=tmp_path / "run")
    resumed, named_again = with_warnings(sizes, algorithm, rounds=4, out=tmp_path / "run", resume=True)
    assert (named_again, len(named)) == (named, 2)
    assert all(torch.equal(flat(resumed.models[client]), flat(model)) for client, model in whole.models.items())


def test_a_client_that_is_left_out_is_not_named():
    assert with_warnings([50, 3, 50], "lightyear", clients_exclude=["1"])[1] == []


def test_models_that_are_good_alone_and_bad_together_are_dropped_furthest_first():
    peers = Described([(0.9, 0.8)] * 4, harmless=1)
    peers.distances = torch.tensor([0.5, 1.0, 0.25, 0.75])
    peers.rehearse = lambda weights: PeerEvaluation(0.1 if weights[1] else 0.9, 1.0, None, None)
    assert fedkeel.Lightyear(score="none").mix(peers).accepted.tolist() == [True, False, True, False]


def test_skill_is_a_mean_correlation_that_survives_a_bias_and_not_shifted_labels():
    rng = np.random.default_rng(0)
    labels = torch.from_numpy(rng.choice(3, 200, p=[0.6, 0.3, 0.1]))
    hot = nn.functional.one_hot(labels, 4).double()
    biased = 3 * hot + torch.from_numpy(rng.standard_normal((200, 4))) + torch.tensor([0, 0, 0, 20])

    def tally(logits):
        (found := RunningScore(CrossEntropy())).add(logits, labels)
        return found

    correlations = [np.corrcoef(biased.log_softmax(1)[:, c], hot[:, c])[0, 1] for c in range(3)]
    assert tally(biased).score == 0
    assert tally(biased).skill() == pytest.approx(np.average(correlations, weights=hot.std(0)[:3]))
    assert tally(biased).skill() > 0.5 > 0 > tally(biased.roll(1, 1)).skill()


@pytest.mark.parametrize("scale", [1.0, 8.0])
def test_a_negated_copy_that_predicts_as_well_is_rejected(scale):
    # An odd function of its weights, twice over, so that negating them all changes no prediction.
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 16, bias=False), nn.Tanh(), nn.Linear(16, 3, bias=False)))
    attack = {"attack_name": "sign_flip", "attack_scale": scale}
    links = fedkeel.fit(model, blobs([100] * 2), "lightyear", rounds=2, local_lr=0.3, **attack).links.to_pylist()
    assert all(link["agreement"] > 0.6 and not link["accepted"] for link in links if link["peer"] == "1")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.scale = nn.Linear(8, 3), nn.Linear(6, 8), nn.LayerNorm(3)

    def forward(self, x):
        return self.scale(self.head(self.body(x).relu()))


def test_the_head_is_found_by_running_the_model_or_is_named():
    model = seeded(TwoHeads)
    with pytest.raises(fedkeel.Error, match=r"the last layer, scale, is not one. Name one of body, head"):
        fedkeel.fit(model, blobs([50] * 2), "lightyear", rounds=1)
    named = fedkeel.fit(model, blobs([50] * 2), fedkeel.Lightyear(head="head"), rounds=1)
    assert 0.6 < named.links["agreement"][0].as_py() < 1
    model = copy.deepcopy(model)
    model.scale = nn.Identity()
    found, told = (fedkeel.fit(model, blobs([50] * 2), fedkeel.Lightyear(head=h), rounds=1) for h in (None, "head"))
    assert found.links == told.links


def test_regression_and_linear_models_can_rely_on_the_guard():
    x = np.random.default_rng(0).standard_normal((3, 80, 4)).astype(np.float32)
    clients = [(rows, sign * rows.sum(1, keepdims=True)) for rows, sign in zip(x, (1, 1, -1), strict=True)]
    result = fedkeel.fit(seeded(nn.Linear, 4, 1), clients, fedkeel.Lightyear(score="none", margin=1.0), rounds=3)
    assert not any(link["accepted"] for link in result.links.to_pylist() if "2" in (link["client"], link["peer"]))
    assert any(result.links["accepted"].to_pylist())


@pytest.mark.parametrize(
    ("model", "sizes", "settings", "complaint"),
    [
        (nn.Linear(6, 3), [50, 50], {}, "no hidden layer"),
        (mlp(), [50, 50], {"data_validation_fraction": 0.0}, "no validation rows"),
        (mlp(), [50, 50], {"algorithm_guard": "skw"}, "true, false or 'skew', not 'skw'. Did you mean skew"),
        (mlp(), [50], {}, "only one client"),
        (mlp(), [50, 50], {"algorithm_guard": False, "algorithm_margin": 0.2}, "margin would be ignored"),
    ],
)
def test_what_it_cannot_judge_is_refused(model, sizes, settings, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.fit(model, blobs(sizes), "lightyear", rounds=1, **settings)
