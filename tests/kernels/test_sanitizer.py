"""The C kernels, built with AddressSanitizer and UndefinedBehaviorSanitizer, on seeded random networks."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
from descents import OPTIMISERS, assert_is_torch_optim
from torch import nn
from zoo import Forward

import fedkeel
from fedkeel.kernels.compiled import kernel
from fedkeel.kernels.graph import compiler
from support import blobs, mlp

ROOT = Path(__file__).parents[2]
NETWORKS = 30
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


@pytest.mark.slow
def test_the_c_code_stays_within_its_memory(tmp_path):
    if not (gcc := shutil.which("gcc")) or sys.platform != "linux":
        pytest.skip("needs GCC on Linux")
    runtimes = [
        subprocess.check_output([gcc, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(Path(runtime).is_absolute() for runtime in runtimes):
        pytest.skip("needs GCC's libasan")
    extension, _ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    flags = [*extension["extra-compile-args"], "-O0", "-g", *SANITIZERS]
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        # GCC splits the vectors of 16, so that build is tested here too.
        flags.append('-DINSTRUCTIONS="avx2,fma"')
    include = f"-I{sysconfig.get_path('include')}"
    built = tmp_path / "checked.so"
    command = [gcc, "-shared", "-fPIC", include, *flags, *extension["sources"], "-lm", "-o", built]
    subprocess.run(command, cwd=ROOT, check=True)
    # Python frees little at exit. The C++ runtime must be there from the start for exceptions to be intercepted.
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    # The graph kernel compiles as it runs.
    environment |= {"CC": f"{gcc} {' '.join(SANITIZERS)}", "FEDKEEL_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, __file__, built], env=environment, capture_output=True, text=True)
    if done.stdout.strip() == "unsupported":
        pytest.skip("this processor cannot run the C kernels")
    assert (done.returncode, done.stdout.split()) == (0, ["compiled", "compiled", "graph"] * (NETWORKS // 3)), (
        done.stderr
    )


def dense(rng):
    widths = [rng.choice([1, 3, 15, 16, 17, 33, 70, 203]) for _ in range(rng.randint(1, 3))]
    layers = [
        layer
        for pair in pairwise(widths)
        for layer in (nn.Linear(*pair, bias=rng.random() < 0.8), nn.ReLU(), nn.Dropout(rng.choice([0, 0.3])))
    ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 3)), (widths[0],)


def convolution(rng, channels, out):
    size, stride, padding, dilation = (
        (rng.randint(*span), rng.randint(*span)) for span in ((1, 3), (1, 2), (0, 2), (1, 2))
    )
    return nn.Conv2d(channels, out, size, stride, padding, dilation)


def convolutional(rng):
    channels = [rng.choice([1, 2, 3, 8, 17]) for _ in range(3)]
    first = convolution(rng, *channels[:2]), nn.MaxPool2d(rng.randint(1, 2), rng.randint(1, 2)), nn.ReLU()
    model = nn.Sequential(*first, convolution(rng, *channels[1:]), nn.Flatten(), nn.LazyLinear(3))
    return model, (channels[0], rng.randint(26, 31), rng.randint(26, 31))


def residual_or_recurrent(rng):
    if rng.random() < 0.4:
        lstm = nn.LSTM(inputs := rng.randint(1, 19), width := rng.choice([16, 32]), rng.randint(1, 2), batch_first=True)
        model = Forward(lambda m, x: m.out(m.lstm(x)[0][:, -1]), lstm=lstm, out=nn.Linear(width, 3))
        return model, (rng.randint(1, 7), inputs)
    channels, width = rng.randint(1, 4), rng.choice([2, 6, 16, 18])
    norm = nn.BatchNorm2d(width) if rng.random() < 0.5 else nn.GroupNorm(2, width)
    inner = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), norm)
    stem = nn.Sequential(convolution(rng, channels, width), nn.ReLU(), nn.MaxPool2d(2, padding=rng.randint(0, 1)))
    model = Forward(
        lambda m, x: m.out((m.inner(h := m.stem(x)) + h).relu().mean((2, 3))),
        stem=stem,
        inner=inner,
        out=nn.Linear(width, 3),
    )
    return model, (channels, rng.randint(12, 17), rng.randint(12, 17))


def check_optimisers(library, widths):
    for seed, (optimiser, library.train) in enumerate(product(["sgd", "sgd", *OPTIMISERS], widths)):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        channels, filters, inputs = rng.choice([1, 3, 17]), rng.choice([5, 19, 40]), rng.randint(130, 330)
        pooled = nn.Conv2d(channels, filters, 3, padding=rng.randint(0, 1)), nn.ReLU(), nn.MaxPool2d(2)
        below = [nn.Conv2d(channels, channels, 1)] * rng.randint(0, 1)
        model = nn.Sequential(*below, *pooled, nn.Flatten(), nn.LazyLinear(3))
        model(torch.zeros(1, channels, 9, 8))
        assert_is_torch_optim(model, blobs([4, 1], (channels, 9, 8)), optimiser, rng)
        clients = [(x.clip(min=0), y) for x, y in blobs([70, 9, 2], (inputs,))]
        assert_is_torch_optim(mlp(inputs=inputs, width=rng.randint(130, 210)), clients, optimiser, rng)


def train_networks(library):
    if not library.is_supported():
        print("unsupported")
        return
    kernel.library = lambda: library
    compiler._FLAGS = (*compiler._FLAGS, "-O0")
    widths = [library.train_8, *([library.train_16] if hasattr(library, "train_16") else [])]
    check_optimisers(library, widths)
    for seed in range(NETWORKS):
        library.train = widths[seed % len(widths)]
        rng = random.Random(seed)
        torch.manual_seed(seed)
        build, name = [(dense, "compiled"), (convolutional, "compiled"), (residual_or_recurrent, "graph")][seed % 3]
        model, shape = build(rng)
        clients = blobs([rng.randint(2, 30) for _ in range(rng.randint(1, 4))], shape)
        algorithm = rng.choice(["fedavg", "fedprox", "scaffold", "ssf", "admm"])
        settings = {
            "local_batch_size": rng.randint(2, 23),
            "local_lr": 0.001,
            "local_weight_decay": rng.choice([0, 0.1]),
        }
        result = fedkeel.fit(model, clients, algorithm, rounds=2, engine_kernel=name, **settings)
        print(result.summary["kernel"].partition(":")[0])


if __name__ == "__main__":
    train_networks(ctypes.CDLL(sys.argv[1]))
