"""Devices that run the C library in this process, against a `fedkeel.devices.Server`."""

import struct
import time
import zlib

import numpy as np
import pytest
import torch

from fedkeel.ondevice import library

needs_runtime = pytest.mark.skipif(library.library() is None, reason="needs the compiled device runtime")

SIZES = {"a": 23, "b": 8, "c": 40, "d": 15, "e": 11, "f": 30}
HEAD = 72
"""The bytes of a reply before its residual. Offsets here are those of docs/device-format.md."""


def _rows(count, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    return (np.eye(3, 5)[y] * 2 + rng.normal(size=(count, 5))).astype(np.float32), y


ROWS = {name: _rows(size, seed) for seed, (name, size) in enumerate(SIZES.items())}
TEST = _rows(60, 99)


def experiment(folder, with_rows_of="", **tables):
    """The server's file has three rows that no device has. A simulation's has the devices' rows."""
    x, y = zip(*([ROWS[name] for name in with_rows_of] or [_rows(3, 50)]), strict=True)
    owners = {"client": np.repeat(list(with_rows_of), list(map(len, y)))} if with_rows_of else {}
    path = folder / f"rows-{with_rows_of}.npz"
    np.savez(path, x=np.concatenate(x), y=np.concatenate(y), x_test=TEST[0], y_test=TEST[1], **owners)
    usual = {"rounds": 2, "model": {"name": "mlp", "hidden": [4]}, "clients": {"per_round": 3}}
    return usual | {"data": {"name": "arrays", "path": str(path)}} | tables


def until(condition):
    give_up = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.001)
    return found


def round_of(request):
    return struct.unpack_from("<I", request, 40)[0]


def model_of(request):
    return np.frombuffer(request, "<f4", offset=168)


def residual_of(reply):
    return np.frombuffer(reply, "<f4", offset=HEAD)


def altered(reply, at, content):
    """With a right checksum, as from a device that is faulty and not a line that is."""
    changed = bytearray(reply)
    changed[at : at + len(content)] = content
    changed[12:16] = struct.pack("<I", zlib.crc32(changed[16:]))
    return bytes(changed)


def weights(result):
    return torch.cat([parameter.detach().flatten() for parameter in result.model.parameters()]).numpy()


class Device:
    """It keeps its state as docs/device-server.md says."""

    def __init__(self, name):
        self.name = name
        self.states = {}

    def train(self, server, request=None, **limits):
        self.request = request or until(lambda: server.request(self.name))
        earlier = [round for round in self.states if round < round_of(self.request)]
        state = self.states[max(earlier)] if earlier else b""
        entropy = np.random.default_rng([round_of(self.request), ord(self.name)]).bytes(32)
        self.visited = library.visit(server.plan, self.request, *ROWS[self.name], state, entropy, **limits)
        return self.visited.reply

    def send(self, server):
        receipt = server.reply(self.name, self.visited.reply)
        if receipt.accepted:
            self.states[round_of(self.request)] = self.visited.state
        return receipt.reason

    def visit(self, server, **limits):
        self.train(server, **limits)
        assert self.send(server) == "accepted"
        return residual_of(self.visited.reply)


def devices(names="abcdef"):
    return [Device(name) for name in names]


def take_part(server, fleet, rounds):
    for _ in range(rounds):
        for device in fleet:
            device.visit(server)
