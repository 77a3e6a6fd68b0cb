"""Lowering a trace in which each call reads the one before it: a chain of layers."""

from dataclasses import replace

from torch import Tensor

from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import NOT_PARAMETERS, RESHAPES, Node, Trace

_WITHOUT_WEIGHTS = "identity", "reshape", "relu", "dropout", "max_pool", "by_channel", "pointwise"


def as_chain(trace: Trace) -> list[Node]:
    """The module's layers in order."""
    if not trace.input.is_floating_point():
        raise Unsupported("its inputs are integers")
    rows = len(trace.input)
    current = trace.input
    chain: list[Node] = []
    for node in trace.nodes:
        if node.op == "query":
            continue
        if node.input is not current or not isinstance(node.result, Tensor):
            raise Unsupported(f"its call to {node.name} is not a step in one chain of layers")
        node.require_gradient()
        if current.shape[:1] != (rows,):
            raise Unsupported("it goes on after it has squeezed the batch away")
        current = node.result
        if current.shape[:1] == (rows,):
            _check_layer(node, trace)
            if node.op != "identity":
                chain.append(node)
        elif rows == 1 and node.function in RESHAPES:
            chain.append(replace(node, shape=tuple(current.shape)))
        else:
            raise Unsupported(f"its call to {node.name} mixes the rows of a batch")
    if trace.output.input is not current:
        raise Unsupported("its output is not that of its last layer")
    for i in range(len(chain) - 1):
        first, second = chain[i : i + 2]
        if (first.op, second.op) == ("relu", "max_pool"):
            # The two commute, and pooling first leaves a quarter of the numbers to rectify.
            chain[i : i + 2] = second, replace(first, shape=second.shape)
    return chain


def _check_layer(node: Node, trace: Trace) -> None:
    if node.op == "conv" or (node.op == "linear" and node.input.dim() == 2):
        if trace.buffers & {*node.weights.values()}:
            raise Unsupported(NOT_PARAMETERS)
    elif node.op not in _WITHOUT_WEIGHTS or len(node.tensors) > 1:
        raise node.refusal()
