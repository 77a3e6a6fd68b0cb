"""Ray nodes on loopback, for tests inside a namespace. As a script, it is the `ray` command for a joining node."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ADDRESS = "127.0.0.1:6379"


class Node:
    """One CPU. `environment` has to switch Ray's outbound calls off."""

    def __init__(self, folder, environment, head, *more):
        own = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}"]
        options = [*(own if head else [f"--address={ADDRESS}"]), "--num-cpus=1", "--object-store-memory=200000000"]
        log = Path(folder, "head.log" if head else "other.log")
        # On a busy machine a node can miss Ray's own limit of 30 s for starting.
        for _ in range(3):
            with log.open("w") as file:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", __file__, "start", "--block", *options, *more],
                    env=os.environ | environment,
                    cwd=folder,
                    stdout=file,
                    stderr=file,
                    # No signal that a dying node sends to its group should reach the test.
                    start_new_session=True,
                )
            while self.alive:
                if "Ray runtime started" in log.read_text():
                    return
                time.sleep(0.2)
        raise AssertionError(log.read_text())

    def _processes(self):
        """This node's own, parents first."""
        parents = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        found = [self._process.pid] if self._process.poll() is None else []
        for process in found:
            found += [child for child, parent in parents.items() if parent == process]
        return found

    def kill(self):
        """As a power cut would: parents die first, so nobody gets to say goodbye for a child."""
        for process in self._processes():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self._process.wait()

    @property
    def alive(self):
        return self._process.poll() is None


if __name__ == "__main__":
    from ray._private import ray_constants, services

    # The switch that keeps Ray on loopback also makes it refuse to join a cluster.
    ray_constants.ENABLE_RAY_CLUSTER = "--head" not in sys.argv
    services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"

    from ray.scripts.scripts import main

    main()
