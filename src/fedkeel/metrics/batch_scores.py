"""Measuring a model on one batch whose loss is known only as a whole: a model's own, or one of several targets."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core import trees
from fedkeel.core.arrays import Ints
from fedkeel.core.trees import BatchInputs, Tree
from fedkeel.kernels.network import Network
from fedkeel.metrics.channels_last import Forward
from fedkeel.metrics.chunk_scores import Chunk, ChunkScorer, Pass
from fedkeel.metrics.set_loss import SetLoss
from fedkeel.tasks.outputs import Outputs


def _around(loss: Tensor, own: Tensor, weights: Tensor) -> Tensor:
    """Each row's cross-entropy, plus whatever else the batch's loss holds. So their weighted mean is that loss."""
    return own + (loss.double() - (own * weights).sum() / weights.sum().clamp(min=1))


class BatchScorer(ChunkScorer):
    """Every row counts with its batch's loss. Logits and labels among the outputs and inputs give further scores."""

    def __init__(self, network: Network, outputs: Outputs, set_loss: SetLoss) -> None:
        super().__init__(network, outputs, set_loss)
        self._own_loss = False

    def _measure(self, module: Forward, x: BatchInputs, y: Tree, owners: Ints, scored: int) -> Chunk:
        outputs = module(trees.clone(x))
        loss = self._network.loss(*trees.clone((outputs, y))) if not x.keywords else self._network.loss(outputs, y)
        if not (loss.isfinite() or trees.is_finite((x, y))):
            return self._without_missing(module, x, owners, scored)
        if self._outputs.tokens is not None:
            return self._by_token(*self._outputs.logits_and_labels(outputs, y), loss, owners)
        if not self._outputs.within:
            measures = {"loss": np.full(x.rows, float(loss)), "rows": np.ones(x.rows)}
            return Chunk(owners, measures, part=(outputs, y) if self._set_loss.most_rows else None)
        logits, labels = self._outputs.logits_and_labels(outputs, y)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses = loss.expand(x.rows)
        if self._outputs.kind == "classes":
            own = functional.cross_entropy(logits, labels.long(), reduction="none").cpu().double()
            losses = _around(loss.cpu(), own, torch.ones_like(own))
        usable = torch.ones(x.rows, dtype=torch.bool, device=x.device)
        return self._by_row(Pass(logits, losses, usable), labels, owners, scored)

    def _without_missing(self, module: Forward, x: BatchInputs, owners: Ints, scored: int) -> Chunk:
        """A row that holds NaN does not count, unless the model and the loss take it. The others make a new batch."""
        alone = (x.again(np.array([row])) for row in range(x.rows))
        usable = np.flatnonzero([bool(self._network.loss(module(inputs), y).isfinite()) for inputs, y in alone])
        if len(usable) in (0, x.rows):
            return Chunk(owners, {"loss": np.full(x.rows, np.nan if len(usable) else 0), "rows": np.zeros(x.rows)})
        found = self._measure(module, *x.again(usable), owners[usable], scored)
        rows = {key: np.zeros((x.rows, *values.shape[1:])) for key, values in found.rows.items()}
        for key, values in found.rows.items():
            rows[key][usable] = values
        return replace(found, owners=owners, rows=rows)

    def _by_token(self, logits: Tensor, labels: Tensor, loss: Tensor, owners: Ints) -> Chunk:
        """Row by row, so that the logits of a large vocabulary are never copied whole.

        Sequences that lie end to end all count as the batch's first row.
        """
        sums = torch.zeros(3, len(owners), dtype=torch.float64)
        for row, (scores, true) in enumerate(zip(logits, labels.long(), strict=True)):
            counted = true >= 0
            scores, true = scores[counted].to(torch.promote_types(scores.dtype, torch.float32)), true[counted]
            sums[0, row] = len(true)
            sums[1, row] = (scores.argmax(1) == true).sum()
            sums[2, row] = functional.cross_entropy(scores, true, reduction="none").cpu().double().sum()
        tokens, right, log_loss = sums
        losses = _around(loss.cpu(), log_loss / tokens.clamp(min=1), tokens) * (tokens > 0)
        measures = {"loss": losses, "rows": tokens > 0, "right": right, "labelled": tokens}
        measures["token_loss"] = losses * tokens
        assert self._outputs.tokens is not None
        if self._outputs.tokens.is_language:
            measures["log_loss"] = log_loss
        return Chunk(owners, {key: values.double().numpy() for key, values in measures.items()})
