"""Between a round's messages and a device's: the request that a `FitRequest` stands for, and a reply's result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import torch

from fedkeel.algorithms.adaptive import FedAdam
from fedkeel.algorithms.fedavg import FedAvg, FedAvgM
from fedkeel.algorithms.fedbuff import FedBuff
from fedkeel.algorithms.fedprox import FedProx
from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError, as_table, incompatible
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State
from fedkeel.core.transform import Pipeline
from fedkeel.transforms.clipping import Clip
from fedkeel.transforms.compression import Float16
from fedkeel.transports.devices.format import Ask, Method, Plan, Reply, Request, write_request

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment

_CLIENT_STEPS = {kind.client for kind in (FedAvg, FedAvgM, FedAdam, FedBuff, FedProx, LippaxAdaptive)}
_LARGEST_COUNT = 2**32 - 1


@runtime_checkable
class PrivacyClip(Protocol):
    """The transform of `[privacy]`, which is a layer above this one. With noise it has `randomness` too."""

    clip: float

    @property
    def noise_multiplier(self) -> float | None: ...


def runs_on_devices(algorithm: Algorithm) -> bool:
    """Whether its client step is one that the runtime has, whatever its server does."""
    kind, traits = type(algorithm), algorithm.traits()
    is_inherited = kind.init_client in (Algorithm.init_client, LippaxAdaptive.init_client)
    stays_with_client = traits.personal or traits.own_models or algorithm.has_personalise
    return kind.client in _CLIENT_STEPS and is_inherited and not stays_with_client


def conflicts(experiment: "Experiment", setting: str) -> Iterator[OptionError]:
    """What devices cannot do, as far as that shows before any data is read. `setting` is what asks for them."""
    general, local, updates, model = experiment.general, experiment.local, experiment.updates, experiment.model
    algorithm, minimax = experiment.algorithm, experiment.minimax
    privacy: dict[str, Any] = as_table(experiment.plugins["privacy"]) if "privacy" in experiment.plugins else {}
    one_model = "devices train one model, which they all share"
    found = {
        f'algorithm = "{experiment.algorithm_name}"': not runs_on_devices(algorithm)
        and "devices have only the client steps of fedavg, fedprox and lippax_adaptive",
        "algorithm.correct_drift": isinstance(algorithm, LippaxAdaptive)
        and algorithm.correct_drift
        and "a device keeps no gradient from one visit to the next",
        "game": minimax.game and "devices minimise one loss",
        "constraints": minimax.constraints and "devices do not project their steps",
        "rates": minimax.rates and "devices have one learning rate",
        f'data.name = "{experiment.data.name}"': model is None and "devices train a model on rows",
        f'dtype = "{general.dtype}"': general.dtype != "float32" and "devices compute in float32",
        f'device = "{general.device}"': general.device not in ("auto", "cpu") and "the runtime runs on the CPU",
        "model.personal": model is not None and model.personal and one_model,
        'model.buffers = "local"': model is not None and model.buffers == "local" and one_model,
        "fine_tuning": experiment.fine_tuning is not None and one_model,
        "local.keep_state": local.rule.keeps_state and "a device's optimiser starts anew at each visit",
        "local.accumulate": local.rule.micro_batch
        and "a device's memory does not grow with the batch. Raise local.batch_size instead",
        "local.class_weight": local.class_weight is not None and "a device's losses have no weights",
        "updates.normalize": updates.normalize and "devices only clip",
        'updates.compress = "topk"': updates.compress == "topk" and 'devices send every number. "float16" works',
        'privacy.unit = "row"': privacy.get("unit") == "row" and "devices add noise to the residual, not to each step",
    }
    for name, plugin in experiment.plugins.items():
        found[plugin.turned_on_by or name] = name != "privacy" and "the runtime does not have its part at the client"
    for number, group in enumerate(experiment.clients.groups, 1):
        found[f"clients.groups[{number}].gradient_noise"] = group.gradient_noise and "devices do not simulate faults"
    return (incompatible(key, setting, reason) for key, reason in found.items() if isinstance(reason, str) and reason)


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
    """For an experiment without `conflicts`. Each `FitRequest` is for one client. `run` tells runs apart."""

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
