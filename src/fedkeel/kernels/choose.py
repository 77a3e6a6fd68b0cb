"""Picking the fastest kernel that gives the plain loop's result on the user's own model."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.problem import Outcome
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.autograd import BatchedKernel, LoopKernel
from fedkeel.kernels.kernel import Block, Kernel
from fedkeel.kernels.replica import Network, copy_module
from fedkeel.kernels.stack.kernel import StackKernel
from fedkeel.kernels.stack.trace import NotAStack, trace

Choice = Literal["auto", "stack", "batched", "loop"]

_FEWEST_CLIENTS_WORTH_BATCHING = 4


class _Unfit(Exception):
    """Its message says why a kernel cannot be used."""


def choose(network: Network, wanted: Choice, x: Tensor, trial: Callable[[], Block]) -> tuple[Kernel, str]:
    """A kernel, and a sentence on why it was taken.

    Args:
        x: A few inputs.
        trial: Makes a small block of unequal clients, the same at every call.
    """
    loop = LoopKernel(network)
    if wanted == "loop":
        return loop, "loop: as asked"
    block = trial()
    expected = loop.train(block), block.buffers
    batch_size, obstacles = block.descent.rule.batch_size, []
    for name in ("stack", "batched") if wanted == "auto" else (wanted,):
        try:
            _check_observable(network)
            kernel: Kernel
            if name == "stack":
                links = trace(network, x, batch_size)
                kernel = StackKernel(network, block.descent.rule, links, tuple(x.shape[1:]))
            else:
                kernel = BatchedKernel(network, _activations_per_row(network, x))
                if wanted == "auto" and kernel.capacity(batch_size, 0, True).clients < _FEWEST_CLIENTS_WORTH_BATCHING:
                    raise _Unfit("one client's step already fills the cache")
            _check_agrees(network, kernel, trial(), *expected)
        except (NotAStack, _Unfit) as obstacle:
            obstacles.append(f"not {name}, because {obstacle}")
        except Exception as failure:
            obstacles.append(f"not {name}, because a trial step raised {describe_failure(failure)}")
        else:
            return kernel, f"{name}: {'; '.join([*obstacles, 'it matched the plain loop in a trial'])}"
    if wanted != "auto":
        raise ExperimentError(f'engine.kernel = "{wanted}" cannot run this model: {obstacles[0].partition(", ")[2]}.')
    return loop, f"loop: {'; '.join(obstacles)}"


def _check_observable(network: Network) -> None:
    if network.draws_globally:
        raise _Unfit("it draws random numbers other than plain dropout masks")
    modules, parameters = network.template.modules(), network.template.parameters()
    hooked = any(module._backward_hooks or module._backward_pre_hooks for module in modules)
    if hooked or any(parameter._backward_hooks for parameter in parameters):
        raise _Unfit("it has hooks on its gradients")


def _activations_per_row(network: Network, x: Tensor) -> int:
    """How many numbers the backward pass keeps for each row of a batch."""
    module = copy_module(network.template, share=True).train()
    weights = {parameter.data_ptr() for parameter in module.parameters()}
    kept: dict[int, int] = {}

    def count(saved: Tensor) -> Tensor:
        if saved.data_ptr() not in weights:
            kept[saved.data_ptr()] = saved.numel()
        return saved.detach()

    keyed = network.keyed(streams.derive(0), 0, len(x))
    with torch.enable_grad(), keyed, torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        module(x.clone())
    return sum(kept.values()) // len(x)


def _check_agrees(
    network: Network, kernel: Kernel, block: Block, expected: Outcome, expected_buffers: dict[str, Tensor]
) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop.*")
        try:
            found = kernel.train(block)
        except UserWarning:
            raise _Unfit("PyTorch cannot batch one of its operations") from None
    assert found.loss is not None and expected.loss is not None
    moves = [network.layout.split(outcome.moves.dense()) for outcome in (found, expected)]
    # Rounding differs between kernels, by an amount that scales with the weights and with the whole move.
    rounding = 16 * torch.finfo(found.loss.dtype).eps
    whole_move = float(expected.moves.norms().max())
    pairs = [
        (ours, theirs, rounding * (float(start.norm()) + 100 * whole_move))
        for ours, theirs, start in zip(*moves, block.descent.starts, strict=True)
    ]
    pairs += [(found.loss, expected.loss, rounding)]
    pairs += [(block.buffers[name], buffer, rounding) for name, buffer in expected_buffers.items()]
    for ours, theirs, slack in pairs:
        if not torch.equal(ours, theirs):
            ours, theirs = ours.to(found.loss.dtype), theirs.to(found.loss.dtype)
            if not (ours - theirs).norm() <= 0.01 * theirs.norm() + slack:
                raise _Unfit("its result differed from the plain loop's in a trial")
