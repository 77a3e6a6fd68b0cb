"""Picking the fastest kernel that gives the plain loop's result on the user's own model."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedkeel.core import streams
from fedkeel.core.training import Outcome, StepRule
from fedkeel.data.examples import Examples
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels import under_vmap
from fedkeel.kernels.autograd import BatchedKernel, LoopKernel
from fedkeel.kernels.calls import Trace, Traces
from fedkeel.kernels.compiled.kernel import CompiledKernel, usable_library
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.graph.kernel import GraphKernel
from fedkeel.kernels.graph.trace import trace as trace_graph
from fedkeel.kernels.kernel import Block, Capacity, Kernel, Unfit
from fedkeel.kernels.network import Network
from fedkeel.kernels.stack.kernel import StackKernel
from fedkeel.kernels.stack.trace import trace as trace_chain
from fedkeel.kernels.trial import TRIAL_SIZES, Trial

Choice = Literal["auto", "compiled", "stack", "graph", "batched", "loop"]

_FASTEST_FIRST = ("compiled", "stack", "graph", "batched")
_FEWEST_CLIENTS_WORTH_BATCHING = 4
_ROWS_MEASURED = 12


class _AtCheckedSizes(Kernel):
    """A tuned kernel that leaves a block to the plain loop if, at one of its sizes of batch, the module does more."""

    def __init__(self, tuned: Kernel, loop: LoopKernel, takes: Callable[[int], bool]) -> None:
        self._tuned, self._loop, self._takes, self.name = tuned, loop, cache(takes), tuned.name

    def capacity(self, batch: int, rows_seen: int, formed: bool) -> Capacity:
        return self._tuned.capacity(batch, rows_seen, formed)

    def train(self, block: Block) -> Outcome:
        sizes = {*block.batches.sizes.ravel().tolist()} - {0}
        return (self._tuned if all(map(self._takes, sizes)) and not block.kept else self._loop).train(block)


def choose(
    network: Network, wanted: Choice, examples: Examples, batch: int, block: Callable[[], Block], rule: StepRule
) -> tuple[Kernel, str]:
    """A kernel, and a sentence on why it was taken.

    Args:
        batch: The most rows in a batch.
        block: Makes a small block of unequal clients, the same at every call.
    """
    loop, x, template = LoopKernel(network), network.sample(_ROWS_MEASURED)[0], network.template
    if wanted == "loop":
        return loop, "loop: as asked"
    trial = cache(lambda: Trial(network, block))

    @cache
    def traced(trace: Callable[[nn.Module, Tensor], Trace]) -> Traces[Trace]:
        return Traces(lambda rows: trace(template, network.sample(rows)[0]), batch)

    def build(name: str) -> tuple[Kernel, Traces[Any] | None]:
        if name == "graph":
            usable_library(next(template.parameters()))
            graphs = traced(trace_graph)
            return GraphKernel(network, graphs.usual, x, batch, wanted == "auto"), graphs
        if name == "batched":
            batched = BatchedKernel(network, _activations_per_row(network, x))
            if wanted == "auto" and batched.capacity(batch, 0, True).clients < _FEWEST_CLIENTS_WORTH_BATCHING:
                raise Unfit("one client's step already fills the cache")
            under_vmap.check_module(network, batch)
            return batched, None
        chains = traced(trace_chain)
        stack = StackKernel(network, rule, chains.usual, tuple(x.shape[1:]))
        if name == "compiled":
            return CompiledKernel(stack, rule, examples, batch), chains
        under_vmap.check_loss(network, batch)
        return stack, chains

    def checked(kernel: Kernel, traces: Traces[Any] | None) -> Kernel:
        # PyTorch's own layers do the same at every size.
        if not network.trial.behaviour.own_code:
            return kernel
        return _AtCheckedSizes(kernel, loop, partial(takes_size, network, traces))

    obstacles: dict[str, list[str]] = {}
    for name in _FASTEST_FIRST if wanted == "auto" else (wanted,):
        try:
            if obstacle := network.trial.behaviour.obstacle:
                raise Unfit(obstacle)
            if not all(map(network.acts_as_in_the_trial, {min(size, batch) for size in TRIAL_SIZES})):
                raise Unfit("what it does depends on the size of the batch")
            kernel, traces = build(name)
            trial().check(kernel)
        except Unfit as unfit:
            obstacles.setdefault(str(unfit), []).append(name)
        except Exception as failure:
            obstacles.setdefault(f"a trial step raised {describe_failure(failure)}", []).append(name)
        else:
            reasons = ["it matched the plain loop in a trial", *_excuses(obstacles)]
            return checked(kernel, traces), f"{name}: {'; '.join(reasons)}"
    if wanted != "auto":
        raise ExperimentError(f'engine.kernel = "{wanted}" cannot run this model, because {next(iter(obstacles))}.')
    return loop, f"loop: {'; '.join(_excuses(obstacles))}"


def takes_size(network: Network, traces: Traces[Any] | None, rows: int) -> bool:
    return network.acts_as_in_the_trial(rows) and (traces is None or traces.holds_for(rows))


def _excuses(obstacles: dict[str, list[str]]) -> list[str]:
    return [f"not {' or '.join(names)}, because {obstacle}" for obstacle, names in obstacles.items()]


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
