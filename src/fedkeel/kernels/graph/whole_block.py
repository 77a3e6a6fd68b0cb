"""All of a block's steps in one call to C.

A small model's step is over before a thread that waits for the interpreter's lock has woken, so threads that returned
to Python after each step would be no faster than one.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.workers import spare_threads
from fedkeel.kernels.compiled.structs import fields
from fedkeel.kernels.graph.step import CompiledStep, StepRunner
from fedkeel.kernels.kernel import Block

_MOST_NUMBERS = 1 << 20
"""In the block's batches, which are all taken beforehand."""


class _Block(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "clients buffers tensors"),
        *fields(c_void_p, "steps strides batches lr starts offsets moves loss_sums"),
        *fields(c_int64, "start_stride size held_size"),
    )


def train_at_once(
    block: Block, runner: StepRunner, step_for: Callable[[int], CompiledStep | None], moves: Tensor
) -> Tensor | None:
    """Fill in `moves`, and return the sums of the losses. If Python is needed, change nothing and return None."""
    clients, steps = block.batches.sizes.T.nonzero()
    sizes, kinds = np.unique(block.batches.sizes[steps, clients], return_inverse=True)
    compiled = [step for step in map(step_for, sizes.tolist()) if step is not None and step.is_all_in_c]
    if len(compiled) < len(sizes) or any(step.reached != compiled[0].reached for step in compiled):
        return None
    widths = np.array([step.rows for step in compiled])[kinds]
    if widths.sum() * runner.row_size > _MOST_NUMBERS or not runner.take(
        block.batches.take_padded(clients, steps, widths)
    ):
        return None
    described = [
        (*step.program.whole(spare_threads()), step.rows, size) for step, size in zip(compiled, sizes, strict=True)
    ]
    keys = streams.derive(block.work.keys[clients], "dropout", steps)
    weights, buffers = runner.weights, block.buffers
    runner.bind(buffers, 0)
    runner.point_at(0, shares := moves.new_empty(int(widths.max())))
    starts = block.descent.objective.start.to(moves.dtype).contiguous()
    arrays = {
        "steps": np.count_nonzero(block.batches.sizes, axis=0).astype(np.int64),
        "strides": np.array(runner.strides(buffers), np.int64),
        "batches": np.column_stack([np.array(described, np.uint64)[kinds], keys]),
        "lr": np.ascontiguousarray(block.work.lr),
        "loss_sums": np.zeros(len(moves)),
    }
    tensors = {"starts": starts, "moves": moves} | ({} if weights.offsets is None else {"offsets": weights.offsets})
    job = _Block(
        clients=len(moves),
        buffers=len(buffers),
        tensors=len(arrays["strides"]) - len(buffers),
        start_stride=moves.shape[1] * (starts.dim() - 1),
        size=moves.shape[1],
        held_size=len(weights.values),
        **{name: array.ctypes.data for name, array in arrays.items()},
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
    )
    before = {name: rows.clone() for name, rows in buffers.items()}
    if not compiled[0].runtime.train(*weights.arguments(compiled[0].reached), runner.spaces, ctypes.byref(job)):
        return torch.from_numpy(arrays["loss_sums"]).to(shares.dtype)
    for name, rows in before.items():
        buffers[name].copy_(rows)
    return None
