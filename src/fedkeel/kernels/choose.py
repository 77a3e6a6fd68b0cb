"""Picking the fastest kernel that gives the plain loop's result on the user's own model."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.problem import StepRule
from fedkeel.data.federation import Split
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.autograd import BatchedKernel, LoopKernel
from fedkeel.kernels.compiled.kernel import CompiledKernel, usable_library
from fedkeel.kernels.graph.kernel import GraphKernel
from fedkeel.kernels.graph.trace import trace as trace_graph
from fedkeel.kernels.kernel import Block, Kernel, Unfit
from fedkeel.kernels.replica import Network, copy_module
from fedkeel.kernels.stack.kernel import StackKernel
from fedkeel.kernels.stack.trace import trace
from fedkeel.kernels.trial import Trial

Choice = Literal["auto", "compiled", "stack", "graph", "batched", "loop"]

_FASTEST_FIRST = ("compiled", "stack", "graph", "batched")
_FEWEST_CLIENTS_WORTH_BATCHING = 4


def choose(
    network: Network, wanted: Choice, train: Split, x: Tensor, block: Callable[[], Block], rule: StepRule
) -> tuple[Kernel, str]:
    """A kernel, and a sentence on why it was taken.

    Args:
        x: A few inputs.
        block: Makes a small block of unequal clients, the same at every call.
    """
    loop = LoopKernel(network)
    if wanted == "loop":
        return loop, "loop: as asked"
    trial = Trial(network, block)
    batch = min(rule.batch_size, int(train.counts.max()))

    def build(name: str) -> Kernel:
        check_observable(network)
        if name == "graph":
            usable_library(next(network.template.parameters()))
            return GraphKernel(network, trace_graph(network, x, batch), x, batch, wanted == "auto")
        if name == "batched":
            batched = BatchedKernel(network, _activations_per_row(network, x))
            if wanted == "auto" and batched.capacity(batch, 0, True).clients < _FEWEST_CLIENTS_WORTH_BATCHING:
                raise Unfit("one client's step already fills the cache")
            return batched
        stack = StackKernel(network, rule, trace(network, x, batch), tuple(x.shape[1:]))
        return stack if name == "stack" else CompiledKernel(stack, rule, train.examples, batch)

    obstacles: dict[str, list[str]] = {}
    for name in _FASTEST_FIRST if wanted == "auto" else (wanted,):
        try:
            kernel = build(name)
            trial.check(kernel)
        except Unfit as obstacle:
            obstacles.setdefault(str(obstacle), []).append(name)
        except Exception as failure:
            obstacles.setdefault(f"a trial step raised {describe_failure(failure)}", []).append(name)
        else:
            return kernel, f"{name}: {'; '.join(['it matched the plain loop in a trial', *_excuses(obstacles)])}"
    if wanted != "auto":
        raise ExperimentError(f'engine.kernel = "{wanted}" cannot run this model, because {next(iter(obstacles))}.')
    return loop, f"loop: {'; '.join(_excuses(obstacles))}"


def _excuses(obstacles: dict[str, list[str]]) -> list[str]:
    return [f"not {' or '.join(names)}, because {obstacle}" for obstacle, names in obstacles.items()]


def check_observable(network: Network) -> None:
    if network.draws_globally:
        raise Unfit("it draws random numbers other than plain dropout masks")
    if network.recomputes:
        raise Unfit("it recomputes layers in its backward pass")
    if network.has_special_embedding:
        raise Unfit("an embedding has padding_idx, max_norm or scale_grad_by_freq")
    modules, parameters = network.template.modules(), network.template.parameters()
    hooked = any(module._backward_hooks or module._backward_pre_hooks for module in modules)
    if hooked or any(parameter._backward_hooks for parameter in parameters):
        raise Unfit("it has hooks on its gradients")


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
