"""A party's tables: its answers about their columns, and their encoding once that is agreed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.agreement import LONGEST_NAME, Agreement, Ask, Moments, Warn
from fedkeel.data.federation import RawData
from fedkeel.data.groups import Groups
from fedkeel.data.keeping import label_places
from fedkeel.data.labels import MOST_WHOLE_CLASSES, agree_labels, class_of_spellings, usual_spellings
from fedkeel.data.local import LocalData
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.row_places import RowPlaces
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables import stated
from fedkeel.data.tables.agreement import (
    ColumnSummary,
    TableDetail,
    TableQuestion,
    TableSummary,
    TargetSummary,
    agree_on_tables,
    most_classes_of,
)
from fedkeel.data.tables.columns import ParsedFile
from fedkeel.data.tables.encoding import LARGEST_NUMBER, TableEncoding, check_cells, encode
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.tables.label_columns import read_labels
from fedkeel.data.tables.loading import TableFiles, read_parts
from fedkeel.data.tables.rows import TableRows, count_levels, only, summarise
from fedkeel.data.tables.subjects import check_split, split_order
from fedkeel.data.withholding import RareValue, without_few_numbers, without_rare
from fedkeel.data.words import fold, fold_name, is_boolean
from fedkeel.errors import DataError

_MOST_LONE_VALUES = 5
_LONGEST_LONE_VALUE = 40
_MOST_WORDS_IN_A_LONE_VALUE = 3
_ADVICE = "Correct it, or list the word in data.missing."


class TableData(LocalData[TableEncoding]):
    """A party's tables. All of a site's files are one client's, unless a column names the clients."""

    @staticmethod
    def agree(source: ColumnKeys, ask: Ask, warn: Warn, known: TableEncoding | None = None) -> Agreement:
        return stated.agree(source, ask) if source.is_stated else agree_on_tables(source, ask, warn, known)

    def __init__(self, source: RowSource, reading: Reading, remarks: Remarks, files: TableFiles) -> None:
        super().__init__(source, reading, remarks)
        self._keys = cast(ColumnKeys, source)
        self._files = files
        self._target = fold_name(self._keys.targets[0])
        parts, self._names = read_parts(self._keys, files, remarks)
        kept = self._own_parts(parts)
        training_files = len(parts) - len(files.tests)
        self._own = TableRows([part for part in kept[:training_files] if part])
        self._all = TableRows([part for part in kept if part])
        raw = self._raw_data()
        if self._keys.group:
            names, of = self._all.groups_with_missing(self._keys.group)
            own, tested = np.split(of, [len(self._own)])
            raw = replace(raw, groups=Groups(names, own, tested if len(tested) else None))
        order = split_order(self._keys, self._own, reading.seed, remarks)
        self._hold_out(replace(raw, order=order))
        if order is not None:
            check_split(self._keys, self._all, self.held_out, source.validation_fraction > 0, remarks)
        train = self.held_out.federation.train
        self._summarise_over([train.of(client) for client in range(len(train.counts))])

    def fit_on(self, clients: Sequence[int]) -> None:
        super().fit_on(clients)
        self._summarise_over([self.held_out.federation.train.of(client) for client in clients])

    def _own_parts(self, parts: list[ParsedFile]) -> list[ParsedFile | None]:
        if self.site is None or not self._keys.client:
            return [*parts]
        ids, owner = (rows := TableRows(parts)).groups(fold_name(self._keys.client))
        kept = np.split(owner == ids.index(self._own_client(ids)), rows.offsets[1:-1])
        return [only(part, mine) if mine.any() else None for part, mine in zip(parts, kept, strict=True)]

    def _raw_data(self) -> RawData:
        return RawData.without_inputs(torch.zeros(len(self._all)), len(self._own))

    def _summarise_over(self, training: list[Ints]) -> None:
        """Sum up each column over the clients, which have these training rows."""
        self._training = training
        by_client = [self._own.pieces(rows) for rows in training]
        self._pieces = [piece for pieces in by_client for piece in pieces]
        self._totals = {key: combine(summarise(pieces, key) for pieces in by_client) for key in self._names}

    def _with_levels(self, key: str) -> Summary:
        total = self._totals[key]
        total.levels = total.levels or count_levels(self._pieces, key)
        return total

    def summarise(self) -> TableSummary | stated.ColumnNames:
        if self._keys.is_stated:
            return stated.ColumnNames.model_construct(names=[*self._names.values()], groups=self._common_groups())
        columns = {}
        for key, name in self._names.items():
            moments, withheld = self._moments(name, self._totals[key])
            columns[name] = ColumnSummary.model_construct(
                moments=moments, boolean=self._is_boolean(key), withheld=withheld
            )
        shown = self._all.format_shown(self._files.format)
        return TableSummary.model_construct(
            columns=columns,
            target=self._target_summary(),
            unrecorded=self._unrecorded(),
            groups=self._common_groups(),
            day_first=shown.day_first,
            decimal_by_separator=shown.decimal_by_separator,
        )

    def _unrecorded(self) -> list[str]:
        """The labels that no training row has. An output that only a few rows train would tell of those rows."""
        # Some clients by themselves may well lack a label that the federation has.
        if not (names := self._keys.label_columns) or self.fitted_on is not None:
            return []
        counts = (~np.isnan(read_labels(self._own, names)[np.concatenate(self._training)])).sum(0)
        for name, count in zip(names, counts.tolist(), strict=True):
            if 0 < count < self.min_rows:
                raise DataError(
                    f"The label {quoted(name)} is recorded in {counted(count, 'training row')}, and this site's "
                    f"min_rows is {self.min_rows}. Empty that column, or lower min_rows."
                )
        return [name for name, count in zip(names, counts, strict=True) if not count]

    def _moments(self, name: str, total: Summary) -> tuple[Moments, bool]:
        """The moments to tell of a column, and whether they leave out some numbers."""
        exact = Moments.of(total)
        if self.site is None:
            return exact, False
        try:
            Moments.model_validate(dict(exact))
        except ValueError:
            files = some(Path(part.where).name for part in self._own.parts)
            raise DataError(f"{files}: column {quoted(name)} has a number over {LARGEST_NUMBER:g}.") from None
        values = self._own.numbers(fold_name(name))[self._training[0]]
        told = Moments.of(without_few_numbers(total, values, self.min_rows))
        return told, told != exact

    def _is_boolean(self, key: str) -> bool:
        # Spelling out a column of measurements is slow, and one with a fraction or a date is no yes or no.
        could_be = not self._totals[key].fractions and not self._totals[key].dates
        return could_be and all(is_boolean(column.keys) for column in self._all.columns(key))

    def _target_summary(self) -> TargetSummary | None:
        if self._keys.labels is not None or self._keys.task == "classification" or self._keys.label_columns:
            return None
        whole = summarise(self._own.pieces(np.arange(len(self._own))), self._target)
        values = self._own.numbers(self._target)
        moments, withheld = self._moments(self._keys.targets[0], combine(Summary.of(values[r]) for r in self._training))
        return TargetSummary.model_construct(
            training=moments,
            withheld=withheld,
            rows=whole.rows,
            numbers=whole.numbers,
            has_fractions=whole.fractions > 0,
            distinct=min(len(np.unique(values)), MOST_WHOLE_CLASSES + 1),
        )

    def detail(self, question: str) -> TableDetail:
        if self._keys.is_stated:
            raise DataError("The coordinator asked about the columns' values, and the preprocessing is stated.")
        asked = TableQuestion.model_validate_json(question)
        found = {key: self._with_levels(key) for key in asked.levels}
        if self.site is None:
            levels = {key: total.levels for key, total in found.items()}
            return TableDetail.model_construct(levels=levels, labels={}, withheld=[])
        named = [key for key, own in found.items() if key in self._keys.declared or not _could_name_rows(own)]
        common = {key: without_rare(found[key].levels, self.min_rows) for key in named}
        withheld = [key for key in named if len(common[key]) < len(found[key].levels)]
        if long := [key for key, own in common.items() if max(map(len, own), default=0) > LONGEST_NAME]:
            raise DataError(f"Column {quoted(self._names[long[0]])} has a value of over {LONGEST_NAME:,} characters.")
        written, keys = self._all.spellings(self._target) if asked.labels else (Counter[str](), {})
        if written and self._keys.labels is not None:
            written, keys = self._as_listed(written, keys)
        if self._keys.task is None and _could_name_rows(Summary(len(self._all), levels=written)):
            return TableDetail(levels=common, labels=None, withheld=withheld)
        labels = {text: (count, keys[text]) for text, count in self._common_labels(written, keys).items()}
        if {keys[text] for text in labels} != {keys[text] for text in written}:
            withheld.append(self._target)
        return TableDetail(levels=common, labels=labels, withheld=withheld)

    def beyond_set_up(self, question: str) -> list[str]:
        asked = TableQuestion.model_validate_json(question)
        columns = [name for key, name in self._names.items() if key in asked.levels and self._holds_quantities(key)]
        if asked.labels and not self._may_have_unlisted_classes():
            columns += self._keys.targets
        return columns

    def _holds_quantities(self, key: str) -> bool:
        """Ones and zeros may be another site's yes and no, and their mean tells their counts anyway."""
        total = self._totals[key]
        return total.present > 0 and not (total.words or key in self._keys.declared or self._is_boolean(key))

    def _may_have_unlisted_classes(self) -> bool:
        if self._keys.labels is not None or self._keys.label_columns:
            return False
        target = self._target_summary()
        return most_classes_of(self._keys, [target] if target else []) > 0

    def _as_listed(self, written: Counter[str], keys: dict[str, str]) -> tuple[Counter[str], dict[str, str]]:
        """`data.labels` may merge several values into a class, and then only the class is told."""
        labels, classes = agree_labels(written, keys, self._keys.labels)
        merged = Counter[str]()
        for text, count in written.items():
            merged[labels[classes[text]] if text in classes else text] += count
        return merged, {text: keys.get(text, text) for text in merged}

    def _common_labels(self, written: Counter[str], keys: dict[str, str]) -> dict[str, int]:
        """The count of each spelling. A rare spelling counts as its label's usual one."""
        usual = usual_spellings(written, keys)
        merged = Counter[str]()
        for text, count in written.items():
            merged[text if count >= self.min_rows else usual[keys[text]]] += count
        return without_rare(merged, self.min_rows)

    def encode(self, agreement: Agreement) -> Loaded:
        encoding = TableEncoding.model_validate_json(agreement.preprocessing or "")
        if self._keys.is_stated:
            stated.check_columns(encoding.features, self._all.parts, self.remarks)
        y = self._targets(encoding, agreement)
        if self._keys.is_stated:
            self.remarks.warnings.extend(stated.warnings_on_bounds(self._keys, self._all.numbers))
        if not encoding.labels:
            y = (y - encoding.target_mean) / encoding.target_scale
        count = len(self._own)
        tested = self._all.parts[len(self._own.parts) :]
        examples = encode(encoding.features, self._own.parts, y[:count], None)
        test = encode(encoding.features, tested, y[count:], None) if tested else None
        places = RowPlaces([part.where for part in self._all.parts], [part.rows for part in self._all.parts])
        groups = self._agreed_groups(agreement, fold)
        subjects = TableRows(tested).subjects(fold_name(self._keys.subject)) if tested and self._keys.subject else None
        return replace(self._encoded(examples, test, encoding), groups=groups, places=places, test_subjects=subjects)

    def _targets(self, encoding: TableEncoding, agreement: Agreement) -> torch.Tensor:
        """Each row's class or quantity, once every cell is found to be of its column's agreed kind."""
        kinds = {fold_name(feature.name): feature.kind for feature in encoding.features}
        if not (encoding.labels or encoding.label_columns):
            kinds[self._target] = "number"
        for key, kind in kinds.items():
            for part in self._all.parts if kind in ("number", "date") else ():
                check_cells(part, key, kind, _ADVICE)
        if encoding.label_columns:
            return torch.from_numpy(read_labels(self._all, encoding.label_columns))
        return torch.from_numpy(
            self._classes(agreement, encoding.labels) if encoding.labels else self._all.numbers(self._target)
        )

    def _classes(self, agreement: Agreement, labels: list[str]) -> Ints:
        written, keys = self._all.spellings(self._target)
        if self._keys.labels is not None:
            listed_labels, listed_classes = agree_labels(written, keys, self._keys.labels)
            places = label_places(listed_labels, labels)
            class_of = {text: places[label] for text, label in listed_classes.items()}
        else:
            class_of = class_of_spellings(agreement.classes, keys)
            if rare := [text for text, count in written.items() if text not in class_of and count < self.min_rows]:
                raise RareValue("label", rare[0], self.min_rows)
        if ((y := self._all.coded(self._target, class_of)) < 0).any():
            listed = (
                "data.labels does not list" if self._keys.labels else f"is no agreed {quoted(self._keys.targets[0])}"
            )
            raise self._all.fault(self._target, int(y.argmin()), f"has {{}}, which {listed}.")
        return y


def _could_name_rows(column: Summary) -> bool:
    """Whether it has values that occur once in the way of names, ids or a column of comments."""
    lone = [level for level, count in column.levels.items() if count == 1]
    if any(len(level) > _LONGEST_LONE_VALUE or len(level.split()) > _MOST_WORDS_IN_A_LONE_VALUE for level in lone):
        return True
    mostly_lone = len(lone) > _MOST_LONE_VALUES and 2 * len(lone) > len(column.levels)
    return mostly_lone or (len(column.levels) > 2 and 2 * len(lone) > column.present)
