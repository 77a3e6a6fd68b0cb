"""Sizes in a private run's model that are read off the clients' rows, which no noise hides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedkeel.config.engine import FlowerSettings
from fedkeel.config.experiment import Experiment
from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.data.federation import Federation, Split
from fedkeel.data.source import Loaded
from fedkeel.data.sources.arrays import Arrays
from fedkeel.data.sources.own import GivenRows, OwnRows
from fedkeel.models.spec import BuiltIn
from fedkeel.problems import fitting
from fedkeel.problems.games.fair import Fair


@dataclass(frozen=True)
class Size:
    """A size in the model that was read off the clients' rows.

    Attributes:
        source: The client that alone decides it, if there is one.
    """

    what: str
    source: str | None
    remedy: str


def _sole_owner(federation: Federation, values: Callable[[Split], Ints], needed: Callable[[Ints], Ints]) -> str | None:
    """A client without whose training rows one of the `needed` values would not occur."""
    train, others = federation.train, [split for name, split in federation.splits.items() if name != "train"]
    own, held_out = values(train), np.concatenate([np.zeros(0, np.int64), *map(values, others)])
    owners = np.repeat(np.arange(len(train.counts)), train.counts)
    for value in np.setdiff1d(needed(np.concatenate([own, held_out])), held_out):
        if len(holders := np.unique(owners[own == value])) == 1:
            return federation.ids[int(holders[0])]
    return None


def _largest(split: Split, table: Tensor) -> Ints:
    """In each of its rows."""
    largest: Ints = table.reshape(len(table), -1).amax(1).long().cpu().numpy()[split.rows]
    return largest


def read_off_rows(experiment: Experiment, loaded: Loaded) -> list[Size]:
    """Labels and tokens of a published data set are no secret, and fitted preprocessing has a key of its own."""
    federation, game, sizes = loaded.federation, experiment.contest.game, list[Size]()
    is_own = isinstance(experiment.data, Arrays | OwnRows | GivenRows) and federation.preprocessing is None
    if experiment.privacy is None or not is_own or isinstance(experiment.engine, FlowerSettings):
        return []
    built_in, over = isinstance(experiment.model, BuiltIn), getattr(game, "over", None)
    flips = experiment.attack is not None and experiment.attack.flips_labels
    if fitting.has_labels(federation) and experiment.contest.supervises and (built_in or flips or over == "class"):
        source = _sole_owner(federation, lambda s: _largest(s, s.examples.y).clip(min=1), lambda found: found.max())
        remedy = "Give a test set that has it, or a model of your own whose outputs are fixed."
        sizes.append(Size("the largest label", source if fitting.label_range(federation)[1] > 1 else None, remedy))
    if isinstance(experiment.model, BuiltIn) and experiment.model.takes_text and fitting.symbols(federation):
        source = _sole_owner(federation, lambda s: _largest(s, vars(s.examples)["x"]), lambda found: found.max())
        sizes.append(Size("the largest token", source, "Give a test set that has it, or a model of your own."))
    if (groups := loaded.groups) is not None and (isinstance(game, Fair) or over == "group"):

        def group_of(split: Split) -> Ints:
            apart = split.examples is not federation.train.examples
            return (groups.of_test if apart and groups.of_test is not None else groups.of)[split.rows]

        sizes.append(Size("the set of groups", _sole_owner(federation, group_of, np.unique), "Merge rare groups."))
    return sizes


def check_shapes(sizes: Sequence[Size]) -> None:
    """With two clients behind a size, it is the same without either of them."""
    for size in sizes:
        if size.source is not None:
            raise OptionError(
                "privacy",
                f"does not cover the model's shape, which follows {size.what}, and client {size.source} alone decides "
                f"that. {size.remedy}",
            )
