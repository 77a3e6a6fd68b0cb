"""One short run on a private Ray. `test_ray.py` runs this in a namespace, and traces its connections."""

import os
import signal
import tempfile
from pathlib import Path

from isolated import only_inside

only_inside()

import pytest
import ray
from torch import nn

import fedkeel
from fedkeel.transports.ray import session, transport
from support import assert_same_bits, blobs, seeded, untimed


@pytest.fixture
def ray_tmpdir(monkeypatch):
    """pytest's own folders have paths too long for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


def test_a_ray_tmpdir_that_is_too_long_is_named(ray_tmpdir, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(ray_tmpdir / ("long" * 20)))
    with pytest.raises(fedkeel.Error, match="Set RAY_TMPDIR to a shorter path"), session.session(None, 1, "cpu"):
        pass


def test_fit_moves_to_a_private_ray_and_back_without_a_change(tmp_path, monkeypatch, ray_tmpdir):
    home = os.environ["HOME"]

    class Own(fedkeel.Scaffold):
        def client(self, local, mine, message):
            assert os.environ["HOME"] == home
            return super().client(local, mine, message)

    def fit(rounds, **settings):
        shared = {"rounds": rounds, "horizon": 6, "evaluate_every": 2, "local_lr": 0.1}
        return fedkeel.fit(seeded(nn.Linear, 6, 3), blobs([12] * 8), Own(), **shared, **settings)

    def sockets():
        return len(list(ray_tmpdir.glob("*/session_2*/sockets/raylet")))

    asked, ask = [], transport._FitTask.ask
    monkeypatch.setattr(transport, "MOST_SENT_BYTES", 0)
    monkeypatch.setattr(transport._FitTask, "ask", lambda *arguments: asked.append(sockets()) or ask(*arguments))
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    fit(2, out=tmp_path)
    fit(4, out=tmp_path, resume=True, engine_name="ray", engine_workers=1)
    assert set(asked) == {1} and not ray.is_initialized() and not list(ray_tmpdir.iterdir())
    assert (os.environ["HOME"], signal.getsignal(signal.SIGTERM)) == (home, before[1])
    assert os.environ.keys() == before[0].keys()

    moved, unbroken = fit(6, out=tmp_path, resume=True), fit(6)
    assert_same_bits(moved.model.state_dict(), unbroken.model.state_dict())
    assert untimed(moved.history) == untimed(unbroken.history)
