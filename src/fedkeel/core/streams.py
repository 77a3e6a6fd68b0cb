"""Randomness keyed by (seed, purpose, round, client), never by row, thread or order of arrival.

Nothing here has state, so a checkpoint needs none and any client's draws can be made anywhere.
"""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from fedkeel.core.arrays import Floats, Ints, Keys

Part = int | str | Ints | Keys

_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = (1 << 64) - 1


def text_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


_purpose_key = lru_cache(maxsize=256)(text_key)


def _scramble(z: Keys) -> Keys:
    """The output function of SplitMix64: a bijection in which every bit affects every other."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(_FIRST_FACTOR)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(_SECOND_FACTOR)
    return z ^ (z >> np.uint64(31))


def _as_keys(part: Part) -> Keys:
    if isinstance(part, np.ndarray):
        return part.astype(np.uint64, copy=False)
    # An array, because NumPy warns when a scalar wraps around.
    return np.array([_purpose_key(part) if isinstance(part, str) else part], np.uint64)


def _derive_one(z: int, parts: tuple[Any, ...]) -> int:
    """The same in Python's integers. The plain loop needs several keys at each step, and NumPy is slow on one."""
    for part in parts:
        z = z + ((_purpose_key(part) if isinstance(part, str) else int(part)) + 1) * _GOLDEN & _WORD
        z = (z ^ z >> 30) * _FIRST_FACTOR & _WORD
        z = (z ^ z >> 27) * _SECOND_FACTOR & _WORD
        z ^= z >> 31
    return z


def derive(parent: Part, *parts: Part) -> Keys:
    """64-bit keys from a parent key and further parts. Arrays broadcast, to key many clients at once."""
    keys = _as_keys(parent)
    if keys.shape == (1,) and not any(isinstance(part, np.ndarray) for part in parts):
        return np.array([_derive_one(int(keys[0]), parts)], np.uint64)
    for part in parts:
        keys = _scramble(keys + (_as_keys(part) + np.uint64(1)) * np.uint64(_GOLDEN))
    return keys


def key(parent: Part, *parts: Part) -> int:
    return int(derive(parent, *parts)[0])


def uniform(keys: Keys) -> Floats:
    """One number in (0, 1) for each key."""
    return ((keys >> np.uint64(12)) + 0.5) * 2.0**-52


def generator(parent: Part, *parts: Part) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(key(parent, *parts)))


one_at_a_time = threading.RLock()
"""Held while the user's code uses anything that threads share, such as the process-wide generators."""


def _accelerator(device: torch.device | None) -> Any:
    return None if device is None or device.type == "cpu" else torch.get_device_module(device)


def saved_global_streams(device: torch.device | None = None) -> Callable[[], None]:
    """A function that puts the process-wide generators back as they are now."""
    accelerator = _accelerator(device)
    saved = torch.get_rng_state(), random.getstate(), np.random.get_state()
    saved_on_device = accelerator.get_rng_state(device) if accelerator else None

    def restore() -> None:
        torch.set_rng_state(saved[0])
        random.setstate(saved[1])
        np.random.set_state(saved[2])
        if accelerator:
            accelerator.set_rng_state(saved_on_device, device)

    return restore


@contextmanager
def global_streams(stream_key: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the process-wide generators for code that draws from them, then put them back."""
    with one_at_a_time:
        restore = saved_global_streams(device)
        torch.default_generator.manual_seed(stream_key >> 1)
        random.seed(stream_key)
        np.random.seed(stream_key >> 32)
        if accelerator := _accelerator(device):
            accelerator.set_rng_state(torch.Generator(device).manual_seed(stream_key >> 1).get_state(), device)
        try:
            yield
        finally:
            restore()


def global_streams_mark(device: torch.device | None = None) -> tuple[object, ...]:
    """A value that changes whenever anything draws from a process-wide generator."""
    states = [torch.get_rng_state()]
    if accelerator := _accelerator(device):
        states.append(accelerator.get_rng_state(device))
    _, numpy_words, *numpy_position = np.random.get_state()
    return *(s.numpy().tobytes() for s in states), random.getstate(), bytes(np.asarray(numpy_words)), numpy_position
