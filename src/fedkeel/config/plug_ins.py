"""The keys that name the user's own functions, and the three tables that hold nothing else."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkeel.config.choices import GIVEN
from fedkeel.config.tables import placed
from fedkeel.core import usercode
from fedkeel.core.options import OptionError, Options, build, keys_of, refuse_unknown
from fedkeel.core.own_code import Own, PlugIn, Role
from fedkeel.core.usercode import GivenObject, UserCode

ROLES = {
    "metrics": Role("metric", ("outputs", "targets"), copied=False),
    "extra_tests": Role("test set", offered=("test", "rng"), copied=False),
    "callbacks": Role("callback", ("line", "model"), copied=False),
}
"""Each key of these tables is a name of the user's choice."""

_SCORES = "loss", "accuracy", "f1", "auroc", "dice", "rmse", "perplexity"
_TAKEN = {
    "metrics": rf"({'|'.join(_SCORES)})(_mean|_std|_worst.*)?|worst_client|energy_distance|(error|.*tive)_gap",
    "extra_tests": r"(train|validation|test|global|personal)(_.*)?",
}


def is_own(value: Any) -> bool:
    return isinstance(value, str) and (usercode.is_reference(value) or value.startswith(f"{GIVEN}:"))


@dataclass(frozen=True)
class Listed:
    """The three tables, each with its plug-ins by name."""

    metrics: Mapping[str, PlugIn] = field(default_factory=dict)
    extra_tests: Mapping[str, PlugIn] = field(default_factory=dict)
    callbacks: Mapping[str, PlugIn] = field(default_factory=dict)

    def tables(self) -> dict[str, Any]:
        def written(plug_in: PlugIn) -> Any:
            name = str(plug_in.reference)
            return {"name": name, "args": dict(plug_in.args)} if plug_in.args else name

        return {table: {name: written(each) for name, each in named.items()} for table, named in vars(self).items()}

    def score_names(self) -> str:
        """A regular expression for those of their scores that are of a whole set of rows."""
        own = "|".join(self.metrics)
        return rf"(test|validation|{'|'.join(self.extra_tests)})_({own}|{'|'.join(_SCORES)})"


@dataclass(frozen=True)
class PlugInParser:
    """It runs none of the user's code."""

    folder: Path
    code: UserCode
    seed: int

    def plug_in(self, key: str, role: Role, reference: Any, args: Any) -> PlugIn:
        if not is_own(reference):
            raise OptionError(key, f'should be "file.py:thing" or a function, not {reprlib.repr(reference)}.')
        if not isinstance(args, Mapping):
            raise OptionError(key, f"should have a table as its args, not {reprlib.repr(args)}.")
        if not isinstance(reference, GivenObject):
            if not usercode.is_reference(reference):
                raise OptionError(key, "was a Python object, which a file cannot hold. Pass it again in Python.")
            reference = placed(reference, key, self.folder)
        return PlugIn(key, role, reference, args, self.code, self.seed)

    def own(self, kind: type[Own], table: str, values: Mapping[str, Any]) -> Options:
        rest = {key: value for key, value in values.items() if key != "name"}
        plug_in = self.plug_in(f"{table}.name", kind.role, values["name"], rest.get("args", {}))
        refuse_unknown(rest, [key for key in keys_of(kind) if key != "reference"], table, str(values["name"]))
        built = build(kind, rest | {"reference": str(plug_in.reference)}, table)
        built.attach(plug_in)
        return built

    def listed(self, values: Mapping[str, Any]) -> Listed:
        return Listed(**{t: {n: self._entry(t, n, v) for n, v in values.get(t, {}).items()} for t in ROLES})

    def _entry(self, table: str, name: str, value: Any) -> PlugIn:
        key = f"{table}.{name}"
        if not re.fullmatch(r"\w{1,60}", name, re.ASCII) or name == "args":
            raise OptionError(table, f"has {reprlib.repr(name)}. A name is up to 60 letters, digits and underscores.")
        if re.fullmatch(_TAKEN.get(table, ""), name):
            raise OptionError(key, "would replace scores that fedkeel gives. Choose another name.")
        value = value if isinstance(value, Mapping) else {"name": value}
        refuse_unknown(value, ["name", "args"], key)
        return self.plug_in(key, ROLES[table], value.get("name"), value.get("args", {}))
