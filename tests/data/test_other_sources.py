"""LEAF, text, Hugging Face, MNIST by writer, synthetic data and the skewed partitions."""

import gzip
import json
import socket
import struct

import numpy as np
import pytest
import torch
from data.samples import HEADER, as_text, load, patients, table, tensors, train, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedkeel
from fedkeel.data.examples import NO_TARGET, TensorExamples
from fedkeel.data.federation import RawData
from fedkeel.data.partitions import ByColumn, Features, Quantity

LSTM = {"model": {"name": "lstm", "width": 16}, "local": {"optimizer": "adam", "lr": 0.05, "batch_size": 4}}


def write_leaf(path, users):
    held = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    return write(path, json.dumps({"users": list(users), "user_data": held}))


def test_leaf_folders_keep_their_users_and_their_test_rows(tmp_path):
    rows = [[0, 0, 0, 1], [1, 0, 0, 0]] * 5, [0.0, 2.0] * 5
    write_leaf(tmp_path / "train" / "0.json", {"u10": rows, "u2": rows})
    write_leaf(tmp_path / "train" / "1.json", {"u2": rows})
    write_leaf(tmp_path / "test" / "0.json", {"u10": ([[1, 0, 0, 0]], [2]), "u2": ([], [])})
    data = {"name": "leaf", "path": str(tmp_path), "shape": [1, 2, 2]}
    federation = load(data).federation
    assert federation.ids == ["u2", "u10"]
    assert (federation.train.counts.tolist(), federation.test.counts.tolist()) == ([20, 10], [0, 1])
    (found,) = train(data).predict(tmp_path / "test").to_pylist()
    assert (found["client"], found["row"], found["prediction"]) == ("u10", 1, "2")


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ({"a": ([[1, 2], [3]], [0, 1])}, 'user "a", row 2: x should hold'),
        ({"a": ([[1, "two"], [3, 4]], [0, 1])}, 'user "a", row 1: x should hold'),
        ({"a": ([[1, 2]], [0, 1])}, "a target for each of its 1 rows"),
        ({"a": ([[1, 2]], [None])}, "row 1: y should be"),
        ({"a": ([[1, 2]], [0]), "b": ([], [])}, 'user "b" has no rows'),
        ({"a": ([[1, 2]], [0]), "b": ([[1]], [1])}, r'user "b" has rows of shape \[1\]'),
        ({"a": (["1.jpg"], [0])}, "lists image files"),
    ],
)
def test_faults_in_leaf_files_are_named(users, message, tmp_path):
    with pytest.raises(fedkeel.Error, match=message):
        load({"name": "leaf", "path": str(write_leaf(tmp_path / "a.json", users))})


@pytest.mark.parametrize(("content", "message"), [("[" * 100_000, "nested too deeply"), ("{", "not valid JSON")])
def test_broken_json_is_refused(content, message, tmp_path):
    with pytest.raises(fedkeel.Error, match=message):
        load({"name": "leaf", "path": str(write(tmp_path / "a.json", content))})


def test_leaf_texts_are_classified_by_an_lstm(tmp_path):
    rows = ["so good", ["id", "date", "very good"], "so bad", "bad"] * 4, ["+", "+", "-", "-"] * 4
    data = {"name": "leaf", "path": str(write_leaf(tmp_path / "a.json", {"a": rows, "b": rows}))}
    assert train(data, rounds=8, **LSTM).predict(["good", "very bad"])["prediction"].to_pylist() == ["+", "-"]
    with pytest.raises(fedkeel.Error, match='Use "lstm" for text'):
        train(data)


