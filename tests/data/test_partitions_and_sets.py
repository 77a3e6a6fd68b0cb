"""Partitions, held-out rows, Datasets, and the published image sets."""

import gzip
import hashlib
import io
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

import fedkeel
from fedkeel.data.download import Published
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import RawData, hold_out
from fedkeel.data.partitions import Dirichlet, Iid, Shards
from fedkeel.data.python import from_clients
from fedkeel.data.source import Reading
from fedkeel.data.sources.known import Cifar10, Cifar100, Mnist
from support import assert_same_bits, blobs, mlp

LABELS = np.arange(1000) % 10
POOL = RawData(tensor_examples(np.zeros(1000), LABELS, "pool"))
READING = Reading(0, None, None)


def label_counts(partition, seed=0):
    counts = np.zeros((partition.clients, 10), int)
    np.add.at(counts, (partition.apply(POOL, seed).owner, LABELS), 1)
    return counts


@given(st.integers(1, 100), st.floats(1e-6, 1e3), st.integers(1, 10), st.integers(0, 99))
def test_dirichlet_uses_each_row_once_and_meets_its_minimum(clients, alpha, least, seed):
    counts = label_counts(Dirichlet(clients=clients, alpha=alpha, min_rows=least), seed)
    assert counts.sum(0).tolist() == [100] * 10
    assert counts.sum(1).min() >= least


def test_dirichlet_at_its_hardest():
    assert label_counts(Dirichlet(clients=100, alpha=0.01, min_rows=2)).sum(1).min() == 2
    with pytest.raises(fedkeel.Error, match="needs 1100 rows"):
        label_counts(Dirichlet(clients=100, alpha=0.01, min_rows=11))


def test_dirichlet_shares_have_the_variance_of_their_distribution():
    shares = np.concatenate([label_counts(Dirichlet(clients=5, alpha=0.5), seed) for seed in range(60)]) / 100
    # The Dirichlet-multinomial variance, for 100 draws over five clients.
    assert shares.var() == pytest.approx(0.2 * 0.8 * (100 + 2.5) / (100 * 3.5), rel=0.1)


def test_iid_is_even_and_shards_are_contiguous():
    assert set(label_counts(Iid(clients=7)).sum(1)) == {142, 143}
    assert label_counts(Iid(clients=2)).min() > 30
    shards = label_counts(Shards(clients=50, per_client=2))
    assert set(shards.sum(1)) == {20}
    assert np.count_nonzero(shards, axis=1).max() == 2


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_held_out_rows_are_apart_and_validation_leaves_the_test_rows_alone(sizes):
    owner = np.repeat(np.arange(len(sizes)), sizes)
    pool = RawData(tensor_examples(owner, owner, "pool"), owner, [f"c{i}" for i in range(len(sizes))])
    without, federation = hold_out(pool, 0.2, 0, 0), hold_out(pool, 0.2, 0.3, 0)
    assert sorted(np.concatenate([split.rows for split in federation.splits.values()])) == list(range(sum(sizes)))
    assert federation.train.counts.min() >= 1
    if federation.test is not None:
        assert federation.test.rows.tolist() == without.test.rows.tolist()
        assert np.abs(federation.test.counts - 0.2 * np.array(sizes)).max() <= 0.5
        assert owner[federation.test.rows].tolist() == np.repeat(range(len(sizes)), federation.test.counts).tolist()


class Rows(Dataset):
    def __init__(self, x, y, noise=0.0):
        self.x, self.y, self.noise, self.served = x, y, noise, []

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        x = torch.tensor(self.x[row]) + (self.noise * torch.randn(6) if self.noise else 0)
        self.served.append((row, x[0].item()))
        return x, int(self.y[row])


@pytest.mark.parametrize("copied", [True, False])
def test_datasets_train_as_their_arrays_do(monkeypatch, copied):
    monkeypatch.setattr("fedkeel.data.python.LARGEST_COPIED_DATASETS", 1 << 30 if copied else 0)
    clients = blobs([11, 12, 13])
    tensors = [TensorDataset(torch.tensor(x), torch.tensor(y)) for x, y in clients]
    datasets = [Rows(*clients[0]), tensors[1], Subset(tensors[2], range(13))]
    ours, plain = (
        fedkeel.fit(mlp(), each, rounds=2, test=each[0], engine_kernel="stack") for each in (datasets, clients)
    )
    assert_same_bits(ours.weights, plain.weights)
    assert ours.final == plain.final


def test_a_dataset_that_augments_does_so_anew_each_round_and_repeatably():
    first, second = ([Rows(x, y, noise=0.1) for x, y in blobs([10, 10])] for _ in range(2))
    results = [fedkeel.fit(mlp(), each, rounds=20, engine_workers=n) for each, n in ((first, 1), (second, 2))]
    assert_same_bits(*(result.weights for result in results))
    assert len({value for row, value in first[0].served if row == 3}) >= 20


def test_a_subclass_of_tensor_dataset_is_read_through_its_own_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return 2 * self.tensors[0][row], self.tensors[1][row]

    pool = from_clients([Doubled(torch.ones(3, 1), torch.arange(3))], None)
    assert pool.examples.take(np.arange(3))[0].tolist() == [[2], [2], [2]]


def test_a_dataset_that_augments_with_its_own_generator_is_not_frozen():
    class Noisy(TensorDataset):
        generator = np.random.default_rng(0)

        def __getitem__(self, row):
            return self.tensors[0][row] + self.generator.normal(), self.tensors[1][row]

    examples = from_clients([Noisy(torch.ones(3, 1), torch.arange(3))], None).examples
    assert len({examples.take(np.arange(1))[0].item() for _ in range(5)}) == 5


