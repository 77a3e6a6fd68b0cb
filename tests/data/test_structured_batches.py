"""Batches of any shape train and score as in plain PyTorch, and those that cannot be made are refused by name."""

import copy
import math
import random
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import structured
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from structured import CASES, build, plain_loss, plain_round, sentences
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import fedkeel
from fedkeel.cli.data import show_data
from fedkeel.config.tables import read_tables
from fedkeel.data.python import from_clients
from support import assert_same_bits, blobs, flat, mlp, seeded, untimed


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def fit(model, clients, algorithm="fedavg", **settings):
    usual = {"rounds": 1, "collate": getattr(model, "collate", None), "loss": getattr(model, "loss", None)}
    return fedkeel.fit(model, clients, algorithm, **usual | settings)


def clients_of(model, sizes=(9, 5)):
    return [model.rows(size, seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_training_and_the_test_loss_are_plain_pytorchs(name):
    model = build(name)
    clients, test = clients_of(model), model.rows(8, 7)
    result = fit(model, clients, test=test, local_lr=0.1, local_steps=2, local_batch_size=16)
    torch.testing.assert_close(flat(result.model), plain_round(model, clients, 0.1, 2))
    assert result.final["test_loss"] == pytest.approx(plain_loss(result.model, test).item())


def test_a_loss_of_several_targets_is_that_of_the_whole_test_set():
    model = build("TwoTasks")
    test = model.rows(11, 7)
    result = fit(model, clients_of(model), test=test, local_batch_size=3)
    assert result.final == {"test_loss": pytest.approx(plain_loss(result.model, test).item())}


@pytest.mark.parametrize("loss", [None, structured.token_loss])
def test_padded_labels_are_scored_by_position_at_every_length(loss):
    model, test = build("Tagger"), sentences(30, 7)
    assert 3 in {len(text) for text, _ in test}
    result = fit(model, clients_of(model), test=test, local_batch_size=1, loss=loss)
    tokens = torch.cat([text for text, _ in test])
    right = result.model(tokens).argmax(1) == tokens % 3
    assert result.final["test_accuracy"] == pytest.approx(right.double().mean().item())


def test_perplexity_weighs_tokens_and_not_batches_or_clients():
    model = build("NextWord")
    tests = [sentences(11, 7), sentences(2, 8)]
    result = fit(model, clients_of(model), test=tests, local_batch_size=3)
    before, after = (torch.cat([t[part] for rows in tests for t, _ in rows]) for part in (slice(-1), slice(1, None)))
    logits = result.model.out(result.model.embed(before))
    assert result.final["test_perplexity"] == pytest.approx(F.cross_entropy(logits, after).exp().item())
    assert result.final["test_loss"] == pytest.approx(math.log(result.final["test_perplexity"]))
    assert result.final["test_accuracy"] == pytest.approx((logits.argmax(1) == after).double().mean().item())


def test_a_classifier_with_its_own_loss_has_an_accuracy_and_no_perplexity():
    model = build("OwnLoss")
    test = model.rows(20, 7)
    result = fit(model, clients_of(model), test=test, local_batch_size=6)
    logits = result.model(torch.stack([row["word"] for row in test]), torch.zeros(20).long())["logits"]
    right = logits.argmax(1) == torch.tensor([row["labels"] for row in test])
    assert result.final["test_accuracy"] == pytest.approx(right.double().mean().item())
    assert result.final["test_loss"] == pytest.approx(plain_loss(result.model, test).item())
    assert "test_perplexity" not in result.final


@pytest.mark.parametrize("loss", [F.mse_loss, F.binary_cross_entropy_with_logits])
def test_a_models_own_loss_shows_whether_its_logits_are_quantities_or_labels(loss):
    class Head(nn.Linear):
        def forward(self, x, labels):
            return {"loss": loss(logits := super().forward(x), labels), "logits": logits}

    rows = {"x": torch.randn(9, 2), "labels": torch.rand(9, 3).round()}
    result = fit(Head(2, 3), [rows], test=rows, local_batch_size=4)
    logits, labels = result.model(**rows)["logits"], rows["labels"]
    expected = {"test_accuracy": ((logits > 0) == labels).float().mean()}
    if loss is F.mse_loss:
        expected = {"test_rmse": (logits - labels).square().mean().sqrt()}
    expected["test_loss"] = loss(logits, labels)
    assert result.final == pytest.approx({key: score.item() for key, score in expected.items()}, rel=1e-5)


def test_the_data_command_lists_clients_whose_rows_have_no_single_target(capsys):
    data = {"name": f"{structured.__file__}:loaders", "args": {"name": "NextWord"}}
    show_data(read_tables({"rounds": 1, "data": data}), False)
    assert "77 rows at 3 clients." in capsys.readouterr().out


class Slides(structured.Case):
    """Takes one row at a time, as attention over a slide's patches does."""

    def forward(self, x):
        (tokens,) = x
        return self.out(self.embed(tokens).mean(0, keepdim=True))


@pytest.mark.parametrize("form", [list, lambda rows: tuple(zip(*rows, strict=True))], ids=["rows", "columns"])
def test_rows_of_unequal_length_train_in_batches_of_one(form):
    model, clients = seeded(Slides), [sentences(6, 0), sentences(5, 1)]
    result = fit(model, [*map(form, clients)], test=form(clients[0]), local_batch_size=1)
    losses = [plain_loss(result.model, [row]).item() for row in clients[0]]
    assert result.final["test_loss"] == pytest.approx(np.mean(losses))
    assert not torch.equal(flat(result.model), flat(model))
    with pytest.raises(fedkeel.Error, match=r"row 0 of client 0 and row \d of client 0.*local.batch_size = 1"):
        fit(model, [*map(form, clients)])


LEAVES = st.sampled_from([(), (1,), (2, 3)])
TREES = st.recursive(
    LEAVES.map(torch.Size),
    lambda parts: st.tuples(parts, parts) | st.dictionaries(st.sampled_from("abc"), parts, min_size=1),
    max_leaves=4,
)


@settings(max_examples=30, deadline=None, derandomize=True, phases=[Phase.generate])
@given(TREES, TREES, st.sampled_from(["arrays", "rows", "loader"]), st.lists(st.integers(0, 6), min_size=1, max_size=5))
def test_a_batch_keeps_the_structure_of_its_rows(x, y, form, wanted):
    whole = pytree.tree_map(lambda shape: torch.randn(7, *shape), (x, y), is_leaf=lambda part: type(part) is torch.Size)
    rows = [pytree.tree_map(lambda part, row=row: part[row], whole) for row in range(7)]
    client = {"arrays": whole, "rows": rows, "loader": DataLoader(rows)}[form]
    raw = from_clients({"a": client}, client)
    for examples in (raw.examples, raw.test):
        inputs, targets = examples.take(np.array(wanted))
        found, expected = (getattr(inputs, "content", inputs), targets), pytree.tree_map(lambda t: t[wanted], whole)
        assert pytree.tree_structure(found) == pytree.tree_structure(expected)
        torch.testing.assert_close(found, expected)


def test_arrays_in_tuples_and_mappings_are_one_set_wherever_a_set_is_expected():
    class TwoByTwo(nn.Bilinear):
        def forward(self, x):
            return super().forward(x[0], x[1].other).unbind(1)

    def loss(outputs, y):
        return F.mse_loss(outputs[0], y[0]) + F.l1_loss(outputs[1], y[1])

    x, y = (torch.randn(5, 2), UserDict(other=torch.randn(5, 3))), (torch.randn(5), torch.randn(5))
    result = fit(seeded(TwoByTwo, 2, 3, 2), [(x, y)] * 2, test=(x, y), extra_tests={"more": (x, y)}, loss=loss)
    expected = pytest.approx(loss(result.model((x[0], SimpleNamespace(**x[1]))), y).item())
    assert result.final == {"test_loss": expected, "more_loss": expected}


def test_a_text_of_one_token_has_nothing_to_predict():
    model, rows = build("NextWord"), [*sentences(2, 0), (torch.tensor([3]), 0)]
    result = fit(model, [rows], test=rows, local_batch_size=1)
    assert math.isfinite(result.history[0]["train_loss"])
    assert result.final["test_loss"] == pytest.approx(plain_loss(result.model, rows).item())


def test_the_server_distils_on_a_dict_of_inputs_as_on_the_tensor_in_it():
    class Unwrapping(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"] if isinstance(x, dict) else x)

    model, arrays = seeded(Unwrapping, 6, 3), blobs([20, 30])
    settings = {"data_validation_fraction": 0.3, "algorithm": fedkeel.FedDF(distil_steps=2)}
    ours, theirs = (fit(model, clients, **settings) for clients in ([({"x": x}, y) for x, y in arrays], arrays))
    torch.testing.assert_close(ours.weights, theirs.weights)


def test_a_loader_of_plain_rows_is_the_same_run_as_its_arrays():
    arrays = blobs([12, 9])
    everyone = TensorDataset(*(torch.from_numpy(np.concatenate(side)) for side in zip(*arrays, strict=True)))
    loaders = [DataLoader(everyone, 5, sampler=SubsetRandomSampler(rows)) for rows in (range(12), range(12, 21))]
    ours, theirs = fit(mlp(), loaders), fit(mlp(), arrays)
    assert_same_bits(ours.weights, theirs.weights)
    assert ours.summary["kernel"] == theirs.summary["kernel"]
    assert "not its batch size of 5. " in ours.summary["data_notes"][0]
    weighted = DataLoader(everyone, sampler=WeightedRandomSampler([1] * 21, 4))
    assert "WeightedRandomSampler" in from_clients([weighted], None).notes[0]


class Masking:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, rows):
        batch = structured.NextWord.collate(rows)
        kept = torch.rand(batch["tokens"].shape) > 0.2 * random.random() + 0.2 * self.generator.random()
        return batch | {"tokens": batch["tokens"] * kept}


def test_a_random_collate_function_repeats_and_resumes(tmp_path):
    model = build("NextWord")

    def run(**settings):
        usual = {"collate": Masking(), "test": sentences(5, 7), "local_batch_size": 4, "evaluate_every": 1}
        return fit(model, clients_of(model), "scaffold", **usual | settings)

    whole = run(rounds=2, engine_workers=1)
    run(rounds=1, horizon=2, out=tmp_path)
    resumed = run(rounds=2, out=tmp_path, resume=True)
    assert_same_bits(whole.weights, resumed.weights)
    assert untimed(whole.history) == untimed(resumed.history)
    with pytest.raises(fedkeel.Error, match="data"):
        run(rounds=3, out=tmp_path, resume=True, collate=model.collate)
    with pytest.raises(fedkeel.Error, match=r"Call result\.model"):
        fedkeel.load(tmp_path, model).predict(np.ones((2, 3)))


def test_each_batch_draws_anew():
    examples = from_clients([sentences(40, 0)], None, Masking()).examples
    drawn = [examples.take(np.arange(40), np.full(40, key, np.uint64))[0].content["tokens"] for key in (2, 2, 4)]
    assert torch.equal(drawn[0], drawn[1])
    assert not torch.equal(drawn[0], drawn[2])


def test_rows_that_hold_nan_are_not_scored():
    class Regression(nn.Linear):
        def forward(self, x, y):
            return F.mse_loss(super().forward(x), y)

    x, y = torch.randn(6, 2), torch.randn(6, 1)
    test = {"x": x.index_fill(0, torch.tensor(2), torch.nan), "y": y}
    result = fit(seeded(Regression, 2, 1), [{"x": x, "y": y}], test=test)
    assert result.final["test_loss"] == pytest.approx(result.model(x[[0, 1, 3, 4, 5]], y[[0, 1, 3, 4, 5]]).item())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
def test_privacy_peers_compare_and_the_doctor(tmp_path):
    model = build("NextWord")
    clients, given = clients_of(model, (40, 30)), {"test": sentences(8, 7), "collate": model.collate}
    plain = fit(model, clients, **given, rounds=6, local_lr=1e-4, out=tmp_path)
    private = fit(model, clients, **given, rounds=6, local_lr=1e-4, privacy_noise=0.01, privacy_clip=1e-3)
    assert private.final["test_perplexity"] == pytest.approx(plain.final["test_perplexity"], rel=1e-3)
    peers = fit(model, clients, "lightyear", **given, rounds=3, local_lr=0.5)
    assert peers.final["test_perplexity"] < plain.final["test_perplexity"]
    compared = fedkeel.compare(model, clients, ["fedavg"], **given, rounds=6, local_lr=1e-4, seeds=1)
    assert f"{plain.final['test_perplexity']:.4g}" in str(compared)
    diagnosis = fedkeel.doctor(plain, model=model, clients=clients, **given)
    assert [finding.cause for finding in diagnosis.findings] == ["local_lr_too_low"]


@pytest.mark.parametrize("name", ["OwnLoss", "Packed"])
def test_flipping_labels_is_training_on_the_next_class(name):
    model = build(name)
    clients = clients_of(model)
    flip = (lambda row: row | {"labels": 1 - row["labels"]}) if name == "OwnLoss" else lambda row: (row[0], 1 - row[1])
    result = fit(model, clients, attack_name="label_flip", attack_clients=[1], local_lr=0.1)
    torch.testing.assert_close(flat(result.model), plain_round(model, [clients[0], [*map(flip, clients[1])]], 0.1, 1))


class Adapted(nn.Module):
    def __init__(self, casts):
        super().__init__()
        self.base, self.head, self.casts = nn.Linear(6, 8).bfloat16().requires_grad_(False), nn.Linear(8, 3), casts

    def forward(self, x):
        x = x["x"] if isinstance(x, dict) else x
        return self.head(self.base(x.bfloat16()).float() if self.casts else self.base(x))


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("casts", [True, False])
def test_frozen_weights_stay_in_half_precision_if_the_model_can_run_so(plain, casts):
    model = seeded(Adapted, casts)
    x, y = map(torch.from_numpy, blobs([10])[0])
    result = fit(model, [(x if plain else {"x": x}, y)], local_lr=0.1, data_test_fraction=0)
    assert result.model.base.weight.dtype == result.weights["base.weight"].dtype
    assert result.model.base.weight.dtype == (torch.bfloat16 if casts else torch.float32)
    expected = model if casts else copy.deepcopy(model).float()
    moved = plain_round(expected, [y], 0.1, 1, lambda own, _: F.cross_entropy(own(x), y))
    torch.testing.assert_close(flat(result.model.head), moved)


def _fails_on_long_rows(rows):
    assert all(len(text) < 9 for text, _ in rows), "too long"
    return structured.Tagger.collate(rows)


class Returning(structured.OwnLoss):
    def __init__(self, pick):
        super().__init__()
        self.pick = pick

    def forward(self, word, labels):
        return self.pick(super().forward(word, labels)["logits"])


ROWS = structured.OwnLoss.rows(4, 0)
REFUSALS = {
    "a row that cannot be collated": (
        build("Tagger"),
        {"ash": sentences(4, 0), "elm": [*sentences(3, 1), (torch.ones(9).long(), 0)]},
        {"collate": _fails_on_long_rows},
        "No batch can be made of row 3 of client elm: AssertionError: too long",
    ),
    "a missing key": (
        build("OwnLoss"),
        [[*ROWS, {"word": 1}]],
        {},
        "row 4 of client 0 is a mapping with the keys word,",
    ),
    "three parts": (
        build("Packed"),
        [sentences(3, 0)],
        {"collate": lambda rows: (1, 2, 3)},
        r"not 3 parts.*\(\(a, b\)",
    ),
    "no function": (build("Packed"), [sentences(3, 0)], {"collate": "pad"}, "collate should be a function"),
    "two functions": (build("Packed"), [DataLoader(sentences(3, 0), collate_fn=list)], {}, "Give only one"),
    "a loader of batches": (build("OwnLoss"), [DataLoader(ROWS, None)], {}, "client 0 has batch_size=None"),
    "unequal columns": (mlp(), [({"a": np.ones(3), "b": np.ones(4)}, np.ones(3))], {}, r"3 rows but x\['b'\] has 4"),
    "a loss for each row": (Returning(lambda z: z[:, 0]), {"ash": ROWS}, {}, r"one number.*shape \[\d+\].*client ash"),
    "no loss": (Returning(lambda z: {"logits": z}), [ROWS], {}, "returns a dict with logits.*labels in the batch"),
    "a label without a logit": (build("OwnLoss"), [ROWS, [{"word": 1, "labels": 3}]], {}, "3 scores.*client 1 has 3"),
    "a second loss": (build("OwnLoss"), [ROWS], {"loss": F.mse_loss}, "loss would be ignored"),
    "no loss for two targets": (build("TwoTasks"), [structured.TwoTasks.rows(3, 0)], {"loss": None}, "of your own"),
    "flipping two targets": (
        build("TwoTasks"),
        clients_of(structured.TwoTasks),
        {"attack_name": "label_flip", "attack_clients": [0]},
        "label_flip.*targets are several",
    ),
    "a test set of other keys": (build("OwnLoss"), [ROWS], {"test": [{"word": 1}] * 3}, "test set have the keys word,"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_is_refused_before_training(case, tmp_path):
    model, clients, settings, message = REFUSALS[case]
    with pytest.raises(fedkeel.Error, match=message):
        fit(model, clients, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_datasets_tuple_of_equal_arrays_is_still_stacked_for_a_model_that_takes_it_so():
    x, y = torch.linspace(-1, 1, 72).view(12, 2, 3), torch.arange(12) % 2

    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, row):
            return (x[row, 0].numpy(), x[row, 1].numpy()), y[row]

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 2))
    found, expected = (fedkeel.fit(model, [rows, rows], rounds=2, test=rows) for rows in (Pairs(), (x, y)))
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)


def test_a_distributed_sampler_gives_a_client_its_shard_and_a_stream_is_refused():
    data = torch.utils.data
    rows = data.TensorDataset(torch.linspace(-1, 1, 40).view(20, 2), torch.arange(20) % 2)
    shards = [data.DataLoader(rows, sampler=data.DistributedSampler(rows, 4, rank)) for rank in range(4)]
    assert fedkeel.fit(torch.nn.Linear(2, 2), shards, rounds=1).records["rows"].to_pylist() == [5] * 4
    with pytest.raises(fedkeel.Error, match="client 0 is a Dataset without a length"):
        fedkeel.fit(torch.nn.Linear(2, 2), [data.DataLoader(data.ChainDataset([]))], rounds=1)
