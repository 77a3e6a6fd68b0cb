"""Running a command where only loopback exists, and where whatever it starts ends with it."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

_NAMESPACE = ["unshare", "-n", "-p", "-f", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
_INSIDE = "FEDKEEL_TEST_ISOLATED"
_TRACED_CALLS = "trace=connect,sendto,sendmsg,sendmmsg"


@cache
def _obstacle():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "needs unshare and ip, to run with loopback alone"
    trial = subprocess.run([*_NAMESPACE, *_WITH_LOOPBACK, "true"], capture_output=True, text=True)
    return f"needs a network namespace of its own: {trial.stderr.strip()}" if trial.returncode else None


def isolated(command, *, timeout, trace=None, cwd=None, env=None):
    """The finished process, with its output as text. It skips the test where there are no namespaces.

    Args:
        trace: A file in which strace notes every connection that any of the processes tries, for `destinations`.
            None of them may then be stopped (SIGSTOP): if one is killed while it stops, strace gives up on them all.
        env: Changes to the environment.
    """
    if obstacle := _obstacle():
        pytest.skip(obstacle)
    if trace is not None and not shutil.which("strace"):
        pytest.skip("needs strace")
    # strace waits for every process that it follows, so the command is the first process of a namespace within.
    tracer = [] if trace is None else ["strace", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", _TRACED_CALLS, "-o", trace]
    inner = [] if trace is None else ["unshare", "-p", "-f", "--kill-child", "--mount-proc", *_WITH_LOOPBACK]
    paths = {
        "PATH": [Path(sys.executable).parent, os.environ["PATH"]],
        "PYTHONPATH": [Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])],
    }
    changes = {_INSIDE: "1"} | (env or {})
    finished = subprocess.run(
        [str(word) for word in (*_NAMESPACE, *_WITH_LOOPBACK, *tracer, *inner, *command)],
        env=os.environ | {name: os.pathsep.join(map(str, parts)) for name, parts in paths.items()} | changes,
        cwd=cwd,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    complaints = re.findall(r"^strace: .*ptrace.*", finished.stderr, re.MULTILINE)
    assert not (finished.returncode and complaints), f"The trace is not whole, whatever the command did: {complaints}"
    return finished


def run_cases(path, *options, timeout, trace=None):
    """Run a file of tests in the namespace. Its name should not begin with test_, so that nothing else does."""
    pytest_there = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", path, *options]
    finished = isolated(pytest_there, timeout=timeout, trace=trace, cwd=Path(__file__).parents[1])
    print(finished.stdout, finished.stderr)
    assert finished.returncode == 0 and " passed" in finished.stdout and " skipped" not in finished.stdout


def only_inside():
    """For the top of such a file, above its imports of Ray or Flower."""
    if _INSIDE not in os.environ:
        pytest.skip("runs only in a loopback-only namespace, by way of run_cases", allow_module_level=True)


def destinations(trace):
    """The IP addresses in a trace, whether or not they could be reached."""
    found = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', Path(trace).read_text())
    addresses = {ipaddress.ip_address(four or six) for four, six in found}
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def assert_only_loopback(trace):
    found = destinations(trace)
    assert found, "the trace shows no connection at all"
    assert not [address for address in found if not address.is_loopback]
