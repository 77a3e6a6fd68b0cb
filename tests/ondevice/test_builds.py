"""The exported sources, built for other machines and under sanitizers. Each target is compiled in one test only.

With FEDKEEL_CROSS=required, a missing tool is a failure and not a reason to skip.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from device_models import assert_same_training, built, clients_of, needs_runtime

import fedkeel
from fedkeel.ondevice import library

pytestmark = [pytest.mark.slow, needs_runtime]

LARGEST_LIBRARY = 200_000
UNDER_WASI = """
const { WASI } = require("node:wasi");
const wasi = new WASI({ version: "preview1", args: process.argv.slice(1), preopens: { ".": "." } });
const compiled = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(compiled, { wasi_snapshot_preview1: wasi.wasiImport }));
"""
AS_IN_A_BROWSER = """
import { readFileSync, writeFileSync } from "node:fs";
import { Device } from "./fedkeel.mjs";

const read = (name) => new Uint8Array(readFileSync(name));
const device = await Device.load(read("fedkeel.wasm"), read("plan"));
const rows = [new Float32Array(read("inputs").buffer), new Int32Array(read("targets").buffer)];
const failure = (...given) => { try { device.visit(...given); } catch (error) { return error.status ?? error.name; } };
const failures = [
  failure(read("request").slice(0, -1), ...rows),
  failure(read("request"), ...rows, { mostSteps: 1 }),
  failure(read("request"), rows[0], [0, 1]),
  ...[{ least_noise: 1, most_clip: 1 }, { leastNoise: null }, { mostSteps: 2 ** 32 }, read("state")].map((options) =>
    failure(read("request"), ...rows, options)),
];
const noised = device.visit(read("request"), ...rows, { mostClip: 1, leastNoise: 1 }).reply;
const { reply, state } = device.visit(read("request"), ...rows, { state: read("state") });
writeFileSync("reply", reply);
writeFileSync("state", state);
writeFileSync("facts", JSON.stringify({ failures, flags: noised[44], model: device.model }));
"""


def require(*tools):
    if lacking := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("FEDKEEL_CROSS") == "required" else pytest.skip)(f"needs {lacking[0]}")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    model, shape = built("mlp")
    fedkeel.fit(model, clients_of(shape), rounds=1).export(tmp_path / "out", "device")
    return tmp_path / "out"


def assert_trains_as_the_simulation(folder, monkeypatch, *command):
    """Every visit of two runs goes through the program, by way of files."""
    programs = []

    def visit(plan, request, inputs, targets, state=b"", entropy=b""):
        targets = targets.astype(np.float32 if targets.dtype.kind == "f" else np.int32)
        contents = {"plan": plan, "request": request, "inputs": inputs.tobytes(), "targets": targets.tobytes()}
        for name, content in (contents | {"state": state}).items():
            (folder / name).write_bytes(content)
        programs.append(run(folder, *command, *contents, "reply", "state"))
        return library.Visited((folder / "reply").read_bytes(), (folder / "state").read_bytes(), 0)

    # The plan's trial, in another module, still runs in this process.
    monkeypatch.setattr(
        "fedkeel.transports.devices.transport.library", SimpleNamespace(**vars(library) | {"visit": visit})
    )
    model, shape = built("every layer")
    clients = clients_of(shape, [11])
    assert_same_training(model, clients, "lippax_adaptive", rounds=5, server_lr=1.0, algorithm_decay=0.1)
    assert_same_training(model, clients, "fedprox", rounds=1, algorithm_mu=0.5, local_momentum=0.5)
    assert len(programs) == 6


def test_the_readmes_lines_build_the_example_and_it_trains_as_the_simulation(folder, monkeypatch):
    require("cc")
    build, use = re.search(r"```sh\n(.*)\n(.*)\n```", (folder / "README.md").read_text()).groups()
    run(folder, *shlex.split(build), "-Wall", "-Werror")
    assert "Trained on 4 rows" in run(folder, *shlex.split(use))
    assert_trains_as_the_simulation(folder, monkeypatch, "./example")


def test_with_wider_vectors(folder, monkeypatch):
    require("cc")
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs a processor with AVX2")
    run(folder, "cc", "-O1", "-mavx2", "-mfma", "example.c", "fedkeel.c", "-lm", "-o", "example")
    assert_trains_as_the_simulation(folder, monkeypatch, "./example")


def test_on_arm(folder, monkeypatch):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    run(folder, "aarch64-linux-gnu-gcc", "-O3", "-c", "fedkeel.c")
    assert (folder / "fedkeel.o").stat().st_size < LARGEST_LIBRARY
    run(folder, "aarch64-linux-gnu-gcc", "-static", "example.c", "fedkeel.o", "-lm", "-o", "example")
    assert_trains_as_the_simulation(folder, monkeypatch, "qemu-aarch64", "example")


def test_as_webassembly_under_wasi_and_as_a_browser_loads_it(folder, monkeypatch):
    require("clang-14", "wasm-ld-14", "node")
    clang = partial(run, folder, "clang-14", "--target=wasm32-wasi", "-O3", "-msimd128")
    clang("-c", "fedkeel.c")
    clang("example.c", "fedkeel.o", "-o", "example.wasm")
    assert_trains_as_the_simulation(folder, monkeypatch, "node", "-e", UNDER_WASI, "example.wasm")
    clang("-mexec-model=reactor", "-s", "fedkeel.o", "-o", "fedkeel.wasm")
    assert (folder / "fedkeel.wasm").stat().st_size < LARGEST_LIBRARY
    (folder / "page.mjs").write_text(AS_IN_A_BROWSER)
    # Node 18, which Debian has, keeps the browsers' global `crypto` behind this flag.
    assert_trains_as_the_simulation(folder, monkeypatch, "node", "--experimental-global-webcrypto", "page.mjs")
    facts = json.loads((folder / "facts").read_text())
    assert (facts["failures"], facts["flags"], facts["model"]["inputs"]) == ([4, 13, *["TypeError"] * 5], 12, 144)


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="reads an x86-64 ELF file")
def test_the_library_is_small_and_needs_only_arithmetic_and_has_no_variables():
    require("nm")
    path = Path(library.library()._name)
    assert path.stat().st_size < LARGEST_LIBRARY
    symbols = [line.split()[-2:] for line in run(path.parent, "nm", path).splitlines()]
    needed = {name.partition("@")[0] for kind, name in symbols if kind == "U"}
    arithmetic = r"(erf|exp|expm1|log|log1p|pow|sqrt|sin|cos|sincos|tanh|fmax)f?"
    assert "expf" in needed
    assert not [name for name in needed if not re.fullmatch(rf"{arithmetic}|(__)?mem\w+|__stack_chk_fail", name)]
    of_the_toolchain = r"_.*|completed\.\d+"
    assert not [name for kind, name in symbols if kind in "bBdDC" and not re.fullmatch(of_the_toolchain, name)]


def test_nothing_that_it_is_given_makes_it_misbehave(folder):
    require("gcc")
    if not Path(run(folder, "gcc", "-print-file-name=libasan.so").strip()).is_absolute():
        pytest.skip("needs GCC's libasan")
    checks = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    run(folder, "gcc", "-O0", "-g", *checks, "-I.", Path(__file__).with_name("fuzz.c"), "-lm", "-o", "fuzz")
    cases = 4000 * int(os.environ.get("FEDKEEL_FUZZ", 1))
    *lines, block = run(folder, "env", "ASAN_OPTIONS=detect_leaks=0", "./fuzz", str(cases)).splitlines()
    visits, solves = np.array([line.split() for line in lines], int).T
    # Every status came, and many cases got as far as training.
    assert visits[:15].all() and solves[15:18].all() and visits[18:].all(), lines
    assert min(visits[0], solves[0]) > cases / 5, lines
    assert block == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )
