"""From sheets to a federation: read, deal out, hold out, and only then agree on the encoding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError, nearest
from fedkeel.core.phrases import quoted, some
from fedkeel.data.examples import Examples, TensorExamples
from fedkeel.data.federation import Pool
from fedkeel.data.groups import Groups
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables import doubts
from fedkeel.data.tables.agreement import Feature
from fedkeel.data.tables.columns import Part
from fedkeel.data.tables.encoding import TableEncoding, encode
from fedkeel.data.tables.features import fit_column, profiles_of, warn_of_words
from fedkeel.data.tables.format import ColumnKeys, Format
from fedkeel.data.tables.parsing import parse
from fedkeel.data.tables.rows import Rows, read_targets, with_targets
from fedkeel.data.tables.sheet import Sheet
from fedkeel.data.words import TRUTH, fold, fold_name, is_number
from fedkeel.errors import DataError

MOST_INPUTS = 200_000


def load_tables(
    keys: ColumnKeys,
    format: Format,
    sheets: Iterable[Sheet],
    sites: Sequence[str] | None,
    test_sites: Sequence[str],
    deal: Callable[[Pool], Loaded],
    remarks: Remarks,
) -> Loaded:
    """`sheets` are those of the training files, and then those of the test files.

    Args:
        sites: The client of each training file, unless a column or a partition says.
        test_sites: The name of each test file.
        deal: Partitions a pool and holds rows out.
    """
    parts, names = read_parts(keys, format, sheets, remarks)
    everything, cut = Rows(parts), len(parts) - len(test_sites)
    own, count = Rows(parts[:cut]), int(everything.offsets[cut])
    doubts.warn_of_copies(own.parts, remarks)
    labels, targets = read_targets(everything, own, keys, remarks)
    y = torch.from_numpy(targets)
    declared = {fold_name(name) for name in keys.categorical}

    def fit(clients: Iterable[Ints], remarks: Remarks) -> list[Feature]:
        pieces = [own.pieces(rows) for rows in clients]
        features = [fit_column(pieces, parts, key, name, key in declared, remarks) for key, name in names.items()]
        if not 0 < (width := sum(feature.width for feature in features)) <= MOST_INPUTS:
            raise DataError(
                f"The columns of {parts[0].where} make {width:,} inputs, and a model takes from 1 to {MOST_INPUTS:,}."
            )
        return features

    def pooled_inputs() -> Examples:
        return encode(fit([np.arange(count)], Remarks()), own.parts, y[:count], None)

    pool = Pool(_without_inputs(y[:count]), test=_without_inputs(y[count:]) if test_sites else None)
    pool = replace(pool, column=partial(groups_of, own), inputs=pooled_inputs)
    loaded = deal(_with_owners(pool, keys, everything, sites, test_sites))
    if keys.client and loaded.partition is not None:
        remarks.notes.append(f"[partition] deals the rows out afresh, and {quoted(keys.client)} is only left out.")
    dealt = loaded.federation
    training = [dealt.train.of(client) for client in range(len(dealt.ids))]
    features = fit(training, remarks)
    warn_of_words(parts, features, declared, remarks)
    if len(labels) > 2 and keys.labels is None:
        outcome = "which makes another class. Correct it, or list the classes in data.labels."
        if not all(map(is_number, labels)) and any(fold(label) in TRUTH for label in labels):
            doubts.warn_of_strays(parts, fold_name(keys.target), False, outcome, remarks)
    mean, scale = 0.0, 1.0
    if keys.standardizes(bool(labels)):
        total = combine(Summary.of(np.asarray(targets[rows], np.float64)) for rows in training)
        mean, scale = total.mean, total.deviation or 1.0
        y = (y - mean) / scale
    elif unseen := sorted(set(range(len(labels))) - set(np.unique(targets[dealt.train.rows]).tolist())):
        remarks.warnings.append(f"No training row has the label {some(quoted(labels[i]) for i in unseen)}.")
    encoding = TableEncoding(
        target=keys.target,
        features=features,
        carried=[*keys.drop, *([keys.client] if keys.client else [])],
        format=as_shown(format, parts),
        labels=labels,
        target_mean=mean,
        target_scale=scale,
    )
    examples = encode(features, own.parts, y[:count], None)
    test = encode(features, parts[cut:], y[count:], None) if test_sites else None
    federation = dealt.holding(examples, test, encoding)
    if keys.group:
        group_names, group_of = groups_of(everything, keys.group)
        loaded = replace(loaded, groups=Groups(group_names, group_of[:count], group_of[count:] if test_sites else None))
    return replace(loaded, federation=federation, remarks=remarks, profile=partial(profiles_of, own, federation))


def as_shown(format: Format, parts: list[Part]) -> Format:
    """A single row to predict for may not show the date order or decimal mark that all the training files had."""
    orders = {column.day_first for part in parts for column in part.columns.values()} - {None}
    if format.day_first is None and len(orders) == 1:
        format = format.model_copy(update={"day_first": orders.pop()})
    marks: dict[str, set[str]] = {}
    for part in parts:
        marks.setdefault(part.separator, set()).update(part.marks)
    agreed = {separator: min(shown) for separator, shown in marks.items() if len(shown) == 1}
    return format.model_copy(update={"decimal_by_separator": agreed})


def _without_inputs(y: torch.Tensor) -> Examples:
    return TensorExamples(torch.empty(len(y), 0), y)


def read_parts(
    keys: ColumnKeys, format: Format, sheets: Iterable[Sheet], remarks: Remarks
) -> tuple[list[Part], dict[str, str]]:
    """Each file's columns, and the names of those that are inputs."""
    target, dropped = fold_name(keys.target), {fold_name(name) for name in keys.drop}
    client = [fold_name(keys.client)] if keys.client else []
    words = {*client, *(fold_name(name) for name in keys.categorical)}
    if keys.task == "classification" or keys.labels is not None:
        words.add(target)
    parts: list[Part] = []
    names: dict[str, str] = {}
    for sheet in sheets:
        sheet.require(keys.target, "which data.target names")
        if keys.client:
            sheet.require(keys.client, "which data.client names")
        if keys.group:
            sheet.require(keys.group, "which data.group names")
        inputs = {key: name for key, name in sheet.names.items() if key not in (target, *client) and key not in dropped}
        if not parts:
            names = inputs
        for name in names.values():
            sheet.require(name, f"which {parts[0].where} has (data.drop can leave it out)" if parts else "")
        if extra := [name for key, name in inputs.items() if key not in names]:
            raise DataError(
                f"{parts[0].where} has no column {quoted(extra[0])}, which {sheet.where} has. "
                "Add it there, or list it in data.drop."
            )
        wanted = dict.fromkeys([*inputs, target, *client, *([fold_name(keys.group)] if keys.group else [])])
        part = parse(doubts.without_total(sheet, remarks), wanted, format, words, remarks)
        parts.append(with_targets(part, target, remarks))
    known = {key for part in parts for key in part.names}
    for key, listed in (("drop", keys.drop), ("categorical", keys.categorical), ("missing_in", keys.missing_in or ())):
        if unknown := [name for name in listed if fold_name(name) not in known]:
            close = nearest(unknown[0], known)
            raise OptionError(f"data.{key}", f"names the column {quoted(unknown[0])}, which no file has.{close}")
    if not names:
        raise DataError(f"{parts[0].where} has no column to learn from besides the target. Check data.separator.")
    # By name, so that the model does not depend on the order of the columns.
    return parts, dict(sorted(names.items()))


