"""The part of an experiment that makes it a game or constrains it."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedkeel.config.choices import named
from fedkeel.config.tables import flatten, placed
from fedkeel.core.options import IgnoredOption, OptionError, as_table
from fedkeel.data.source import RowSource, Source
from fedkeel.problems.constraints import CONSTRAINTS, Constraint
from fedkeel.problems.games.fair import Fair
from fedkeel.problems.games.gan import Gan
from fedkeel.problems.games.own import GivenGame, OwnGame
from fedkeel.problems.games.spec import Game
from fedkeel.problems.games.worst import Worst


@dataclass(frozen=True)
class Minimax:
    """What makes an experiment more than a free minimisation. By default, nothing does."""

    game: Game | None = None
    constraints: list[Constraint] = field(default_factory=list)
    rates: dict[str, float] = field(default_factory=dict)

    @property
    def has_model(self) -> bool:
        return self.game is None or self.game.has_model

    @property
    def supervises(self) -> bool:
        return self.game is None or self.game.supervises

    def ignored(self, data: Source) -> dict[str, str]:
        if self.game is not None and not isinstance(data, RowSource):
            return {"game": "affine clients are a game already"}
        if self.supervises:
            return {}
        keys = ["model.loss", "data.group"]
        if isinstance(self.game, OwnGame):
            keys += ["data.test_fraction", "data.validation_fraction"]
        reasons = dict.fromkeys(keys, "this game has no model that predicts the targets")
        return reasons if self.has_model else reasons | {"model": "game.start is this game's first player"}

    def tables(self) -> dict[str, Any]:
        game = None
        if self.game is not None:
            game = as_table(self.game)
            kept = {key: value for key, value in game.items() if key not in ("reference", "objects", "bare")}
            game = {"name": game.get("reference", self.game.name)} | kept
        constraints = [{"name": constraint.name} | as_table(constraint) for constraint in self.constraints]
        return {"game": game, "constraints": constraints or None, "rates": self.rates}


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
