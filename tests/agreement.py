"""Holding a kernel's whole run against the plain loop's."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import fedkeel
from fedkeel.kernels.compiled.kernel import library

needs_compiled = pytest.mark.skipif(library() is None, reason="this installation has no C kernel")
needs_compiler = pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")


def assert_agrees(kernel, model, clients, algorithm="fedavg", **settings):
    dtype = "float32" if kernel in ("compiled", "auto") else "float64"
    settings = {"rounds": 3, "local_batch_size": 4, "dtype": dtype} | settings
    tolerance = 2e-5 if settings["dtype"] == "float32" else 1e-10
    fast, loop = (fedkeel.fit(model, clients, algorithm, engine_kernel=each, **settings) for each in (kernel, "loop"))
    for ours, theirs in zip(*(result.models.values() or [result.model] for result in (fast, loop)), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=tolerance, atol=tolerance)
    for column in ("steps", "loss", "update_norm", "cosine"):
        found = [np.array(result.records[column].to_pylist(), float) for result in (fast, loop)]
        np.testing.assert_allclose(*found, rtol=100 * tolerance, atol=10 * tolerance, err_msg=column)
    return fast


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))
