"""The user's aggregators, attacks, samplers and partitions against built-in ones and plain PyTorch."""

import copy
from functools import partial

import numpy as np
import own_plug_ins as papers
import pytest
import torch
import torch.nn.functional as F

import fedkeel
from support import assert_same_bits, blobs, flat, mlp

SIZES = [12, 20, 16, 24, 10, 18]
CLIENTS = blobs(SIZES)


def fit(clients=CLIENTS, rounds=2, **settings):
    return fedkeel.fit(mlp(), clients, rounds=rounds, **settings)


def one_step(model, x, y, lr=0.05):
    gradients = torch.autograd.grad(F.cross_entropy(model(torch.as_tensor(x)), torch.as_tensor(y)), model.parameters())
    return -lr * torch.cat([gradient.flatten() for gradient in gradients])


FULL_BATCH = {"local_steps": 1, "local_batch_size": 100}


def test_an_aggregator_gets_each_clients_update_under_its_id_and_its_result_is_the_step():
    seen = {}

    def largest(updates, ids, rows, losses, start, shapes, round):
        seen.update(locals())
        return updates[rows.argmax()].numpy()

    result, model = fit(rounds=1, aggregator=largest, **FULL_BATCH), mlp()
    for place, client in enumerate(map(int, seen["ids"])):
        x, y = map(torch.as_tensor, CLIENTS[client])
        torch.testing.assert_close(seen["updates"][place], one_step(model, x, y))
        torch.testing.assert_close(seen["losses"][place], F.cross_entropy(model(x), y).detach())
    assert torch.equal(seen["start"], flat(model)) and seen["round"] == 1
    assert seen["shapes"] == {name: tuple(each.shape) for name, each in model.named_parameters()}
    torch.testing.assert_close(flat(result.model), flat(model) + one_step(model, *CLIENTS[3]))


def test_own_versions_of_a_built_in_rule_and_attack_give_their_result():
    def ipm(updates, honest, scale):
        return -scale * honest.mean(0)

    own = fit(aggregator_name=lambda u: u.quantile(0.5, 0), attack=ipm, attack_args={"scale": 2}, attack_clients=2)
    built_in = fit(aggregator="median", attack="ipm", attack_scale=2, attack_clients=2)
    torch.testing.assert_close(flat(own.model), flat(built_in.model))


def test_an_attack_on_rows_gives_the_result_of_label_flipping():
    class Flip:
        def poison(self, x, y):
            return x, (y + 1) % 3

    built_in = fit(attack={"name": "label_flip", "clients": [1, 4]})
    for attack in (Flip, Flip(), Flip().poison, lambda x, y: (x, (y + 1) % 3)):
        assert_same_bits(fit(attack=attack, attack_clients=[1, 4]).weights, built_in.weights)


def test_an_attack_is_called_once_a_round_with_all_attackers_whatever_their_blocks():
    calls, received = [], {}

    def numbered(updates, ids, round):
        calls.append((round, sorted(ids)))
        return torch.tensor([float(client) for client in ids])[:, None].expand_as(updates)

    def watch(updates, ids):
        received.update(zip(ids, updates[:, 0].tolist(), strict=True))
        return torch.zeros(updates.shape[1])

    fit(attack=numbered, attack_clients=[1, 2, 5], aggregator=watch, engine_kernel="loop")
    assert calls == [(1, ["1", "2", "5"]), (2, ["1", "2", "5"])]
    assert [received[client] for client in "125"] == [1, 2, 5] and abs(received["3"]) < 1


def test_foolsgold_rejects_sybils_and_the_instance_that_was_given_stays_new():
    defence = papers.FoolsGold()
    skewed = [(x[y == i % 3], y[y == i % 3]) for i, (x, y) in enumerate(blobs([30] * 6))]
    result = fit(skewed, aggregator=defence, attack=papers.min_max, attack_clients=3)
    assert result.final["defence_recall"] == result.final["defence_precision"] == 1 and defence.sums == {}


