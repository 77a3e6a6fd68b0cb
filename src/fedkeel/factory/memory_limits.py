"""How much more memory this process may take: the machine's, unless a container or `ulimit` allows less."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_NO_LIMIT = 1 << 62
_VERSIONS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By the name of the controller, which version 2 leaves empty: the limit, the use, and the part that is only cache."""


def _left_in_cgroups() -> Iterator[int]:
    """Every group above the process limits it too. In a container the root is the container's own group."""
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _VERSIONS.keys() & {*controllers.split(",")}:
            limit, used, cache = _VERSIONS[controller]
            own = Path(group.lstrip("/"))
            for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
                # A group without a limit has no such file, or says "max", or gives a huge number.
                with suppress(OSError, ValueError):
                    if (most := int((folder / limit).read_text())) >= _NO_LIMIT:
                        continue
                    left = most - int((folder / used).read_text())
                    figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield left + int(figures.get(cache, 0))


def available_memory() -> tuple[int, str | None]:
    """Bytes, and what sets them if that is not the machine."""
    limits: list[tuple[int, str | None]] = [(psutil.virtual_memory().available, None)]
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, used, flag in (psutil.RLIMIT_AS, "vms", "-v"), (psutil.RLIMIT_DATA, "data", "-d"):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append((most - getattr(process.memory_info(), used), f"ulimit {flag}"))
        with suppress(OSError):
            limits += [(left, "the container or job that it runs in") for left in _left_in_cgroups()]
    return min(limits, key=lambda limit: limit[0])
