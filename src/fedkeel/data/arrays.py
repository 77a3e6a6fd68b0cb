"""Rows that are ready for a model, of which sites need agree only on the form."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedkeel.core.options import OptionError
from fedkeel.data.agreement import (
    Agreement,
    Ask,
    GroupNames,
    InputKind,
    RowForm,
    Strict,
    Warn,
    agree_groups,
    check_same,
)
from fedkeel.data.batch_forms import batch_forms, outline
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation, Split
from fedkeel.data.local import LocalData
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.withholding import highest_common, highest_label


class ArraySummary(Strict):
    form: RowForm
    groups: GroupNames


def _batches_in_words(form: RowForm) -> str:
    if form.structured is None:
        return "two plain tensors"
    return outline(form.structured.batches[0]) + ("" if form.structured.has_targets else " with no target for each row")


class ArrayData(LocalData[Any]):
    fits_preprocessing = False

    def __init__(self, source: RowSource, reading: Reading) -> None:
        super().__init__(source, reading)
        raw = source.read(reading)
        if self.site is not None and raw.maker is not None:
            raise OptionError("data", "makes its clients on demand, and a site holds one client's rows.")
        if self.site is None or len(raw.ids) <= 1:
            self._hold_out(raw)
            return
        everyone = source.distribute(raw, reading)
        client = raw.ids.index(self._own_client(raw.ids))
        splits = {}
        for name, split in everyone.federation.splits.items():
            if len(rows := split.of(client)):
                splits[name] = Split(split.examples, rows, np.array([0, len(rows)]))
        self.held_out = replace(everyone, federation=Federation.of([self.site], splits))

    def load(self) -> Loaded:
        """A single party has nothing to agree on."""
        return self.held_out

    def summarise(self) -> ArraySummary:
        federation = self.held_out.federation
        examples = federation.train.examples
        if not examples.is_plain:
            return ArraySummary(form=self._structured_form(), groups=self._common_groups())
        splits = federation.splits.values()
        x, y = examples.take(federation.train.rows[:1])
        pixels = isinstance(examples, TensorExamples) and examples.pixels is not None
        kind: InputKind = "float" if x.is_floating_point() else "boolean" if x.dtype == torch.bool else "integer"
        token = label = None
        if kind == "integer" and federation.symbols:
            token = highest_common(torch.cat([split.examples.take(split.rows)[0] for split in splits]), self.min_rows)
        if not examples.y.is_floating_point():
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
        return ArraySummary(form=form, groups=self._common_groups())

    def _structured_form(self) -> RowForm:
        """The model is the user's own, so nothing is sized by the highest label, and it is not told."""
        train = self.held_out.federation.train
        y, given = train.examples.y, train.examples.given
        return RowForm(
            x_shape=[],
            y_shape=[1] if y.dim() > 1 else [],
            highest_label=None if y.is_floating_point() else 0,
            column=given.column,
            boolean_labels=given.boolean,
            structured=batch_forms(train, self.min_rows),
        )

    @staticmethod
    def agree(source: RowSource, ask: Ask, warn: Warn, known: None = None) -> Agreement:
        summaries = ask(ArraySummary)
        forms = {site: summary.form for site, summary in summaries.items()}
        check_same({site: _batches_in_words(form) for site, form in forms.items()}, "their batches")
        check_same({site: f"{form.x_kind} {form.x_shape}" for site, form in forms.items()}, "their inputs")
        targets = {s: f"{'float' if f.highest_label is None else 'integer'} {f.y_shape}" for s, f in forms.items()}
        check_same(targets, "their targets")
        highest = {
            key: None if None in (values := [getattr(form, key) for form in forms.values()]) else max(values)
            for key in ("highest_token", "highest_label")
        }
        given = {key: all(getattr(form, key) for form in forms.values()) for key in ("column", "boolean_labels")}
        form = next(iter(forms.values())).model_copy(update=highest | given)
        return Agreement(form=form, groups=agree_groups((summary.groups for summary in summaries.values()), str))

    def encode(self, agreement: Agreement) -> Loaded:
        return replace(self.held_out, groups=self._agreed_groups(agreement, str))
