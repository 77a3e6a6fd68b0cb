"""A block of clients during one round, as their algorithm sees them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property
from types import FunctionType

import numpy as np
import torch
from torch import Tensor

from fedkeel.client.operators import DeviceOperators
from fedkeel.core import streams, trees
from fedkeel.core.algorithm import Algorithm, Gradient, Local
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.batch import BatchFunction
from fedkeel.core.messages import FitRequest
from fedkeel.core.model import Model
from fedkeel.core.moves import Moves
from fedkeel.core.options import IgnoredOption, incompatible
from fedkeel.core.phrases import some
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.subspace import Subspace
from fedkeel.core.training import Objective, Trainer, Work
from fedkeel.core.traits import Need
from fedkeel.errors import ModelError
from fedkeel.kernels import operators, optimizer
from fedkeel.problems.access import ModelAccess


@cache
def _mentions_descend(kind: type[Algorithm]) -> bool:
    methods = (getattr(kind, name) for name in dir(kind) if not name.startswith("__"))
    return any("descend" in method.__code__.co_names for method in methods if isinstance(method, FunctionType))


class LocalUpdate(Local):
    """One block's local update. It also keeps the loss, the steps and the operator calls for the records.

    The first two are those of the first descent or run of operators. An update without one counts its evaluations,
    and gives the last one's loss.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        trainer: Trainer,
        request: FitRequest,
        buffers: dict[str, Tensor],
        moments: State,
        ids: Sequence[str],
        min_rows: int,
    ) -> None:
        self.ids = ids
        self.min_rows = min_rows
        self.moments = moments
        self._descents = 0
        self.plan = plan
        self.trainer = trainer
        self.buffers = buffers
        self.rule = plan.step_rule
        self.context = plan.context(request.round)
        self._work = work = request.work
        self._loss: Tensor | None = None
        self._taken, self._calls = np.zeros((2, len(work)), np.int64)
        self._runs: list[DeviceOperators | None] = []
        self.takes_own_steps = False

    def _column(self, values: Floats) -> Tensor:
        return torch.from_numpy(values[:, None].copy()).to(self.context.device, self.context.dtype)

    @cached_property
    def lr(self) -> Tensor:  # type: ignore[override]
        return self._column(self._work.lr)

    @cached_property
    def steps(self) -> Tensor:  # type: ignore[override]
        return self._column(self._work.steps.astype(np.float64))

    @cached_property
    def effective_steps(self) -> Tensor:  # type: ignore[override]
        return self.rule.effective_steps(self.steps)

    def setting(self, key: str, default: float) -> Tensor:
        return self._column(np.nan_to_num(self._work.devices.get(key, np.full(len(self._work), np.nan)), nan=default))

    @cached_property
    def degraded(self) -> Tensor:  # type: ignore[override]
        return self.setting("precision", 32) < 32

    def _next_work(self) -> Work:
        return replace(self._work, keys=streams.derive(self._work.keys, len(self._runs)))

    def _check_no_assignment(self, how: str) -> None:
        if (name := self.plan.model.trial.assigned) is not None:
            raise ModelError(
                f"The model changes its parameter {name} in its forward pass, which would be lost in steps {how}. "
                "Use an algorithm that runs the local optimiser freely, such as fedavg, or a parametrisation."
            )

    def check_optimiser_was_used(self) -> None:
        """Only `descend` runs the local optimiser. An algorithm may go without it in some rounds."""
        rule = self.rule
        algorithm = self.plan.algorithm
        has_operators = any(run is not None for run in self._runs)
        settings = {
            "local.momentum": bool(rule.momentum),
            f'local.optimizer = "{"adamw" if rule.decoupled_decay else "adam"}"': rule.optimizer != "sgd",
            "local.clip": rule.clip is not None and not has_operators,
        }
        key = next((key for key, is_set in settings.items() if is_set), None)
        if key and not self._descents and (self.takes_own_steps or not _mentions_descend(type(algorithm))):
            raise IgnoredOption(key, f"would be ignored: {type(algorithm).__name__} steps without local.descend.")

    def operators(self) -> DeviceOperators:
        return self._operators(self._next_work(), None)

    def _operators(self, work: Work, gradient: Gradient | None) -> DeviceOperators:
        self._check_no_assignment("that go through operators")
        self._runs.append(run := DeviceOperators(self, work, gradient))
        return run

    @property
    def _kernel_can_descend(self) -> bool:
        domain = self.context.domain
        imperfect = {"gradient_noise", "precision"} & self._work.devices.keys()
        return self.trainer.has_descent and not (domain.constrained or domain.rates is not None or imperfect)

    def descend(
        self,
        start: Tensor,
        *,
        shift: Tensor | None = None,
        pull: float = 0.0,
        anchor: Tensor | None = None,
        tolerance: float | None = None,
        subspace: Subspace | None = None,
        rates: list[float] | None = None,
        keep_buffers: bool = True,
        loss: BatchFunction | None = None,
        gradient: Gradient | None = None,
        only: Collection[str] | None = None,
        epochs: int | None = None,
    ) -> Moves:
        layout = self.context.layout
        widths = {"start": layout.size, "anchor": layout.size, "shift": (subspace or layout).size}
        for name, tensor in (("start", start), ("anchor", anchor), ("shift", shift)):
            allowed = [widths[name]], [len(self._work), widths[name]]
            if tensor is not None and list(tensor.shape) not in allowed:
                raise ValueError(f"{name} should have shape {allowed[0]} or {allowed[1]}, not {list(tensor.shape)}")
        if subspace is not None:
            self._check_no_assignment("within a subspace")
        if self.rule.keeps_state and not (subspace is None and tolerance is None):
            reason = "its descent has a subspace or a tolerance, and either would leave the optimiser's state wrong"
            raise incompatible("local.keep_state", type(self.plan.algorithm).__name__, reason)
        # Each of a round's descents has an optimiser of its own, as it may train another model.
        optimiser = str(self._descents)
        self._descents += 1
        moments = dict(unnest(self.moments, optimiser)) if self.rule.keeps_state else None
        objective = Objective(start, shift, pull, anchor, tolerance, subspace, rates, moments=moments)
        before = {name: buffer.clone() for name, buffer in self.buffers.items()} if loss or not keep_buffers else {}
        work = self._next_work()
        if gradient is not None and not (loss is None and only is None):
            raise ValueError("descend cannot combine a gradient of the algorithm's own with loss or only")
        if loss is not None:
            objective = replace(objective, loss=self._access("loss", "a loss of its own").step_loss(loss, before))
        if only is not None:
            objective = replace(objective, only=self._checked_names(only))
        if epochs is not None:
            self.plan.traits.require("phases", "epochs of its own")
            if not (isinstance(epochs, int) and epochs >= 1):
                raise ValueError(f"epochs should be a whole number of at least 1, not {epochs!r}")
            work = replace(work, steps=self.trainer.steps_per_epoch(work) * epochs)
        moves = self._descend(work, objective, gradient)
        self.moments = self.moments.replace(**nest(**{optimiser: moments or {}}))
        for name, buffer in () if keep_buffers else before.items():
            self.buffers[name].copy_(buffer)
        return moves

    def _access(self, need: Need, what: str) -> ModelAccess:
        self.plan.traits.require(need, what)
        assert self.plan.model.access is not None
        return self.plan.model.access

    def _checked_names(self, only: Collection[str]) -> frozenset[str]:
        self.plan.traits.require("phases", "only")
        known = *self.context.layout.names, *self.context.personal
        if isinstance(only, str) or not {*only} <= {*known}:
            raise ValueError(f"only should list some of the parameters {some(known)}, not {only!r}")
        return frozenset(only)

    def _descend(self, work: Work, objective: Objective, gradient: Gradient | None) -> Moves:
        layout = self.context.layout
        if gradient is not None or not self._kernel_can_descend:
            F = self._operators(work, gradient)
            descent = optimizer.Descent(layout, replace(self.rule, weight_decay=0), objective, self._work.lr)
            return operators.descend(F.unclipped, F.schedule(), descent, layout, self.context.domain, F.taken)
        if objective.only is not None and objective.only.isdisjoint(layout.names):
            # It moves nothing that is uploaded, so the records and a site's checks go by the next descent.
            apart = replace(work, keys=streams.derive(self._work.keys, "personal phase", self._descents))
            outcome = self.trainer.descend(apart, objective, self.buffers)
            self._calls += outcome.steps
            return outcome.moves
        outcome = self.trainer.descend(work, objective, self.buffers)
        if not self._runs:
            self._loss = outcome.loss
            self._taken = outcome.steps
        self._runs.append(None)
        self._calls += outcome.steps
        return outcome.moves

    def evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        self._check_no_assignment("that take only its gradient")
        losses, gradients = self.trainer.gradients(self._work, points.expand(len(self._work), -1), self.buffers)
        self._calls += 1
        if not self._runs:
            self._loss = losses.clone() if self.plan.model.has_loss else None
            self._taken += 1
        rates = self.context.domain.rates
        return losses, gradients if rates is None else gradients * rates

    def mean(self, points: Tensor, function: BatchFunction) -> Tensor:
        access = self._access("rows", "local.mean")
        means = []
        for i, x in enumerate(points.expand(len(self._work), -1)):
            model = Model(x, State(**{name: rows[i] for name, rows in self.buffers.items()}))
            total, count = x.new_zeros(()), 0
            for rows in self.trainer.batches(self._work, i):
                size = trees.count_rows(rows[0])
                total = total + size * access.value(function, model, rows, i, streams.key(self._work.keys[i], count))
                count += size
            means.append(total / count)
        return torch.stack(means)

    def label_counts(self) -> Tensor:
        classes = self._access("labels", "local.label_counts").classes
        labels = (self.trainer.labels(self._work, i) for i in range(len(self._work)))
        # A loss of the user's may skip some labels, such as -100.
        counts = [torch.bincount(y[(y >= 0) & (y < classes)], minlength=classes) for y in labels]
        return torch.stack(counts).to(self.context.device, self.context.dtype)

    def totals(self) -> tuple[Tensor | None, Ints, Ints]:
        """Each client's mean loss, steps and operator calls."""
        calls = self._calls + sum(run.calls for run in self._runs if run is not None)
        if not self._runs or (first := self._runs[0]) is None:
            return self._loss, self._taken, calls
        sums = first.loss_sums
        return None if sums is None else sums / sums.new_tensor(first.losses), first.taken, calls
