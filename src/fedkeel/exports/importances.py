"""Permutation importances of a table's columns, on the run's test rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedkeel.config.algorithm_tables import without_own_algorithm
from fedkeel.config.parse import parse
from fedkeel.config.tables import read_tables
from fedkeel.core.arrays import Floats
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.errors import Error
from fedkeel.exports.pipeline import Pipeline
from fedkeel.exports.table import input_positions
from fedkeel.factory.setup import load_rows
from fedkeel.metrics.classification import auroc
from fedkeel.models.starting_weights import StartingWeights

REPEATS = 10
MOST_ROWS = 2000
MOST_COLUMNS = 300
_FEWEST_ROWS = 10


class Unavailable(Exception):
    """Why there are no importances, as the end of a sentence."""


@dataclass(frozen=True)
class Importances:
    """By column, how far the score falls in each repeat when that column is shuffled."""

    score: str
    rows: int
    baseline: float
    drops: dict[str, Floats]


def held_out(folder: Path | None, data_hash: str | None, client: str | None) -> tuple[Tensor, Tensor]:
    """The test rows as the module takes them, or a sample of them. With `client`, that client's own."""
    if folder is None:
        raise Unavailable("the run has no folder that says where its rows are")
    try:
        experiment = parse(without_own_algorithm(read_tables(folder)))
        if experiment.engine.remote:
            raise Unavailable(f"the rows are at the {experiment.engine.holders}")
        if experiment.start is not None:
            experiment = replace(experiment, start=StartingWeights(experiment.start.path, begun=folder))
        federation = load_rows(experiment).federation
    except Error:
        raise Unavailable("the run's data cannot be read here") from None
    if federation.fingerprint() != data_hash:
        raise Unavailable("the data is no longer what the run trained on")
    if (test := federation.test) is None:
        raise Unavailable("the run held no test rows out")
    rows = test.of(list(federation.ids).index(client)) if client is not None else test.rows
    if len(rows) < _FEWEST_ROWS:
        raise Unavailable(f"there are fewer than {_FEWEST_ROWS} test rows")
    x, y = test.examples.take(np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS]))
    return x, y


def _scorer(pipeline: Pipeline, y: Tensor) -> tuple[str, Callable[[Tensor], float]]:
    """Accuracy hardly moves where one of two classes is rare, so two classes get the AUROC."""
    predictor = pipeline.predictor
    if y.dim() > 1 and y.shape[1] > 1 and predictor.binary:
        return "mean AUROC of the labels", lambda answers: _mean_auroc(y, answers)
    y = y.flatten()
    if len(y.unique()) < 2:
        raise Unavailable("all the test rows have one target")
    if len(pipeline.classes) == 2:
        return "AUROC", lambda answers: auroc(y.long().numpy(), answers.numpy()) or 0.0
    if predictor.classifies:
        return "accuracy", lambda answers: float((predictor.decided(answers) == y).double().mean())
    fitted = predictor.preprocessing
    if fitted is None or np.prod(pipeline.output_shape) != 1:
        raise Unavailable("the model has several outputs for one target")
    true = y.double() * fitted.target_scale + fitted.target_mean
    return "R squared", lambda answers: float(1 - (answers.flatten() - true).square().mean() / true.var(correction=0))


def _mean_auroc(y: Tensor, answers: Tensor) -> float:
    """Each label's is over the rows that record it. `answers` are `[rows, 2, labels]`."""
    known = ~y.isnan()
    areas = (auroc(y[rows, i].long().numpy(), answers[rows, :, i].numpy()) for i, rows in enumerate(known.T))
    if not (defined := [area for area in areas if area is not None]):
        raise Unavailable("no label has both a yes and a no among the test rows")
    return float(np.mean(defined))


@torch.no_grad()
def importances(pipeline: Pipeline, fitted: TableEncoding, x: Tensor, y: Tensor) -> Importances:
    """All the inputs that are made from one column move together, which is the same as shuffling its cells."""
    if len(fitted.features) > MOST_COLUMNS:
        raise Unavailable(f"the table has more than {MOST_COLUMNS} columns")
    name, score = _scorer(pipeline, y)
    baseline = score(pipeline.answers(x))
    rng = np.random.default_rng(0)
    drops = {}
    for feature, positions in zip(fitted.features, input_positions(fitted.features), strict=True):
        shuffled, own = x.clone(), x[:, positions]
        scores = []
        for _ in range(REPEATS):
            shuffled[:, positions] = own[rng.permutation(len(x))]
            scores.append(score(pipeline.answers(shuffled)))
        drops[feature.name] = baseline - np.array(scores)
    return Importances(name, len(x), baseline, drops)
