"""Working memory and time of the on-device proximal solve at d = 128, and of the example's whole step.

Memory is the peak of what Python and NumPy allocate, inputs aside. LAPACK's scratch space escapes that count, so
the growth of the process's private memory over its first set-up and solve is shown too, which needs Linux.
"""

import timeit
import tracemalloc
from pathlib import Path

import numpy as np

from fedkeel.examples.device_step import Device, sample_patch
from fedkeel.ondevice import ProximalSolver

D = 128


def private_peak_kb():
    """The peak of resident memory, less the libraries' code, which is only ever paged in."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0])


def measure(label, job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = 1000 * np.array(timeit.repeat(job, number=1, repeat=200))
    print(f"| {label} | {np.median(times):.2f} | {times.max():.2f} | {peak / 1000:.0f} |")


def main():
    rng = np.random.default_rng(0)
    matrix, (v, u) = rng.standard_normal((D, D)) / D**0.5, rng.standard_normal((2, D))

    def from_scratch():
        assert ProximalSolver(matrix, 1, block=32).solve(1e5 * v, u).degraded

    before = private_peak_kb()
    from_scratch()
    print(f"The first set-up and solve, with the fallback, grew the process by {private_peak_kb() - before} KiB.\n")

    whole, blocks = ProximalSolver(matrix, 1), ProximalSolver(matrix, 1, block=32)
    device, patch = Device("camera-17", 1), sample_patch()
    print("| Step | Median, ms | Slowest of 200, ms | Peak memory, kB |\n| --- | --- | --- | --- |")
    measure("Set-up: guard and inverse", lambda: ProximalSolver(matrix, 1))
    measure("Solve, whole", lambda: whole.solve(v, u))
    measure("Solve, four blocks of 32", lambda: blocks.solve(v, u))
    measure("Set-up, then a solve that falls back to float32", from_scratch)
    measure("The example's step: network, solve, blend", lambda: device.step(patch))


if __name__ == "__main__":
    main()
