"""The runtime through its bytes, against closed forms and other implementations."""

import ctypes
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from device_models import needs_runtime
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.ondevice import library
from fedkeel.ondevice.library import Refusal
from fedkeel.transports.devices.format import (
    Ask,
    Kind,
    Layer,
    Method,
    RejectedReply,
    Request,
    read_reply,
    write_plan,
    write_request,
    write_state,
)

pytestmark = needs_runtime

D = 41
PLAN = write_plan([Layer(Kind.LINEAR, (D, 1, 1), (1, 1, 1), weight=0)], "mse", D)
REQUEST = Request(plan=PLAN.id, run=5, key=2**63 + 9, round=3, batch_size=1, steps=1, lr=0.5)
ROW = np.random.default_rng(0).standard_normal(D).astype(np.float32)
ENTROPY = bytes(range(1, 33))


def visit(row=ROW, device=None, **changes):
    """From zero weights and a target of 1, the residual is the row."""
    request = replace(REQUEST, **changes)
    content = write_request(request, *np.zeros((1 + request.method, D)))
    visited = library.visit(PLAN.content, content, row[None], np.ones(1), **{"entropy": ENTROPY} | (device or {}))
    return visited.reply, request


def reply_to(*arguments, **changes):
    content, request = visit(*arguments, **changes)
    return read_reply(content, PLAN, request)


def normals():
    """As the page on the format has them, from OpenSSL's ChaCha20."""
    nonce = struct.pack("<IQI", 0, REQUEST.key, REQUEST.round)
    words = np.frombuffer(Cipher(ChaCha20(ENTROPY, nonce), None).encryptor().update(bytes(8 * (D + 1))), "<u8")
    p, q = (((words >> np.uint64(12)) + 0.5) / 2**52).reshape(-1, 2).T
    return (np.sqrt(-2 * np.log(p)) * [np.cos(2 * np.pi * q), np.sin(2 * np.pi * q)]).T.ravel()[:D]


def test_the_reply_has_the_residual_and_its_figures():
    reply = reply_to()
    assert np.array_equal(reply.residual, ROW) and not reply.degraded and reply.size == 72 + 4 * D
    assert (reply.figures.rows, reply.figures.steps, reply.figures.loss) == (1, 1, 1)
    assert reply.figures.norm == pytest.approx(np.linalg.norm(ROW))
    assert reply_to(steps=0, epochs=3, lr=0.01).figures.steps == 3


@pytest.mark.parametrize(
    ("asked", "own", "clip", "noise"),
    [
        ({"clip": 2}, {}, 2, 0),
        ({"clip": 2, "noise": 0.5}, {}, 2, 0.5),
        ({}, {"most_clip": 1, "least_noise": 3}, 1, 3),
        ({"clip": 2, "noise": 0.5}, {"most_clip": 1, "least_noise": 0.25}, 1, 0.5),
        ({"clip": 0.5, "noise": 0.001}, {"most_clip": 1, "least_noise": 2}, 0.5, 2),
    ],
)
def test_the_stricter_clip_and_noise_hold_and_noise_withholds_the_figures(asked, own, clip, noise):
    content, request = visit(device=own, **asked)
    expected = clip * (ROW / np.linalg.norm(ROW) + noise * normals())
    np.testing.assert_allclose(read_reply(content, PLAN, request).residual, expected, atol=1e-6)
    assert any(content[48:68]) != bool(noise)


def test_under_noise_a_visit_that_overflows_sends_only_noise_and_keeps_its_state():
    np.testing.assert_allclose(reply_to(ROW * 1e30, steps=3, clip=1, noise=1).residual, normals(), atol=1e-6)
    request = replace(REQUEST, method=Method.LIPPAX_ADAPTIVE, clip=1, noise=1)
    state, content = write_state(request, 4, [1, 2, 3, 4, 0]), write_request(request, *np.zeros((2, D)))
    assert library.visit(PLAN.content, content, ROW[None] * 1e30, np.full(1, 1e30), state, ENTROPY).state == state


@given(st.integers(0, 99), st.floats(-9, 6))
def test_float16_is_numpys_where_it_loses_under_a_thousandth_and_otherwise_it_says_degraded(seed, power):
    row = (np.random.default_rng(seed).standard_normal(D) * 10**power).astype(np.float32)
    with np.errstate(over="ignore"):
        half = row.astype(np.float16).astype(float)
    is_safe = np.linalg.norm(half - row) <= 1e-3 * np.linalg.norm(row.astype(float))
    reply = reply_to(row, flags=Ask.HALF_REPLY)
    assert np.array_equal(reply.residual, half if is_safe else row)
    assert (reply.degraded, reply.size) == (not is_safe, 72 + D * (2 if is_safe else 4))


def resealed(content, at=16, value=b""):
    body = (content[:at] + value + content[at + len(value) :])[16:]
    return content[:8] + struct.pack("<II", 16 + len(body), zlib.crc32(body)) + body


