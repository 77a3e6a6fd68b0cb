"""IFCA."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.batch import Batch
from fedkeel.core.options import Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class IFCA(Algorithm):
    """The server has several models. A client trains, and is scored with, the one with the lowest loss on its rows.

    A client downloads them all, and uploads one move with the number of its model. Each model takes the mean of its
    clients' moves. The first starts from the run's initial weights, and the others from new ones. Buffers, such as
    BatchNorm's statistics, stay with the client.

    Args:
        clusters: How many models there are.
        lr: The server's learning rate: the factor on its step.

    Reference: Ghosh et al. 2020, "An Efficient Framework for Clustered Federated Learning", with model averaging.
    """

    name = "ifca"

    clusters: Annotated[int, Field(ge=2, le=100)] = 2
    lr: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(
            needs=("rows", "replies"),
            own_models=True,
            ignores=("model.buffers",),
            no_momentum="its server has several models",
            unconstrained="only one model at the server is projected",
            discloses="it tells the server each client's cluster",
        )

    def _models(self, server: State, context: Context) -> Tensor:
        if "models" in server:
            return server.models
        return torch.stack([context.initial(draw) for draw in range(self.clusters)])

    def _best(self, local: Local, models: Tensor) -> Tensor:
        def loss(batch: Batch) -> Tensor:
            return batch.loss(batch.forward().outputs)

        return torch.stack([local.mean(x, loss) for x in models]).nan_to_num(torch.inf).argmin(0)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        best = self._best(local, message.models)
        return Reply(updates={"dx": local.descend(message.models[best])}, scalars={"cluster": best})

    def round(self, server: State, cohort: Cohort) -> State:
        models = self._models(server, cohort.context).clone()
        cohort.aggregate(State(models=models.clone()))
        replies = cohort.accepted()
        lr = cohort.scheduled(self.lr)
        used = 0
        for cluster, model in enumerate(models):
            members = [reply for reply in replies if reply.uploads.cluster == cluster]
            if weight := sum(reply.weight for reply in members):
                model += lr * sum(reply.weight / weight * reply.uploads.dx for reply in members)
                used += 1
        cohort.note(clusters_used=used)
        # No client uses x. As the mean, it shows the run's checks if any model diverges.
        return State(x=models.mean(0), models=models)

    def personalise(self, local: Local, mine: State, server: State) -> Tensor:
        models = self._models(server, local.context)
        return models[self._best(local, models)]
