"""Well-known image sets, as `[C, H, W]` scaled to 0..1."""

import gzip
import math
import struct
import tarfile
import zlib
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.options import File, OptionError
from fedkeel.data.download import Published, fetch, find
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Pool
from fedkeel.data.npz import read_npz
from fedkeel.data.source import Reading, RowSource
from fedkeel.errors import DataError

LARGEST_FILE = 2 << 30
_UNREADABLE = (OSError, EOFError, zlib.error, tarfile.TarError)
_DIGITS = "sklearn/datasets/data/digits.csv.gz"
_QMNIST = Published(
    "https://raw.githubusercontent.com/facebookresearch/qmnist/master/",
    {"qmnist-train-labels-idx2-int.gz": "0058f8dd561b90ffdd0f734c6a30e5e4"},
)


@dataclass(frozen=True, kw_only=True)
class Digits(RowSource):
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels. It needs no download."""

    name = "digits"

    def read(self, reading: Reading) -> Pool:
        # Importing scikit-learn to read its file would take longer than the bundled example trains.
        table = np.loadtxt(str(distribution("scikit-learn").locate_file(_DIGITS)), delimiter=",")
        images, labels = torch.tensor(table[:, :-1] / 16).reshape(-1, 1, 8, 8), torch.tensor(table[:, -1]).long()
        return Pool(TensorExamples(images, labels))


@dataclass(frozen=True, kw_only=True)
class _Downloadable(RowSource):
    published: ClassVar[Published]
    path: File | None = None

    def _folder(self) -> Path:
        return self.path or fetch(self.name, self.published)


def _read_idx(path: Path, dimensions: int, width: int = 1) -> Tensor:
    """Of bytes, or of integers that are 4 bytes wide."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            header = stream.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8 if width == 1 else 12, dimensions]):
                raise DataError(f"{path} is not an IDX file of {8 * width}-bit numbers in {dimensions} dimensions.")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if not 0 < (size := math.prod(shape) * width) <= LARGEST_FILE:
                raise DataError(f"{path} claims shape {list(shape)}; the limit is {LARGEST_FILE >> 30} GiB.")
            content = bytearray(stream.read(size + 1))
    except _UNREADABLE as failure:
        raise DataError(f"Cannot read {path}: {failure}.") from None
    if len(content) != size:
        raise DataError(f"{path} does not hold the {size} bytes that its header promises.")
    numbers = np.frombuffer(content, np.uint8) if width == 1 else np.frombuffer(content, ">i4").astype(np.int64)
    return torch.from_numpy(numbers).view(shape)


@dataclass(frozen=True, kw_only=True)
class _Idx(_Downloadable):
    def read(self, reading: Reading) -> Pool:
        folder = self._folder()
        return Pool(self._part(folder, "train"), test=self._part(folder, "t10k"))

    def _part(self, folder: Path, part: str) -> TensorExamples:
        def read(kind: str, dimensions: int) -> Tensor:
            name = f"{part}-{kind}-idx{dimensions}-ubyte"
            return _read_idx(find(folder, f"{name}.gz", name, name.replace("-idx", ".idx")), dimensions)

        images, labels = read("images", 3), read("labels", 1)
        if len(images) != len(labels):
            raise DataError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
        return TensorExamples(images.unsqueeze(1), labels.long(), pixels=torch.float32)


@dataclass(frozen=True, kw_only=True)
class Mnist(_Idx):
    """70,000 handwritten digits of 28 by 28 pixels. With client = "writer", a client for each writer."""

    name = "mnist"
    client: Literal["writer"] | None = None
    published = Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    )

    def read(self, reading: Reading) -> Pool:
        if self.client and reading.partition is not None:
            raise OptionError("data.client", "would be ignored: [partition] deals the rows out afresh. Remove one.")
        pool = super().read(reading)
        if self.client is None:
            return pool
        path = find(self.path or fetch(self.name, _QMNIST), *_QMNIST.checksums, "writers.npz")
        if path.suffix == ".npz":
            writers, fits = read_npz(path, ["train_writer"], [])["train_writer"], True
        else:
            # QMNIST has the same rows in the same order. Its columns start: label, series, writer.
            table = _read_idx(path, 2, width=4)
            writers, fits = table[:, 2:3].flatten().numpy(), torch.equal(table[:, 0], pool.examples.y)
        if not fits or writers.shape != (len(pool.examples),):
            raise DataError(f"{path} does not describe these {len(pool.examples):,} training images.")
        ids, owner = np.unique(writers, return_inverse=True)
        # Other people wrote the test set, so all clients share it.
        return replace(pool, ids=[str(writer) for writer in ids.tolist()], owner=owner)


@dataclass(frozen=True, kw_only=True)
class FashionMnist(_Idx):
    """70,000 pictures of clothing, 28 by 28 pixels, in 10 classes."""

    name = "fashion_mnist"
    published = Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    )


@dataclass(frozen=True, kw_only=True)
class _Cifar(_Downloadable):
    """The binary edition, whose records are label bytes followed by three planes of 32 by 32."""

    subfolder: ClassVar[str]
    train_files: ClassVar[tuple[str, ...]]
    test_file: ClassVar[str]
    label_bytes: ClassVar[int]

    def read(self, reading: Reading) -> Pool:
        files = self._contents(self._folder(), (*self.train_files, self.test_file))
        records = [self._records(where, content) for where, content in files]
        train, test = (
            TensorExamples(
                part[:, self.label_bytes :].reshape(-1, 3, 32, 32).contiguous(),
                part[:, self.label_bytes - 1].long(),
                pixels=torch.float32,
            )
            for part in (torch.cat(records[:-1]), records[-1])
        )
        return Pool(train, test=test)

    def _contents(self, folder: Path, names: tuple[str, ...]) -> list[tuple[str, bytes]]:
        (archive_name,) = self.published.checksums
        place = find(folder, names[0], f"{self.subfolder}/{names[0]}", archive_name)
        try:
            if place.name != archive_name:
                return [(str(path), path.read_bytes()) for path in (find(place.parent, name) for name in names)]
            found = {}
            with tarfile.open(place, "r|gz") as archive:
                for member in archive:
                    if member.size > LARGEST_FILE:
                        raise DataError(f"{member.name} in {place} is over the limit of {LARGEST_FILE >> 30} GiB.")
                    if member.isfile() and Path(member.name).name in names and (stream := archive.extractfile(member)):
                        found[Path(member.name).name] = stream.read()
        except _UNREADABLE as failure:
            raise DataError(f"Cannot read {place}: {failure}.") from None
        if missing := [name for name in names if name not in found]:
            raise DataError(f"{place} holds no {missing[0]}.")
        return [(f"{name} in {place}", found[name]) for name in names]

    def _records(self, where: str, content: bytes) -> Tensor:
        size = self.label_bytes + 3 * 32 * 32
        if not content or len(content) % size:
            raise DataError(f"{where} is not a whole number of CIFAR records of {size} bytes.")
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, size)


@dataclass(frozen=True, kw_only=True)
class Cifar10(_Cifar):
    """60,000 colour pictures of 32 by 32 pixels in 10 classes."""

    name = "cifar10"
    published = Published(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    )
    subfolder = "cifar-10-batches-bin"
    train_files = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
    test_file = "test_batch.bin"
    label_bytes = 1


@dataclass(frozen=True, kw_only=True)
class Cifar100(_Cifar):
    """60,000 colour pictures of 32 by 32 pixels in 100 classes."""

    name = "cifar100"
    published = Published(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"}
    )
    subfolder = "cifar-100-binary"
    train_files = ("train.bin",)
    test_file = "test.bin"
    label_bytes = 2
