"""Rows that are ready for a model, of which sites need agree only on the form."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation, Split
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.problems import fitting
from fedkeel.transports.sites.data.holding import Ask, GroupNames, Holding, agreed_groups, regrouped, same_at_all
from fedkeel.transports.sites.messages import Agreement, Kind, Nothing, RowForm
from fedkeel.transports.sites.min_rows import highest_common, highest_label
from fedkeel.transports.sites.wire import Said


class Survey(Said):
    form: RowForm
    groups: GroupNames


class ArrayHolding(Holding[RowSource]):
    def __init__(self, source: RowSource, site: str, reading: Reading, min_rows: int) -> None:
        super().__init__(source, site, reading, min_rows)
        pool = source.read(reading)
        if pool.maker is not None:
            raise OptionError("data", "makes its clients on demand, and a site holds one client's rows.")
        if len(pool.ids) <= 1:
            self._split = self._dealt(pool)
            return
        loaded, place = source.deal(pool, reading), self._own_place(pool.ids)

        def own(split: Split | None) -> Split | None:
            if split is None or not len(rows := split.of(place)):
                return None
            return Split(split.examples, rows, np.array([0, len(rows)]))

        train, validation, test = map(
            own, (loaded.federation.train, loaded.federation.validation, loaded.federation.test)
        )
        assert train is not None
        self._split = replace(loaded, federation=Federation([site], train, validation, test))

    def survey(self) -> Survey:
        federation, groups = self._split.federation, self._split.groups
        examples = federation.train.examples
        x, y = examples.take(federation.train.rows[:1])
        pixels = isinstance(examples, TensorExamples) and examples.pixels is not None
        kind: Kind = "float" if x.is_floating_point() else "boolean" if x.dtype == torch.bool else "integer"
        splits, token, label = federation.splits.values(), None, None
        if kind == "integer" and fitting.symbols(federation):
            token = highest_common(torch.cat([split.examples.take(split.rows)[0] for split in splits]), self.min_rows)
        if fitting.has_labels(federation):
            label = highest_label(torch.cat([split.examples.y[split.rows] for split in splits]), self.min_rows)
        form = RowForm(
            x_shape=list(x.shape[1:]),
            y_shape=list(y.shape[1:]),
            x_kind="pixels" if pixels else kind,
            highest_token=token,
            highest_label=label,
            column=examples.given.column,
            boolean_labels=examples.given.boolean,
        )
        return Survey(form=form, groups=self._common_groups(groups.names, self._own_groups(groups)) if groups else None)

    def _own_groups(self, groups: Groups) -> Ints:
        """The group of each of this site's rows. The file may hold other clients' too."""
        found = []
        for name, split in self._split.federation.splits.items():
            of = groups.of_test if name == "test" and groups.of_test is not None else groups.of
            found.append(of[split.rows])
        return np.concatenate(found)

    def load(self, agreement: Agreement) -> Loaded:
        if (own := self._split.groups) is None or (names := agreement.groups) is None:
            return self._split
        self._check_groups(own.names, self._own_groups(own), names, str)
        tested = None if own.of_test is None else regrouped(own.names, own.of_test, names, str)
        return replace(self._split, groups=Groups(names, regrouped(own.names, own.of, names, str), tested))

    @classmethod
    def agree(cls, source: RowSource, ask: Ask, warn: Callable[[str], None]) -> Agreement:
        surveys = ask("survey", Nothing(), Survey)
        forms = {site: survey.form for site, survey in surveys.items()}
        same_at_all({site: f"{form.x_kind} {form.x_shape}" for site, form in forms.items()}, "their inputs")
        targets = {s: f"{'float' if f.highest_label is None else 'integer'} {f.y_shape}" for s, f in forms.items()}
        same_at_all(dict(targets), "their targets")
        highest = {
            key: None if None in (values := [getattr(form, key) for form in forms.values()]) else max(values)
            for key in ("highest_token", "highest_label")
        }
        given = {key: all(getattr(form, key) for form in forms.values()) for key in ("column", "boolean_labels")}
        form = next(iter(forms.values())).model_copy(update=highest | given)
        return Agreement(form=form, groups=agreed_groups((survey.groups for survey in surveys.values()), str))
