"""Compiling C for this processor, once: what has been built is kept in the cache folder."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from fedkeel.core.cache import cache_folder
from fedkeel.kernels.kernel import Unsupported

_SOURCES = Path(__file__).parent
_FLAGS = "-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-fPIC", "-shared", "-w"


def _run(command: tuple[str, ...], source: str, *arguments: str) -> str:
    try:
        done = subprocess.run([*command, "-x", "c", "-", *arguments], input=source, capture_output=True, text=True)
    except OSError:
        raise Unsupported(f"there is no C compiler called {command[0]}") from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "error" in line] or done.stderr.splitlines()
        raise Unsupported(f"the C compiler failed: {lines[0] if lines else f'status {done.returncode}'}")
    return done.stdout


@cache
def _identity(command: tuple[str, ...]) -> str:
    """The compiler's own macros give its version and the processor's features. Machines may share a cache."""
    headers = [path.read_text() for path in (*sorted(_SOURCES.glob("*.h")), _SOURCES.parent / "compiled/optimizer.h")]
    return "\n".join([*command, *sorted(_run(command, "", "-E", "-dM").splitlines()), *headers])


def compiled(source: str, *flags: str) -> ctypes.CDLL:
    """The compiler is `cc`, unless the variable CC names another."""
    command = *shlex.split(os.environ.get("CC") or "cc"), *_FLAGS
    name = hashlib.sha256("\n".join([_identity(command), *flags, source]).encode()).hexdigest()[:32] + ".so"
    folder = cache_folder() / "compiled"

    def build(parent: Path | None) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory(dir=parent) as building:
            path = Path(building, name)
            _run(command, source, *flags, f"-I{_SOURCES}", "-o", str(path), "-lm", "-pthread")
            # Another run may be building the same, and must never load half a file.
            return ctypes.CDLL(str(path if parent is None else path.replace(parent / name)))

    with suppress(OSError):
        return ctypes.CDLL(str(folder / name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return build(folder)
    except OSError:
        return build(None)


def runtime(ctype: str) -> ctypes.CDLL:
    """`runtime.c`, for `float` or `double`."""
    return compiled((_SOURCES / "runtime.c").read_text(), f"-DREAL={ctype}", "-ffp-contract=fast")
