"""FedDF."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Cohort
from fedkeel.core.batch import Batch
from fedkeel.core.options import Count, Positive, Steps
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedDF(FedAvg):
    """FedAvg, after which the server distils the clients' models into their average, on unlabelled public rows.

    The teacher is the softmax of the mean of the accepted models' logits. The student lowers its KL divergence from
    that with Adam, at a rate that falls along a cosine. Its buffers stay the clients' mean.

    Args:
        distil_steps: Adam's steps in each round.
        distil_lr: Its first learning rate.
        distil_batch_size: Public rows in a step.

    Reference: Lin et al. 2020, "Ensemble Distillation for Robust Model Fusion in Federated Learning".
    """

    name = "feddf"

    distil_steps: Steps = 20
    distil_lr: Positive = 1e-3
    distil_batch_size: Count = 128

    def traits(self) -> Traits:
        return Traits(needs=("labels", "replies", "public rows"), ignores=("model.buffers", "model.personal"))

    def round(self, server: State, cohort: Cohort) -> State:
        x = super().round(server, cohort).x
        teachers = [(server.x + reply.uploads.dx, reply.buffers) for reply in cohort.accepted()]

        def loss(batch: Batch) -> Tensor:
            mean = torch.stack([batch.frozen(*teacher).logits for teacher in teachers]).mean(0)
            inputs = batch.inputs
            # One row on which the models fail would make the whole gradient NaN.
            if isinstance(inputs, Tensor) and (usable := mean.isfinite().all(1)).any():
                inputs, mean = inputs[usable], mean[usable]
            student = batch.forward(inputs).logits.log_softmax(1)
            return functional.kl_div(student, mean.softmax(1), reduction="batchmean")

        adam = torch.optim.Adam([x])
        taken = 0
        for step in range(self.distil_steps):
            adam.param_groups[0]["lr"] = self.distil_lr * (1 + math.cos(math.pi * step / self.distil_steps)) / 2
            x.grad = cohort.public_gradient(x, loss, self.distil_batch_size)
            if x.grad.isfinite().all():
                adam.step()
                taken += 1
        cohort.note(distil_steps=taken)
        return State(x=x.detach())
