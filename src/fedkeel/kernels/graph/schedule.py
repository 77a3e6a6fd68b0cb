"""From a graph to instructions: what is computed once, what is fused, and what is kept in memory."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from fedkeel.kernels.graph.formulas import Expression, Formula
from fedkeel.kernels.graph.instructions import GRADIENTS, LOSS, Instructions, given
from fedkeel.kernels.graph.nodes import Elementwise, Merged, Node, Updated, Viewed
from fedkeel.kernels.graph.products import ProductSum
from fedkeel.kernels.graph.tracing import Graph
from fedkeel.kernels.graph.views import Array, Buffer

_MOST_ARRAYS_IN_A_LOOP = 12
_MOST_OPERATIONS_IN_A_LOOP = 48
_MOST_OPERATIONS_REPEATED = 3
_COSTLY = re.compile(r"/|&\{|EXP|TANH|ERF|[a-z0-9]\(")
"""A division, a lookup, or a function that takes more than a comparison."""


def _needed(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """In the order in which they were traced, which keeps a result close to its use."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=lambda node: node.serial)


def _simplified(outputs: list[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes in order, each value only once, and the outputs among them."""
    first: dict[object, Node] = {}
    standing_for: dict[Node, Node] = {}

    def add(node: Node) -> None:
        node.inputs = [standing_for[each] for each in node.inputs]
        key = type(node), node.shape, node.dtype, node.options, *node.inputs
        standing_for[node] = first.setdefault(key, node)

    for node in _needed(outputs):
        if isinstance(node, ProductSum):
            whole = node.as_one()
            for part in _needed([whole], standing_for):
                add(part)
            standing_for[node] = standing_for[whole]
        else:
            add(node)
    outputs = [standing_for[node] for node in outputs]
    live = set(_needed(outputs))
    return [node for node in first.values() if node in live], outputs


def _is_worth_storing(formula: Formula, readers: list[Node | None]) -> bool:
    if len(formula.arrays) > _MOST_ARRAYS_IN_A_LOOP or formula.operations > _MOST_OPERATIONS_IN_A_LOOP:
        return True
    if len(readers) < 2 or not formula.operands:
        return False
    large = sum(array.distinct == formula.size for array in formula.arrays)
    is_cheap = large <= 1 and formula.operations <= _MOST_OPERATIONS_REPEATED and not _is_costly(formula)
    return not is_cheap or any(reader is None or reader.reads_arrays for reader in readers)


def _is_costly(formula: Formula) -> bool:
    inner = (each for each in formula.operands if isinstance(each, Formula) and each.operands)
    return bool(_COSTLY.search(formula.template)) or any(map(_is_costly, inner))


def schedule(graph: Graph, vector_bytes: int) -> Instructions:
    targets = [given(LOSS, graph.loss.dtype)]
    outputs = [graph.loss]
    for array, gradient in zip(graph.parameters, graph.gradients, strict=True):
        if gradient is not None:
            targets.append(replace(array, buffer=Buffer(space=GRADIENTS, start=array.buffer.start)))
            outputs.append(gradient)
    nodes, outputs = _simplified([*outputs, *(node for _, node in graph.buffers), *graph.draws, *graph.conditions])

    # A view passes its readers on to what it is a view of. None is the step's caller.
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for node in outputs:
        readers[node].append(None)
    for node in reversed(nodes):
        for source in node.inputs:
            readers[source] += readers[node] if isinstance(node, Viewed | Merged) else [node]

    code = Instructions(vector_bytes)
    written_to = defaultdict(list)
    for node, target in zip(outputs, targets, strict=False):
        written_to[node].append(target)
    values: dict[Node, Expression] = {}
    for node in nodes:
        if isinstance(node, Updated):
            base = node.inputs[0]
            node.in_place = isinstance(base, Updated | Elementwise) and len(readers[base]) == 1
        value = node.emit(code, [values[each] for each in node.inputs])
        if isinstance(value, Formula) and _is_worth_storing(value, readers[node]):
            value = code.copy(value)
        values[node] = value
        for target in written_to[node]:
            _write(code, target, value)
    # The buffers change last: earlier instructions may read them, and a fault must leave them as they were.
    new_buffers = [code.copy(values[node]) for node in outputs[len(targets) :][: len(graph.buffers)]]
    for (array, _), value in zip(graph.buffers, new_buffers, strict=True):
        code.assign(array, value)
    return code


def _write(code: Instructions, target: Array, value: Expression) -> None:
    """A result that is laid out as its target is computed there in the first place."""
    if isinstance(value, Array) and _can_move(value, target):
        value.buffer.space, value.buffer.start = target.buffer.space, target.buffer.start
    else:
        code.assign(target, value)


def _can_move(array: Array, target: Array) -> bool:
    buffer = array.buffer
    is_whole = buffer.nbytes == target.size * target.dtype.itemsize and array.offset == 0
    return is_whole and array.strides == target.strides and buffer.is_scratch and not buffer.is_seen_by_python
