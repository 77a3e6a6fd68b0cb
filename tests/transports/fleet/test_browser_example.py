"""`python -m fedkeel.examples.browser`, on loopback, with tabs of a real Chromium as its devices."""

import http.client
import importlib.util
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from transports.fleet.fleets import model_of, residual_of, round_of, weights

import fedkeel
from fedkeel.examples.browser import strokes, wasm

ROUNDS = 14
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def test_the_webassembly_is_refused_in_words_without_clang_or_if_it_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FEDKEEL_CACHE", str(tmp_path))
    with pytest.raises(fedkeel.Error, match=r"no clang on the PATH.*apt install.*--wasm"):
        wasm.found_or_built(None)
    with pytest.raises(fedkeel.Error, match="is not a WebAssembly file"):
        wasm.found_or_built(tmp_path / "absent.wasm")


@pytest.fixture
def example(tmp_path):
    """The example's process and its address."""
    lacking = [name for name in ("playwright", "starlette", "uvicorn") if not importlib.util.find_spec(name)]
    lacking += [tool for tool in ("clang-14", "wasm-ld-14", CHROMIUM or "chromium") if not shutil.which(tool)]
    if lacking:
        (pytest.fail if os.environ.get("FEDKEEL_CROSS") == "required" else pytest.skip)(f"needs {lacking[0]}")
    settings = f"rounds={ROUNDS}", "engine.deadline=0.6", "engine.quorum=2", "local.epochs=3"
    command = [sys.executable, "-m", "fedkeel.examples.browser", "--port=0", f"--out={tmp_path / 'run'}"]
    with subprocess.Popen([*command, *(f"--set={each}" for each in settings)], stdout=subprocess.PIPE) as process:
        try:
            yield process, re.search(r"http://(127\.0\.0\.1:\d+)/", process.stdout.readline().decode())[1]
        finally:
            process.kill()


def post(host, path, body=None, **headers):
    with closing(http.client.HTTPConnection(host, timeout=60)) as connection:
        connection.request("POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def check_the_back_ends_guards(host):
    token = json.loads(post(host, "/join")[1])["token"]
    own = {"Authorization": f"Bearer {token}"}
    assert post(host, "/request")[0] == post(host, "/request", Authorization=f"Bearer x{token}é")[0] == 401
    assert post(host, "/join", Host="another-site.test")[0] == 400
    assert post(host, "/reply", bytes(10_000), **own)[0] == 413
    assert json.loads(post(host, "/reply", b"FKDR", **own)[1])["reason"] == "truncated"


@pytest.mark.slow
def test_three_tabs_train_one_model_while_one_is_closed_with_a_request_in_hand(example, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    process, host = example
    check_the_back_ends_guards(host)
    troubles, replies, first_models, held = [], {}, [], []
    expect.set_options(timeout=120_000)

    def carry(route):
        """It notes all that passes, and keeps the replies of the tab that is to be closed from round 4 on."""
        call = route.request
        if not call.url.startswith(f"http://{host}/"):
            troubles.append(call.url)
            return route.abort()
        device = call.headers.get("authorization", "").removeprefix("Bearer ").partition(".")[0]
        if call.url.endswith("/request") and len(ids) < 3:
            return route.fulfill(status=204)
        if call.url.endswith("/request") and not first_models:
            response = route.fetch()
            first_models.append(response.body())
            return route.fulfill(response=response)
        if call.url.endswith("/reply"):
            if device == ids[2] and round_of(call.post_data_buffer) >= 4:
                return held.append(round_of(call.post_data_buffer))
            replies[round_of(call.post_data_buffer), device] = call.post_data_buffer
        return route.continue_()

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM).new_context(viewport={"width": 760, "height": 760})
        ids = []
        browser.route("**/*", carry)
        browser.on("weberror", lambda error: troubles.append(error.error))
        browser.on("console", lambda message: troubles.append(message.text))
        tabs = [browser.new_page() for _ in range(3)]
        for tab in tabs:
            tab.goto(f"http://{host}/")
            expect(tab.locator("#device")).to_contain_text("tab-")
            ids.append(tab.inner_text("#device"))
        # Closing a tab can let its held reply go, so that waits until the reply's round is over.
        while not (held and any(round > held[0] for round, _ in replies)):
            assert "ended" not in tabs[0].inner_text("#activity")
            tabs[0].wait_for_timeout(100)
        tabs.pop().close()
        tabs[0].screenshot(path=tmp_path / "page.png")
        for tab in tabs:
            expect(tab.locator("#activity")).to_have_text("The run has ended: finished.")
        shown = [tabs[0].inner_text(name) for name in ("#round", "#accuracy", "#accepted")]
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0 and not troubles

    result = fedkeel.load(tmp_path / "run")
    records = result.records.to_pylist()
    accepted = {(row["round"], row["client"]) for row in records if not row["rejected"]}
    assert (result.status, result.summary["clients"], {device for _, device in accepted}) == ("finished", 3, {*ids})
    of_the_closed = [(row["round"], row["reason"]) for row in records if row["client"] == ids[2]]
    assert of_the_closed[-1] == (held[0], "late")
    assert [line["accepted"] for line in result.history[held[0] - 1 :]] == [2] * (ROUNDS - held[0] + 1)
    by_the_first = sum(device == ids[0] for _, device in accepted)
    assert shown == [f"{ROUNDS} of {ROUNDS}", f"{result.final['test_accuracy']:.1%}", str(by_the_first)]
    assert (tmp_path / "run/report.html").exists()

    # The model is the first one, plus each round's mean of what the tabs sent. All have the same number of rows.
    assert {struct.unpack_from("<I", reply, 48)[0] for reply in replies.values()} == {100}
    means = [np.mean([residual_of(replies[key]) for key in accepted if key[0] == r + 1], 0) for r in range(ROUNDS)]
    np.testing.assert_allclose(weights(result), model_of(first_models[0]) + np.sum(means, 0), atol=1e-5)
    x, y = strokes.rows(1500)
    assert (result.model(torch.from_numpy(x[500:])).argmax(1).numpy() == y[500:]).mean() > 0.8
