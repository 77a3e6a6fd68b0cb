"""The device runtime: its size, and the memory and time of a visit of `lippax_adaptive` on the three-layer CNN.

All layers train, on 100 patches of 3x64x64 bytes, for one epoch in batches of 10. The time is the CPU time of
`fedkeel_visit`, checksums included. The stack is measured by painting it first. It needs Linux and a C compiler.
"""

import argparse
import shutil
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import fedkeel
from fedkeel.ondevice.library import library
from fedkeel.transports.devices.format import Ask, Method, Request, write_request

CHANNELS, CLASSES, PATCH, BATCH = (3, 16, 32, 128), 10, (3, 64, 64), 10

# It takes the place of `fedkeel_visit` in the exported example.
TIMED = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include "fedkeel.h"

enum { STACK = 1 << 20, PAINT = 0xA5, REPEATS = 9 };
static _Alignas(4096) unsigned char stack[STACK];
static struct { const fedkeel_input *input; void *block; size_t size; fedkeel_output *output; int status; } call;
static unsigned char *top;

static void *repeat(void *unused) {
    top = __builtin_frame_address(0);
    double ms[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        const clock_t began = clock();
        call.status = fedkeel_visit(call.input, call.block, call.size, call.output);
        ms[i] = 1000.0 * (clock() - began) / CLOCKS_PER_SEC;
    }
    unsigned char *deepest = stack;
    while (*deepest == PAINT) deepest++;
    printf("%zu %td %zu", call.size, top - deepest, call.output->reply_size);
    for (int i = 0; i < REPEATS; i++) printf(" %f", ms[i]);
    puts("");
    return unused;
}

fedkeel_status timed(const fedkeel_input *input, void *block, size_t size, fedkeel_output *output) {
    pthread_t thread;
    pthread_attr_t attributes;
    call.input = input, call.block = block, call.size = size, call.output = output;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, memset(stack, PAINT, STACK), STACK);
    pthread_create(&thread, &attributes, repeat, NULL);
    pthread_join(thread, NULL);
    return call.status;
}
"""
IN_NODE = """
import { readFileSync as read } from "node:fs";
import { Device } from "./fedkeel.mjs";
const device = await Device.load(read("fedkeel.wasm"), read("plan.bin"));
const given = [read("plain"), read("inputs"), new Int32Array(new Uint8Array(read("targets")).buffer)];
for (let i = 0; i < 9; i++) {
  const began = process.cpuUsage();
  device.visit(...given);
  console.log(process.cpuUsage(began).user / 1000);
}
"""


def cnn():
    layers = [layer for pair in pairwise(CHANNELS) for layer in (nn.Conv2d(*pair, 3, 2, 1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], CLASSES))


def export(folder, rows):
    torch.manual_seed(0)
    x, y = torch.randint(256, (rows, *PATCH), dtype=torch.uint8), torch.randint(CLASSES, (rows,))
    # The plan of a run on an image folder takes bytes, and standardises them.
    for i, patch in enumerate(x[: 2 * CLASSES]):
        (label := folder.with_name("patches") / str(i % CLASSES)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(patch.permute(1, 2, 0).numpy()).save(label / f"{i}.png")
    data = {"name": "images", "path": str(folder.with_name("patches")), "size": [*PATCH[1:]], "test_fraction": 0}
    tables = {"rounds": 1, "data": data, "model": {"name": f"{__file__}:cnn"}}
    tables |= {"partition": {"name": "iid", "clients": 1}, "algorithm": {"name": "lippax_adaptive"}}
    result = fedkeel.run(tables | {"engine": {"name": "device"}})
    result.export(folder, "device")
    model = nn.utils.parameters_to_vector(result.model.parameters()).detach().numpy()
    visit = {"plan": int(result.summary["device"]["plan"], 16), "run": 0, "key": 0, "round": 2, "batch_size": BATCH}
    visit |= {"method": Method.LIPPAX_ADAPTIVE, "epochs": 1, "lr": 0.05, "pull": 0.2, "noise_prior": 0.05}
    for name, more in {"plain": {}, "private": {"clip": 1, "noise": 0.1, "flags": Ask.HALF_REPLY}}.items():
        (folder / name).write_bytes(write_request(Request(**visit, **more), model, 0.01 * model))
    (folder / "inputs").write_bytes(x.numpy().tobytes())
    (folder / "targets").write_bytes(y.int().numpy().tobytes())
    sizes = {name: (folder / name).stat().st_size for name in ("plan.bin", "plain", "inputs")}
    print(f"{len(model):,} parameters. The caller holds a plan of {sizes['plan.bin']:,} bytes, ", end="")
    print(f"a request of {sizes['plain']:,} and {rows} rows of {sizes['inputs']:,}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "device")

        def run(command):
            return subprocess.run(command.split(), cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

        def size(name):
            return f"library {(folder / name).stat().st_size / 1000:.0f} kB"

        export(folder, parser.parse_args().rows)
        print(f"As installed: {size(library()._name)}")
        (folder / "timed.c").write_text(TIMED)
        run("cc -c -Dfedkeel_visit=timed example.c")
        for flags in "-O3", "-O3 -march=native":
            run(f"cc {flags} -shared -fPIC fedkeel.c -lm -o libfedkeel.so")
            run("cc example.o timed.c ./libfedkeel.so -pthread -o example")
            for request, label in ("plain", ""), ("private", ", with noise and float16"):
                line = run(f"./example plan.bin {request} inputs targets reply").splitlines()[0]
                block, stack, reply, *ms = map(float, line.split())
                print(
                    f"cc {flags}{label}: {size('libfedkeel.so')}, block {block:,.0f} bytes, stack {stack:,.0f}, "
                    f"reply {reply:,.0f}, median {np.median(ms):.0f} ms"
                )
        if shutil.which("aarch64-linux-gnu-gcc"):
            run("aarch64-linux-gnu-gcc -O3 -shared -fPIC -Wl,-z,max-page-size=16384 fedkeel.c -lm -o arm.so")
            print(f"Arm: {size('arm.so')}")
        if shutil.which("clang-14") and shutil.which("node"):
            run("clang-14 --target=wasm32-wasi -O3 -msimd128 -mexec-model=reactor -s fedkeel.c -o fedkeel.wasm")
            (folder / "timed.mjs").write_text(IN_NODE)
            ms = np.array(run("node timed.mjs").split(), float)
            print(f"WebAssembly under Node: {size('fedkeel.wasm')}, median {np.median(ms):.0f} ms")


if __name__ == "__main__":
    main()
