"""FedProto."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.batch import Batch
from fedkeel.core.options import NonNegative
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

_MARGIN = 10
"""By which the logit of a class that has no prototype lies under the mean of the others'."""


@dataclass(frozen=True, kw_only=True)
class FedProto(Algorithm):
    """Each client has its own model, and only prototypes are shared: the mean features of each class.

    The loss gains `lam` times the mean squared difference between a row's features and its class's prototype. The
    server weights a client's prototype by its rows of that class. A model predicts the class of the nearest
    prototype, which is a linear rule, so it is scored and saved with that rule as its head.

    Args:
        lam: The weight of the pull towards the prototypes.
        head: The layer whose input is the features. It must be the last, and a `Linear` with a bias.

    Reference: Tan et al. 2022, "FedProto: Federated Prototype Learning across Heterogeneous Clients".
    """

    name = "fedproto"

    lam: NonNegative = 1.0
    head: str | None = None

    def traits(self) -> Traits:
        return Traits(
            needs=("loss", "rows", "labels", "features", "linear head"),
            head=self.head,
            own_models=True,
            ignores=("model.buffers", "model.personal"),
            no_momentum="its server holds prototypes, and no model",
            exact_uploads="its uploads are means of features, and not moves",
            discloses="it tells the server each client's share of each class",
        )

    def init_client(self, message: State, context: Context) -> State:
        return State(x=context.initial(0))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        classes = local.context.classes

        def loss(batch: Batch) -> Tensor:
            own = batch.forward()
            labels = batch.targets.clamp(min=0)
            gaps = (own.features - message.prototypes[labels]) * (message.known[labels] & (batch.targets >= 0))[:, None]
            pull: Tensor = gaps.square().mean()
            return batch.loss(own.outputs) + self.lam * pull

        def by_class(batch: Batch) -> Tensor:
            """Each class's sum of features, and after those its count, over the batch's rows."""
            features = functional.pad(batch.forward().features, (0, 1), value=1)
            is_of_class: Tensor = torch.arange(classes, device=features.device)[:, None] == batch.targets
            return is_of_class.to(features) @ features / len(features)

        x = mine.x + local.descend(mine.x, loss=loss).dense()
        sums = local.mean(x, by_class) * (local.label_counts() >= local.min_rows)[:, :, None]
        return Reply(State(x=x), updates={"sums": sums.flatten(1)})

    def round(self, server: State, cohort: Cohort) -> State:
        context = cohort.context
        prototypes = server.get("prototypes", server.x.new_zeros(context.classes, context.features))
        known = server.get("known", prototypes.new_zeros(context.classes, dtype=torch.bool))
        sums = cohort.aggregate(State(prototypes=prototypes, known=known)).sums.view(context.classes, -1)
        shares = sums[:, -1:]
        prototypes = torch.where(shares > 0, sums[:, :-1] / shares, prototypes)
        return server.replace(prototypes=prototypes, known=known | (shares[:, 0] > 0))

    def personalise(self, local: Local, mine: State, server: State) -> Tensor:
        x = mine.x.clone()
        if "known" in server and server.known.any():
            parts = dict(zip(local.context.layout.names, local.context.layout.split(x), strict=True))
            # Minus the squared distance to each prototype, less the term that all classes share.
            weight, bias = 2 * server.prototypes, -server.prototypes.square().sum(1)
            # The mean of the others' logits is never the highest, and leaves the loss of such a class moderate.
            weight[~server.known] = weight[server.known].mean(0)
            bias[~server.known] = bias[server.known].mean() - _MARGIN
            parts[f"{local.context.head}.weight"][:] = weight
            parts[f"{local.context.head}.bias"][:] = bias
        return x
