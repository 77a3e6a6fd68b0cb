"""How long `fedkeel.devices.Server` takes to combine 1,000 devices' replies of 100,000 numbers.

    python benchmarks/device_server.py [--devices 1000] [--rounds 4]

The clock runs from the first `reply` until the next round is open. That covers the checksums and checks, the
aggregator, the server's step, the records, the scoring of 200 rows and the checkpoint. One thread makes all the calls.
The replies are written beforehand, as the device runtime would, with random residuals. Each algorithm runs in a
process of its own, whose peak memory is given over what it held before the server was made. That has the
replies' own bytes in it.
"""

import argparse
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import psutil

from fedkeel.devices import Server

INPUTS, CLASSES = 999, 100
NUMBERS = (INPUTS + 1) * CLASSES
ALGORITHMS = {"fedavg": "mean", "lippax_adaptive": "ramp"}


def reply_to(request, rng, residual):
    """As docs/device-format.md has it: 40 rows and 4 steps, a loss, the norm and a noise estimate."""
    residual = residual * np.float32(rng.uniform(0.5, 2))
    figures = struct.pack("<3I3fI", 0, 40, 4, 4.6, np.linalg.norm(residual), rng.uniform(0, 0.1), NUMBERS)
    body = request[16:44] + figures + np.roll(residual, rng.integers(NUMBERS)).tobytes()
    return struct.pack("<4s3I", b"FKDR", 1, 16 + len(body), zlib.crc32(body)) + body


def peak_memory():
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith("VmHWM")) * 1024


def one_round(server, devices, rng):
    """Milliseconds for all requests, for all calls of `reply`, and in all on the wall and of the CPU."""
    residual = rng.normal(0, 1e-3, NUMBERS).astype(np.float32)
    replies, asking = [], 0.0
    for device in map(str, range(devices)):
        began = time.perf_counter()
        request = server.request(device)
        asking += time.perf_counter() - began
        replies.append((device, reply_to(request, rng, residual)))
    began, cpu = time.perf_counter(), time.process_time()
    while replies:
        assert server.reply(*replies.pop()).accepted
    replied = time.perf_counter()
    while server.request("0") is None:
        time.sleep(0.002)
    times = asking, replied - began, time.perf_counter() - began, time.process_time() - cpu
    return [1000 * each for each in times]


def measure(algorithm, devices, rounds):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.npz")
        x, y = rng.normal(size=(200, INPUTS)).astype(np.float32), np.arange(200) % CLASSES
        np.savez(rows, x=x, y=y, x_test=x[::-1], y_test=y[::-1])
        experiment = {
            "rounds": rounds + 1,
            "data": {"name": "arrays", "path": str(rows)},
            "model": {"name": "linear"},
            "algorithm": {"name": algorithm},
            "clients": {"per_round": devices},
        }
        before = psutil.Process().memory_info().rss
        with Server(experiment, Path(folder, "run")) as server:
            assert server.largest_reply == 72 + 4 * NUMBERS
            first, *later = (one_round(server, devices, rng) for _ in range(rounds))
            memory = peak_memory() - before
            assert server.status()["metrics"]["accepted"] == devices
    asking, replying, wall, cpu = map(statistics.median, zip(*later, strict=True))
    cells = f"{wall:.0f} ms", f"{cpu:.0f} ms", f"{replying:.0f} ms", f"{first[2]:.0f} ms ({first[3]:.0f} of CPU)"
    print(
        f"| `{algorithm}` ({ALGORITHMS[algorithm]}) | {' | '.join(cells)} | {memory / 1e6:,.0f} MB | {asking:.0f} ms |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4, help="at least 2: the first is given apart")
    parser.add_argument("--algorithm", choices=ALGORITHMS)
    arguments = parser.parse_args()
    if arguments.algorithm:
        measure(arguments.algorithm, arguments.devices, arguments.rounds)
    else:
        print("| Algorithm | A round | CPU | In `reply` | First round | Memory | All requests |")
        print("| --- " * 7 + "|", flush=True)
        for name in ALGORITHMS:
            subprocess.run([sys.executable, __file__, *sys.argv[1:], "--algorithm", name], check=True)
