"""Augmentation and subsets of the built-in image sets."""

import itertools
import struct

import numpy as np
import pytest
import torch
from data.samples import load, train
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.core import streams
from fedkeel.data.images.augmentation import AugmentedImages
from fedkeel.errors import ExperimentError, RunFolderError
from fedkeel.kernels.compiled import kernel as compiled
from support import assert_same_bits, flat

AUGMENTED = {"name": "digits", "subset": 200, "augment": ["crop", "flip"]}


@pytest.fixture
def mnist(tmp_path):
    rng = np.random.default_rng(0)
    for part, count in (("train", 90), ("t10k", 20)):
        for kind, values in (("images", rng.integers(256, size=(count, 12, 12))), ("labels", np.arange(count) % 3)):
            header = struct.pack(f">{values.ndim + 1}i", 0x800 + values.ndim, *values.shape)
            (tmp_path / f"{part}-{kind}-idx{values.ndim}-ubyte").write_bytes(header + values.astype("u1").tobytes())
    np.savez(tmp_path / "writers.npz", train_writer=np.arange(90) // 3)
    return {"name": "mnist", "path": str(tmp_path)}


@given(st.integers(1, 3), st.integers(3, 6), st.integers(3, 6), st.integers(1, 2))
def test_crops_and_flips_are_all_the_windows_of_the_padded_image(channels, height, width, padding):
    image = np.arange(1, 1 + channels * height * width, dtype=np.float32).reshape(channels, height, width)
    padded = np.pad(image, [(0, 0), (padding, padding), (padding, padding)])
    places = itertools.product(range(2 * padding + 1), range(2 * padding + 1), (1, -1))
    expected = {padded[:, i : i + height, j : j + width][..., ::way].tobytes() for i, j, way in places}
    images = AugmentedImages(torch.from_numpy(image)[None], torch.zeros(1), kinds=["flip"], padding=padding)
    rows, keys = np.zeros(800, np.int64), streams.derive(0, np.arange(800))
    x = images.take(rows, keys)[0]
    assert {one.tobytes() for one in x.numpy()} == expected
    assert torch.equal(images.take(rows[:1], keys[7:8])[0][0], x[7])


def test_held_out_rows_are_scored_as_they_are():
    data = {"validation_fraction": 0.2}
    result = train(AUGMENTED | data, rounds=2)
    plain = load({"name": "digits", "subset": 200} | data).federation
    for name in ("validation", "test"):
        split = plain.splits[name]
        x, y = split.examples.take(split.rows)
        loss = torch.nn.functional.cross_entropy(result.model(x.float()), y)
        assert result.final[f"{name}_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert not torch.allclose(flat(result.model), flat(train(AUGMENTED | data | {"augment": []}, rounds=2).model))


@pytest.mark.parametrize("kernel", ["compiled", "stack", "graph", "batched"])
def test_every_kernel_trains_on_the_same_augmented_batches(mnist, kernel, monkeypatch):
    if kernel in ("compiled", "graph") and compiled.library() is None:
        pytest.skip("needs the compiled kernels")

    def trained(kernel):
        tables = {"partition": {"name": "quantity", "clients": 4}, "local": {"epochs": 2, "batch_size": 7}}
        data = mnist | {"augment": ["crop", "flip", "brightness"]}
        return flat(train(data, rounds=2, model={"hidden": [8]}, engine={"kernel": kernel}, **tables).model)

    expected = trained("loop")
    monkeypatch.setattr(compiled, "_AUGMENTED_AT_ONCE", 16)
    torch.testing.assert_close(trained(kernel), expected, atol=1e-5, rtol=1e-4)
    if kernel == "compiled":
        monkeypatch.setattr(compiled, "_MOST_AUGMENTED_NUMBERS", 0)
        torch.testing.assert_close(trained(kernel), expected, atol=1e-5, rtol=1e-4)


def test_an_augmented_run_resumes_exactly_and_only_with_the_same_augmentation(tmp_path):
    train(AUGMENTED, tmp_path, rounds=1)
    with pytest.raises(RunFolderError, match=r"data\.padding"):
        train(AUGMENTED | {"padding": 2}, tmp_path, rounds=3, resume=True)
    assert_same_bits(train(AUGMENTED, tmp_path, rounds=3, resume=True).weights, train(AUGMENTED, rounds=3).weights)


def test_a_subset_lies_within_a_larger_one_and_keeps_labels_writers_and_the_test_set(mnist):
    def rows(**keys):
        found = load(mnist | {"client": "writer"} | keys).federation
        assert len(found.test.rows) == 20
        assert found.train.counts.min() > 0
        x, y = found.train.examples.take(found.train.rows)
        writers = np.repeat(found.ids, found.train.counts)
        return {(image.numpy().tobytes(), int(label), who) for image, label, who in zip(x, y, writers, strict=True)}

    small, large = rows(subset=10), rows(subset=40)
    assert (len(small), len(large)) == (10, 40)
    assert small < large < rows()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"subset": 2000}, "data.subset is 2,000, but there are only 1,797"),
        ({"padding": 2}, "data.padding would be ignored"),
        ({"augment": ["crop"], "padding": 8}, "data.padding is 8"),
        ({"augment": ["crops"]}, "data.augment should be 'crop', 'flip'"),
    ],
)
def test_refusals(keys, words):
    with pytest.raises(ExperimentError, match=words):
        load({"name": "digits"} | keys)
