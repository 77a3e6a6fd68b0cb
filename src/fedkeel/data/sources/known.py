"""Well-known image sets, as `[C, H, W]` scaled to 0..1."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.options import Count, File, IgnoredOption, OptionError
from fedkeel.data.binary import cifar_records, from_tar, read_idx
from fedkeel.data.contents import read_bytes
from fedkeel.data.download import Published, fetch, find
from fedkeel.data.examples import TensorExamples, check_alike
from fedkeel.data.federation import RawData
from fedkeel.data.images.augmentation import AugmentedImages, reach_of
from fedkeel.data.npz import read_npz
from fedkeel.data.source import Reading, RowSource
from fedkeel.errors import DataError

_DIGITS = "sklearn/datasets/data/digits.csv.gz"
_QMNIST = Published(
    "https://raw.githubusercontent.com/facebookresearch/qmnist/master/",
    {"qmnist-train-labels-idx2-int.gz": "0058f8dd561b90ffdd0f734c6a30e5e4"},
)


@dataclass(frozen=True, kw_only=True)
class _ImageSet(RowSource, ABC):
    """Labelled images that all fit in memory.

    Args:
        subset: Use this many of the images, which the seed draws. A test set that comes with them stays whole.
        augment: For training rows. `crop` pads with black and cuts out the image's size at random. `flip` mirrors
            left to right. `turn`, `shift` and `brightness` are as for `images`.
        padding: The pixels that `crop` adds on each side. By default an eighth of a side: 4 for MNIST and CIFAR.
    """

    subset: Count | None = None
    augment: list[Literal["crop", "flip", "turn", "shift", "brightness"]] | None = None
    padding: Count | None = None

    @abstractmethod
    def _whole(self, reading: Reading) -> RawData: ...

    def read(self, reading: Reading) -> RawData:
        if self.padding and "crop" not in (self.augment or ()):
            raise IgnoredOption("data.padding", 'would be ignored: data.augment has no "crop".')
        raw = self._whole(reading)
        raw = _drawn(raw, self.subset, reading.seed) if self.subset else raw
        if not self.augment:
            return raw
        images = raw.examples
        assert isinstance(images, TensorExamples)
        side = min(images.x.shape[2:])
        if (padding := self.padding or reach_of(side)) >= side:
            raise OptionError("data.padding", f"is {padding}, so a crop could miss an image of {side} pixels a side.")
        kinds = [kind for kind in self.augment if kind != "crop"]
        padding = padding if "crop" in self.augment else 0
        return replace(raw, examples=AugmentedImages(images.x, images.y, images.pixels, kinds=kinds, padding=padding))


def _drawn(raw: RawData, count: int, seed: int) -> RawData:
    """With one seed, a smaller subset lies within a larger. A client that is left without rows goes."""
    images = raw.examples
    assert isinstance(images, TensorExamples)
    if count > len(images):
        raise OptionError("data.subset", f"is {count:,}, but there are only {len(images):,} images to draw from.")
    rows = np.sort(streams.generator(seed, "subset").permutation(len(images))[:count])
    raw = replace(raw, examples=replace(images, x=images.x[rows], y=images.y[rows]))
    if raw.owner is None:
        return raw
    left, owner = np.unique(raw.owner[rows], return_inverse=True)
    return replace(raw, ids=[raw.ids[client] for client in left], owner=owner)


@dataclass(frozen=True, kw_only=True)
class Digits(_ImageSet):
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels. It needs no download."""

    name = "digits"

    def _whole(self, reading: Reading) -> RawData:
        # Importing scikit-learn to read its file would take longer than the bundled example trains.
        table = np.loadtxt(str(distribution("scikit-learn").locate_file(_DIGITS)), delimiter=",")
        images, labels = torch.tensor(table[:, :-1] / 16).reshape(-1, 1, 8, 8), torch.tensor(table[:, -1]).long()
        return RawData(TensorExamples(images, labels))


@dataclass(frozen=True, kw_only=True)
class _Downloadable(_ImageSet):
    """A set that is fetched from its publisher.

    Args:
        path: A folder that holds the set's files. Without it they are downloaded once.
    """

    published: ClassVar[Published]
    path: File | None = None

    def _folder(self) -> Path:
        return self.path or fetch(self.name, self.published)


@dataclass(frozen=True, kw_only=True)
class _Idx(_Downloadable):
    def _whole(self, reading: Reading) -> RawData:
        folder = self._folder()
        train, test = self._part(folder, "train"), self._part(folder, "t10k")
        check_alike([train, test], [f"the train files in {folder}", "the t10k files"])
        return RawData(train, test=test)

    def _part(self, folder: Path, part: str) -> TensorExamples:
        def read(kind: str, dimensions: int) -> Tensor:
            name = f"{part}-{kind}-idx{dimensions}-ubyte"
            return read_idx(find(folder, f"{name}.gz", name, name.replace("-idx", ".idx")), dimensions)

        images, labels = read("images", 3), read("labels", 1)
        if len(images) != len(labels):
            raise DataError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
        return TensorExamples(images.unsqueeze(1), labels.long(), pixels=torch.float32)


@dataclass(frozen=True, kw_only=True)
class Mnist(_Idx):
    """70,000 handwritten digits of 28 by 28 pixels.

    Args:
        client: `writer` makes a client of each of the 539 writers of the training images.
    """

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

    def _whole(self, reading: Reading) -> RawData:
        if self.client and reading.partition is not None:
            raise IgnoredOption("data.client", "would be ignored: [partition] deals the rows out afresh. Remove one.")
        raw = super()._whole(reading)
        if self.client is None:
            return raw
        path = find(self.path or fetch(self.name, _QMNIST), *_QMNIST.checksums, "writers.npz")
        if path.suffix == ".npz":
            writers, fits = read_npz(path, ["train_writer"], [])["train_writer"], True
        else:
            # QMNIST has the same rows in the same order. Its columns start: label, series, writer.
            table = read_idx(path, 2, code=12)
            writers, fits = table[:, 2:3].flatten().numpy(), torch.equal(table[:, 0], raw.examples.y)
        if not fits or writers.shape != (len(raw.examples),):
            raise DataError(f"{path} does not describe these {len(raw.examples):,} training images.")
        ids, owner = np.unique(writers, return_inverse=True)
        # Other people wrote the test set, so all clients share it.
        return replace(raw, ids=[str(writer) for writer in ids.tolist()], owner=owner)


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
    """The binary edition, packed or not."""

    subfolder: ClassVar[str]
    train_files: ClassVar[tuple[str, ...]]
    test_file: ClassVar[str]
    label_bytes: ClassVar[int]
    classes: ClassVar[int]

    def _whole(self, reading: Reading) -> RawData:
        names, (archive,) = (*self.train_files, self.test_file), self.published.checksums
        place = find(self._folder(), names[0], f"{self.subfolder}/{names[0]}", archive)
        if place.name == archive:
            files = zip((f"{name} in {place}" for name in names), from_tar(place, names), strict=True)
        else:
            paths = [find(place.parent, name) for name in names]
            files = zip(map(str, paths), map(read_bytes, paths), strict=True)
        *own, test = (cifar_records(where, content, self.label_bytes, self.classes) for where, content in files)
        return RawData(_joined(own), test=_joined([test]))


def _joined(parts: list[tuple[Tensor, Tensor]]) -> TensorExamples:
    images, labels = zip(*parts, strict=True)
    return TensorExamples(torch.cat(images), torch.cat(labels), pixels=torch.float32)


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
    classes = 10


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
    classes = 100
