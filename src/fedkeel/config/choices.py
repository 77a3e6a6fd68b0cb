"""Tables whose `name` picks one of several classes, or the user's own code."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.config.tables import placed
from fedkeel.core import usercode
from fedkeel.core.options import OptionError, OptionsT, build, keys_of, nearest, refuse_unknown

GIVEN = usercode.GIVEN
"""The name of data, a model or a loss that was passed to `fit`, and so cannot be written down."""

APP = "flower_app"
"""The name of the data and the model of a Flower app that used `fedkeel.flower.Strategy`."""


def choose(name: Any, table: str, choices: Mapping[str, type[OptionsT]], or_own: bool = False) -> type[OptionsT]:
    if isinstance(name, str) and name.partition(":")[0] == GIVEN:
        raise OptionError(f"{table}.name", "shows that fedkeel.fit made this run. Repeat or resume it with fit.")
    if not isinstance(name, str) or name not in choices:
        complaint = "is required." if name is None else f"cannot be {reprlib.repr(name)}.{nearest(name, choices)}"
        listed = [*choices, "file.py:thing"] if or_own else choices
        raise OptionError(f"{table}.name", f"{complaint} The choices are: {', '.join(listed)}.")
    return choices[name]


def named(
    values: Mapping[str, Any],
    table: str,
    choices: Mapping[str, type[OptionsT]],
    default: str | None = None,
    folder: Path | None = None,
    own: type[OptionsT] | None = None,
) -> OptionsT:
    """The choice that `name` picks. With `own`, that may be a reference to the user's code."""
    rest = {key: value for key, value in values.items() if key != "name"}
    name = values.get("name", default)
    if own is not None and folder is not None and isinstance(name, str) and usercode.is_reference(name):
        refuse_unknown(rest, [key for key in keys_of(own) if key != "reference"], table, name)
        return build(own, rest | {"reference": placed(name, f"{table}.name", folder)}, table, folder)
    return build(choose(name, table, choices, own is not None), rest, table, folder)
