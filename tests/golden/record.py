"""Record what many small runs give, and compare two recordings, to show that a change of code changes no result.

    python tests/golden/record.py record OUT_DIR [--engine local|sites|ray|strategy] [-k PATTERN]
    python tests/golden/record.py compare A B [--engine ...] [-k PATTERN] [--ignore PATTERN] [--show N]

A recording holds exact bits, so it is comparable only on one machine and installation, and is not committed.
Ray and Flower are started only in a network namespace that has nothing but loopback.
"""

import argparse
import importlib
import json
import os
import re
import sys
import tempfile
import time
from contextlib import chdir, nullcontext
from pathlib import Path

MODULES = {"local": "matrix", "sites": "matrix_sites", "ray": "matrix_ray", "strategy": "matrix_strategy"}
ABSENT = "(absent)"


def record(out, engine, pattern):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    if engine in ("ray", "strategy") and "FEDKEEL_TEST_ISOLATED" not in os.environ:
        from isolated import isolated

        finished = isolated([sys.executable, *sys.argv], timeout=1800)
        print(finished.stdout, finished.stderr[-3000:], sep="", end="")
        return finished.returncode

    from golden.inputs import write_inputs
    from golden.snapshot import observe

    import fedkeel

    module, began = importlib.import_module(f"golden.{MODULES[engine]}"), time.monotonic()
    cases = {name: case for name, case in module.CASES.items() if re.search(pattern, name)}
    (out := out.resolve() / engine).mkdir(parents=True, exist_ok=True)
    raised = 0
    with tempfile.TemporaryDirectory() as scratch, getattr(module, "session", nullcontext)():
        write_inputs((root := Path(scratch).resolve()) / "inputs")
        for number, (name, case) in enumerate(cases.items()):
            (folder := root / f"case{number:04}").mkdir()
            with chdir(folder):
                fields = observe(case, folder)
            (out / f"{name}.json").write_text(json.dumps(fields))
            raised += "raised/type" in fields
            if ("raised/type" in fields) != name.startswith("refused"):
                print(f"{name}: {fields.get('raised/type', 'not refused')} {fields.get('raised/message', '')}")
    print(f"{engine}: {len(cases)} cases, {raised} refused, {time.monotonic() - began:.0f} s, with {fedkeel.__file__}")
    return 0 if cases else 1


def difference(one, other):
    if isinstance(one, dict) and isinstance(other, dict) and "tensor" in one and "tensor" in other:
        if one["tensor"] != other["tensor"]:
            return f"{one['tensor']} != {other['tensor']}"
        pairs = [(a, b) for a, b in zip(one["values"], other["values"], strict=True) if repr(a) != repr(b)]
        a, b = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
        return f"{len(pairs)} of {one['tensor']} differ, by at most {abs(a - b):.3g} ({a} != {b})"
    return f"{one!r:.400} != {other!r:.400}"


def compare(one, other, engine, pattern, ignore, show):
    """Without `engine`, those that both recordings have. A case that only one of them has counts as different."""
    engines = [engine] if engine else [name for name in MODULES if (one / name).is_dir() and (other / name).is_dir()]
    found = {path.relative_to(top) for top in (one, other) for name in engines for path in top.glob(f"{name}/*.json")}
    names, differing = sorted(name for name in found if re.search(pattern, name.stem)), 0
    for name in names:
        if lacking := [top for top in (one, other) if not (top / name).exists()]:
            lines = [f"not in {lacking[0]}"]
        else:
            a, b = (json.loads((top / name).read_text()) for top in (one, other))
            pairs = {key: (a.get(key, ABSENT), b.get(key, ABSENT)) for key in a | b}
            lines = [
                f"{key}: {difference(x, y)}"
                for key, (x, y) in pairs.items()
                if repr(x) != repr(y) and not (ignore and re.search(ignore, key))
            ]
        if lines:
            differing += 1
            print(f"{name.with_suffix('')}: {len(lines)} differences", *lines[:show], sep="\n    ")
    print(f"{differing} of {len(names)} cases differ ({', '.join(engines)}).")
    return int(differing > 0 or not names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("out", type=Path)
    recording.set_defaults(command=record, engine="local")
    comparing.add_argument("one", type=Path)
    comparing.add_argument("other", type=Path)
    comparing.add_argument("--ignore", help="a regular expression for fields to pass over")
    comparing.add_argument("--show", type=int, default=5, help="how many differences to print for a case")
    comparing.set_defaults(command=compare)
    for command in (recording, comparing):
        command.add_argument("--engine", choices=MODULES, default=command.get_default("engine"))
        command.add_argument("-k", dest="pattern", default="", help="a regular expression for the cases' names")
    arguments = vars(parser.parse_args())
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return arguments.pop("command")(**arguments)


if __name__ == "__main__":
    sys.exit(main())
