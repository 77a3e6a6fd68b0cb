"""Metrics, further test sets, callbacks and the backdoor, against plain PyTorch."""

import struct

import numpy as np
import own_plug_ins as papers
import pytest
import structured
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedkeel
from fedkeel.cli.run import run_experiment
from fedkeel.config.tables import read_tables
from fedkeel.metrics import own
from support import assert_same_bits, blobs, flat, mlp, seeded

*CLIENTS, TEST, OTHER = (tuple(map(torch.as_tensor, rows)) for rows in blobs([12, 20, 16, 1100, 30]))


def median_margin(outputs, targets):
    """No mean over chunks gives it."""
    return outputs.gather(1, targets[:, None]).median()


def test_metrics_and_further_test_sets_equal_plain_pytorch_even_under_privacy():
    extra = {"other": OTHER, "listed": Subset(TensorDataset(*OTHER), range(30))}
    asked = {"metrics": {"margin": median_margin}, "extra_tests": extra}
    result = fedkeel.fit(mlp(), CLIENTS, rounds=2, test=TEST, privacy_noise=0.1, **asked)
    with torch.no_grad():
        assert result.final["test_margin"] == pytest.approx(float(median_margin(result.model(TEST[0]), TEST[1])), 1e-5)
        outputs = result.model(OTHER[0])
    for name in extra:
        assert result.final[f"{name}_margin"] == pytest.approx(float(median_margin(outputs, OTHER[1])), 1e-5)
        assert result.final[f"{name}_loss"] == pytest.approx(float(F.cross_entropy(outputs, OTHER[1])), 1e-5)
        assert result.history[-1][f"{name}_accuracy"] == int((outputs.argmax(1) == OTHER[1]).sum()) / 30


def test_each_clients_rows_go_through_its_own_model_and_a_callback_gets_those_models():
    last = {}
    asked = {"metrics": {"margin": median_margin}, "callbacks": [lambda line, models: last.update(models)]}
    result = fedkeel.fit(mlp(), CLIENTS, "local", rounds=1, test=CLIENTS, **asked)
    outputs = torch.cat([result.models[str(i)](x).detach() for i, (x, _) in enumerate(CLIENTS)])
    expected = median_margin(outputs, torch.cat([y for _, y in CLIENTS]))
    assert result.final["test_margin"] == pytest.approx(float(expected), 1e-5)
    assert torch.equal(flat(last["2"]), flat(result.models["2"]))


def test_a_callback_stops_the_run_and_cannot_change_it():
    rounds = []

    def meddle(line, model):
        rounds.append(line.pop("round"))
        nn.init.zeros_(model[0].weight)
        return len(rounds)

    stop = [lambda line, model: np.float64(line["round"]) >= 3, meddle]
    result = fedkeel.fit(mlp(), CLIENTS, rounds=100, test=OTHER, callbacks=stop)
    plain = fedkeel.fit(mlp(), CLIENTS, rounds=3, test=OTHER)
    assert (result.status, rounds, result.final) == ("early_stopped", [1, 2, 3], plain.final)
    assert_same_bits(result.weights, plain.weights)


@pytest.mark.parametrize(
    ("shape", "corner", "value"),
    [((6,), np.s_[:, 4:], 3), ((2, 5, 5), np.s_[:, :, 3:, 3:], 1), ((5, 5, 3), np.s_[:, 3:, 3:, :], 1)],
)
def test_a_backdoor_trains_and_scores_as_plain_pytorch(shape, corner, value):
    def stamped(x):
        x = x.clone()
        x[corner] = value
        return x

    *clients, (x, y) = (tuple(map(torch.as_tensor, rows)) for rows in blobs([20, 20, 200], shape))
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3)))
    attack = {"attack_target": 1, "attack_size": 2, "attack_fraction": 1.0, "attack_scale": 2.0}
    result = fedkeel.fit(
        model, clients, rounds=1, test=(x, y), attack="backdoor", local_steps=1, local_batch_size=20, **attack
    )
    poisoned = F.cross_entropy(model(stamped(clients[1][0])), torch.ones(20, dtype=torch.long))
    ((F.cross_entropy(model(clients[0][0]), clients[0][1]) + 2 * poisoned) / 2).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(flat(result.model), flat(model) - 0.05 * gradient)
    fooled = result.model(stamped(x[y != 1])).argmax(1) == 1
    assert 0 < result.final["attack_success_rate"] == int(fooled.sum()) / len(fooled) < 1
    assert result.final["test_accuracy"] == int((result.model(x).argmax(1) == y).sum()) / 200


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.01 * torch.rand(()), y


