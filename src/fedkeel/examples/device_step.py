"""One device's whole step, in NumPy alone: a patch, its features, their proximal point, and the blend of the two.

Run it as `python -m fedkeel.examples.device_step`. The patch and the untrained network are drawn from a fixed seed.
"""

import argparse
import hashlib
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedkeel.errors import Error
from fedkeel.ondevice import ProximalSolver, Solution

Array = NDArray[np.float32]

PATCH = (64, 64, 3)
FEATURES = 128
CHANNELS = (PATCH[-1], 16, 32, FEATURES)
BLEND = 0.5


class Device:
    """Every device has the same network and the same W. Its id decides u."""

    def __init__(self, device_id: str, lam: float) -> None:
        shared = np.random.default_rng(0)
        self.filters = [
            shared.standard_normal((inputs, 3, 3, outputs), np.float32) * (2 / (9 * inputs)) ** 0.5
            for inputs, outputs in pairwise(CHANNELS)
        ]
        self.matrix = shared.standard_normal((FEATURES, FEATURES), np.float32) / FEATURES**0.5
        # Python's own `hash` of a string changes with every start.
        own = np.random.default_rng(int.from_bytes(hashlib.sha256(device_id.encode()).digest()))
        self.u = own.standard_normal(FEATURES, np.float32)
        self.solver = ProximalSolver(self.matrix, lam, block=32)

    def features(self, patch: Array) -> Array:
        """Three 3x3 convolutions of stride 2, each with a ReLU, and then the mean over positions."""
        for filters in self.filters:
            windows = sliding_window_view(np.pad(patch, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))[::2, ::2]
            patch = np.tensordot(windows, filters, 3).clip(0)
        return np.asarray(patch.mean((0, 1)))

    def step(self, patch: Array) -> tuple[Array, Solution, Array]:
        """The features v, their proximal point z, and the blend."""
        v = self.features(patch)
        solution = self.solver.solve(v, self.u)
        return v, solution, v + np.float32(BLEND) * (solution.z - v)


def sample_patch() -> Array:
    return np.random.default_rng(1).random(PATCH, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-id", default="camera-17")
    parser.add_argument("--lam", type=float, default=1.0)
    options = parser.parse_args()
    try:
        device = Device(options.device_id, options.lam)
        v, solution, blend = device.step(sample_patch())
    except Error as failure:
        parser.error(str(failure))
    precision = "float32 (degraded)" if solution.degraded else "float16"
    print(f"lam {device.solver.lam:g}, condition number {device.solver.condition:.3g}")
    print(f"Solved in {precision}, with a relative error of at most {solution.error:.1e}")
    for name, point in (("features", v), ("blend", blend), ("proximal point", solution.z)):
        print(f"|W x + u| at the {name}: {np.linalg.norm(device.matrix @ point + device.u):.2f}")


if __name__ == "__main__":
    main()
