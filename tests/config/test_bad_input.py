"""Each mistake gets one clear message, before any folder is made."""

import numpy as np
import pytest
import torch
from torch import nn
from zoo import Forward

import fedkeel
from fedkeel.config.tables import read_tables, with_settings
from support import blobs, experiment_in, mlp


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rounds": None}, "rounds is required"),
        ({"data": None}, "data.name is required"),
        ({"roundz": 3}, "roundz is not a known key. Did you mean rounds?"),
        ({"lr": 0.1}, "Did you mean local.lr or server.lr or fine_tuning.lr?"),
        ({"local": {"batchsize": 3}}, "local.batchsize is not a known key. Did you mean batch_size?"),
        ({"local": {"lr": -1}}, "local.lr should be greater than 0, not -1."),
        ({"local": {"lr": "0.1"}}, "local.lr should be a valid number"),
        ({"local": {"lr": float("nan")}}, "local.lr should be a finite number"),
        ({"local": {"epochs": 1, "steps": 2}}, "Give only one"),
        ({"local": {"optimizer": "Adam"}}, "Did you mean adam?"),
        ({"local": {"optimizer": "adam", "momentum": 0.9}}, "local.momentum would be ignored"),
        ({"rounds": 0}, "rounds should be greater than or equal to 1"),
        ({"rounds": True}, "rounds should be a valid integer"),
        ({"device": "tpu"}, "device cannot be 'tpu'"),
        ({"algorithm": "fedavg"}, "algorithm should be a table"),
        ({"algorithm": {"name": "fedadm"}}, "Did you mean fedadam?"),
        ({"algorithm": {"name": "fedavg", "mu": 1}}, "algorithm.mu is not a key of fedavg"),
        ({"algorithm": {"name": "fedadam", "lr": 1}}, "Did you mean server.lr?"),
        ({"server": {"beta2": 0.9}}, "server.beta2 would be ignored by fedavg; it is for fedadam"),
        ({"algorithm": {"name": "fedadagrad"}, "server": {"beta2": 0.9}}, "server.beta2 would be ignored"),
        ({"algorithm": {"name": "fedadam"}, "server": {"beta1": 1}}, "server.beta1 should be less than 1"),
        ({"clients": {"per_round": 5}}, "there are only 4 clients"),
        ({"clients": {"sampling": "size"}}, "clients.sampling would be ignored"),
        ({"clients": {"groups": [{"ids": ["oaks"], "lr": 1}]}}, "not a client. Did you mean oak?"),
        ({"clients": {"groups": [{"ids": ["oak"], "rate": 1}]}}, "clients.groups[1].rate is not a known key"),
        ({"updates": {"keep": 0.5}}, "updates.keep would be ignored"),
        ({"partition": {"name": "iid", "alpha": 0.1}}, "partition.alpha is not a key of iid"),
        ({"partition": {"clients": 1000}}, "needs 1000 rows"),
        ({"model": {"name": "lenet"}}, "needs images"),
        ({"model": {"hidden": [10**6, 10**6]}}, "the limit is"),
        ({"model": {"name": "absent.py:net"}}, "absent.py: No such file"),
        ({"model": {"loss": "mes"}}, "Did you mean mse?"),
        ({"data": {"name": "arrays", "path": "absent.npz"}}, "absent.npz: No such file"),
        ({"data": {"name": "mnist", "path": "."}}, "holds no file called train-images"),
        ({"algorithm": {"name": "local"}, "early_stopping": {}}, "one for each client"),
    ],
)
def test_experiments(tmp_path, change, message):
    with pytest.raises(fedkeel.Error) as raised:
        fedkeel.run(experiment_in(tmp_path) | change, tmp_path / "run")
    assert message in str(raised.value)
    assert not (tmp_path / "run").exists()


