import doctest
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import fedkeel
from fedkeel import ondevice
from fedkeel.examples.device_step import Device, sample_patch
from fedkeel.ondevice import ProximalSolver, library


@pytest.fixture(autouse=True, scope="module", params=["runtime", "no compiler"])
def installation(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "no compiler":
            patch.setattr(library, "library", lambda: None)
        yield


def problem(rows=128, features=128, seed=0):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((rows, features)) / features**0.5
    return matrix, rng.standard_normal(features), rng.standard_normal(rows)


def minimiser(matrix, lam, v, u):
    """As a least-squares problem, which forms neither the normal equations nor an inverse."""
    return np.linalg.lstsq(np.vstack([np.eye(len(v)), lam**0.5 * matrix]), np.concatenate([v, -(lam**0.5) * u]))[0]


def test_the_docstrings_case():
    assert doctest.testmod(ondevice) == (0, 1)


@given(
    st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.01, 1, 30, 200]), st.sampled_from([1e-9, 1e-5, 1, 1e6])
)
def test_the_reported_error_bounds_the_true_one(rows, features, lam, scale):
    matrix, v, u = problem(rows, features, rows)
    solution = ProximalSolver(matrix, lam, block=7).solve(scale * v, scale * u)
    error = np.linalg.norm(solution.z - scale * minimiser(matrix, lam, v, u)) / np.linalg.norm(solution.z)
    assert error <= solution.error * (1 + 1e-5) <= 1e-2


def test_an_ordinary_problem_is_solved_in_float16_whole_or_in_blocks():
    matrix, v, u = problem()
    whole, blocks = (ProximalSolver(matrix, 1, block=block).solve(v, u) for block in (None, 32))
    assert not whole.degraded and not blocks.degraded
    assert np.array_equal(whole.z, blocks.z)
    assert np.array_equal(whole.z, whole.z.astype(np.float16))
    np.testing.assert_allclose(whole.z, minimiser(matrix, 1, v, u), atol=3e-3)


@pytest.mark.parametrize(
    ("scale", "lam", "tolerance"),
    [(1e5, 1, 1e-2), (1e-9, 1, 1e-2), (1, 1, 1e-5), (1, 2000, 1e-2)],
    ids=["overflow", "underflow", "tight", "stiff"],
)
def test_float32_takes_over_and_says_so(scale, lam, tolerance):
    matrix, v, u = problem()
    solution = ProximalSolver(matrix, lam, tolerance=tolerance).solve(scale * v, scale * u)
    assert solution.degraded
    np.testing.assert_allclose(solution.z / scale, minimiser(matrix, lam, v, u), atol=tolerance / 2)


def test_a_fallback_does_not_last():
    matrix, v, u = problem()
    solver = ProximalSolver(matrix, 1)
    assert [solver.solve(scale * v, 0 * u).degraded for scale in (1e5, 1, 0)] == [True, False, False]


@pytest.mark.parametrize(("lam", "used"), [(9999, 9999), (10_000, 8000), (15_000, 9600), (19_000, 9728)])
def test_the_guard_lowers_lam_up_to_three_times(lam, used):
    # The condition number is 1 + lam.
    solver = ProximalSolver(np.diag([1, 0]), lam)
    assert (solver.lam, solver.condition) == pytest.approx((used, used + 1))
    assert solver.solve([1, 0], [0, 0]).z[0] == pytest.approx(1 / (1 + used), rel=1e-2)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"lam": 20_000}, r"lowered from 20000 to 10240\. Use a lam under 9999,"),
        ({"lam": 0}, "lam should be a positive number"),
        ({"lam": float("nan")}, "lam should be a positive number"),
        ({"lam": "1"}, "lam should be a positive number"),
        ({"block": 0}, "block should be"),
        ({"block": 1.5}, "block should be"),
        ({"tolerance": 1e-12}, "Even float32"),
        ({"matrix": [1, 2]}, "rows and columns"),
        ({"matrix": [[1, 2], [3]]}, "real numbers"),
        ({"matrix": [[1j, 0], [0, 1]]}, "real numbers"),
        ({"matrix": [[1, 0], [np.inf, 1]]}, r"first at \[1, 0\]"),
        ({"matrix": [[1e200, 0], [0, 1]]}, "overflows"),
        ({"matrix": np.ones((1, 4097))}, "4,096 at most"),
        ({"v": [1, 2, 3]}, r"v should have the shape \(2,\)"),
        ({"u": [np.nan, 0]}, "u holds NaN"),
        ({"v": [1e39, 0]}, "range of float32"),
        ({"v": [1e-200, 0]}, "range of float32"),
    ],
)
def test_bad_input_is_named(changes, complaint):
    given = {"matrix": np.diag([1, 0]), "lam": 1, "v": [0.1, 0.3], "u": [0, 0]} | changes
    v, u = given.pop("v"), given.pop("u")
    with pytest.raises(fedkeel.Error, match=complaint):
        ProximalSolver(**given).solve(v, u)


def test_working_memory_is_under_2_mb_at_128_features():
    matrix, v, u = problem()
    tracemalloc.start()
    try:
        assert ProximalSolver(matrix, 1, block=32).solve(1e5 * v, u).degraded
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


def test_the_examples_step_matches_torch_and_the_exact_solution():
    device, patch = Device("a", 1), sample_patch()
    hidden = torch.from_numpy(patch).permute(2, 0, 1)
    for filters in device.filters:
        hidden = functional.conv2d(hidden, torch.from_numpy(filters).permute(3, 0, 1, 2), stride=2, padding=1).relu()
    v, _, blend = device.step(patch)
    np.testing.assert_allclose(v, hidden.mean((1, 2)), atol=1e-5)
    np.testing.assert_allclose(blend, (v + minimiser(device.matrix, 1, v, device.u)) / 2, atol=2e-3)
    assert np.array_equal(device.u, Device("a", 2).u)
    assert not np.array_equal(device.u, Device("b", 1).u)


def test_the_example_runs_without_torch():
    code = "import sys; sys.modules['torch'] = None; from fedkeel.examples.device_step import main; main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Solved in float16" in done.stdout, done.stderr
