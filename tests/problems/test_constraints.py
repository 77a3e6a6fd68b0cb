"""Projections against a general solver, and the sets that are refused."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import fedkeel
from fedkeel.core.layout import Layout
from fedkeel.problems.constraints import Ball, Box, Orthant, Simplex, domain_of, select

D = 5
LAYOUT = Layout(("x",), ((D,),))
CUT = [-1.0, 0.05, -0.3, 0.1, 0.0], [0.2, 0.9, 0.5, 0.1, 2.0]
INSIDE_BALL = {"type": "ineq", "fun": lambda y: 0.49 - y @ y}
SUMS = {"type": "eq", "fun": lambda y: y.sum() - 1.5}
SETS = {
    "box": ([Box(lower=CUT[0], upper=CUT[1])], list(zip(*CUT, strict=True)), []),
    "ball": ([Ball(radius=0.7)], None, [INSIDE_BALL]),
    "ball in the orthant": ([Ball(radius=0.7), Orthant()], [(0, None)] * D, [INSIDE_BALL]),
    "cut ball": ([Ball(radius=0.7), Box(lower=CUT[0], upper=CUT[1])], list(zip(*CUT, strict=True)), [INSIDE_BALL]),
    "simplex": ([Simplex(total=1.5)], [(0, None)] * D, [SUMS]),
    "cut simplex": (
        [Box(lower=CUT[0], upper=CUT[1]), Simplex(total=1.5)],
        [(max(low, 0), high) for low, high in zip(*CUT, strict=True)],
        [SUMS],
    ),
    "scattered blocks": (
        [Simplex(on=["x[:1]", "x[3:]"], total=1.5), Ball(on="x[1:3]", radius=0.7)],
        [(0, None), (None, None), (None, None), (0, None), (0, None)],
        [
            {"type": "eq", "fun": lambda y: y[[0, 3, 4]].sum() - 1.5},
            {"type": "ineq", "fun": lambda y: 0.49 - y[1:3] @ y[1:3]},
        ],
    ),
}
# Tenths, so that ties and points on a boundary come up.
vectors = st.lists(st.integers(-20, 20), min_size=D, max_size=D).map(lambda tenths: np.array(tenths) / 10)


def domain(name):
    return domain_of(LAYOUT, torch.zeros(0).double(), {str(i): c for i, c in enumerate(SETS[name][0])}, [])


def assert_feasible(name, y):
    _, bounds, others = SETS[name]
    for value, (low, high) in zip(y, bounds or [], strict=False):
        assert (low is None or value >= low - 1e-12) and (high is None or value <= high + 1e-12)
    for other in others:
        assert other["fun"](y) >= -1e-12 and (other["type"] == "ineq" or other["fun"](y) <= 1e-12)


def least(name, objective):
    _, bounds, others = SETS[name]
    return minimize(objective, np.full(D, 0.1), method="SLSQP", bounds=bounds, constraints=others, tol=1e-11).fun


@pytest.mark.parametrize("name", SETS)
@settings(max_examples=6)
@given(point=vectors, l1=vectors)
def test_projection_and_prox_are_as_good_as_a_general_solvers(name, point, l1):
    both, l1 = torch.tensor(np.stack([point, -point])), np.abs(l1) / 3
    nearest, shrunk = domain(name).project(both)[0].numpy(), domain(name).prox(both, torch.tensor(l1))[0].numpy()
    assert np.array_equal(both[0], point)
    for found, weights in ((nearest, 0 * l1), (shrunk, l1)):

        def objective(y, weights=weights):
            return np.square(y - point).sum() / 2 + weights @ np.abs(y)

        assert_feasible(name, found)
        assert objective(found) <= least(name, objective) + 1e-6


@pytest.mark.parametrize("name", SETS)
def test_the_lowest_point_of_a_slope(name):
    for slope in np.random.default_rng(0).standard_normal((4, D)):
        found = domain(name).lowest(torch.tensor(slope), torch.zeros(D)).numpy()
        assert_feasible(name, found)
        assert slope @ found == pytest.approx(least(name, slope.__matmul__), abs=1e-6)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_projection_hides_no_overflow(name, bad):
    found = domain(name).project(torch.tensor([[bad, 0, 0, 0, 0], [0.0] * D]))
    assert found.isfinite().all(1).tolist() == [False, True]


def test_patterns_pick_parameters_modules_and_ranges():
    layout = Layout(("body.weight", "body.bias", "bodyguard", "adversary.w"), ((2, 2), (1,), (1,), (2,)))
    picks = {None: "11111100", "body": "11111000", "*.bias": "00001000", "*.w*[1:2]": "01000001"}
    for on, expected in picks.items():
        assert "".join(str(int(bit)) for bit in select(layout, on, "on")) == expected


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([{"name": "box", "lower": 1, "upper": 0}], r"constraints\[1\] leaves an empty set: number 0 of x"),
        ([{"name": "nonnegative"}, {"name": "box", "upper": -1, "on": "x[2:]"}], r"\[2\] leaves an empty.*number 2"),
        ([{"name": "simplex"}, {"name": "box", "upper": 0.2}], "empty set.*sum runs from 0 to 0.8"),
        ([{"name": "ball"}, {"name": "box", "lower": 1}], "empty set.*norm is at least 2"),
        ([{"name": "ball", "radius": 0}], "radius should be greater than 0"),
        ([{"name": "ball"}, {"name": "simplex", "on": "x[1:]"}], r"overlaps constraints\[1\]"),
        ([{"name": "ball", "on": "y"}], "matches no parameter.*are: x"),
        ([{"name": "ball", "on": "x[2:9]"}], "no range within the 4 numbers"),
        ([{"name": "ball", "on": "x[2:2]"}], "no range"),
        ([{"name": "box", "lower": [0, 1]}], "2 bounds for 4 numbers"),
        ([{"name": "box"}], "lower is required"),
        ([{"name": "simplx"}], "Did you mean simplex"),
        ({"name": "ball"}, r"\[\[constraints\]\]"),
        ({"constraints": [{"name": "ball"}], "rates": {"x[2:]": 2}}, r"rates differ within constraints\[1\]"),
        ({"rates": {"x": 0}}, "rates.x should be a factor"),
        ({"rates": {"adversary": 2}}, "matches no parameter"),
        ({"game": {"name": "worst"}}, "would be ignored"),
    ],
)
def test_refused_before_training(tables, message, tmp_path):
    tables = tables if isinstance(tables, dict) and "name" not in tables else {"constraints": tables}
    with pytest.raises(fedkeel.Error, match=message):
        fedkeel.run({"rounds": 1, "data": {"name": "bilinear", "size": 2}} | tables, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
