"""Client state, against a plain dict."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel
from fedkeel.client.store import ClientStore
from fedkeel.core.state import State

IDS = [f"site{i}" for i in range(6)]
FRESH = State(vector=torch.full((3,), -1.0), count=torch.tensor(-1), flag=torch.tensor([True]))
RECORD_BYTES = 3 * 4 + 8 + 1
CPU = torch.device("cpu")


def put(store, clients, value):
    k = len(clients)
    block = State(vector=torch.full((k, 3), float(value)), count=torch.full((k,), value), flag=torch.ones(k, 1).bool())
    store.commit(np.array(clients), block, np.arange(k))


def values(store):
    block = store.load(np.arange(len(IDS)), FRESH, CPU)
    assert torch.equal(block.vector, block.count[:, None].expand(-1, 3).float())
    return block.count.tolist()


def checkpointed(store):
    snapshot = store.snapshot()
    store.snapshot_saved()
    return snapshot


@settings(max_examples=60)
@given(
    st.lists(
        st.one_of(
            st.sets(st.integers(0, 5), min_size=1), st.sampled_from(["checkpoint", "half a checkpoint", "crash"])
        ),
        max_size=25,
    ),
    st.integers(0, 6),
)
def test_any_sequence_of_visits_checkpoints_and_crashes(events, rows_in_memory):
    with tempfile.TemporaryDirectory() as folder:
        arguments = IDS, (rows_in_memory + 0.5) * RECORD_BYTES / 1e6, Path(folder) / "clients.bin"
        store, expected = ClientStore(*arguments), [-1] * 6
        saved = checkpointed(store), list(expected)
        for number, event in enumerate(events):
            if event == "checkpoint":
                saved = checkpointed(store), list(expected)
            elif event == "half a checkpoint":
                store.snapshot()
            elif event == "crash":
                store.close()
                store, expected = ClientStore(*arguments), list(saved[1])
                store.restore(saved[0])
            else:
                put(store, sorted(event), number)
                expected = [number if i in event else value for i, value in enumerate(expected)]
            assert values(store) == expected
        store.close()
        assert not arguments[2].exists() or arguments[2].stat().st_size <= 2 * 6 * RECORD_BYTES


def test_a_checkpoint_writes_only_the_clients_that_changed(tmp_path):
    with closing(ClientStore(IDS, path=tmp_path / "clients.bin")) as store:
        put(store, [0, 1, 2, 3], 7)
        checkpointed(store)
        before = (tmp_path / "clients.bin").read_bytes()
        put(store, [2], 8)
        checkpointed(store)
    after = (tmp_path / "clients.bin").read_bytes()
    assert (len(before), len(after), after[: len(before)]) == (4 * RECORD_BYTES, 5 * RECORD_BYTES, before)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-5] + b"\xff" + data[-4:]])
def test_damage_names_the_file_and_the_client(tmp_path, damage):
    path = tmp_path / "clients.bin"
    with closing(ClientStore(IDS, path=path)) as store:
        put(store, [1, 4], 7)
        saved = checkpointed(store)
    path.write_bytes(damage(path.read_bytes()))
    with (
        closing(ClientStore(IDS, path=path)) as store,
        pytest.raises(fedkeel.Error, match=r"clients\.bin is corrupt: client site4"),
    ):
        store.restore(saved)


def test_large_states_are_not_overwritten_while_any_view_of_them_is_held():
    store, fresh = ClientStore(IDS), State(vector=torch.zeros(50_000))
    for client in range(len(IDS)):
        store.commit(np.array([client]), State(vector=torch.full((1, 50_000), float(client))), np.array([0]))
    held = []
    for clients in ([0, 1], [2], [3, 4, 5], [1, 0]):
        store.load(np.array([5, 5]), fresh, CPU).vector.fill_(-1)
        held.append(store.load(np.array(clients), fresh, CPU).vector[-1, 7:].numpy())
    assert [set(view.tolist()) for view in held] == [{1}, {2}, {5}, {0}]
