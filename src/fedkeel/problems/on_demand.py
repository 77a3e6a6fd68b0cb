"""Supervised clients that are made when they train. They are set up and scored on a fixed panel of them."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.core.evaluation import Evaluator
from fedkeel.core.ids import Numbered
from fedkeel.core.model import Models
from fedkeel.core.problem import Participants, Problem
from fedkeel.core.training import Work
from fedkeel.data.examples import Form, fingerprint
from fedkeel.data.federation import Federation, Split
from fedkeel.data.population import OnDemand
from fedkeel.problems import fitting
from fedkeel.problems.row_trainer import RowTrainer
from fedkeel.problems.supervised import Supervised

BLOCK_ROW_BYTES = 64 << 20
"""A block has about this much in rows at most, unless one client has more."""

Poison = Callable[[Federation, Ints], Federation]
"""Changes the rows of these clients as an attack would."""


class _OnDemandTrainer(RowTrainer):
    def __init__(self, panel: Supervised, clients: Participants, population: OnDemand, poison: Poison | None) -> None:
        super().__init__(panel, clients)
        self.population = population
        self._poison = poison
        self._threads = threading.local()
        x, y = panel.train.examples.take(panel.train.rows[:2])
        self._form = Form(panel.model.device, x.dtype, y.dtype)
        self._classes = fitting.classes_scored(self.network.template, self.network.loss, x, y)

    def rows_for(self, work: Work) -> tuple[Split, Work]:
        """Each thread keeps its latest block, since some algorithms pass over the rows several times."""
        kept = self._threads
        if getattr(kept, "clients", None) != work.clients.tobytes():
            kept.clients = kept.train = None
            made = self.population.federation(work.clients)
            # The compiled kernel checks no bounds.
            fitting.check_labels(made, self.network.loss)
            fitting.check_classes(made, self._classes)
            made = made if self._poison is None else self._poison(made, work.clients)
            kept.clients, kept.train = work.clients.tobytes(), made.to(self._form).train
        return kept.train, replace(work, clients=np.arange(len(work)))

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        maker, blocks = self.population.maker, []
        for block in super().blocks(work, dense_rows):
            part = maker.sizes[work.clients[block]].cumsum() // max(1, BLOCK_ROW_BYTES // maker.row_bytes)
            blocks += np.split(block, np.flatnonzero(np.diff(part)) + 1)
        return blocks


def on_demand(panel: Problem, population: OnDemand, poison: Poison | None) -> Problem:
    """The problem of the whole population, from that of its panel."""
    supervised = panel.supervised
    rows = population.training_rows()
    members = population.maker.panel
    assert supervised is not None
    clients = supervised.training.participants(Numbered(len(rows)), rows, supervised.network)

    def of_the_panel(models: Models) -> Models:
        return models if models.shared else Models(None, lambda member: models.of(int(members[member])))

    return replace(
        panel,
        clients=clients,
        trainer=_OnDemandTrainer(supervised, clients, population, poison),
        evaluator=Evaluator([panel.evaluator], of_the_panel),
        fingerprint=lambda: panel.fingerprint() | {"population": fingerprint(population.maker.sizes).hex()},
    )
