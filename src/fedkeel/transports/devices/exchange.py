"""Between a round's messages and a device's: the request that a `FitRequest` stands for, and a reply's result."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from fedkeel.algorithms.fedprox import FedProx
from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State
from fedkeel.core.transform import Pipeline
from fedkeel.transforms.clipping import Clip
from fedkeel.transforms.compression import Float16
from fedkeel.transports.devices.format import Ask, Method, Plan, Reply, Request, write_request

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
        """A device that withheld its figures of its own accord has no statistics, and is weighed by the prior."""
        algorithm, allowed, figures = self.training.algorithm, self.training.allowed, reply.figures
        is_lippax = request.method is Method.LIPPAX_ADAPTIVE
        unchanged = {name: buffer[None] for name, buffer in fit.buffers.items()} if allowed.buffers else {}
        result = ClientResult(
            round=fit.round,
            block=fit.block,
            updates={"d" if is_lippax else "dx": Moves.of(torch.from_numpy(reply.residual)[None])},
            buffers=State(**unchanged),
            bytes_each=reply.size,
        )
        if figures is not None:
            loss, norm = torch.tensor([[figures.loss], [figures.norm]], dtype=torch.float32)
            steps = np.array([figures.steps])
            result = replace(result, statistics=ClientStatistics(loss, steps, steps, norm, np.ones(1, np.bool_)))
        if isinstance(algorithm, LippaxAdaptive) and allowed.scalars:
            noise = torch.tensor([request.noise_prior if figures is None else figures.noise], dtype=torch.float32)
            weight = algorithm.weight(noise, torch.tensor([reply.degraded]))
            result = replace(result, scalars=State(noise=noise), weight=weight)
        return result
