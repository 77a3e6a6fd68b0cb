import numpy as np
import pytest

import fedkeel
from fedkeel.errors import RunFolderError
from fedkeel.storage import update_products
from fedkeel.storage.update_products import MOST_CLIENTS
from support import affine, blobs, experiment_in, mlp


def probes_of(folder):
    return update_products.read(folder / "records" / "probes")


def operators(folder, clients, size=3):
    offsets = np.random.default_rng(0).standard_normal((clients, size))
    np.savez(folder / "a.npz", A=np.tile(np.eye(size), (clients, 1, 1)), b=offsets)
    return folder / "a.npz", offsets


def test_products_are_those_of_the_updates(tmp_path):
    path, offsets = operators(tmp_path, 5)
    affine(path, rounds=9, lr=0.5, steps=1, out=tmp_path / "run")
    probes = probes_of(tmp_path / "run")
    assert [probe.round for probe in probes] == [1, 2, 4, 8]
    for probe in probes:
        x = -offsets.mean(0) * (1 - 0.5 ** (probe.round - 1))
        moves = -0.5 * (x + offsets[[int(client) for client in probe.clients]])
        np.testing.assert_allclose(probe.products.sum(0), moves @ moves.T, atol=1e-12)
        units = moves / np.linalg.norm(moves, axis=1, keepdims=True)
        np.testing.assert_allclose(probe.cosines, units @ units.T, atol=1e-9)


def test_layers_have_the_norms_of_a_lone_clients_moves(tmp_path):
    model = mlp()
    result = fedkeel.fit(model, blobs([30]), rounds=1, out=tmp_path / "run")
    (probe,) = probes_of(tmp_path / "run")
    moved = {name: float((result.weights[name] - first).square().sum()) for name, first in model.state_dict().items()}
    assert dict(zip(probe.layers, probe.products[:, 0, 0], strict=True)) == pytest.approx(moved, rel=1e-3)


def test_a_large_cohort_is_probed_through_the_same_few_clients(tmp_path):
    affine(operators(tmp_path, 2 * MOST_CLIENTS)[0], rounds=2, out=tmp_path / "run")
    first, second = probes_of(tmp_path / "run")
    assert len(first.clients) == MOST_CLIENTS
    assert first.clients == second.clients


def test_resuming_gives_the_probes_of_an_unbroken_run_and_damage_is_named(tmp_path):
    experiment = experiment_in(tmp_path, rounds=4)
    fedkeel.run(experiment, out=tmp_path / "whole")
    fedkeel.run(experiment | {"rounds": 3}, out=tmp_path / "parts")
    fedkeel.run(experiment, out=tmp_path / "parts", resume=True)
    for whole, part in zip(probes_of(tmp_path / "whole"), probes_of(tmp_path / "parts"), strict=True):
        np.testing.assert_array_equal(whole.products, part.products)
    (tmp_path / "whole" / "records" / "probes" / "0000000002.safetensors").write_bytes(b"no tensors")
    with pytest.raises(RunFolderError, match=r"0000000002\.safetensors is corrupt"):
        probes_of(tmp_path / "whole")
