"""In a simulation: asking each client about each column, as a coordinator would ask sites."""

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.data.federation import Federation
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Profile
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables import agreement, doubts
from fedkeel.data.tables.agreement import Feature
from fedkeel.data.tables.columns import Part
from fedkeel.data.tables.encoding import TableEncoding, check_cells
from fedkeel.data.tables.rows import Rows, summarise
from fedkeel.data.words import TRUTH, fold_name, is_boolean

_ADVICE = "Correct it, list the word in data.missing, or list the column in data.categorical."
_MOST_CODES = 12
"""A column of numbers with no more values than this may be a coding, which sites can differ in."""


def fit_column(
    clients: list[list[tuple[Part, Ints]]], parts: list[Part], key: str, name: str, declared: bool, remarks: Remarks
) -> Feature:
    """`clients` are each one's training rows, and `declared` says that the column is listed as categorical."""
    total = combine(summarise(pieces, key) for pieces in clients)
    kind = "category" if declared else agreement.kind_of(total)
    # Words among numbers may be a site's "yes" for another's 1.
    if kind == "category" or (total.words and all(is_boolean(part.columns[key].keys) for part in parts)):
        for pieces in clients:
            for part, rows in pieces:
                total.levels.update(part.columns[key].levels(rows))
    if kind != "category" and total.present and not (total.levels and is_boolean(total.levels)):
        for part in parts:
            check_cells(part, key, kind, _ADVICE)
    elif not declared and agreement.has_units(total):
        for part in parts:
            check_cells(part, key, "number", "Take the units out, or list the column in data.categorical.")
    return agreement.agree(name, kind, total, declared, remarks, parts[0].where)


def warn_of_words(parts: list[Part], features: list[Feature], declared: set[str], remarks: Remarks) -> None:
    for feature in features:
        key = fold_name(feature.name)
        if feature.kind == "boolean":
            doubts.warn_of_strays(parts, key, True, f"which is read as a gap. {_ADVICE}", remarks)
        elif key not in declared and not TRUTH.keys().isdisjoint(feature.levels):
            doubts.warn_of_strays(parts, key, False, f"so it is read as categories. {_ADVICE}", remarks)
        if feature.levels:
            doubts.remark_on_codes(parts, key, feature.levels, remarks)


def profiles_of(rows: Rows, federation: Federation) -> list[Profile]:
    encoding = federation.preprocessing
    assert isinstance(encoding, TableEncoding)
    held = [rows.pieces(federation.own_rows(client)) for client in range(len(federation.ids))]
    profiles: list[Profile] = [{} for _ in held]
    for feature in encoding.features:
        key = fold_name(feature.name)
        coded = _has_few_values(rows, key) if feature.kind == "number" else feature.kind != "date"
        for profile, pieces in zip(profiles, held, strict=True):
            summary = summarise(pieces, key, coded)
            if feature.kind in ("category", "boolean"):
                written, summary = summary.levels, Summary(summary.rows, summary.missing)
                for level, count in written.items():
                    is_truth = feature.kind == "boolean" and level in TRUTH
                    summary.levels[("no", "yes")[int(TRUTH[level])] if is_truth else level] += count
            profile[feature.name] = summary
    return profiles


def _has_few_values(rows: Rows, key: str) -> bool:
    """The first rows usually settle it, without sorting them all."""
    first = rows.parts[0].columns[key].numbers(slice(1000))
    return len(np.unique(first)) <= _MOST_CODES and len(np.unique(rows.numbers(key))) <= _MOST_CODES
