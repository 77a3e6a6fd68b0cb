"""Scoring models on held-out rows, overall and client by client."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.problem import Map, Model
from fedkeel.data.federation import Federation, Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.losses import BinaryCrossEntropy, CrossEntropy, Loss, RowLoss, classes_second
from fedkeel.kernels.replica import Network

_INPUT_NUMBERS_IN_A_CHUNK = 1 << 18
_MOST_ROWS_IN_A_CHUNK = 1024

Sums = dict[str, Floats]
"""For each measure, its sum over each client's rows. Sums can be added across chunks, and across sites."""


def rows_in_a_chunk(split: Split) -> int:
    width = split.examples.take(split.rows[:1])[0].numel()
    return max(1, min(_MOST_ROWS_IN_A_CHUNK, _INPUT_NUMBERS_IN_A_CHUNK // max(width, 1)))


def _row_measures(loss: Loss, outputs: Any, y: Tensor) -> dict[str, Tensor]:
    rows = len(y)
    measures = {"loss": loss.rows(outputs, y) if isinstance(loss, RowLoss) else loss(outputs, y).expand(rows)}
    if not isinstance(outputs, Tensor):
        return measures
    if isinstance(loss, BinaryCrossEntropy):
        right = ((outputs.reshape(y.shape) > 0) == (y > 0.5)) & ~outputs.reshape(y.shape).isnan()
    elif isinstance(loss, CrossEntropy) or (not y.is_floating_point() and outputs.dim() == y.dim() + 1):
        labels = y.argmax(1) if y.is_floating_point() else y
        best, predicted = classes_second(outputs, labels).max(1)
        right = (predicted == labels) & ~best.isnan()
    elif outputs.numel() == y.numel():
        return measures | {"squared_error": (outputs.reshape(y.shape) - y).square().reshape(rows, -1).mean(1)}
    else:
        return measures
    # A negative label marks a position that has no target, such as padding.
    labelled = (y >= 0).reshape(rows, -1)[:, : right[0].numel()]
    return measures | {"right": right.reshape(rows, -1).sum(1), "labelled": labelled.sum(1)}


class Scorer:
    def __init__(self, network: Network, federation: Federation) -> None:
        self._network, self._federation = network, federation
        self._chunk = rows_in_a_chunk(federation.train)

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for name, split in self._federation.splits.items():
            if name != "train":
                by_client = not (split.shared and isinstance(model, Model))
                found = self._summary(self._sums(split, model, map_), by_client)
                scores |= {f"{name}_{key}": value for key, value in found.items()}
        return scores

    def _sums(self, split: Split, model: Model | Callable[[int], Model], map_: Map) -> Sums:
        clients = len(self._federation.ids)

        def shared_model(begin: int) -> tuple[Ints, dict[str, Floats]]:
            assert isinstance(model, Model)
            positions = np.arange(begin, min(begin + self._chunk, len(split.rows)))
            owners = np.searchsorted(split.offsets, positions, side="right") - 1
            return owners, self._measure(split, split.rows[positions], model)

        def own_model(client: int) -> tuple[Ints, dict[str, Floats]]:
            assert not isinstance(model, Model)
            rows, own = split.of(client), model(client)
            chunks = [self._measure(split, rows[i : i + self._chunk], own) for i in range(0, len(rows), self._chunk)]
            return np.array([client]), {key: np.array([sum(c[key].sum() for c in chunks)]) for key in chunks[0]}

        if isinstance(model, Model):
            results = map_(shared_model, range(0, len(split.rows), self._chunk))
        else:
            results = map_(own_model, [client for client in range(clients) if len(split.of(client))])
        sums: Sums = {}
        for owners, measures in results:
            for key, values in measures.items():
                if key not in sums:
                    sums[key] = np.zeros(clients)
                np.add.at(sums[key], owners, values)
        return sums

    def _measure(self, split: Split, rows: Ints, model: Model) -> dict[str, Floats]:
        network, (x, y) = self._network, split.examples.take(rows)
        # A row that holds NaN says nothing about the model, and would turn every mean into NaN.
        usable = x.reshape(len(x), -1).sum(1).isfinite() & y.reshape(len(y), -1).sum(1).isfinite()
        if not usable.all():
            x[~usable], y[~usable] = 0, 0
        # Copies, because a module may change its own weights or buffers as it runs.
        buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        network.replica.bind(network.layout.split(model.x.clone()), buffers)
        seeded = network.seeded(streams.derive(int(rows[0])), 0, x.device)
        with blame(ModelError, "Scoring the model failed"), torch.no_grad(), seeded:
            measures = _row_measures(network.loss, network.replica.in_mode(training=False)(x), y)
        measures["rows"] = usable
        return {key: np.where(usable.cpu().numpy(), v.cpu().double().numpy(), 0) for key, v in measures.items()}

    def _summary(self, sums: Sums, by_client: bool) -> dict[str, Any]:
        held = np.flatnonzero(sums["rows"] * sums.get("labelled", 1))
        if not len(held):
            return {}
        rows = sums["rows"][held]
        summary: dict[str, Any] = {"loss": float(sums["loss"].sum() / rows.sum())}
        if "right" in sums:
            name, each = "accuracy", sums["right"][held] / sums["labelled"][held]
            summary[name], worst = float(sums["right"].sum() / sums["labelled"].sum()), each.argmin()
        elif "squared_error" in sums:
            name, each = "rmse", np.sqrt(sums["squared_error"][held] / rows)
            summary[name], worst = math.sqrt(sums["squared_error"].sum() / rows.sum()), each.argmax()
        else:
            return summary
        if by_client:
            summary |= {f"{name}_mean": float(each.mean()), f"{name}_worst": float(each[worst])}
            summary["worst_client"] = self._federation.ids[held[worst]]
        return summary