def _with_owners(
    pool: Pool, keys: ColumnKeys, rows: Rows, sites: Sequence[str] | None, test_sites: Sequence[str]
) -> Pool:
    count, sizes = len(pool.examples), np.diff(rows.offsets)
    if keys.client:
        ids, owner = rows.groups(key := fold_name(keys.client))
        if (owner < 0).any():
            raise rows.fault(key, int(owner.argmin()), "names no client. If it is a name, list it in data.not_missing.")
        if len(strangers := np.flatnonzero(~np.isin(owner[count:], owner[:count]))):
            raise rows.fault(key, count + int(strangers[0]), "names the client {}, which has no training rows.")
        return replace(pool, ids=ids, owner=owner[:count], test_owner=owner[count:] if test_sites else None)
    if sites is None:
        return pool
    pool = replace(pool, ids=sites, owner=np.repeat(np.arange(len(sites)), sizes[: len(sites)]))
    positions = {name: i for i, name in enumerate(sites)}
    if test_sites and all(name in positions for name in test_sites):
        return replace(pool, test_owner=np.repeat([positions[name] for name in test_sites], sizes[len(sites) :]))
    return pool


def groups_of(rows: Rows, name: str) -> tuple[list[str], Ints]:
    if (key := fold_name(name)) not in (columns := rows.parts[0].columns):
        raise OptionError("partition.column", f"is {quoted(name)}, which is no column in use.{nearest(key, columns)}")
    ids, owner = rows.groups(key)
    return ([*ids, "(missing)"], np.where(owner < 0, len(ids), owner)) if (owner < 0).any() else (ids, owner)
