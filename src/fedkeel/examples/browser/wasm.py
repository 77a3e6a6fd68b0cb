"""Building the device runtime as WebAssembly, once for each version of its sources."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from fedkeel.core.atomic_files import write_whole
from fedkeel.core.cache import cache_folder
from fedkeel.errors import Error
from fedkeel.exports.to_device import sources

_FLAGS = "--target=wasm32-wasi", "-O3", "-msimd128", "-mexec-model=reactor", "-s"
_COMPILERS = "clang", *(f"clang-{version}" for version in range(30, 13, -1))
_REMEDY = (
    "It needs clang, lld and WASI's C library. On Debian 12: apt install clang-14 lld-14 wasi-libc "
    "libclang-rt-14-dev-wasm32. Or build it elsewhere, and give the file as --wasm."
)


def found_or_built(given: Path | None) -> bytes:
    if given is not None:
        if not given.is_file() or not (content := given.read_bytes()).startswith(b"\0asm"):
            raise Error(f"{given} is not a WebAssembly file.")
        return content
    files = sources()
    digest = hashlib.sha256(repr([_FLAGS, sorted(files.items())]).encode()).hexdigest()
    kept = cache_folder() / "wasm" / f"{digest[:16]}.wasm"
    if not kept.exists():
        write_whole(kept, _built(files))
    return kept.read_bytes()


def _built(files: dict[str, bytes]) -> bytes:
    if (clang := next(filter(shutil.which, _COMPILERS), None)) is None:
        raise Error(f"The WebAssembly cannot be built, since there is no clang on the PATH. {_REMEDY}")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        command = [clang, *_FLAGS, "fedkeel.c", "-o", "fedkeel.wasm"]
        if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise Error(f"{clang} could not build the WebAssembly:\n{done.stderr.strip()}\n{_REMEDY}")
        return Path(folder, "fedkeel.wasm").read_bytes()
