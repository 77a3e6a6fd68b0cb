"""Refusing at the start what would need more memory than there is.

The counts of copies are fitted to the peaks that `benchmarks/scale.py memory` measures.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from rich.filesize import decimal
from torch import nn

from fedkeel.config.experiment import Experiment
from fedkeel.errors import ExperimentError
from fedkeel.factory.memory_limits import available_memory

_COPIES_IN_ONE_TRIAL, _COPIES_IN_ALL_TRIALS = 4, 14
_MOST_PARTS_NAMED = 3


@dataclass(frozen=True)
class MemoryNeed:
    """`on_device` says that an accelerator holds it, if the run has one."""

    what: str
    bytes: int
    remedy: str
    on_device: bool = True


def check_model(experiment: Experiment, module: nn.Module, like: torch.Tensor) -> None:
    """Before a model is copied for its trial steps. Its parameters may be on the meta device."""
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    plain = experiment.engine.kernel == "loop"
    size = trained * like.element_size() * (_COPIES_IN_ONE_TRIAL if plain else _COPIES_IN_ALL_TRIALS)
    remedy = "use a smaller model, or freeze more of it" + ("" if plain else ', or set engine.kernel = "loop"')
    refuse_excess(experiment, [MemoryNeed(f"trial steps on {trained:,} parameters", size, remedy)], like.device)


def refuse_excess(experiment: Experiment, needs: Sequence[MemoryNeed], device: torch.device) -> int:
    """Returns how many bytes of this machine's memory are left over."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        held = torch.cuda.memory_reserved(device)
        _refuse([part for part in needs if part.on_device], torch.cuda.memory_allocated(device), held + free, device)
        needs = [part for part in needs if not part.on_device]
    held = psutil.Process().memory_info().rss
    allowed = experiment.engine.memory_mb
    free, cause = available_memory()
    if allowed is not None:
        free = int(allowed * 1e6) - held
        cause = None
    _refuse(
        needs,
        held,
        held + free,
        None,
        f"The limit is that of {cause}." if cause else "engine.memory_mb sets the limit.",
    )
    return free - sum(part.bytes for part in needs)


def _refuse(needs: Sequence[MemoryNeed], held: int, limit: int, device: torch.device | None, source: str = "") -> None:
    if (total := held + sum(part.bytes for part in needs)) <= limit:
        return
    largest = sorted(needs, key=lambda part: -part.bytes)[:_MOST_PARTS_NAMED]
    shares = [f"{decimal(part.bytes)} for {part.what} ({part.remedy})" for part in largest if 20 * part.bytes > total]
    raise ExperimentError(
        f"This run would need about {decimal(total)} of memory{f' on {device}' if device else ''}, and may use "
        f"{decimal(limit)}. That includes {'; '.join([*shares, f'{decimal(held)} already in use'])}."
        + f" {source}".rstrip()
    )
