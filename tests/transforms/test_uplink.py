"""Clipping, normalising, compression, and the bytes that they cost."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedkeel
from fedkeel.core.moves import Moves
from fedkeel.transforms.updates import Updates
from support import affine, blobs, mlp


def sent(rows, **settings):
    uploads, _ = Updates(**settings).pipeline().at_client({"dx": Moves.of(torch.tensor(rows))}, (), {}, None)
    return uploads["dx"].dense().tolist()


def test_clipping_leaves_a_zero_update_alone():
    np.testing.assert_allclose(
        sent([[0.0, 0], [3, 4], [0.3, 0.4]], clip=1), [[0, 0], [0.6, 0.8], [0.3, 0.4]], rtol=1e-6
    )


@pytest.mark.parametrize(("normalize", "norm"), [(True, 1), (10, 10)])
def test_normalising_sets_every_norm_but_zero(normalize, norm):
    found = sent([[0.0, 0], [3, 4], [0.3, 0.4]], normalize=normalize)
    np.testing.assert_allclose(found, norm * np.array([[0, 0], [0.6, 0.8], [0.6, 0.8]]), rtol=1e-6)


def test_float16_rounds_as_numpy_does():
    rows = [[0.1, 1e-5, 1234.567]]
    assert sent(rows, compress="float16") == np.array(rows, np.float16).tolist()


def test_top_k_sends_later_what_it_left_out(tmp_path):
    np.savez(tmp_path / "one.npz", A=np.zeros((1, 2, 2)), b=[[-3, -2]])
    updates = {"compress": "topk", "keep": 0.5}
    path = [affine(tmp_path / "one.npz", rounds=n, lr=1, steps=1, updates=updates).model.tolist() for n in (1, 2, 3)]
    assert path == [[3, 0], [3, 4], [9, 4]]


@given(
    arrays(np.float64, (5, 3, 7), elements=st.floats(-100, 100)),
    st.sampled_from([{"clip": 1.0}, {"compress": "float16"}, {"compress": "topk", "keep": 0.3, "clip": 5.0}]),
)
def test_no_part_of_an_increment_is_ever_lost(increments, settings):
    residuals, total = {}, 0
    for rows in torch.tensor(increments):
        uploads, residuals = Updates(**settings).pipeline().at_client({"dc": Moves.of(rows)}, ["dc"], residuals, None)
        total += uploads["dc"].dense()
    np.testing.assert_allclose(total + residuals["dc"], increments.sum(0), atol=1e-9)


D = 6 * 16 + 16 + 16 * 3 + 3


@pytest.mark.parametrize(
    ("algorithm", "settings", "up", "down"),
    [
        ("fedavg", {}, 4 * D, 4 * D),
        ("fedadam", {}, 4 * D, 4 * D),
        ("scaffold", {}, 8 * D, 8 * D),
        ("admm", {}, 4 * D, 4 * D),
        ("feddyn", {}, 4 * D, 4 * D),
        ("fedavg", {"updates_compress": "float16"}, 2 * D, 4 * D),
        ("fedavg", {"updates_compress": "topk", "updates_keep": 0.02}, 3 * (4 + 4), 4 * D),
        ("fedavg", {"updates_compress": "topk", "updates_keep": 0.2}, 33 * 4 + 21, 4 * D),
    ],
)
def test_bytes_for_each_client(algorithm, settings, up, down):
    (line,) = fedkeel.fit(mlp(), blobs([10] * 5), algorithm, rounds=1, clients_per_round=3, **settings).history
    assert (line["bytes_up"], line["bytes_down"]) == (3 * up, 3 * down)
