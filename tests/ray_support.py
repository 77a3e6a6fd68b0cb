"""What the Ray engine's tests share."""

import pytest
import torch
from torch import nn

from support import untimed

OWN = """
import threading
from dataclasses import dataclass

import sizes
import torch

import fedkeel

CANNOT_BE_PICKLED = threading.Lock()


def Data():
    with CANNOT_BE_PICKLED:
        return [(x, x.argmax(1)) for x in torch.randn(8, 15, 3)]


class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(3, sizes.hidden()), torch.nn.Tanh(), torch.nn.Linear(sizes.hidden(), 3))


@dataclass(frozen=True, kw_only=True)
class Algorithm(fedkeel.FedAvg):
    pull: float = 0.1

    def client(self, local, mine, server):
        return fedkeel.Reply(updates={"dx": local.descend(server.x, pull=self.pull, anchor=server.x)})
"""


def tensors(result):
    models = result.models if result.models else {"": result.model}
    return {
        f"{owner}/{name}": tensor
        for owner, model in models.items()
        for name, tensor in (model.state_dict() if isinstance(model, nn.Module) else {"x": model}).items()
    }


def assert_same_lines(ours, theirs):
    def roughly(value):
        return pytest.approx(value, rel=1e-8, abs=1e-11) if isinstance(value, float) else value

    assert untimed(ours) == [{key: roughly(value) for key, value in line.items()} for line in untimed(theirs)]


def assert_same(ours, theirs):
    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=1e-10, atol=1e-12)
    assert_same_lines(ours.history, theirs.history)
    assert_same_lines(ours.records.to_pylist(), theirs.records.to_pylist())
