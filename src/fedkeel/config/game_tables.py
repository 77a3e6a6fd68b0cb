"""The tables `[game]`, `[[constraints]]` and `[rates]`, from plain values."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkeel.config.choices import named
from fedkeel.config.minimax import Minimax
from fedkeel.config.tables import flatten, placed
from fedkeel.core.options import IgnoredOption, OptionError
from fedkeel.problems.constraints import CONSTRAINTS
from fedkeel.problems.games.fair import Fair
from fedkeel.problems.games.gan import Gan
from fedkeel.problems.games.own import GivenGame, OwnGame
from fedkeel.problems.games.spec import Game
from fedkeel.problems.games.worst import Worst

GAMES: dict[str, type[Game]] = {kind.name: kind for kind in (Fair, Gan, Worst)}
MOST_BLOCKS = 1000


def parse_minimax(values: Mapping[str, Any], folder: Path, given: GivenGame | None) -> Minimax:
    game: Game | None = given
    if "game" in values:
        if given is not None:
            raise IgnoredOption("game", "would be ignored: solve's own arguments are the game.")
        game = named(values["game"], "game", GAMES, None, folder, OwnGame)
        if isinstance(game, OwnGame):
            written = {key: getattr(game, key) for key in ("start", "adversary", "solution")}
            references = {key: value for key, value in written.items() if isinstance(value, str)}
            places: dict[str, Any] = {key: placed(value, f"game.{key}", folder) for key, value in references.items()}
            game = replace(game, **places)
    listed = values.get("constraints", [])
    if not isinstance(listed, list) or not all(isinstance(table, Mapping) for table in listed):
        raise OptionError("constraints", "should be a list of tables, each headed [[constraints]].")
    # TOML reads the dots of a bare parameter name as further tables.
    rates = flatten(values.get("rates", {}))
    if len(listed) + len(rates) > MOST_BLOCKS:
        raise OptionError("constraints", f"and rates are {len(listed) + len(rates):,}; the limit is {MOST_BLOCKS:,}.")
    for pattern, rate in rates.items():
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 1e-12 <= rate <= 1e12:
            complaint = f"should be a factor on local.lr from 1e-12 to 1e12, not {reprlib.repr(rate)}."
            raise OptionError(f"rates.{pattern}", complaint)
    constraints = [named(table, f"constraints[{i}]", CONSTRAINTS) for i, table in enumerate(listed, 1)]
    return Minimax(game, constraints, {pattern: float(rate) for pattern, rate in rates.items()})
