"""SSF and FedSub, against the papers' steps written out with a dense projector."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedkeel
from fedkeel.core.algorithm import Context
from fedkeel.core.layout import Layout
from support import QUADRATICS, affine, blobs, flat, mlp, quadratics


def subspace(shapes, ratio, draw, projector="orthogonal"):
    layout = Layout(tuple(map(str, range(len(shapes)))), tuple(shapes))
    return Context(1, 0, layout, torch.float64, torch.device("cpu")).subspace(ratio, draw, projector)


def dense(shapes, *arguments):
    drawn = subspace(shapes, *arguments)
    return drawn.project(torch.eye(drawn.wide.size, dtype=torch.float64)).T.numpy()


@given(
    st.lists(st.lists(st.integers(1, 5), max_size=3).map(tuple), min_size=1, max_size=3),
    st.floats(0.01, 1),
    st.sampled_from(["orthogonal", "coordinates"]),
)
def test_rows_are_orthonormal_and_lift_is_the_transpose(shapes, ratio, projector):
    P = dense(shapes, ratio, 0, projector)
    np.testing.assert_allclose(P @ P.T, np.eye(len(P)), atol=1e-12)
    np.testing.assert_allclose(subspace(shapes, ratio, 0, projector).lift(torch.eye(len(P)).double()), P, atol=1e-12)


def test_a_layer_of_a_million_inputs_needs_no_large_matrix():
    drawn = subspace([(2, 1_000_003)], 0.2, 0)
    w = torch.randn(drawn.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert drawn.size == pytest.approx(0.2 * 2_000_006, rel=0.01)
    torch.testing.assert_close(drawn.project(drawn.lift(w)), w)


@pytest.mark.parametrize("projector", ["orthogonal", "coordinates"])
def test_every_direction_gets_its_share(projector):
    mean = np.mean([(P := dense([(10,)], 0.3, draw, projector)).T @ P for draw in range(600)], axis=0)
    np.testing.assert_allclose(mean, 0.3 * np.eye(10), atol=0.07)


@pytest.mark.parametrize("refresh", [1, 3])
def test_ssf_follows_its_three_steps(refresh):
    A, b, p = quadratics()
    algorithm = {"name": "ssf", "ratio": 0.4, "refresh": refresh}
    result = affine(QUADRATICS, algorithm, rounds=10, clients={"per_round": 3, "failure_rate": 0.2}, server={"lr": 0.7})
    x, c, records = np.load(QUADRATICS)["x0"], np.zeros_like(b), result.records.to_pylist()
    for t in range(1, 11):
        P, Pc = (P := dense([b.shape[1:]], 0.4, (t - 1) // refresh)), P @ (p @ c)
        replied = [int(row["client"]) for row in records if row["round"] == t and not row["rejected"]]
        moves = np.zeros((len(replied), len(P)))
        for w, i in zip(moves, replied, strict=True):
            for _ in range(5):
                w -= 0.1 * (P @ (A[i] @ (x + P.T @ w) + b[i]) - P @ c[i] + Pc)
            c[i] += P.T @ (-w / 0.5 - Pc)
        x = x + 0.7 * P.T @ np.average(moves, 0, p[replied]) if replied else x
    np.testing.assert_allclose(result.model, x, atol=1e-12)


def test_fedsub_follows_its_steps():
    A, b, p = quadratics()
    x, m, r = np.load(QUADRATICS)["x0"], b.shape[1], b.shape[1] // 2
    duals = np.zeros((len(b), r))
    for t in range(1, 9):
        Q, following = (dense([(m,)], 0.5, draw).T for draw in (t, t + 1))
        B = np.zeros_like(duals)
        for i in range(len(b)):
            for _ in range(5):
                B[i] -= 0.1 * (r / m * Q.T @ (A[i] @ (x + Q @ B[i]) + b[i]) + duals[i] / 0.5)
        x, duals = x + Q @ (p @ B), (duals + B - p @ B) @ Q.T @ following
    np.testing.assert_allclose(affine(QUADRATICS, {"name": "fedsub", "ratio": 0.5}, rounds=8).model, x, atol=1e-12)


@pytest.mark.parametrize(
    ("algorithm", "per_round"), [(fedkeel.SSF(ratio=1), 2), (fedkeel.FedSub(ratio=1), 4)], ids=repr
)
def test_at_ratio_one_it_is_scaffold(algorithm, per_round):
    ours, scaffold = (
        fedkeel.fit(mlp(), blobs([20] * 4), each, rounds=6, dtype="float64", clients_per_round=per_round)
        for each in (algorithm, fedkeel.Scaffold())
    )
    torch.testing.assert_close(flat(ours.model), flat(scaffold.model), rtol=0, atol=1e-12)


@pytest.mark.parametrize("refresh", [1, 2])
def test_ssf_counts_what_an_absent_client_must_catch_up_on(refresh):
    d, r = 8, 2
    result = affine(QUADRATICS, {"name": "ssf", "ratio": 0.25, "refresh": refresh}, rounds=25, clients={"per_round": 2})
    last_visit, expected = {}, [0] * 25
    for row in result.records.to_pylist():
        t, last = row["round"], last_visit.get(row["client"])
        missed = d if last is None else r * len({(moved - 1) // refresh for moved in range(last, t)})
        expected[t - 1] += 8 * (min(missed, d) + r)
        last_visit[row["client"]] = t
    assert [line["bytes_down"] for line in result.history] == expected
    assert {line["bytes_up"] for line in result.history} == {2 * 2 * r * 8}


@pytest.mark.slow
def test_ssf_trains_a_resnet_on_a_quarter_of_scaffolds_upload():
    ssf, scaffold = (
        fedkeel.run(
            {
                "rounds": rounds,
                "data": {"name": "digits", "test_fraction": 0.7},
                "partition": {"name": "iid", "clients": 3},
                "model": {"name": "resnet", "width": 8, "norm": "group"},
                "local": {"lr": 0.3, "batch_size": 20},
                "algorithm": {"name": name},
            }
        )
        for name, rounds in (("ssf", 15), ("scaffold", 1))
    )
    assert ssf.history[0]["bytes_up"] <= scaffold.history[0]["bytes_up"] / 4
    assert ssf.final["test_accuracy"] > 0.5
