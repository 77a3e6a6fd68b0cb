"""The Ray engine. Whatever imports Ray is in the `cases_` files, which run where only loopback exists."""

import importlib.metadata
import sys
from pathlib import Path

import pytest
from isolated import assert_only_loopback, run_cases

import fedkeel
from support import experiment_in

HERE = Path(__file__).parent
needs_ray = pytest.mark.skipif(not any(importlib.metadata.distributions(name="ray")), reason="needs the ray extra")


@needs_ray
@pytest.mark.slow
def test_a_private_ray_gives_the_same_result_and_calls_only_loopback(tmp_path):
    run_cases(HERE / "cases_private.py", timeout=300, trace=tmp_path / "trace")
    assert_only_loopback(tmp_path / "trace")


@needs_ray
@pytest.mark.slow
def test_what_ray_is_asked_for():
    run_cases(HERE / "cases_session.py", timeout=300)


@needs_ray
@pytest.mark.cluster
def test_every_feature_on_stand_in_actors():
    run_cases(HERE / "cases_features.py", timeout=600)


@needs_ray
@pytest.mark.cluster
def test_a_cluster_of_two_nodes(tmp_path):
    run_cases(HERE / "cases_cluster.py", "-xrP", "--durations=0", timeout=1800, trace=tmp_path / "trace")
    assert_only_loopback(tmp_path / "trace")


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.actor", None)


def test_without_the_extra_one_line_says_how_to_get_it(tmp_path, without_ray):
    with pytest.raises(fedkeel.Error, match=r"^The ray engine needs an extra: pip install 'PATH/TO/fedkeel\[ray\]'$"):
        fedkeel.run(experiment_in(tmp_path, engine={"name": "ray"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("address", ["", "head", "ray://head:10001", "head:0", "head:65536", "a b:1", "local", "h:1\n"])
def test_an_address_is_a_host_and_a_port(tmp_path, without_ray, address):
    with pytest.raises(fedkeel.Error, match=r"engine\.address should be"):
        fedkeel.run(experiment_in(tmp_path, engine={"name": "ray", "address": address}))


def test_the_local_engine_takes_no_address(tmp_path):
    with pytest.raises(fedkeel.Error, match=r"engine\.address is not a key of local"):
        fedkeel.run(experiment_in(tmp_path, engine={"address": "auto"}))