@pytest.mark.parametrize("y", [[0, 1], [0, 1, 0], [[0.5], [1.5], [2.5]]])
def test_a_pair_of_lists_is_one_test_set(y):
    pair = ([[1.0, 2.0]] * len(y), y)
    pool = from_clients([pair, pair], pair)
    assert pool.ids == ["0", "1"] and pool.test.y.tolist() == y and pool.test_owner is None


def test_floats_beside_booleans_are_numbers():
    # This is what NumPy makes of such a data frame.
    mixed = np.array([[0.5, True], [1.5, False]], object)
    assert tensor_examples(mixed, [0, 1], "frame").x.tolist() == [[0.5, 1], [1.5, 0]]


@pytest.mark.parametrize("hold", [lambda x, y: (x, y), lambda x, y: Subset(TensorDataset(x, y), range(4))])
def test_an_own_loss_gets_a_column_of_integers_as_a_column(hold):
    x, y, model = torch.arange(4.0)[:, None], torch.arange(4)[:, None], torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    # The model is exact, so only comparing a row with other rows could give it a loss.
    result = fedkeel.fit(model, [hold(x, y)], test=hold(x, y), rounds=1, loss=lambda o, y: ((o - y) ** 2).mean())
    assert result.final["test_loss"] == 0


def idx(array):
    return gzip.compress(struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes())


def mnist_files():
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(9, 28, 28), dtype=np.uint8), np.arange(9, dtype=np.uint8)
    parts = {"train": slice(6), "t10k": slice(6, 9)}
    files = {f"{part}-images-idx3-ubyte.gz": idx(images[rows]) for part, rows in parts.items()}
    files |= {f"{part}-labels-idx1-ubyte.gz": idx(labels[rows]) for part, rows in parts.items()}
    return files, images[:, None], labels


def cifar_files(kind):
    names = (*kind.train_files, kind.test_file)
    images = np.random.default_rng(0).integers(256, size=(2 * len(names), 3, 32, 32), dtype=np.uint8)
    labels, packed = np.arange(len(images), dtype=np.uint8) % 10, io.BytesIO()
    # CIFAR-100 has a coarse label before the fine one.
    records = [b"\x13" * (kind is Cifar100) + y.tobytes() + x.tobytes() for x, y in zip(images, labels, strict=True)]
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for i, name in enumerate(names):
            member = tarfile.TarInfo(f"{kind.subfolder}/{name}")
            member.size = len(content := records[2 * i] + records[2 * i + 1])
            archive.addfile(member, io.BytesIO(content))
    return dict.fromkeys(kind.published.checksums, packed.getvalue()), images, labels


def assert_holds(source, images, labels):
    pool = source.read(READING)
    x, y = (
        torch.cat(part) for part in zip(*(t.take(np.arange(len(t))) for t in (pool.examples, pool.test)), strict=True)
    )
    np.testing.assert_allclose(x, images / 255, rtol=1e-6)
    assert y.tolist() == labels.tolist()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Point a data set at a server on loopback. Returns the list of the requests that it gets."""
    (tmp_path / "served").mkdir()
    monkeypatch.setenv("FEDKEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def serve(kind, files):
        for name, content in files.items():
            (tmp_path / "served" / name).write_bytes(content)
        checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
        monkeypatch.setattr(kind, "published", Published(f"http://127.0.0.1:{server.server_port}/", checksums))
        return requests

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()


@pytest.mark.parametrize("kind", [Mnist, Cifar10, Cifar100])
def test_a_set_is_downloaded_once_and_not_at_all_given_a_path(tmp_path, serve, kind):
    files, images, labels = mnist_files() if kind is Mnist else cifar_files(kind)
    requests = serve(kind, files)
    assert_holds(kind(path=tmp_path / "served"), images, labels)
    assert not requests
    for _ in range(2):
        assert_holds(kind(), images, labels)
        assert len(requests) == len(files)


def test_a_download_that_fails_or_is_altered_is_refused(tmp_path, serve):
    serve(Mnist, mnist_files()[0])
    served = tmp_path / "served" / "train-labels-idx1-ubyte.gz"
    served.write_bytes(idx(np.zeros(6, np.uint8)))
    with pytest.raises(fedkeel.Error, match=f"{served.name} does not match its published checksum"):
        Mnist().read(READING)
    assert not list((tmp_path / "cache").rglob(served.name))
    served.unlink()
    with pytest.raises(fedkeel.Error, match=r"Could not download .*data\.path"):
        Mnist().read(READING)


def test_unpacked_files_are_read_and_short_ones_named(tmp_path):
    files, images, labels = mnist_files()
    for name, content in files.items():
        (tmp_path / name.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    assert_holds(Mnist(path=tmp_path), images, labels)
    short = tmp_path / "t10k-images-idx3-ubyte"
    short.write_bytes(short.read_bytes()[:-1])
    with pytest.raises(fedkeel.Error, match=f"{short} does not hold"):
        Mnist(path=tmp_path).read(READING)

    files, images, labels = cifar_files(Cifar10)
    with tarfile.open(fileobj=io.BytesIO(*files.values())) as archive:
        archive.extractall(tmp_path, filter="data")
    assert_holds(Cifar10(path=tmp_path), images, labels)
