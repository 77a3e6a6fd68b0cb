"""Refusing what would leave a client without noise, and naming what the guarantee does not cover."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fedkeel.core.arrays import Ints
from fedkeel.core.options import IgnoredOption, OptionError
from fedkeel.data.federation import Federation, Split
from fedkeel.data.sources.arrays import Arrays
from fedkeel.data.sources.own import GivenRows, OwnRows
from fedkeel.models.spec import BuiltIn
from fedkeel.problems import fitting
from fedkeel.problems.games.fair import Fair

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.plugins.privacy.settings import Privacy


def check_data(privacy: "Privacy", setup: "Setup[Any]") -> None:
    fitted = setup.predictor.preprocessing if setup.predictor else None
    trial = setup.plan.model.trial
    is_stated = setup.experiment.data.is_stated
    if is_stated and privacy.public_summaries:
        raise IgnoredOption("privacy.public_summaries", "would be ignored: this data's preprocessing is stated.")
    if fitted is not None and not (is_stated or privacy.public_summaries):
        raise OptionError(
            "privacy",
            "does not cover this data's preprocessing: its means, scales, categories and label names are computed from "
            "the clients' rows without noise, and are kept with the model. If they may be disclosed, set "
            "privacy.public_summaries = true. Otherwise state a table's data.labels, data.bounds and data.categories, "
            "or prepare arrays yourself, from public figures.",
        )
    if fitted is None and privacy.public_summaries:
        raise IgnoredOption("privacy.public_summaries", "would be ignored: this data has no fitted preprocessing.")
    if trial.shared_state is not None:
        raise OptionError(
            "privacy",
            f"does not cover {trial.shared_state}, which is outside the model and which one client's training leaves "
            "to the next. Keep it in a buffer.",
        )


def check_buffers(setup: "Setup[Any]") -> None:
    trial = setup.plan.model.trial
    lost_buffers = setup.plan.server_buffers
    if trial.learns_buffers and lost_buffers:
        raise OptionError(
            "privacy",
            "does not cover buffers that follow the data, such as BatchNorm's statistics. Keep them with their clients "
            'by model.buffers = "local", or use GroupNorm or LayerNorm.',
        )
    if trial.integer_buffer in [*lost_buffers]:
        setup.remarks.warnings.append(
            f"Training changes the buffer {trial.integer_buffer}, but a private run sends no buffer, so it starts "
            'afresh whenever a client starts to train. To let each client keep its own, set model.buffers = "local".'
        )


@dataclass(frozen=True)
class _Size:
    """A size in the model that was read off the clients' rows, which no noise hides.

    Attributes:
        sole_owner: Finds the client that alone decides it, if there is one.
    """

    what: str
    sole_owner: Callable[[], str | None]
    remedy: str


def _sole_owner(
    federation: Federation, by_row: bool, values: Callable[[Split], Ints], needed: Callable[[Ints], Ints]
) -> str | None:
    """A client without whose training rows one of the `needed` values would not occur.

    With `by_row`, it is the client of a single row or subject that is so.
    """
    train = federation.train
    others = [split for name, split in federation.splits.items() if name != "train"]
    own = values(train)
    held_out = np.concatenate([np.zeros(0, np.int64), *map(values, others)])
    owners = train.owners
    rows = train.rows if federation.subjects is None else federation.subjects[train.rows]
    for value in np.setdiff1d(needed(np.concatenate([own, held_out])), held_out):
        if len(np.unique((rows if by_row else owners)[own == value])) == 1:
            return federation.ids[int(owners[own == value][0])]
    return None


def _largest(split: Split, table: Tensor) -> Ints:
    """In each of its rows."""
    largest: Ints = table.reshape(len(table), -1).amax(1).long().cpu().numpy()[split.rows]
    return largest


def _sizes(privacy: "Privacy", setup: "Setup[Any]") -> Iterator[_Size]:
    """Labels and tokens of a published data set are no secret, and fitted preprocessing has a key of its own."""
    experiment = setup.experiment
    loaded = setup.loaded
    if loaded is None or not isinstance(experiment.data, Arrays | OwnRows | GivenRows):
        return
    federation = loaded.federation
    game = experiment.minimax.game
    model = experiment.model
    if federation.preprocessing is not None:
        return
    sole_owner = partial(_sole_owner, federation, privacy.hidden.is_within_client)
    over = getattr(game, "over", None)
    flips = experiment.attack is not None and experiment.attack.poisons
    counts_classes = experiment.minimax.supervises and (isinstance(model, BuiltIn) or flips or over == "class")
    if counts_classes and fitting.has_labels(federation):

        def owner_of_label() -> str | None:
            # There are two outputs in any case.
            if fitting.label_range(federation)[1] <= 1:
                return None
            return sole_owner(lambda split: _largest(split, split.examples.y).clip(min=1), np.max)

        remedy = "Give a test set that has it, or a model of your own whose outputs are fixed."
        yield _Size("the largest label", owner_of_label, remedy)
    if isinstance(model, BuiltIn) and model.takes_text and federation.symbols:
        owner = partial(sole_owner, lambda split: _largest(split, vars(split.examples)["x"]), np.max)
        yield _Size("the largest token", owner, "Give a test set that has it, or a model of your own.")
    if (groups := loaded.groups) is not None and (isinstance(game, Fair) or over == "group"):

        def group_of(split: Split) -> Ints:
            apart = split.examples is not federation.train.examples
            return (groups.of_test if apart and groups.of_test is not None else groups.of)[split.rows]

        yield _Size("the set of groups", partial(sole_owner, group_of, np.unique), "Merge rare groups.")


def check_shapes(privacy: "Privacy", setup: "Setup[Any]") -> None:
    """With two clients behind a size, it is the same without either of them."""
    for size in _sizes(privacy, setup):
        if (owner := size.sole_owner()) is not None:
            who = f"one row of client {owner}" if privacy.hidden.is_within_client else f"client {owner}"
            raise OptionError(
                "privacy",
                f"does not cover the model's shape, which follows {size.what}, and {who} alone decides "
                f"that. {size.remedy}",
            )


def _is_overheard(privacy: "Privacy", experiment: "Experiment") -> bool:
    """Whether attackers see the honest updates before any noise is added."""
    return privacy.is_central and experiment.attack is not None and experiment.attack.colludes


def warnings(privacy: "Privacy", experiment: "Experiment", clients: int) -> list[str]:
    found = []
    if _is_overheard(privacy, experiment):
        found.append(
            "Epsilon does not hold against these attackers: they overhear the honest updates before the server adds "
            'its noise, and their own follow from those. With privacy.at = "client" it does.'
        )
    if privacy.delta >= 1 / clients:
        found.append(
            f"privacy.delta is {privacy.delta:g}, which with {clients:,} clients allows for disclosing one "
            "of them outright. It should be well under one over their number."
        )
    return found


def not_covered(privacy: "Privacy", setup: "Setup[Any]", scores: Mapping[str, Any]) -> list[str]:
    experiment = setup.experiment
    one_model = setup.plan.has_one_model
    at_sites = experiment.engine.remote
    outside = {
        "each client's own model": not one_model,
        "the scores of those models, even on public rows": not (one_model or at_sites),
        **dict.fromkeys(experiment.engine.discloses, True),
        "the updates that colluding attackers overhear, and pass on in their own": _is_overheard(privacy, experiment),
    }
    return outside_any_unit(privacy, setup, scores, outside)


def outside_any_unit(
    privacy: "Privacy", setup: "Setup[Any]", scores: Mapping[str, Any], of_the_unit: dict[str, bool]
) -> list[str]:
    experiment = setup.experiment
    outside = {
        "the noise, which anyone who knows the seed can compute and remove": not privacy.secret,
        "the scores on held-out rows": any(key.startswith(("test_", "validation_")) for key in scores),
        "the scores on further test sets": bool(experiment.listed.extra_tests),
        "what callbacks do with the scores, such as stopping the run": bool(experiment.listed.callbacks),
        "the fitted preprocessing": privacy.public_summaries,
        **of_the_unit,
        "the checkpoint": True,
        "the notes and warnings on the data, which are printed but not saved": True,
        "the seconds that each round took": True,
        "the number of clients and the shape of a row": True,
        **{f"{size.what}, which the model's shape follows": True for size in _sizes(privacy, setup)},
    }
    return [what for what, applies in outside.items() if applies]
