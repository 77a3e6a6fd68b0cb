"""constraints.txt covers what pyproject.toml asks for."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def test_every_requirement_has_a_pin_within_its_range_that_holds_on_any_platform():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = {canonicalize_name(name): Version(version) for name, version in (line.split("==") for line in lines)}
    assert [name for name, version in pins.items() if version.local] == []

    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lists = [file["build-system"]["requires"], file["project"]["dependencies"]]
    for wanted in map(Requirement, chain(*lists, *file["project"]["optional-dependencies"].values())):
        pin = pins.get(canonicalize_name(wanted.name))
        assert pin is not None and pin in wanted.specifier, f"{wanted} is pinned to {pin}. Run make pins."
