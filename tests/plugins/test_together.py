"""Several plugins in one run: the order of their transforms, and the parts that only one may replace."""

from dataclasses import dataclass, replace

import pytest
from transports.sites.in_process import Sites, small

import fedkeel
from fedkeel.config import catalogue, registry
from fedkeel.core.moves import Moves
from fedkeel.core.plugin import Plugin
from fedkeel.core.transform import Codec, Transform
from fedkeel.server.aggregators import MeanAggregator
from fedkeel.transports.sites.client import SiteClient
from support import affine, scalars

PRIVACY = {"noise": 0.01, "clip": 0.5}


class Doubling(Transform):
    def at_server(self, uploads, increments):
        return {name: Moves.of(2 * moves.dense()) for name, moves in uploads.items()}


class Rounding(Codec):
    def at_client(self, uploads, request):
        return {name: Moves.of(moves.dense().round()) for name, moves in uploads.items()}


@pytest.fixture
def install(monkeypatch):
    """Adds the table `[trial]`, whose plugin has these methods."""

    def install(**methods):
        plugin = dataclass(frozen=True, kw_only=True)(type("Trial", (Plugin,), {"name": "trial", **methods}))
        plugins = catalogue.all_plugins() | {"trial": plugin}
        monkeypatch.setattr(catalogue, "all_plugins", lambda: plugins)
        registry.tables.cache_clear()

    yield install
    registry.tables.cache_clear()


@pytest.fixture
def one_round(tmp_path):
    """Each of four clients would move from 0 to 3."""
    path = scalars(tmp_path, [1.0] * 4, [-6.0] * 4)
    return lambda **tables: affine(path, lr=0.5, steps=1, rounds=1, trial={}, **tables).model.item()


def test_a_plugins_codec_comes_after_clipping(install, one_round):
    install(transforms=lambda self: (Rounding(),))
    # Clipped to 1.4 and then rounded. In the other order it would be 1.4.
    assert one_round(updates={"clip": 1.4}) == pytest.approx(1.0)


def test_no_transform_can_undo_the_clipping_of_privacy(install, one_round):
    install(transforms=lambda self: (Doubling(),))
    assert one_round(privacy=PRIVACY) == pytest.approx(0.5, abs=0.01)


def test_two_codecs_are_refused(install, one_round):
    install(transforms=lambda self: (Rounding(),))
    with pytest.raises(fedkeel.Error, match="Rounding cannot be used with Float16"):
        one_round(updates={"compress": "float16"})


def test_two_aggregators_are_refused(install, one_round):
    install(plug_in=lambda self, parts, server: replace(parts, aggregator=MeanAggregator()))
    with pytest.raises(fedkeel.Error, match="trial cannot be used with privacy: each replaces the aggregator"):
        one_round(privacy=PRIVACY)


def test_two_clients_for_a_site_are_refused(install, tmp_path):
    install(site_client=classmethod(lambda cls, own, runs, limits: SiteClient))
    with pytest.raises(fedkeel.Error, match="each replaces a site's client"):
        Sites(small(tmp_path, privacy=PRIVACY, trial={}), tmp_path)
