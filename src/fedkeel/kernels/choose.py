"""Picking the fastest kernel that gives the plain loop's result on the user's own model."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.processes.user_state import UserState
from fedkeel.core.training import LocalResult, StepRule
from fedkeel.data.examples import Examples
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.accumulation import AccumulatingKernel
from fedkeel.kernels.autograd import BatchedKernel, LoopKernel
from fedkeel.kernels.compiled.kernel import CompiledKernel
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.graph.building import graph_kernel
from fedkeel.kernels.kernel import Block, Capacity, Kernel, Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.stack.chain import as_chain
from fedkeel.kernels.stack.kernel import StackKernel
from fedkeel.kernels.trace import CheckedTrace
from fedkeel.kernels.trial import TRIAL_SIZES, KernelTrial, check_loss_under_vmap, check_module_under_vmap

Candidate = TypeVar("Candidate")
Choice = Literal["auto", "compiled", "stack", "graph", "batched", "loop"]

_FEWEST_CLIENTS_WORTH_BATCHING = 4
_ROWS_MEASURED = 12


def first_that_passes(
    network: Network,
    wanted: Choice,
    names: Sequence[str],
    attempt: Callable[[str], Candidate],
    subject: Literal["model", "game"],
) -> tuple[Candidate | None, str]:
    """The first of these kernels that passes its trial, or None for the plain loop, and a sentence on the choice.

    Args:
        attempt: Builds a kernel by its name and holds it against the loop. It raises `Unsupported` with any obstacle.
    """
    if wanted == "loop":
        return None, "loop: as asked"
    refused: dict[str, str] = {}
    for name in names if wanted == "auto" else [wanted]:
        try:
            behaviour = network.trial.behaviour
            if obstacle := behaviour.obstacle_to_tracing if name == "graph" else behaviour.obstacle:
                raise Unsupported(obstacle)
            candidate = attempt(name)
        except Unsupported as unsupported:
            refused[name] = str(unsupported)
        except Exception as failure:
            refused[name] = f"a trial step raised {describe_failure(failure)}"
        else:
            reasons = ["it matched the plain loop in a trial", *_excuses(refused, subject)]
            return candidate, f"{name}: {'; '.join(reasons)}"
    # `graph` needs a compiler when it runs, and a program that asks for it must also work where there is none.
    if wanted not in ("auto", "graph"):
        raise ExperimentError(f'engine.kernel = "{wanted}" cannot run this {subject}, because {refused[wanted]}.')
    return None, f"loop: {'; '.join(_excuses(refused, subject))}"


def _excuses(refused: dict[str, str], subject: str) -> list[str]:
    """A game's kernels get a clause each. A model has more, so those with the same obstacle share one."""
    if subject == "game":
        return [f"not {name}, because {obstacle}" for name, obstacle in refused.items()]
    names: dict[str, list[str]] = {}
    for name, obstacle in refused.items():
        names.setdefault(obstacle, []).append(name)
    return [f"not {' or '.join(alike)}, because {obstacle}" for obstacle, alike in names.items()]


def takes_size(network: Network, traced: CheckedTrace[Any] | None, rows: int) -> bool:
    """Whether a tuned kernel may take a batch of this size. PyTorch's own layers do the same at every size."""
    if not network.trial.behaviour.own_code:
        return True
    return network.acts_as_in_the_trial(rows) and (traced is None or traced.holds_for(rows))


class _WithFallback(Kernel):
    """A tuned kernel for the blocks that it `takes`, and the plain loop for the others."""

    def __init__(self, tuned: Kernel, network: Network, takes: Callable[[Block], bool]) -> None:
        self.name, self.needs_lock = tuned.name, tuned.needs_lock
        self._tuned = tuned
        self._loop = LoopKernel(network)
        self._takes = takes

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        return self._tuned.capacity(batch, rows_seen, dense_rows)

    def train(self, block: Block) -> LocalResult:
        return (self._tuned if self._takes(block) else self._loop).train(block)


def _at_checked_sizes(tuned: Kernel, network: Network, traced: CheckedTrace[Any] | None) -> Kernel:
    """The loop gets a block if, at one of its sizes of batch, the module does more."""
    takes = cache(lambda rows: takes_size(network, traced, rows))
    return _WithFallback(
        tuned, network, lambda block: all(map(takes, block.batches.distinct_sizes())) and not block.replicas
    )


def _until_variables_change(tuned: Kernel, network: Network) -> Kernel:
    """A kernel that does not run the user's Python has fixed what that read. So the loop takes over once a callback,
    say, changes a global variable that the module or the loss could read.
    """
    variables = UserState(network.template, network.loss)
    return _WithFallback(tuned, network, lambda _: not variables.has_changed())


def choose(
    network: Network,
    wanted: Choice,
    examples: Examples,
    batch: int,
    batches: dict[int, float],
    block: Callable[..., Block],
    rule: StepRule,
    has_own_loss: bool = False,
) -> tuple[Kernel, str]:
    """A kernel for local training, and a sentence on why it was taken.

    Args:
        batch: The most rows in a batch.
        batches: By their size, how many batches a core is expected to take in the whole run, if their shapes are fixed.
        block: Makes a small block, the same at every call: of unequal clients, or of one with batches of a given size.
    """
    x = network.sample(_ROWS_MEASURED)[0]
    trial = cache(lambda: KernelTrial(network, block))

    chain = cache(lambda: CheckedTrace(as_chain, network.template, lambda rows: network.sample(rows)[0], batch))

    def build(name: str) -> tuple[Kernel, CheckedTrace[Any] | None]:
        if name == "batched":
            batched = BatchedKernel(network, _activations_per_row(network, x))
            if wanted == "auto" and batched.capacity(batch, 0, True).clients < _FEWEST_CLIENTS_WORTH_BATCHING:
                raise Unsupported("one client's step already fills the cache")
            check_module_under_vmap(network, batch)
            return batched, None
        stack = StackKernel(network, rule, chain().lowered, tuple(x.shape[1:]))
        if name == "compiled":
            return CompiledKernel(stack, rule, examples, batch), chain()
        check_loss_under_vmap(network, batch)
        return stack, chain()

    def attempt(name: str) -> Kernel:
        if has_own_loss:
            raise Unsupported("the algorithm has a loss of its own")
        if rule.micro_batch:
            raise Unsupported("gradients are accumulated")
        if name == "graph" and batches:
            return graph_kernel(network, examples, batches, block, only_if_repaid=wanted == "auto")
        if not isinstance(x, Tensor):
            raise Unsupported("its batches are not two plain tensors")
        if not all(map(network.acts_as_in_the_trial, {min(size, batch) for size in TRIAL_SIZES})):
            raise Unsupported("what it does depends on the size of the batch")
        kernel, trace = build(name)
        trial().check(kernel)
        return _at_checked_sizes(kernel, network, trace) if network.trial.behaviour.own_code else kernel

    # Under plain SGD, `stack` steps a Linear layer without ever forming its gradient.
    prefers_stack = rule.plain and all(len(shape) <= 2 for shape in network.layout.shapes)
    fastest_first = "compiled", *(("stack", "graph") if prefers_stack else ("graph", "stack")), "batched"
    kernel, sentence = first_that_passes(network, wanted, fastest_first, attempt, "model")
    loop = AccumulatingKernel(network, rule.micro_batch) if rule.micro_batch else LoopKernel(network)
    if kernel is not None and kernel.name != "batched" and network.trial.behaviour.own_code:
        kernel = _until_variables_change(kernel, network)
    return kernel or loop, sentence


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
        network.task.outputs(module, x.clone())
    return sum(kept.values()) // len(x)
