"""Compiling the steps that a run will repay, and holding each against the plain loop."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from fedkeel.data.examples import Examples, TensorExamples
from fedkeel.data.structured import Stacked
from fedkeel.kernels.graph.kernel import GraphKernel
from fedkeel.kernels.graph.padding import calls_at, reads_padding
from fedkeel.kernels.graph.step import CompiledStep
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
    behaviour = network.trial.behaviour
    pads = isinstance(network.loss, RowLoss) and behaviour.plain_backward and not behaviour.has_batch_norm
    if not (sizes := costs.sizes_worth_compiling(batches, pads, at_least_one=not only_if_repaid)):
        raise Unsupported(_TOO_SHORT)

    def require_traceable(size: int) -> None:
        if obstacle := network.behaviour(size, training=True).obstacle_to_tracing:
            raise Unsupported(obstacle)

    def check(step: CompiledStep, size: int) -> None:
        kernel = GraphKernel(network, step, lambda _: step)
        KernelTrial(network, partial(block, size)).check(kernel)
        if step.has_conditions:
            kernel.train(tried := block(size))
            if tried.replicas:
                raise Unsupported("its Python branches on the values of tensors")

    def compiled(size: int) -> CompiledStep:
        require_traceable(size)
        check(step := CompiledStep(network, size), size)
        return step

    first = compiled(sizes[0])
    steps = {first.rows: first}
    for size in sizes[1:]:
        with suppress(Exception):
            step = compiled(size)
            if [each.strides for each in step.parameters] == [each.strides for each in first.parameters]:
                steps[size] = step

    calls = cache(partial(calls_at, network))

    @cache
    def can_pad(step: CompiledStep, size: int) -> bool:
        with suppress(Exception):
            if calls(size) == calls(step.rows) and not reads_padding(step.graph, step.rows, size):
                require_traceable(size)
                check(step, size)
                return True
        return False

    @cache
    def step_for(size: int) -> CompiledStep | None:
        step = steps.get(min((rows for rows in steps if rows >= size), default=0))
        if step is None or step.rows == size:
            return step
        # PyTorch's own layers do the same at every size, so one trial serves for all.
        own_code = behaviour.own_code
        is_repaid = costs.padding_is_repaid(size, step.rows, batches.get(size, math.inf) if own_code else math.inf)
        tried = size if own_code else step.rows - 1
        return step if pads and (is_repaid or not only_if_repaid) and can_pad(step, tried) else None

    # Before any worker starts, so that none of them repeats the trials.
    left_to_autograd = sum(count for size, count in batches.items() if step_for(size) is None) / sum(batches.values())
    kernel = GraphKernel(network, first, step_for)
    kernel.needs_lock = left_to_autograd > _NEGLIGIBLE_SHARE or not isinstance(examples, TensorExamples | Stacked)
    return kernel