def test_fltrust_trains_on_the_model_that_it_is_offered():
    root = tuple(map(torch.as_tensor, blobs([60])[0]))
    settings = {"attack": lambda updates: -10 * updates, "attack_clients": 4, **FULL_BATCH}
    result = fit(rounds=1, aggregator=partial(papers.fltrust, root=root), **settings)
    step = flat(result.model) - flat(mlp())
    assert result.final["defence_recall"] == 1 and 0 < step.norm() <= one_step(mlp(), *root).norm()


def test_a_sampler_sees_what_the_records_say_and_its_choice_is_the_cohort():
    seen = []

    def in_turn(ids, rows, last_loss, last_norm, last_round, asked, count, round):
        seen.append(copy.deepcopy((ids, rows, last_loss, last_norm, last_round, asked, count)))
        return [ids[round], ids[round - 1]]

    records = fit(rounds=3, sampler=in_turn, clients_exclude=[0]).records.to_pydict()
    assert records["client"] == ["1", "2", "2", "3", "3", "4"]
    ids, rows, loss, norm, last_round, asked, count = seen[2]
    assert (ids, rows.tolist(), count) == (list("12345"), SIZES[1:], 5)
    assert (last_round.tolist(), asked.tolist()) == ([1, 2, 2, 0, 0], [1, 2, 1, 0, 0])
    for found, column in ((loss, "loss"), (norm, "update_norm")):
        np.testing.assert_allclose(found, [*np.take(records[column], [0, 2, 3]), np.nan, np.nan], rtol=1e-6)


def test_power_of_choice_among_all_tries_everyone_and_then_the_worst():
    result = fit(rounds=4, sampler=papers.power_of_choice, clients_sampling_args={"d": 6}, clients_per_round=2)
    records = result.records.to_pydict()
    first = dict(zip(records["client"][:6], records["loss"][:6], strict=True))
    assert len(first) == 6 and {*records["client"][6:]} == {*sorted(first, key=first.get)[-2:]}


@pytest.mark.parametrize(
    "deal",
    [
        lambda labels: labels,
        lambda labels: [np.flatnonzero(labels == label).tolist() for label in range(3)],
        lambda labels, inputs: {label: set(np.arange(len(inputs))[labels == label]) for label in range(3)},
    ],
)
def test_a_partition_may_give_owners_or_lists_of_rows(deal):
    x, y = blobs([40])[0]
    by_hand = fit([(x[y == label], y[y == label]) for label in range(3)], rounds=1)
    assert_same_bits(fit([(x, y)], rounds=1, partition=deal).weights, by_hand.weights)


def test_draws_follow_the_seed_and_leave_the_callers_generators_alone():
    def draws(seed):
        found = []

        def noting(updates, rng):
            found.append((float(torch.rand(())), np.random.rand(), rng.random()))
            return updates.mean(0)

        fit(aggregator=noting, seed=seed)
        return found

    before = torch.get_rng_state()
    first = draws(0)
    assert first == draws(0) and len({*np.ravel([first, draws(1)])}) == 12
    assert torch.equal(before, torch.get_rng_state())


