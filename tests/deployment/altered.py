"""The fedkeel command, with one thing changed: `python altered.py CHANGE VALUE ARGUMENTS...`."""

import datetime
import runpy
import sys
import time
from pathlib import Path

from fedkeel.deployment import reach
from fedkeel.deployment.programs import require_flower


def record(path):
    """Append to this file every byte that the coordinator gets from the sites."""
    receive = reach._RelayChannel.receive

    def recording(channel, seconds):
        if (got := receive(channel, seconds)) is not None:
            with Path(path).open("ab") as file:
                file.write(got[1])
        return got

    reach._RelayChannel.receive = recording


def shift_clock(seconds):
    """Wherever a site reads it."""
    require_flower()
    from flwr.supernode import node_auth_http_interceptor as signing

    true_time = time.time
    time.time = lambda: true_time() + float(seconds)
    signing.now = lambda: datetime.datetime.fromtimestamp(time.time(), datetime.UTC)


if __name__ == "__main__":
    {"record": record, "shift_clock": shift_clock}[sys.argv[1]](sys.argv[2])
    del sys.argv[1:3]
    runpy.run_module("fedkeel", run_name="__main__")
