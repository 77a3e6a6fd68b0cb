"""A supervised problem whose clients are made when they train."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.ids import Numbered
from fedkeel.core.problem import Map, Model, Work
from fedkeel.data.examples import Form, fingerprint
from fedkeel.data.federation import Federation, Split
from fedkeel.data.population import OnDemand
from fedkeel.problems import fitting
from fedkeel.problems.supervised import SupervisedProblem, Training

BLOCK_ROW_BYTES = 64 << 20
"""A block has about this much in rows at most, unless one client has more."""

Spoil = Callable[[Federation, Ints], Federation]
"""Changes the rows of these clients as an attack would."""


class OnDemandProblem(SupervisedProblem):
    """It is set up and scored on the population's panel, which is its `federation`."""

    def __init__(
        self, module: nn.Module, panel: Federation, training: Training, population: OnDemand, spoil: Spoil | None = None
    ) -> None:
        super().__init__(module, panel, training)
        self.population, self._spoil, self._panel = population, spoil, population.maker.panel
        self.rows = population.training_rows()
        self.ids, self.mass = Numbered(len(self.rows)), self.rows.astype(np.float64)
        x, y = self.train.examples.take(self.train.rows[:2])
        self._form, self._threads = Form(self.device, x.dtype, y.dtype), threading.local()
        self._classes = fitting.classes_scored(self.network.template, training.loss, x, y)

    def holdings(self, work: Work) -> tuple[Split, Work]:
        """Each thread keeps its latest block, since some algorithms pass over the rows several times."""
        kept = self._threads
        if getattr(kept, "clients", None) != work.clients.tobytes():
            kept.clients = kept.train = None
            made = self.population.federation(work.clients)
            # The compiled kernel checks no bounds.
            fitting.check_labels(made, self.network.loss)
            fitting.check_classes(made, self._classes)
            made = made if self._spoil is None else self._spoil(made, work.clients)
            kept.clients, kept.train = work.clients.tobytes(), made.to(self._form).train
        return kept.train, replace(work, clients=np.arange(len(work)))

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        maker, blocks = self.population.maker, []
        for block in super().blocks(work, formed):
            part = maker.sizes[work.clients[block]].cumsum() // max(1, BLOCK_ROW_BYTES // maker.row_bytes)
            blocks += np.split(block, np.flatnonzero(np.diff(part)) + 1)
        return blocks

    @property
    def scored(self) -> Bools:
        chosen = np.zeros(len(self.ids), np.bool_)
        chosen[self._panel] = self.scorer.scored
        return chosen

    def score_only(self, clients: Bools) -> None:
        super().score_only(clients[self._panel])

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        return super().score(model if isinstance(model, Model) else lambda i: model(int(self._panel[i])), map_)

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() | {"population": fingerprint(self.population.maker.sizes).hex()}
