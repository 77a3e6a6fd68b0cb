"""Large frozen weights are held once, never sent, and written once."""

import pytest
import safetensors.torch
import torch
from torch import nn

import fedkeel
from fedkeel.config.parse import Given
from fedkeel.config.tables import read_tables
from fedkeel.runs.opening import open_run
from fedkeel.storage.reader import RunReader
from support import assert_same_bits, blobs, seeded

WIDTH = 600
TRAINED = 2 * 2 * WIDTH + 3 * WIDTH + 3
CLIENTS = blobs([12, 9, 14, 8], (WIDTH,))
places = set()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 3)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        places.add(self.base.weight.data_ptr())
        return self.head((self.base(x) + self.up(self.down(x))).tanh())


def copied(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("with_folder", [False, True])
def test_every_copy_computes_with_the_one_tensor(tmp_path, with_folder):
    model = seeded(Adapted)
    before = copied(model)
    places.clear()
    out = tmp_path if with_folder else None
    result = fedkeel.fit(model, CLIENTS, rounds=2, data_test_fraction=0.2, engine_workers=2, out=out)
    assert places == {model.base.weight.data_ptr()} == {result.weights["base.weight"].data_ptr()}
    assert result.history[0]["bytes_up"] == result.history[0]["bytes_down"] == 4 * 4 * TRAINED
    assert not torch.equal(result.model.up.weight, model.up.weight)
    # Merging an adapter changes the result's frozen weights in place.
    assert torch.equal(result.model.base.weight, model.base.weight)
    result.model.base.weight.add_(1)
    assert_same_bits(model.state_dict(), before)


def test_nothing_writes_to_the_shared_tensor(tmp_path):
    model = seeded(Adapted)
    model.base.bias.requires_grad_()
    before = copied(model)
    fedkeel.fit(model, CLIENTS, rounds=1, attack_name="random", out=tmp_path)
    assert_same_bits(model.state_dict(), before)
    other = Adapted()
    before = copied(other)
    assert torch.equal(fedkeel.load(tmp_path, other).model.base.weight, model.base.weight)
    assert_same_bits(other.state_dict(), before)


def test_checkpoints_leave_the_frozen_weights_out(tmp_path):
    tables, given = read_tables({"rounds": 3, "checkpoint_every": 1}), Given(seeded(Adapted), None, CLIENTS, None, None)
    with open_run(tables, tmp_path, False, given) as run:
        next(run.rounds())
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < given.module.base.weight.nbytes / 10
    with pytest.raises(fedkeel.Error, match="gets its model when the run ends"):
        RunReader(tmp_path).read_model()
    fedkeel.fit(given.module, CLIENTS, rounds=3, out=tmp_path, resume=True)
    safetensors.torch.load_model(loaded := Adapted(), tmp_path / "model.safetensors")
    assert_same_bits(loaded.state_dict(), fedkeel.fit(given.module, CLIENTS, rounds=3).model.state_dict())
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "summary.json").stat().st_mode