@pytest.mark.parametrize("kind", [TensorDataset, Jittered])
def test_only_the_stated_share_of_the_attackers_rows_is_poisoned(kind):
    seen = []

    def loss(outputs, targets):
        seen.append(targets)
        return F.cross_entropy(outputs, targets)

    clients = [kind(*CLIENTS[0]), kind(CLIENTS[1][0], CLIENTS[1][1] % 2)]
    attack = {"name": "backdoor", "target": 2, "fraction": 0.35}
    with pytest.warns(fedkeel.RunWarning, match="success rate is not measured"):
        fedkeel.fit(mlp(), clients, rounds=1, loss=loss, local_batch_size=20, engine_kernel="loop", attack=attack)
    assert [int((targets == 2).sum()) for targets in seen if len(targets) == 20][-1] == 7


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"attack_target": 3}, "classes go from 0 to 2"),
        ({"attack_target": "cat"}, "Give a class's number"),
        ({"attack_size": 7}, r"attack.size is 7, and rows of shape \[6\] allow 6"),
    ],
)
def test_a_backdoor_that_does_not_fit_the_rows_is_refused(settings, said):
    with pytest.raises(fedkeel.Error, match=said):
        fedkeel.fit(mlp(), CLIENTS, rounds=1, attack="backdoor", **settings)


def test_the_terminal_and_the_report_show_these_scores(tmp_path, capsys):
    asked = {"attack": {"name": "backdoor"}, "metrics": {"top2": papers.top_k}, "extra_tests": {"noisy": papers.noisy}}
    run_experiment(read_tables({"rounds": 2, "data": {"name": "digits"}, **asked}), tmp_path, False, [])
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert all(words in printed for words in ("attack success rate", "test top2", "noisy accuracy"))
    assert all(title in page for title in ("Backdoor", "Top2", "Accuracy on further test sets"))


@pytest.mark.parametrize(("value", "augment"), [(1.0, []), (0.123, []), (1.0, ["flip"])])
def test_images_that_are_kept_as_bytes_train_as_the_same_floats_do(tmp_path, value, augment):
    """The images are symmetric, so a flip could change only the trigger."""
    rng = np.random.default_rng(0)
    half, y = rng.integers(256, size=(40, 6, 3), dtype=np.uint8), rng.integers(3, size=40)
    x = np.concatenate([half, half[..., ::-1]], 2)
    for part in ("train", "t10k"):
        for kind, values in (("images", x), ("labels", y)):
            header = struct.pack(f">{values.ndim + 1}i", 0x800 + values.ndim, *values.shape)
            (tmp_path / f"{part}-{kind}-idx{values.ndim}-ubyte").write_bytes(header + values.astype("u1").tobytes())
    floats = x[:, None].astype(np.float32) / 255
    np.savez(tmp_path / "rows.npz", x=floats, y=y, x_test=floats, y_test=y)
    tables = {"rounds": 2, "model": {"name": "linear"}, "partition": {"clients": 2}}
    tables["attack"] = {"name": "backdoor", "value": value}
    data = {"name": "mnist", "path": str(tmp_path), "augment": augment}
    as_bytes = fedkeel.run(tables | {"data": data, "extra_tests": {"again": (x[:, None], y)}})
    as_floats = fedkeel.run(tables | {"data": {"name": "arrays", "path": str(tmp_path / "rows.npz")}})
    torch.testing.assert_close(as_bytes.weights, as_floats.weights)
    assert as_bytes.final["attack_success_rate"] == as_floats.final["attack_success_rate"]
    assert as_bytes.final["again_loss"] == pytest.approx(as_floats.final["test_loss"])
    assert as_bytes.predict(x[:, None]).column(0) == as_floats.predict(floats).column(0)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("TwoTasks", structured.TwoTasks.loss),
        ("Tagger", structured.Tagger.loss),
        ("NextWord", lambda outputs, y: F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), y[:, 1:])),
    ],
)
def test_a_metric_gets_structured_batches_as_if_they_were_one(monkeypatch, name, metric):
    monkeypatch.setattr(own, "rows_in_a_chunk", lambda *_: 2)
    model, clients = structured.build(name), structured.loaders(name, (4, 11))
    test = clients.pop("site1")
    asked = {"metrics": {"whole": metric}, "extra_tests": {"again": test}}
    result = fedkeel.fit(model, clients, rounds=1, test=test, loss=model.loss, **asked)
    expected = structured.plain_loss(result.model, test.dataset).item()
    assert result.final["test_whole"] == result.final["again_whole"] == pytest.approx(expected)
