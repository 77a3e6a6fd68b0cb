"""Compiling the steps that a run will repay, and holding each against the plain loop."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import torch

from fedkeel.core import streams, trees
from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.data.examples import Examples, TensorExamples
from fedkeel.data.structured import Stacked
from fedkeel.kernels.graph.kernel import GraphKernel
from fedkeel.kernels.graph.step import CompiledStep, StepRunner
from fedkeel.kernels.graph.worth import FEWEST_STEPS, StepCosts
from fedkeel.kernels.kernel import Block, Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.trial import KernelTrial
from fedkeel.tasks.losses import RowLoss

_NEGLIGIBLE_SHARE = 0.05
_TOO_SHORT = "the run is too short to repay compiling"


def graph_kernel(
    network: Network, examples: Examples, batches: dict[int, float], block: Callable[[int], Block], only_if_repaid: bool
) -> GraphKernel:
    """A kernel that has passed its trial.

    Args:
        batches: By their size, how many a core is expected to take.
        block: Makes one client's few steps on batches of some size, the same at every call.
    """
    if not all(parameter.is_cpu for parameter in network.template.parameters()):
        raise Unsupported("the run is not on the CPU")
    if only_if_repaid and sum(batches.values()) < FEWEST_STEPS:
        raise Unsupported(_TOO_SHORT)
    costs = StepCosts(network, max(batches))
    pads = isinstance(network.loss, RowLoss) and not network.has_batch_norm
    if not (sizes := costs.sizes_worth_compiling(batches, pads, at_least_one=not only_if_repaid)):
        raise Unsupported(_TOO_SHORT)

    def check(step: CompiledStep, size: int) -> None:
        if obstacle := network.behaviour(size, training=True).obstacle_to_tracing:
            raise Unsupported(obstacle)
        kernel = GraphKernel(network, step, lambda _: step)
        KernelTrial(network, partial(block, size)).check(kernel)
        if step.has_conditions:
            kernel.train(tried := block(size))
            if tried.replicas:
                raise Unsupported("its Python branches on the values of tensors")

    def compiled(size: int) -> CompiledStep:
        if obstacle := network.behaviour(size, training=True).obstacle_to_tracing:
            raise Unsupported(obstacle)
        check(step := CompiledStep(network, size), size)
        return step

    first = compiled(sizes[0])
    steps = {first.rows: first}
    for size in sizes[1:]:
        with suppress(Exception):
            step = compiled(size)
            if [each.strides for each in step.parameters] == [each.strides for each in first.parameters]:
                steps[size] = step

    @cache
    def can_pad(step: CompiledStep, size: int) -> bool:
        with suppress(Exception):
            check(step, size)
            return not step.has_conditions and _ignores_padding(network, step, size)
        return False

    @cache
    def step_for(size: int) -> CompiledStep | None:
        step = steps.get(min((rows for rows in steps if rows >= size), default=0))
        if step is None or step.rows == size:
            return step
        # PyTorch's own layers do the same at every size, so one trial serves for all.
        own_code = network.trial.behaviour.own_code
        is_repaid = costs.padding_is_repaid(size, step.rows, batches.get(size, math.inf) if own_code else math.inf)
        tried = size if own_code else step.rows - 1
        return step if pads and (is_repaid or not only_if_repaid) and can_pad(step, tried) else None

    # Before any worker starts, so that none of them repeats the trials.
    left_to_autograd = sum(count for size, count in batches.items() if step_for(size) is None) / sum(batches.values())
    kernel = GraphKernel(network, first, step_for)
    kernel.needs_lock = left_to_autograd > _NEGLIGIBLE_SHARE or not isinstance(examples, TensorExamples | Stacked)
    return kernel


def _ignores_padding(network: Network, step: CompiledStep, size: int) -> bool:
    """A trial allows for rounding, and would miss rows that affect one another only a little. This allows nothing."""
    runner = StepRunner(network, step)
    start = network.layout.join(network.template.get_parameter(name).detach() for name in network.layout.names)
    # A layer that starts at zero would hide what comes before it.
    runner.weights.load(runner.weights.values, start + 0.01 * torch.arange(len(start)).sin().to(start))
    tensors = trees.tensors(network.sample(step.rows))
    found = []
    for shift in 0, 1:
        runner.take(trees.select(tensors, torch.arange(step.rows) - shift * (torch.arange(step.rows) >= size)))
        buffers = {name: buffer.contiguous()[None] for name, buffer in network.initial_buffers().items()}
        runner.bind(buffers, 0)
        with PrivateGenerator(0):
            runner.run(step, 0, size, streams.key(0))
        found.append([runner.weights.gradients.clone(), *buffers.values()])
    return all(map(torch.equal, *found))
