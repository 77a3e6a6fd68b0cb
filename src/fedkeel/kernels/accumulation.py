"""Gradient accumulation: one step from several passes, each over a part of its rows."""

from dataclasses import replace

from torch import Tensor

from fedkeel.core import streams
from fedkeel.kernels.autograd import Gradients, LoopKernel
from fedkeel.kernels.kernel import Block
from fedkeel.kernels.network import Network


class AccumulatingKernel(LoopKernel):
    """The plain loop, with at most `micro_batch` rows in a pass. Each pass counts by its share of the step's rows."""

    def __init__(self, network: Network, micro_batch: int) -> None:
        super().__init__(network)
        self._micro_batch = micro_batch

    def _gradients(self, block: Block, values: list[Tensor], step: int, who: slice) -> Gradients:
        rows = int(block.batches.sizes[step, who.start])
        loss = values[0].new_zeros(())
        sums: list[Tensor | None] = [None] * len(values)
        for begin in range(0, rows, self._micro_batch):
            end = min(begin + self._micro_batch, rows)
            x, y = block.batches.take_one(step, who.start, slice(begin, end))
            # Other keys for each pass, or all would have the same dropout masks.
            keyed = replace(block, work=replace(block.work, keys=streams.derive(block.work.keys, "pass", begin)))
            part_loss, gradients = self._of_one(keyed, values, step, who.start, x, y)
            share = (end - begin) / rows
            loss += share * part_loss
            for index, (total, gradient) in enumerate(zip(sums, gradients, strict=True)):
                if gradient is not None:
                    sums[index] = share * gradient if total is None else total.add_(gradient, alpha=share)
        return loss, sums
