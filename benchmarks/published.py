"""Our figure beside the published one, and whether the claim holds, as a Markdown table.

Runs are kept under --out, and the same command continues them. Remove that folder to measure afresh.
"""

import argparse
import os
import warnings
from importlib import import_module
from pathlib import Path

from papers.bench import Bench

import fedkeel
from fedkeel.examples.study import print_header, print_row
from fedkeel.factory.reuse import KeptRows

ENTRIES = ("flamby", "mcmahan", "bucketing", "pfllib", "ssf", "lightyear", "admm", "lippax_adaptive")
WITHOUT_A_SOURCE = ("admm", "lippax_adaptive")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=ENTRIES)
    parser.add_argument("parts", nargs="*", help="measure only these parts of the entry")
    shared = Path(os.environ.get("FEDKEEL_SHARED", "."))
    parser.add_argument("--data", type=Path, default=shared / "data", help="holds heart, mnist, femnist and axon-sem")
    parser.add_argument("--out", type=Path, default="runs/published")
    parser.add_argument("--tiny", action="store_true", help="a round or two, only to check that the command works")
    options = parser.parse_args(arguments)
    parts = import_module(f"papers.{options.entry}").PARTS
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"{options.entry} has no part {unknown[0]}. It has {', '.join(parts)}.")
    print_header("Claim", "Claimed" if options.entry in WITHOUT_A_SOURCE else "Published", "Ours", "Verdict")
    for name in options.parts or parts:
        bench = Bench(
            options.data.absolute(), options.out / (options.entry + "-tiny" * options.tiny) / name, options.tiny
        )
        try:
            # Some of the runs are meant to diverge.
            with warnings.catch_warnings(action="ignore", category=fedkeel.RunWarning), KeptRows().in_use():
                for claim in parts[name](bench):
                    verdict = "not judged" if options.tiny else "holds" if claim.holds else "differs"
                    print_row([claim.says, claim.published, claim.ours, verdict])
        except fedkeel.Error as failure:
            parser.error(str(failure))


if __name__ == "__main__":
    main()
