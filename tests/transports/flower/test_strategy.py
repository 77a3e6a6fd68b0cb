"""The Strategy for Flower apps. Whatever imports Flower is in a `cases_` file, where only loopback exists."""

import importlib
import importlib.metadata
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from isolated import assert_only_loopback, run_cases

import fedkeel
from fedkeel.transports.flower.arrays import ArrayLayout
from fedkeel.transports.flower.experiment import experiment_for

needs_flower = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="flwr")), reason="needs the flower extra"
)


@pytest.mark.slow
@needs_flower
def test_with_flowers_own_messages_and_loop():
    run_cases(Path(__file__).with_name("cases_strategy.py"), timeout=600)


@pytest.mark.cluster
@needs_flower
def test_on_a_real_superlink(tmp_path):
    run_cases(Path(__file__).with_name("cases_superlink.py"), timeout=1500, trace=tmp_path / "trace")
    assert_only_loopback(tmp_path / "trace")


def test_without_the_extra_one_line_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr.app", None)
    with pytest.raises(
        fedkeel.Error, match=r"^fedkeel.flower needs an extra: pip install 'PATH/TO/fedkeel\[flower\]'$"
    ):
        importlib.import_module("fedkeel.flower")


@pytest.mark.parametrize(
    ("algorithm", "settings", "complaint"),
    [
        ("scaffold", {}, "clients train in their own way"),
        (fedkeel.FedProx(), {}, "cannot run 'FedProx'"),
        (type("Own", (fedkeel.FedAvg,), {})(), {}, "cannot run 'Own'"),
        (None, {}, "cannot run"),
        ("fedavg", {"local_lr": 0.1}, "cannot honour local_lr"),
        ("fedavg", {"privacy_noise": 1.0}, "cannot honour privacy_noise"),
        ("fedavg", {"callbacks": [print]}, "cannot honour callbacks"),
        ("fedavg", {"aggregator": lambda updates, trust: 0}, "aggregator <lambda> takes trust"),
        ("fedavg", {"updates_compress": "topk"}, "cannot honour updates_compress"),
        ("fedavg", {"fraction_trian": 0.5}, "Did you mean fraction_train"),
        ("fedavg", {"server_tau": 0.1}, "would be ignored by fedavg"),
        ("fedavg", {"aggregator_name": "krun"}, "Did you mean krum"),
        ("fedavg", {"aggregator_name": "median", "clients_weighting": "size"}, "claiming many rows"),
        ("fedavg", {"clients_weighting": "quality"}, 'should be "size" or "uniform"'),
    ],
)
def test_what_a_server_alone_cannot_do_is_refused(algorithm, settings, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        experiment_for(algorithm, 3, settings, ["fraction_train"])


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["f2", "f4", ">f4", "f8", "i8", "u1", "u4", "?", "c8"]),
            st.lists(st.integers(0, 3), max_size=3),
        )
    )
)
def test_arrays_come_back_from_the_servers_form_as_they_were(kinds):
    rng = np.random.default_rng(0)
    arrays = {str(i): np.asarray(rng.uniform(0, 9, shape)).astype(dtype) for i, (dtype, shape) in enumerate(kinds)}
    arrays |= {"weight": np.ones(2, np.float32), "mask": np.array([0, -np.inf], np.float32)}
    form = ArrayLayout(arrays, [])
    back = form.named(form.model(arrays))
    assert list(back) == list(arrays) and "mask" not in form.layout.names
    for name, array in arrays.items():
        assert back[name].dtype.name == array.dtype.name and np.array_equal(back[name], array)


@pytest.mark.parametrize(
    ("arrays", "buffers", "complaint"),
    [
        ({"w": np.ones(2)}, ["v*"], "matches none of w"),
        ({"w": np.ones(2, int)}, [], "no parameter to train"),
        ({"w": np.array(["a"])}, [], "should hold numbers"),
    ],
)
def test_a_model_that_cannot_be_stepped_is_refused(arrays, buffers, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        ArrayLayout(arrays, buffers)
