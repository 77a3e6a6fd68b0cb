"""Telling whether the model that a folder's code builds is the one that was trained.

It may not be if it reads a variable that the data's loader set, or a file that the folder has no copy of.
"""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from fedkeel.core import trees
from fedkeel.core.torch_settings import plain_modes
from fedkeel.errors import RunWarning
from fedkeel.kernels.trial_runs import on_a_copy, outputs_of
from fedkeel.models.spec import Shapes

_MOST_NUMBERS = 8


def sample_outputs(build: Callable[[], nn.Module], shapes: Shapes) -> list[float] | None:
    """A few of a model's outputs for two made-up rows. None on any failure, which must not cost a run its summary."""
    # Later releases compare with the saved outputs, so these rows must never change, as `made_up_rows` may.
    steps = torch.arange(2 * math.prod(shapes.inputs)).view(2, *shapes.inputs)

    def run(copied: nn.Module) -> list[float]:
        dtype = next(p.dtype for p in copied.parameters() if p.is_floating_point())
        with torch.no_grad():
            outputs = outputs_of(copied, steps % 2 if shapes.symbols else (steps % 7).to(dtype) / 7)
        flat = torch.cat([leaf.flatten().double() for leaf in trees.tensors(outputs)])
        return flat[:: max(1, len(flat) // _MOST_NUMBERS)][:_MOST_NUMBERS].nan_to_num(0, 0, 0).tolist()

    try:
        with plain_modes():
            return on_a_copy(build(), run, steps.device)
    except Exception:
        return None


def warn_if_different(module: nn.Module, shapes: Shapes, saved: list[float] | None, folder: Path) -> None:
    if saved is None or (found := sample_outputs(lambda: module, shapes)) is None:
        return
    # Another machine rounds differently.
    if len(found) != len(saved) or math.dist(found, saved) > 1e-2 * math.hypot(*saved) + 1e-6:
        warnings.warn(
            f"The model built from the code in {folder} gives other outputs than the one that was trained. It may read "
            "a variable that the data's loader or your program set, or a file that is not Python. Keep such values in "
            "buffers, or pass the module as fedkeel.load(path, model=...).",
            RunWarning,
            stacklevel=2,
        )
