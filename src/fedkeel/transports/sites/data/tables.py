"""A site's tables: its answers about their columns, and their encoding once that is agreed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.phrases import quoted, some
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Pool
from fedkeel.data.groups import Groups
from fedkeel.data.labels import agree_labels, usual_spellings
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, Reading
from fedkeel.data.sources.table import Heart, Table
from fedkeel.data.summary import Summary
from fedkeel.data.tables import agreement as rules
from fedkeel.data.tables import loading
from fedkeel.data.tables.columns import Part
from fedkeel.data.tables.encoding import LARGEST_NUMBER, TableEncoding, check_cells, encode
from fedkeel.data.tables.readers import read_sheet
from fedkeel.data.tables.rows import Rows, only, summarise
from fedkeel.data.words import TRUTH, fold, fold_name, is_boolean
from fedkeel.errors import DataError
from fedkeel.transports.sites.data.holding import Ask, Holding, Moments, regrouped
from fedkeel.transports.sites.data.table_agreement import (
    ColumnFacts,
    Detail,
    Question,
    Survey,
    TargetFacts,
    agree_on_tables,
)
from fedkeel.transports.sites.messages import LONGEST_TEXT, Agreement
from fedkeel.transports.sites.min_rows import rare_value, without_few_numbers, without_rare
from fedkeel.transports.sites.wire import parsed

_MOST_LONE_VALUES, _LONGEST_LONE_VALUE, _MOST_WORDS_IN_A_LONE_VALUE = 5, 40, 3
_ADVICE = "Correct it, or list the word in data.missing."


def _as_table(source: Table | Heart) -> Table:
    return source if isinstance(source, Table) else source.table()


class TableHolding(Holding[Table | Heart]):
    """All of a site's files are one client's."""

    def __init__(self, source: Table | Heart, site: str, reading: Reading, min_rows: int) -> None:
        super().__init__(source, site, reading, min_rows)
        self._keys, self._remarks = (keys := _as_table(source)), Remarks()
        self._target, self._format = fold_name(keys.target), keys.file_format()
        files, tests = keys.files(self._remarks)
        sheets = (read_sheet(file, self._format, [self._target], self._remarks) for file in (*files, *tests))
        parts, self._names = loading.read_parts(keys, self._format, sheets, self._remarks)
        mine = self._own_parts(parts)
        self._own, self._tested = (Rows([p for p in side if p]) for side in (mine[: len(files)], mine[len(files) :]))
        self._all = Rows([*self._own.parts, *self._tested.parts])
        own, tested = (TensorExamples(torch.empty(n, 0), torch.zeros(n)) for n in (len(self._own), self._test_rows))
        self._split = self._dealt(Pool(own, test=tested if self._test_rows else None))
        self._training = self._own.pieces(self._split.federation.train.rows)

    @property
    def _test_rows(self) -> int:
        return len(self._all) - len(self._own)

    def _own_parts(self, parts: list[Part]) -> list[Part | None]:
        if not self._keys.client:
            return [*parts]
        ids, owner = (rows := Rows(parts)).groups(fold_name(self._keys.client))
        kept = np.split(owner == self._own_place(ids), rows.offsets[1:-1])
        return [only(part, mine) if mine.any() else None for part, mine in zip(parts, kept, strict=True)]

    def survey(self) -> Survey:
        shown = loading.as_shown(self._format, [*self._all.parts])
        return Survey(
            columns={name: self._column_facts(key, name) for key, name in self._names.items()},
            target=self._target_facts(),
            groups=self._common_groups(*loading.groups_of(self._all, self._keys.group)) if self._keys.group else None,
            day_first=shown.day_first,
            decimal_by_separator=shown.decimal_by_separator,
        )

    def _column_facts(self, key: str, name: str) -> ColumnFacts:
        summary = summarise(self._training, key)
        values = np.concatenate([part.columns[key].numbers(rows) for part, rows in self._training])
        whole, told = self._moments(name, summary), Moments.of(without_few_numbers(summary, values, self.min_rows))
        return ColumnFacts(moments=told, boolean=self._is_boolean(key, summary), withheld=told != whole)

    def _moments(self, name: str, summary: Summary) -> Moments:
        try:
            return Moments.of(summary)
        except ValueError:
            files = some(Path(part.where).name for part in self._own.parts)
            raise DataError(f"{files}: column {quoted(name)} has a number over {LARGEST_NUMBER:g}.") from None

    def _is_boolean(self, key: str, summary: Summary) -> bool:
        # Spelling out a column of measurements is slow, and one with a fraction or a date is no yes or no.
        could_be = not summary.fractions and not summary.dates
        return could_be and all(is_boolean(column.keys) for column in self._all.columns(key))

    def _target_facts(self) -> TargetFacts | None:
        if self._keys.labels is not None or self._keys.task == "classification":
            return None
        whole = summarise(self._own.pieces(np.arange(len(self._own))), self._target)
        values = self._own.numbers(self._target)
        training = values[self._split.federation.train.rows]
        exact = self._moments(self._keys.target, summary := Summary.of(training))
        told = Moments.of(without_few_numbers(summary, training, self.min_rows))
        return TargetFacts(
            training=told,
            withheld=told != exact,
            rows=whole.rows,
            numbers=whole.numbers,
            has_fractions=whole.fractions > 0,
            distinct=min(len(np.unique(values)), rules.MOST_WHOLE_CLASSES + 1),
        )

    def detail(self, question: str) -> Detail:
        asked, declared = parsed(Question, question), {fold_name(name) for name in self._keys.categorical}
        found = {key: summarise(self._training, key, levels=True) for key in asked.levels}
        named = [key for key, own in found.items() if key in declared or not _could_name_rows(own)]
        levels = {key: without_rare(found[key].levels, self.min_rows) for key in named}
        withheld = [key for key in named if len(levels[key]) < len(found[key].levels)]
        if long := [key for key, own in levels.items() if max(map(len, own), default=0) > LONGEST_TEXT]:
            raise DataError(f"Column {quoted(self._names[long[0]])} has a value of over {LONGEST_TEXT:,} characters.")
        written, keys = self._all.spellings(self._target) if asked.labels else (Counter[str](), {})
        if self._keys.task is None and _could_name_rows(Summary(len(self._all), levels=written)):
            return Detail(levels=levels, labels=None, withheld=withheld)
        labels = self._common_labels(written, keys)
        if {keys[text] for text in labels} != {keys[text] for text in written}:
            withheld.append(self._target)
        return Detail(levels=levels, labels={text: (n, keys[text]) for text, n in labels.items()}, withheld=withheld)

    def _common_labels(self, written: Counter[str], keys: dict[str, str]) -> dict[str, int]:
        """By spelling. A rare spelling counts as its label's usual one."""
        usual, merged = usual_spellings(written, keys), Counter[str]()
        for text, count in written.items():
            merged[text if count >= self.min_rows else usual[keys[text]]] += count
        return without_rare(merged, self.min_rows)

    def load(self, agreement: Agreement) -> Loaded:
        encoding, count = TableEncoding.model_validate_json(agreement.preprocessing or ""), len(self._own)
        for feature in encoding.features:
            for part in self._all.parts if feature.kind in ("number", "date") else ():
                check_cells(part, fold_name(feature.name), feature.kind, _ADVICE)
        y = torch.from_numpy(self._classes(agreement)) if encoding.labels else self._quantities(encoding)
        examples = encode(encoding.features, self._own.parts, y[:count], None)
        test = encode(encoding.features, self._tested.parts, y[count:], None) if self._test_rows else None
        groups = None
        if self._keys.group and agreement.groups:
            own = loading.groups_of(self._all, self._keys.group)
            self._check_groups(*own, agreement.groups, fold)
            of = regrouped(*own, agreement.groups, fold)
            groups = Groups(agreement.groups, of[:count], of[count:] if self._test_rows else None)
        federation = self._split.federation.holding(examples, test, encoding)
        return replace(self._split, federation=federation, remarks=self._remarks, groups=groups)

    def _classes(self, agreement: Agreement) -> Ints:
        written, keys = self._all.spellings(self._target)
        if self._keys.labels is not None:
            class_of = agree_labels(written, keys, self._keys.labels)[1]
        else:
            class_of = _with_own_spellings(agreement.classes, keys)
            if rare := [text for text, count in written.items() if text not in class_of and count < self.min_rows]:
                raise rare_value("label", rare[0], self.min_rows)
        if ((y := self._all.coded(self._target, class_of)) < 0).any():
            listed = "data.labels does not list" if self._keys.labels else f"is no agreed {quoted(self._keys.target)}"
            raise self._all.fault(self._target, int(y.argmin()), f"has {{}}, which {listed}.")
        return y

    def _quantities(self, encoding: TableEncoding) -> torch.Tensor:
        for part in self._all.parts:
            check_cells(part, self._target, "number", _ADVICE)
        return (torch.from_numpy(self._all.numbers(self._target)) - encoding.target_mean) / encoding.target_scale

    @classmethod
    def agree(cls, source: Table | Heart, ask: Ask, warn: Callable[[str], None]) -> Agreement:
        return agree_on_tables(_as_table(source), ask, warn)


def _with_own_spellings(agreed: dict[str, int], keys: dict[str, str]) -> dict[str, int]:
    """The class of each of a site's spellings, where it has one. The coordinator has not heard of the rare ones."""
    by_key = {fold(text): label for text, label in agreed.items()} | agreed
    if is_boolean({*map(fold, agreed), *keys.values()}):
        by_truth = {TRUTH[fold(text)]: label for text, label in agreed.items()}
        by_key |= {word: by_truth[truth] for word, truth in TRUTH.items() if truth in by_truth}
    return {text: by_key[key] for text, key in keys.items() if key in by_key} | agreed


def _could_name_rows(column: Summary) -> bool:
    """Whether it has values that occur once in the way of names, ids or a column of comments."""
    lone = [level for level, count in column.levels.items() if count == 1]
    if any(len(level) > _LONGEST_LONE_VALUE or len(level.split()) > _MOST_WORDS_IN_A_LONE_VALUE for level in lone):
        return True
    mostly_lone = len(lone) > _MOST_LONE_VALUES and 2 * len(lone) > len(column.levels)
    return mostly_lone or (len(column.levels) > 2 and 2 * len(lone) > column.present)