class NotCallable:
    pass


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"aggregator": lambda: 0}, r"aggregator <lambda> takes \(\).* should take \(updates\)"),
        ({"aggregator": lambda updates, idz: 0}, "takes idz.* Did you mean ids"),
        ({"aggregator": papers.norm_bound, "aggregator_args": {"limit": 1}}, "norm_bound .*limit"),
        ({"aggregator": papers.FoolsGold, "aggregator_args": {"limit": 1}}, "FoolsGold cannot be set up.*limit"),
        ({"aggregator": papers.norm_bound, "aggregator_faulty": 1}, "aggregator.faulty is not a key"),
        ({"aggregator": NotCallable}, "NotCallable should be a function, or have a method __call__"),
        ({"attack": lambda updates, victims: 0}, "attack <lambda> takes victims"),
        ({"sampler": lambda clients: 0}, "sampler <lambda> takes clients.*count, ids"),
        ({"clients_sampling_args": {"d": 1}}, "sampling_args would be ignored"),
        ({"metrics": {"m": lambda outputs: 0}}, r"metric <lambda> .*\(outputs, targets\)"),
        ({"metrics": {"m": lambda outputs, targets: outputs}}, "metric <lambda> should return one number"),
        ({"metrics": {"m": 3}}, "metrics.m should be"),
        ({"metrics": {"accuracy": papers.top_k}}, "metrics.accuracy would replace"),
        ({"metrics": {"a b": papers.top_k}}, "letters, digits and underscores"),
        ({"metrics": [papers.top_k]}, "metrics should be a table"),
        ({"callbacks": [lambda line: 0]}, r"callback <lambda> .*\(line, model\)"),
        ({"extra_tests": {"test": CLIENTS[0]}}, "extra_tests.test would replace"),
        ({"extra_tests": {"odd": blobs([5], (7,))[0]}}, "test set odd have inputs of shape"),
        ({"extra_tests": {"odd": blobs([30], classes=5)[0]}}, "test set odd.*too few for the labels"),
        ({"partition": lambda labels: labels[1:]}, "gave 99 numbers for 100 rows"),
        ({"partition": lambda labels: labels - 1}, "returned -1"),
        ({"partition": lambda labels: 2 * labels}, "no rows to client 1"),
        ({"partition": lambda labels: labels, "partition_clients": 2}, "partition.clients is 2"),
        ({"partition": lambda labels: [range(60), range(50, 100)]}, "dealt row 50 out 2 times"),
        ({"attack": lambda x, y: x}, r"should return a pair \(x, y\)"),
        ({"attack": lambda x, y: (x[1:], y[1:])}, r"not \[17, 6\]"),
        ({"attack": lambda x, y: (x / 0, y)}, "NaN or infinity into x of client 5"),
        ({"attack": lambda x, y: (x, y * 0 + 3)}, "label 3, and the classes go from 0 to 2"),
        ({"aggregator": papers.norm_bound, "privacy_noise": 1.0}, "noise is scaled for a sum"),
        ({"sampler": papers.power_of_choice, "privacy_noise": 1.0}, "cannot be used with privacy"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(tmp_path, settings, said):
    with pytest.raises(fedkeel.Error, match=said):
        fit(test=CLIENTS[0], out=tmp_path / "run", **settings)
    assert not (tmp_path / "run" / "experiment.toml").exists()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"aggregator": lambda u: u.median(0)}, r"aggregator <lambda> should return one update .*\.values"),
        ({"aggregator": lambda u: u}, r"shape \[163\], not \[6, 163\]"),
        ({"aggregator": lambda u: None}, "not None"),
        ({"aggregator": lambda u: u[0] / 0}, "NaN or infinity in round 1"),
        ({"aggregator": lambda u: (u[0], [0, 1])}, "6 Booleans"),
        ({"aggregator": lambda u: 1 / 0}, "aggregator <lambda> failed: ZeroDivisionError.*test_in_a_round.py"),
        ({"aggregator": lambda u, rows: u[0], "privacy_noise": 1.0, "privacy_at": "client"}, "asks for rows"),
        ({"attack": lambda u: u[:, :3]}, r"attack <lambda> should return .*not \[1, 3\]"),
        ({"sampler": lambda: [1, 1]}, "chose 1 more than once"),
        ({"sampler": lambda: [6]}, "from 0 to 5"),
        ({"sampler": lambda: ["x"]}, "'x' in round 1"),
        ({"sampler": lambda ids: ids[:0]}, "no client"),
        ({"sampler": lambda rows: rows > 15}, "positions or ids, not torch.bool"),
        ({"sampler": lambda: range(3), "clients_per_round": 2}, "per_round is 2"),
    ],
)
def test_what_a_plug_in_returns_is_checked(settings, said):
    with pytest.raises(fedkeel.Error, match=said):
        fit(**settings)
