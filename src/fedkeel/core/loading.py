"""Importing PyTorch and most of this package, which makes very many objects and next to no garbage."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading() -> Iterator[None]:
    """Python's collector rests meanwhile, since it would search those objects again and again."""
    # Importing rich draws a number, and the caller may have seeded Python's generator by now.
    state, collects = random.getstate(), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        random.setstate(state)
        if collects:
            gc.enable()
