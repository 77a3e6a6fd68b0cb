"""What DP-SGD cannot be used with, and what its guarantee leaves out."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.core.options import IgnoredOption, OptionError, incompatible
from fedkeel.core.phrases import counted
from fedkeel.data.partitions import ByColumn
from fedkeel.data.source import RowSource
from fedkeel.data.sources.table import Table
from fedkeel.data.tables import stated
from fedkeel.plugins.privacy import coverage

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.plugins.privacy.settings import Privacy

SETTING = 'privacy.unit = "row"'


def unit_of(experiment: "Experiment") -> str:
    return "subject" if getattr(experiment.data, "subject", None) else "row"


def goes_on_without_some(experiment: "Experiment") -> bool:
    """A round may then have other sites when it is run again, and every later one would be a new release."""
    return experiment.engine.remote and getattr(experiment.engine, "quorum", None) is not None


def conflicts(privacy: "Privacy", experiment: "Experiment") -> Iterator[OptionError]:
    name = experiment.algorithm_name
    traits = experiment.algorithm.traits()
    clients = experiment.clients
    whole = 'privacy.unit = "client" covers'
    if not isinstance(experiment.data, RowSource):
        yield incompatible(SETTING, "affine clients", f"they have no rows. {whole} them")
    if experiment.minimax.game is not None:
        yield incompatible(SETTING, "a game", f"its terms are weighted by groups of rows. {whole} it")
    if "rows" in traits.needs:
        reason = "it takes means over a client's rows, without noise. Choose an algorithm that only takes local steps"
        yield incompatible("privacy", name, reason)
    if traits.needs_loss:
        reason = 'its line search reads exact losses and gradients. For admm, set algorithm.solver = "sgd"'
        yield incompatible("privacy", name, reason)
    if traits.examines is not None:
        yield incompatible(
            "privacy", name, "its clients judge their peers on their own rows, without noise. Use gossip"
        )
    if experiment.fine_tuning is not None:
        reason = (
            "it trains anew at each scoring, outside the budget. model.personal and ditto give own models within it"
        )
        yield incompatible("fine_tuning", SETTING, reason)
    if experiment.engine.kernel not in ("auto", "batched", "loop"):
        reason = 'it forms no gradients of single rows. Use "auto", "batched" or "loop"'
        yield incompatible(f'engine.kernel = "{experiment.engine.kernel}"', SETTING, reason)
    unrecorded = "it goes by each client's updates, of which a private run keeps no record"
    for key in ("sampling", "weighting"):
        if getattr(clients, key) == "quality":
            yield incompatible(f'clients.{key} = "quality"', "privacy", unrecorded)
    for number, group in enumerate(clients.groups, 1):
        if group.agreement_below is not None:
            yield incompatible(f"clients.groups[{number}].agreement_below", "privacy", unrecorded)
    if goes_on_without_some(experiment) and (experiment.general.checkpoint_every or 1) > 1:
        reason = "rounds that are run again with other sites would spend privacy twice, so each is saved. Remove it"
        yield incompatible("checkpoint_every", f"engine.quorum and {SETTING}", reason)
    if privacy.summary_share is not None and not experiment.data.is_stated:
        yield IgnoredOption(
            "privacy.summary_share", "would be ignored: it is for tables whose preprocessing is stated."
        )
    if isinstance(experiment.data, Table) and experiment.data.is_stated:
        try:
            stated.check_keys(experiment.data)
        except OptionError as lacking:
            otherwise = "Or set privacy.public_summaries = true, if what the rows hold may be summarised exactly."
            yield OptionError(lacking.setting, f"{lacking.complaint} {otherwise}")


def check_setup(setup: "Setup[Any]") -> None:
    trial = setup.plan.model.trial
    if trial.learns_buffers or trial.assigned is not None:
        what = (
            "buffers that follow the data"
            if trial.assigned is None
            else f"a forward pass that changes {trial.assigned}"
        )
        raise OptionError(
            SETTING,
            f"does not cover {what}, which would tell of the rows. Use layers without running statistics, such "
            "as GroupNorm or LayerNorm, and embeddings without max_norm.",
        )
    sampler = setup.experiment.sampler
    if sampler is not None and (withheld := {"last_loss", "last_norm"} & {*sampler.asks_for()}):
        raise incompatible("clients.sampling", "privacy", f"it takes {min(withheld)}, which a private run withholds")
    if trial.integer_buffer is not None:
        setup.remarks.warnings.append(
            f"Training changes the buffer {trial.integer_buffer}, but under {SETTING} no change to a buffer is kept."
        )
    _check_subjects(setup)


def _shared_subjects(setup: "Setup[Any]") -> int:
    """How many of a simulation's subjects train at more than one client."""
    supervised = setup.problem.supervised
    if supervised is None or (subjects := supervised.federation.subjects) is None:
        return 0
    train = supervised.train
    pairs = np.unique(np.stack([subjects[train.rows], train.owners]), axis=1)
    return int(np.count_nonzero(np.bincount(pairs[0]) > 1))


def _check_subjects(setup: "Setup[Any]") -> None:
    """Clients that come with the data may each number their subjects from 1, so theirs get only a warning."""
    if shared := _shared_subjects(setup):
        if not isinstance(setup.experiment.partition, ByColumn | None):
            raise OptionError(
                "partition",
                f"deals the rows of {counted(shared, 'subject')} to several clients, and each would spend a budget of "
                "its own on them. Give the data a column of clients and name it in data.client, or use one client.",
            )
        setup.remarks.warnings.append(
            f"{counted(shared, 'subject')} would train at more than one client. Epsilon holds for a subject's rows at "
            "one client, so theirs is up to the sum of those clients'."
        )


def warnings(privacy: "Privacy", setup: "Setup[Any]") -> list[str]:
    if privacy.delta * (most := int(setup.problem.clients.rows.max())) < 1:
        return []
    return [
        f"privacy.delta is {privacy.delta:g}, which with {most:,} rows or subjects at one client allows for disclosing "
        "one of them outright. It should be well under one over their number."
    ]


def not_covered(privacy: "Privacy", setup: "Setup[Any]", scores: Mapping[str, Any]) -> list[str]:
    experiment = setup.experiment
    at_sites = experiment.engine.remote
    unit = unit_of(experiment)
    by_subject = unit == "subject"
    outside = {
        f"each client's number of training {unit}s": True,
        "a person with several rows, or the tiles of one image or windows of one text together": not by_subject,
        "a subject's rows at several clients together": by_subject,
        "each site's highest label and token, and the names of its groups": at_sites,
        "how long each site takes, and whether it refuses or fails outside training": at_sites,
    }
    return coverage.outside_any_unit(privacy, setup, scores, outside)