@given(st.lists(st.text("abé\n😀", min_size=2, max_size=30), min_size=1, max_size=4), st.integers(1, 8))
def test_every_character_but_the_first_is_a_target_once(tmp_path_factory, texts, length):
    path = write(tmp_path_factory.mktemp("text") / "a.json", json.dumps(dict(enumerate(texts))))
    loaded = load({"name": "text", "path": str(path), "length": length, "test_fraction": 0.0})
    (x, y), labels = tensors(loaded), loaded.federation.preprocessing.labels
    for client, text in enumerate(texts):
        rows = loaded.federation.train.of(client)
        real = y[rows] != NO_TARGET
        assert ["".join(labels[token] for token in side[rows][real]) for side in (x, y)] == [text[:-1], text[1:]]


def test_an_lstm_continues_text_and_reports_new_characters(tmp_path):
    # As many classes as positions, so that a mix-up of the two axes would show.
    write(tmp_path / "texts" / "ann.txt", "abcd" * 20)
    write(tmp_path / "texts" / "bob.txt", "cdab" * 20 + "c")
    result = train({"name": "text", "path": str(tmp_path / "texts"), "length": 5}, tmp_path / "run", 6, **LSTM)
    assert result.final["test_accuracy"] == 1
    with pytest.warns(fedkeel.RunWarning, match='read as unknown: "z"'):
        found = fedkeel.load(tmp_path / "run").predict(write(tmp_path / "new.txt", "a\nabcdabc\n\nzcd\n"))
    assert found.select(["row", "prediction"]).to_pydict() == {"row": [1, 2, 4], "prediction": ["b", "d", "a"]}


def test_an_lstm_takes_sequences_of_numbers(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 4, 2)).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=x, y=(x[:, -1, 0] > 0).astype(int))
    data = {"name": "arrays", "path": str(tmp_path / "a.npz")}
    assert train(data, rounds=4, partition={"clients": 2}, **LSTM).final["test_accuracy"] > 0.8


def test_mnist_by_writer_reads_qmnists_table(tmp_path):
    labels, writers = np.array([3, 1, 4, 1], np.uint8), [70, 9, 70, 70]
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 4, 2, 2) + bytes(16))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 4) + labels.tobytes())
    data = {"name": "mnist", "path": str(tmp_path), "client": "writer"}

    def write_writers(labels):
        columns = np.zeros((4, 8), ">i4")
        columns[:, 0], columns[:, 2] = labels, writers
        content = gzip.compress(struct.pack(">3I", 0xC02, 4, 8) + columns.tobytes())
        (tmp_path / "qmnist-train-labels-idx2-int.gz").write_bytes(content)

    write_writers(labels)
    federation = load(data).federation
    assert federation.ids == ["9", "70"] and federation.train.of(1).tolist() == [0, 2, 3] and federation.test.shared
    write_writers(labels[::-1])
    with pytest.raises(fedkeel.Error, match="does not describe these 4 training images"):
        load(data)


def test_synthetic_data_has_the_published_form():
    def clients(beta):
        loaded = load({"name": "synthetic", "beta": beta, "clients": 40, "test_fraction": 0.0})
        return [tensors_of[loaded.federation.train.of(i)] for tensors_of in tensors(loaded)[:1] for i in range(40)]

    alike = clients(0.0)
    assert min(map(len, alike)) >= 50
    variances = np.concatenate([x - x.mean(0) for x in alike]).var(0)
    np.testing.assert_allclose(variances, np.arange(1, 61) ** -1.2, rtol=0.1)
    assert np.std([x.mean() for x in alike]) == pytest.approx(60**-0.5, rel=0.3)
    assert np.std([x.mean() for x in clients(2.0)]) == pytest.approx(2, rel=0.3)


def pool_of(x):
    return RawData(TensorExamples(torch.tensor(x), torch.zeros(len(x))))


@given(st.integers(1, 30), st.floats(1e-3, 100), st.integers(0, 100))
def test_quantity_skew_gives_everyone_the_minimum(clients, alpha, seed):
    owner = Quantity(clients=clients, alpha=alpha, min_rows=3).apply(pool_of(np.zeros((90, 1))), seed).owner
    assert len(owner) == 90 and np.bincount(owner, minlength=clients).min() >= 3


