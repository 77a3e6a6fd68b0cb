"""Between a round's messages and a device's: the request that a `FitRequest` stands for, and a reply's result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from fedkeel.algorithms.fedprox import FedProx
from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State
from fedkeel.core.transform import Pipeline
from fedkeel.transforms.clipping import Clip
from fedkeel.transforms.compression import Float16
from fedkeel.transports.devices.format import Ask, Figures, Method, Plan, Reply, Request, write_request

_LARGEST_COUNT = 2**32 - 1


@runtime_checkable
class PrivacyClip(Protocol):
    """The transform of `[privacy]`, which is a layer above this one. With noise it has `randomness` too."""

    clip: float

    @property
    def noise_multiplier(self) -> float | None: ...


def _with_transforms(request: Request, pipeline: Pipeline) -> Request:
    for transform in pipeline.transforms:
        if isinstance(transform, Float16):
            request = replace(request, flags=request.flags | Ask.HALF_REPLY)
        elif isinstance(transform, Clip):
            request = replace(request, bound=transform.bound)
        else:
            assert isinstance(transform, PrivacyClip)
            request = replace(request, clip=transform.clip, noise=transform.noise_multiplier or 0)
    return request


@dataclass(frozen=True)
class Exchange:
    """For an experiment without obstacles. Each `FitRequest` is for one client. `run` tells runs apart."""

    plan: Plan
    training: TrainingPlan
    run: int

    def request(self, fit: FitRequest) -> Request:
        rule, algorithm, work = self.training.step_rule, self.training.algorithm, fit.work

        def of_its_group(key: str, default: float) -> float:
            value = float(work.devices[key][0]) if key in work.devices else math.nan
            return default if math.isnan(value) else value

        flags = {
            Ask.ADAM: rule.optimizer == "adam",
            Ask.NESTEROV: rule.nesterov,
            Ask.HALF_STEPS: of_its_group("precision", 32) < 32,
            # These are the runs whose simulation steps through operators, which key their dropout by the batch.
            Ask.KEYS_BY_BATCH: isinstance(algorithm, LippaxAdaptive)
            or {"precision", "gradient_noise"} & {*work.devices},
            Ask.WITHHOLD: not self.training.allowed.client_statistics,
        }
        request = Request(
            plan=self.plan.id,
            run=self.run,
            key=int(work.keys[0]),
            round=fit.round,
            flags=Ask(sum(flag for flag, is_set in flags.items() if is_set)),
            batch_size=min(rule.batch_size, _LARGEST_COUNT),
            steps=int(work.steps[0]),
            lr=float(work.lr[0]),
            pull=algorithm.mu if isinstance(algorithm, FedProx) else 0,
            weight_decay=rule.weight_decay,
            gradient_clip=rule.clip or 0,
            momentum=rule.momentum,
            beta1=rule.betas[0],
            beta2=rule.betas[1],
            decoupled_decay=rule.decoupled_decay,
        )
        if isinstance(algorithm, LippaxAdaptive):
            pull, prior = 2 * of_its_group("lam", algorithm.lam), of_its_group("noise_prior", algorithm.noise_prior)
            request = replace(
                request, method=Method.LIPPAX_ADAPTIVE, pull=pull, noise_prior=prior, decay=algorithm.decay
            )
        return _with_transforms(request, fit.transforms)

    def content(self, fit: FitRequest, request: Request) -> bytes:
        names = ("x", "last_step") if request.method is Method.LIPPAX_ADAPTIVE else ("x",)
        return write_request(request, *(fit.message[name].numpy() for name in names))

    def result(self, fit: FitRequest, request: Request, reply: Reply) -> ClientResult:
        return self.results(fit, [request], [reply], torch.tensor(reply.residual)[None])

    def results(
        self, fit: FitRequest, requests: Sequence[Request], replies: Sequence[Reply], residuals: Tensor
    ) -> ClientResult:
        """For a block. A device that withheld its figures of its own accord has none, and is weighed by the prior."""
        algorithm, allowed = self.training.algorithm, self.training.allowed
        k = len(replies)
        unchanged = {name: buffer.expand(k, *buffer.shape) for name, buffer in fit.buffers.items() if allowed.buffers}
        moves = Moves.of(residuals)
        result = ClientResult(
            round=fit.round,
            block=fit.block,
            updates={"d" if isinstance(algorithm, LippaxAdaptive) else "dx": moves},
            buffers=State(**unchanged),
            bytes_each=round(sum(reply.size for reply in replies) / k),
        )
        figures = [
            reply.figures or Figures(rows=0, steps=0, loss=math.nan, norm=norm, noise=request.noise_prior)
            for request, reply, norm in zip(requests, replies, moves.norms().tolist(), strict=True)
        ]
        loss, norm, noise = torch.tensor([[each.loss, each.norm, each.noise] for each in figures]).float().T
        if allowed.client_statistics:
            steps = np.array([each.steps for each in figures])
            result = replace(result, statistics=ClientStatistics(loss, steps, steps, norm, np.ones(k, np.bool_)))
        if isinstance(algorithm, LippaxAdaptive) and allowed.scalars:
            weight = algorithm.weight(noise, torch.tensor([reply.degraded for reply in replies]))
            result = replace(result, scalars=State(noise=noise), weight=weight)
        return result