((X, Y),) = blobs([12])
NET, TOKENS = mlp(), np.arange(48).reshape(12, 4) % 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": mlp(inputs=5)}, "cannot take rows of shape [6]: RuntimeError"),
        ({"model": mlp(outputs=2)}, "gives 2 scores a row, too few for the labels: client 0 has 2"),
        ({"model": mlp(outputs=1), "clients": [(X, Y % 2)]}, 'set the loss to "bce"'),
        ({"model": mlp().requires_grad_(False)}, "no parameter to train"),
        ({"model": Forward(lambda m, x: (m.net(x), x), net=mlp())}, "returns a tuple"),
        ({"model": Forward(lambda m, x: m.absent, net=mlp())}, "test_bad_input.py, line"),
        ({"model": nn.Embedding(4, 4), "clients": [(TOKENS, TOKENS)]}, "would be mixed up"),
        ({"model": nn.Linear(6, 3, dtype=torch.cfloat)}, "complex parameters"),
        ({"model": NET, "loss": lambda out, y: out.mean() + NET[0].weight.norm()}, "parameters that are not being"),
        ({"model": mlp}, "should be a torch.nn.Module"),
        ({"clients": [(X, Y.astype(float))]}, "outputs of shape [3] for each row, but the targets"),
        ({"clients": {"a": (X, Y), "b": (X, Y[:5])}}, "client b: x has 12 rows but y has 5"),
        ({"clients": {"a": (X, Y), "b": (X[:0], Y[:0])}}, "client b has no rows"),
        ({"clients": {"a": (X, Y), "b": (X[:, :4], Y)}}, "client b have inputs of shape [4]"),
        ({"clients": {"a": (X, Y), "b": (X, Y - 2)}}, "client b has -2"),
        ({"clients": [(X, Y.astype(str))]}, "y should hold numbers"),
        ({"clients": (X, Y)}, "for each client"),
        ({"clients": []}, "at least one client"),
        ({"test": (X[:, :4], Y)}, "the test set have inputs of shape [4]"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "should return one number"),
        ({"algorithm": fedkeel.FedAvg}, "an instance such as"),
        ({"lr": 0.1}, "Did you mean local_lr or server_lr or fine_tuning_lr?"),
        ({"local_lrr": 0.1}, "Did you mean lr?"),
        ({"resume": True}, "name the run's folder"),
    ],
)
def test_fit(arguments, message):
    with pytest.raises(fedkeel.Error) as raised:
        fedkeel.fit(**{"model": mlp(), "clients": [(X, Y)], "rounds": 1} | arguments)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rounds = = 3", "not valid TOML.*line 1"),
        ("rounds = 3".encode("utf-16"), "UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (2 << 20), "limit"),
    ],
    ids=range(4),
)
def test_files(tmp_path, content, message):
    (tmp_path / "e.toml").write_bytes(content)
    with pytest.raises(fedkeel.Error, match=f"e.toml.*{message}"):
        fedkeel.run(tmp_path / "e.toml")


def test_a_file_saved_on_windows_is_read(tmp_path):
    (tmp_path / "e.toml").write_bytes(b'\xef\xbb\xbfrounds = 3\r\n[data]\r\nname = "digits"\r\n')
    assert read_tables(tmp_path / "e.toml").values == {"rounds": 3, "data": {"name": "digits"}}


def test_an_id_too_long_for_a_file_name_is_refused_before_training(tmp_path):
    with pytest.raises(fedkeel.Error, match="too long"):
        fedkeel.fit(mlp(), {"医院" * 50: (X, Y)}, "local", rounds=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert list(fedkeel.fit(mlp(), {"医院" * 20: (X, Y)}, "local", rounds=1, out=tmp_path / "run").models) == [
        "医院" * 20
    ]


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X, y=np.array([object()] * 12))
    with pytest.raises(fedkeel.Error, match="y holds Python objects"):
        fedkeel.run({"rounds": 1, "data": {"name": "arrays", "path": tmp_path / "rows.npz"}})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Reply(updates={'dx': message.x})", "dx should have a row for each of 4 clients"),
        ("return Reply(increments={'dx': local.descend(message.x)})", "Traits\\(increments=True\\)"),
        ("return Reply(State(c=local.lr), updates={'dx': local.descend(message.x)})", "init_client implies"),
        ("return local.descend(message.x, shift=mine.c)", "no tensor called c. It has none \\(.*mine.py, line 4\\)"),
    ],
)
def test_slips_in_an_own_algorithm(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(
        "from fedkeel import Algorithm, Reply, State\nclass Mine(Algorithm):\n"
        f"    def client(self, local, mine, message):\n        {body}\n"
        "    def round(self, server, cohort):\n        return State(x=server.x + cohort.aggregate(server).dx)\n"
    )
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.run(experiment_in(tmp_path, algorithm={"name": f"{tmp_path}/mine.py:Mine"}))


def test_set_reads_toml_or_bare_words_and_can_remove_a_key():
    tables = read_tables({"rounds": 1, "local": {"epochs": 2, "momentum": 0.5}})
    changes = ["local.steps=3", "local.momentum=", "local.lr=.5", "model.hidden=[4, 5]", "algorithm.name=fedadam"]
    assert with_settings(tables, changes).values == {
        "rounds": 1,
        "local": {"steps": 3, "lr": 0.5},
        "model": {"hidden": [4, 5]},
        "algorithm": {"name": "fedadam"},
    }