def test_quantity_skew_has_the_variance_of_its_dirichlet():
    owner = Quantity(clients=1000, alpha=2.0, min_rows=1).apply(pool_of(np.zeros((200_000, 1))), 0).owner
    assert (np.bincount(owner) / 200).var() == pytest.approx(1 / 2, rel=0.2)


def test_feature_skew_slices_along_the_widest_direction():
    x = np.random.default_rng(0).normal(size=(400, 3)) * [0.01, 5, 0.01]
    quarters = np.argsort(np.argsort(x[:, 1])) // 100
    owner = Features(clients=4).apply(pool_of(x), 0).owner
    assert max((owner == quarters).mean(), (owner == 3 - quarters).mean()) > 0.98
    assert abs(np.corrcoef(Features(clients=4, mixing=100.0).apply(pool_of(x), 0).owner, quarters)[0, 1]) < 0.15


@given(st.lists(st.integers(1, 200), min_size=1, max_size=12), st.data())
def test_ranges_of_a_column_are_in_order_and_never_empty(counts, data):
    clients, values = data.draw(st.integers(1, len(counts))), np.repeat(np.arange(len(counts)), counts)
    pool = RawData(pool_of(values).examples, column=lambda _: ([str(i) for i in range(len(counts))], values))
    owner = ByColumn(column="x", clients=clients).apply(pool, 0).owner
    assert (
        set(owner) == set(range(clients))
        and (np.diff(owner) >= 0).all()
        and not np.diff(owner)[np.diff(values) == 0].any()
    )


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    library, attempts = pytest.importorskip("datasets", reason="needs the datasets extra"), []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("no network in tests")

    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield library
    assert not attempts


def test_a_hugging_face_table_equals_the_same_file(datasets, tmp_path):
    rows = patients()
    path = write(tmp_path / "files" / "train.csv", as_text(rows))
    expected = tensors(load(table(path), partition={"name": "iid"}))
    saved = datasets.Dataset.from_list([dict(zip(HEADER, row, strict=True)) for row in rows])
    saved.class_encode_column("sick").save_to_disk(tmp_path / "saved")
    for folder in ("saved", "files"):
        loaded = load({"name": "huggingface", "path": str(tmp_path / folder), "target": "sick"})
        np.testing.assert_allclose(tensors(loaded)[0], expected[0], atol=1e-6)
        assert loaded.federation.preprocessing.labels == ["no", "yes"]
    with pytest.raises(fedkeel.Error, match="size would be ignored"):
        load({"name": "huggingface", "path": str(tmp_path / "saved"), "target": "sick", "size": 8})


def test_hugging_face_images_and_texts_go_from_init_to_predictions(datasets, tmp_path):
    shades = [Image.new("L", (8, 8), 200 * (i % 2) + i) for i in range(40)]
    columns = {"label": ["dark", "light"] * 20, "writer": ["ann"] * 20 + ["bob"] * 20}
    pictures = datasets.Dataset.from_dict({"image": shades, **columns}).class_encode_column("label")
    datasets.DatasetDict(train=pictures, test=pictures.select([0, 1, 39])).save_to_disk(tmp_path / "pictures")
    experiment = fedkeel.init(tmp_path / "pictures", tmp_path / "pictures.toml")
    assert [(c["id"], c["test_rows"]) for c in fedkeel.describe(experiment)["clients"]] == [("ann", 2), ("bob", 1)]
    shades[1].save(tmp_path / "new.png")
    assert fedkeel.run(experiment).predict(tmp_path / "new.png")["prediction"].to_pylist() == ["light"]

    reviews = [f"number {i} is {'bright' if i % 2 else 'dull'}" for i in range(40)]
    datasets.Dataset.from_dict({"review": reviews, **columns}).save_to_disk(tmp_path / "texts")
    result = fedkeel.run(fedkeel.init(tmp_path / "texts", tmp_path / "texts.toml"))
    assert result.predict(["it is dull"])["prediction"].to_pylist() == ["dark"]
