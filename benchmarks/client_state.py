"""Peak memory of SCAFFOLD with 10,000 clients of the 784-200-200-10 network, and whether it resumes exactly.

Their controls take 8 GB. One run goes straight through; another is killed part of the way and resumed.
It needs about 30 GB of disk under --out, which it removes afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXPERIMENT = """
rounds = 50
evaluate_every = 50
checkpoint_every = 20
[data]
name = "fashion_mnist"
[partition]
clients = 10000
[clients]
per_round = 1000
[algorithm]
name = "scaffold"
"""


def run(folder, name, data, kill_after=None):
    command = [sys.executable, "-m", "fedkeel", "run", folder / "large.toml", "--set", f"data.path={data}"]
    metrics, began = folder / name / "metrics.jsonl", time.monotonic()
    process = subprocess.Popen([*command, "--out", folder / name, "--resume"], stdout=subprocess.DEVNULL)
    while kill_after and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= kill_after):
        if process.poll() is not None:
            sys.exit("The run ended before it could be killed.")
        time.sleep(0.2)
    if kill_after:
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    if status and not kill_after:
        sys.exit("The run failed.")
    state = (folder / name / "checkpoint" / "clients.bin").stat().st_size
    ending, seconds = f"killed after round {kill_after}" if kill_after else "finished", time.monotonic() - began
    print(
        f"{name}, {ending}: {seconds:.0f} s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {state / 1e9:.1f} GB on disk"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=".")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.out) as name:
        folder = Path(name)
        (folder / "large.toml").write_text(EXPERIMENT)
        run(folder, "unbroken", options.data)
        run(folder, "broken", options.data, kill_after=25)
        run(folder, "broken", options.data)
        same = len({(folder / name / "model.safetensors").read_bytes() for name in ("unbroken", "broken")}) == 1
    print(f"The two models are {'the same, bit for bit' if same else 'different'}.")
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()
