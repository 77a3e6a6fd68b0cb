"""One short run on a private Ray. `test_ray.py` runs this in a namespace, and traces its connections."""

import os
import signal

from isolated import only_inside

only_inside()

import ray
from torch import nn

import fedkeel
from fedkeel.engines.ray import engine
from support import assert_same_bits, blobs, seeded, untimed


def test_fit_moves_to_a_private_ray_and_back_without_a_change(tmp_path, monkeypatch):
    home = os.environ["HOME"]

    class Own(nn.Linear):
        def forward(self, x):
            assert os.environ["HOME"] == home
            return super().forward(x)

    def fit(rounds, **settings):
        shared = {"rounds": rounds, "horizon": 6, "evaluate_every": 2, "local_lr": 0.1}
        return fedkeel.fit(seeded(Own, 6, 3), blobs([12] * 8), "scaffold", **shared, **settings)

    asked, ask = [], engine._Errand.ask
    monkeypatch.setattr(engine, "MOST_SENT_BYTES", 0)
    monkeypatch.setattr(engine._Errand, "ask", lambda *arguments: asked.append(1) or ask(*arguments))
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    fit(2, out=tmp_path)
    fit(4, out=tmp_path, resume=True, engine_name="ray", engine_workers=1)
    assert asked and not ray.is_initialized()
    assert (os.environ["HOME"], signal.getsignal(signal.SIGTERM)) == (home, before[1])
    assert os.environ.keys() == before[0].keys()

    moved, unbroken = fit(6, out=tmp_path, resume=True), fit(6)
    assert_same_bits(moved.model.state_dict(), unbroken.model.state_dict())
    assert untimed(moved.history) == untimed(unbroken.history)
