"""The upload schema: the names, widths and types that every valid reply to a request has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.client.runtime import ClientRuntime
from fedkeel.core.arrays import Ints
from fedkeel.core.ids import Numbered
from fedkeel.core.messages import FitRequest
from fedkeel.core.model import TrialStep
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.training import Oracle, Trainer, Work
from fedkeel.core.transport import StateStore


@dataclass(frozen=True)
class UploadSchema:
    """`updates` and `increments` give each one's width.

    Attributes:
        has_state: Whether the reply leaves state at the client.
    """

    updates: dict[str, int]
    increments: dict[str, int]
    scalars: dict[str, torch.dtype]
    weight: torch.dtype | None
    has_loss: bool
    has_state: bool
    bytes_each: int


@dataclass(frozen=True)
class _Quadratic(Trainer, Oracle):
    """The objective `|x - 1|^2 / 2`, which needs neither a module nor rows. `example` stands in for any rows."""

    has_loss: bool
    example: tuple[Any, Any] = None, None

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        return [np.arange(len(work))]

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return self

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        return (points - 1).square().sum(1) / 2 if self.has_loss else None, points - 1

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return (points - 1).square().sum(1) / 2, points - 1

    def batches(self, work: Work, position: int) -> Iterator[tuple[Any, Any]]:
        yield self.example

    def labels(self, work: Work, position: int) -> Tensor:
        labels: Tensor = self.example[1]
        return labels


def upload_schema(plan: TrainingPlan, request: FitRequest) -> UploadSchema:
    """An algorithm states its uploads by what its client step returns, so this runs that on a stand-in objective."""
    one_step = replace(request.work[:1], steps=np.ones(1, np.int64))
    request = replace(request, work=one_step, client_keys=request.client_keys[:1])
    without_module = replace(plan, model=replace(plan.model, trial=TrialStep()))
    access = plan.model.access
    trainer = _Quadratic(plan.model.has_loss, access.example) if access else _Quadratic(plan.model.has_loss)
    runtime = ClientRuntime(without_module, trainer, Numbered(int(one_step.clients[0]) + 1))
    result = runtime.fit(request, runtime.load(request, StateStore()))
    return UploadSchema(
        updates={name: moves.width for name, moves in result.updates.items()},
        increments={name: moves.width for name, moves in result.increments.items()},
        scalars={name: values.dtype for name, values in result.scalars.items()},
        weight=None if result.weight is None else result.weight.dtype,
        has_loss=result.statistics is not None and result.statistics.loss is not None,
        has_state=bool(result.pending),
        bytes_each=result.bytes_each,
    )