def test_what_the_device_refuses():
    good = {"plan": PLAN.content, "request": write_request(REQUEST, ROW), "inputs": ROW[None], "targets": np.ones(1)}
    classes = write_plan([Layer(Kind.LINEAR, (1, 1, 1), (D, 1, 1), weight=0)], "cross_entropy", D)
    labelled = {"plan": classes.content, "request": write_request(replace(REQUEST, plan=classes.id), ROW)}
    state = write_state(REQUEST, 1, [1] * 5)

    def asking(**changes):
        return {"request": write_request(replace(REQUEST, **changes), ROW)}

    cases = [
        *(({"plan": PLAN.content[:size]}, "The plan is") for size in range(len(PLAN.content))),
        *(({"request": good["request"][:size]}, "The request is cut") for size in range(len(good["request"]))),
        *(({"state": state[:size]}, "The state is cut") for size in range(1, len(state))),
        ({"request": resealed(good["request"] + bytes(4))}, "too long"),
        ({"request": PLAN.content}, "is no request"),
        ({"request": b"FKDQ\2" + good["request"][5:]}, "another version"),
        (asking(plan=1), "for another plan"),
        (asking(lr=np.nan), "The request is"),
        (asking(noise=1), "The request is"),
        (asking(clip=1e-300) | {"most_clip": 1, "least_noise": 1, "entropy": ENTROPY}, "The request is"),
        (asking(steps=9) | {"most_steps": 8}, "more steps"),
        *((asking(clip=1, noise=1) | {"entropy": each}, "entropy") for each in (b"", ENTROPY[1:], bytes(32))),
        ({"least_noise": 1}, "An argument"),
        ({"state": write_state(replace(REQUEST, run=6), 1, [1] * 5)}, "another run"),
        ({"inputs": ROW[None, 1:]}, "sizes do not fit"),
        ({"inputs": np.zeros((0, D)), "targets": np.zeros(0)}, "no rows"),
        ({"targets": np.array([np.nan])}, "not finite"),
        *(({"inputs": np.append(ROW[1:], bad)[None]}, "NaN or infinite") for bad in (np.nan, np.inf, -np.inf)),
        ({"inputs": np.ones((1, D), np.uint8)}, "cannot be bytes"),
        *((labelled | {"inputs": np.ones((1, 1)), "targets": np.array([y])}, "A label") for y in (-1, D, 2**32)),
    ]
    for changes, complaint in cases:
        with pytest.raises(Refusal, match=complaint):
            library.visit(**good | changes)


def test_the_server_rejects_by_name():
    content, _ = visit()
    cases = [
        *((content[:size], "truncated") for size in range(len(content))),
        (content + b"\0", "oversized"),
        (resealed(content + bytes(4)), "oversized"),
        (b"<html>", "foreign"),
        (b"FKDR\2" + content[5:], "version"),
        (content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        *((resealed(content, at, b"\1\2"), "foreign") for at in (16, 24, 32)),
        (resealed(content, 40, b"\2"), "stale"),
        (resealed(content[:-4]), "malformed"),
        (visit(flags=Ask.HALF_REPLY)[0], "malformed"),
        (resealed(content, 52, b"\7"), "malformed"),
        (resealed(content, 64, struct.pack("<f", -0.0099)), "malformed"),
    ]
    for given_bytes, reason in cases:
        with pytest.raises(RejectedReply) as rejected:
            read_reply(given_bytes, PLAN, REQUEST)
        assert rejected.value.reason == reason
    with pytest.raises(RejectedReply, match="unprotected"):
        read_reply(content, PLAN, replace(REQUEST, clip=1, noise=1))


@given(st.integers(16, 80), st.binary(max_size=9), st.integers(16, 72 + 4 * D))
def test_any_reply_with_a_right_checksum_is_read_or_rejected(at, value, size):
    content = resealed(visit()[0], at, value)
    for changed in content, resealed(content[:size]):
        try:
            assert read_reply(changed, PLAN, REQUEST).residual.shape == (D,)
        except RejectedReply as rejected:
            assert rejected.reason != "damaged"


@pytest.mark.parametrize(("rows", "lam", "scale"), [(30, 1, 1), (7, 3, 1e6), (7, 5500, 1), (7, 1e5, 1)])
def test_a_device_prepares_and_solves_the_proximal_problem_by_itself(rows, lam, scale):
    runtime, rng, d = library.library(), np.random.default_rng(0), 20
    matrix, v, u = rng.standard_normal((rows, d)) / d**0.5, scale * rng.standard_normal(d), rng.standard_normal(rows)
    systems = {each: np.eye(d) + each * matrix.T @ matrix for each in lam * 0.8 ** np.arange(4)}
    used = next((each for each, system in systems.items() if np.linalg.cond(system) <= 1e4), None)
    solver, block = (
        library.Proximal(matrix.ctypes.data, rows, d, lam),
        np.empty(runtime.fedkeel_proximal_memory(d) // 8),
    )
    status = runtime.fedkeel_proximal_prepare(ctypes.byref(solver), block.ctypes, ctypes.c_size_t(block.nbytes))
    if used is None:
        assert b"condition number" in runtime.fedkeel_explain(status)
        return
    assert (status, solver.lam, solver.condition) == pytest.approx((0, used, np.linalg.cond(systems[used])))
    z, error, degraded = np.empty(d, np.float32), ctypes.c_double(), ctypes.c_uint32()
    results = z.ctypes, ctypes.byref(error), ctypes.byref(degraded)
    assert runtime.fedkeel_proximal_solve(ctypes.byref(solver), v.ctypes, u.ctypes, 1e-2, *results) == 0
    exact = np.linalg.solve(systems[used], v - used * u @ matrix)
    assert np.linalg.norm(z - exact) / np.linalg.norm(z) <= error.value * (1 + 1e-5) <= 1e-2
    assert degraded.value == (lam > 1)
