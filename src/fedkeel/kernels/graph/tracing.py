"""Recording a step's forward and backward passes as they run, one of PyTorch's operations at a time."""

import itertools
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.dispatch import Operation, PrivateGenerator, ThreadMode, draws, written_tensors
from fedkeel.core.python_calls import is_trusted
from fedkeel.kernels.graph import instructions as spaces
from fedkeel.kernels.graph.calls import Call, Result
from fedkeel.kernels.graph.lowering import Declined, lowering_of
from fedkeel.kernels.graph.memory import Memory
from fedkeel.kernels.graph.nodes import Checked, Mask, Node, Scalar, Stored, constant, elementwise
from fedkeel.kernels.graph.rewrites import DECOMPOSITIONS, Rewriting
from fedkeel.kernels.graph.views import Array, dense_strides
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.network import Network
from fedkeel.tasks.losses import RowLoss

MOST_OPERATIONS = 100_000
_SHOWS_VALUES = "it takes numbers or shapes from the values of tensors"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READ_NO_VALUES = torch.ops.aten.is_same_size, torch.ops.aten._assert_tensor_metadata
_TO_PYTHON = {Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__array__, Tensor.__float__, Tensor.__dlpack__}


@dataclass(frozen=True)
class Graph:
    """One step on a batch of one size.

    Attributes:
        parameters: Where and in what order a client holds each. `gradients` has None for those that get none.
        buffers: The new values of those that the step changes.
        row_losses: Each row's, if the loss is their mean.
        batch: The tensors of inputs and targets.
        draws: The calls that draw random numbers. Each must be made, or later ones would get other numbers.
        conditions: They end the step if a test that the module's Python made has another answer.
    """

    loss: Node
    parameters: list[Array]
    gradients: list[Node | None]
    buffers: list[tuple[Array, Node]]
    row_losses: Node | None
    batch: list[Node]
    draws: list[Node]
    conditions: list[Node]


@cache
def _out_of_place(operation: Operation) -> Operation | None:
    def signature(form: Operation) -> list[str]:
        return [f"{each.type}" for each in form._schema.arguments]

    family = getattr(torch.ops.aten, operation.overloadpacket.__name__.removesuffix("_"), None)
    forms = [getattr(family, name) for name in family.overloads()] if family else []
    return next((f for f in forms if not f._schema.is_mutable and signature(f) == signature(operation)), None)


def _tensors(tree: Any) -> list[Tensor]:
    """Quicker than `pytree`, for arguments and results, which are lists at most."""
    items = tree if isinstance(tree, tuple | list) else [tree]
    return [t for item in items for t in (item if isinstance(item, tuple | list) else [item]) if isinstance(t, Tensor)]


def _caller() -> str:
    """The innermost function that is a layer's or the user's own."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = (f for f in frames if f.f_code.co_name == "forward" or not is_trusted(f.f_globals.get("__name__")))
    return next((frame.f_code.co_qualname.rpartition("<locals>.")[2] for frame in own), "its loss")


def _folded(operation: Operation, tensor: Tensor) -> Node:
    """A result that depends on nothing that changes."""
    if "empty" in operation.__name__ or not tensor.numel():
        return Scalar(None, tensor.dtype, tensor.shape)
    # Some gradients are zeros that have no memory behind them.
    if tensor._is_zerotensor():
        return Scalar(0, tensor.dtype, tensor.shape)
    first = tensor[(0,) * tensor.dim()]
    return Scalar(first.item(), tensor.dtype, tensor.shape) if (tensor == first).all() else constant(tensor.clone())


class _Tracer(ThreadMode):
    """Each operation really runs, which gives its results' shapes, types and strides."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.memory = Memory()
        self.draws: list[Node] = []
        self.conditions: list[Node] = []
        self._rows = rows
        self._decomposing: list[Operation] = []
        self._count = 0

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prims" and operation not in self._decomposing:
            return self._inside(operation, vars(operation).get("impl_aten", operation), args, kwargs)
        # Autograd would have broken these up, but a decomposition's calls do not pass through it.
        if self._decomposing and operation.has_kernel_for_dispatch_key(_COMPOSITE):
            return self._inside(operation, partial(operation._op_dk, _COMPOSITE), args, kwargs)
        self._count += 1
        if self._count > MOST_OPERATIONS:
            raise Unsupported(f"a step has more than {MOST_OPERATIONS:,} operations")
        tensors = _tensors([*args, *kwargs.values()])
        if any(type(t) not in (Tensor, torch.nn.Parameter) or t.layout != torch.strided for t in tensors):
            raise Unsupported("it uses sparse tensors, or a subclass of Tensor")
        if operation.overloadpacket in (torch.ops.aten.resize_, torch.ops.aten.set_):
            raise Unsupported("it resizes a tensor")
        is_meta = any(tensor.is_meta for tensor in tensors) or str(kwargs.get("device")) == "meta"
        if operation.is_view or torch.Tag.inplace_view in operation.tags or is_meta:
            return operation(*args, **kwargs)
        written = written_tensors(operation, args, kwargs)
        for tensor in written:
            self.memory.check_writable(tensor)
        nodes = {id(tensor): self.memory.read(tensor) for tensor in tensors}
        is_random = draws(operation, args, kwargs)
        only_shapes = operation.__name__.startswith("new_") or "_like" in operation.__name__
        is_constant = not is_random and (only_shapes or all(node.is_constant for node in nodes.values()))
        if is_random and any(tensor is not args[0] for tensor in written):
            raise Unsupported(f"it calls {operation}, which changes several tensors")
        if written and not (is_random or is_constant):
            return self._in_place(operation, args, kwargs, written)
        returned = operation(*args, **kwargs)
        results = _tensors(returned)
        if is_constant:
            for tensor in written:
                self.memory.write(tensor, _folded(operation, tensor))
            found: list[Node | None] = [None if self.memory.knows(t) else _folded(operation, t) for t in results]
        elif not results or {torch.Tag.data_dependent_output} & {*operation.tags} or self._picks(operation, tensors):
            if operation is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
                # As in an assertion. The step then holds for as long as the answer stays the same.
                differs = elementwise(f"{{0}} != {int(returned)}", torch.int64, nodes[id(args[0])])
                self.conditions.append(Checked(differs, 1))
            elif operation.overloadpacket not in _READ_NO_VALUES:
                raise Unsupported(f"{_SHOWS_VALUES}, in {_caller()}")
            return returned
        elif all(map(self.memory.knows, results)) and not written:
            return returned
        else:
            found = [] if is_random else self._lowered(operation, args, kwargs, nodes, returned)
            found = found or self._called(operation, args, kwargs, nodes, results, is_random)
        for tensor, node in zip(results, found, strict=True):
            if node is not None:
                (self.memory.write if written else self.memory.bind)(tensor, node)
        return returned

    @staticmethod
    def _picks(operation: Operation, tensors: list[Tensor]) -> bool:
        """Whether its result's shape follows from values."""
        if operation is torch.ops.aten.index.Tensor:
            return any(index.dtype == torch.bool for index in tensors[1:])
        return torch.Tag.dynamic_output_shape in operation.tags

    def _in_place(self, operation: Operation, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        twin = _out_of_place(operation)
        if operation is torch.ops.aten.copy_.default:
            value = args[1]
        elif twin is not None and len(written) == 1 and written[0] is args[0]:
            value = self.__torch_dispatch__(twin, (), args, kwargs)
        else:
            return self._decomposed(operation, args, kwargs, needed=True)
        self.memory.write(args[0], self.memory.read(value))
        return args[0].copy_(value)

    def _decomposed(self, operation: Operation, args: Any, kwargs: dict[str, Any], needed: bool = False) -> Any:
        """Its result from simpler operations, if PyTorch has a way to it that does not lead back here."""
        decomposition = DECOMPOSITIONS.get(operation) or decomposition_table.get(operation)
        if decomposition is None or operation in self._decomposing:
            if needed:
                raise Unsupported(f"it calls {operation}, which changes several tensors")
            return NotImplemented
        return self._inside(operation, decomposition, args, kwargs)

    def _inside(self, operation: Operation, decomposition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._decomposing.append(operation)
        try:
            with self:
                return decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _lowered(
        self, operation: Operation, args: Any, kwargs: dict[str, Any], nodes: dict[int, Node], returned: Any
    ) -> list[Node | None]:
        """A node for each tensor that it gave, or no nodes."""

        def as_nodes(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [as_nodes(each) for each in value]
            return nodes[id(value)] if isinstance(value, Tensor) else value

        try:
            lowering = lowering_of(operation)
            found = lowering(returned, *as_nodes(args), **{key: as_nodes(value) for key, value in kwargs.items()})
        except Declined:
            found = NotImplemented
            # A decomposition may refuse what the operation takes, or look at values where the operation need not.
            with suppress(IndexError, NotImplementedError, Unsupported):
                found = self._decomposed(operation, args, kwargs)
            if found is NotImplemented:
                return []
        pairs = zip(*(each if isinstance(each, tuple | list) else [each] for each in (returned, found)), strict=True)
        return [
            self.memory.read(value) if isinstance(value, Tensor) else value
            for real, value in pairs
            if isinstance(real, Tensor)
        ]

    def _called(
        self, operation: Operation, args: Any, kwargs: Any, nodes: dict[int, Node], results: list[Tensor], draws: bool
    ) -> list[Node | None]:
        if any(isinstance(leaf, torch.Generator) for leaf in pytree.tree_leaves((args, kwargs))):
            raise Unsupported("it draws from a generator of its own")
        inputs = [nodes[id(tensor)] for tensor in _tensors([*args, *kwargs.values()])]
        call = Call(operation, (args, kwargs), inputs, results, self._rows if draws else None)
        self.draws += [call] * draws
        return [Result(call, position) for position in range(len(results))]


class _TracedStep(Rewriting):
    """Dropout's masks become nodes."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(streams.derive(0), 0)
        self._memory = memory

    def mask(self, shape: tuple[int, ...], p: float, like: Tensor) -> Tensor:
        mask = like.new_ones(shape)
        self._memory.bind(mask, Mask(shape, like.dtype, self.dropout_calls, p))
        return mask

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_condition = function is Tensor.item and args[0].dtype == torch.bool
        if function in _TO_PYTHON and not (is_condition or self._memory.read(args[0]).is_constant):
            raise Unsupported(f"{_SHOWS_VALUES}, in {_caller()}")
        return super().__torch_function__(function, types, args, kwargs)


def trace(network: Network, rows: int, starts: list[int]) -> Graph:
    """The step for a batch of this size. With a loss that is a mean over rows, each row counts by a given share.

    Args:
        starts: Where each parameter begins among a client's values, and its gradient among the gradients.
    """
    tracer = _Tracer(rows)

    def given(tensor: Tensor, space: int, start: int = 0) -> tuple[Tensor, Stored]:
        tensor, shape = tensor.detach().clone(memory_format=torch.contiguous_format), tuple(tensor.shape)
        node = Stored(spaces.given(space, tensor.dtype, shape, dense_strides(shape), start * tensor.element_size()))
        tracer.memory.bind(tensor, node)
        return tensor, node

    names = network.layout.names
    values = [given(network.template.get_parameter(n), spaces.VALUES, at) for n, at in zip(names, starts, strict=True)]
    buffers = {n: given(b, spaces.FIRST_TENSOR + i) for i, (n, b) in enumerate(network.initial_buffers().items())}
    free = itertools.count(spaces.FIRST_TENSOR + len(buffers))
    batch: list[Node] = []

    def of_the_batch(tensor: Tensor) -> Tensor:
        tensor, node = given(tensor, next(free))
        batch.append(node)
        return tensor

    x, y = trees.apply(of_the_batch, network.sample(rows))
    shares = given(values[0][0].new_full((rows,), 1 / rows), spaces.SHARES)[0]
    replica = network.new_replica(training=True)
    replica.bind([tensor for tensor, _ in values], {name: tensor for name, (tensor, _) in buffers.items()})
    with torch.enable_grad(), PrivateGenerator(0), tracer:
        with _TracedStep(tracer.memory):
            row_losses = network.loss.rows(replica(x), y) if isinstance(network.loss, RowLoss) else None
            loss = replica.loss((x, y)) if row_losses is None else (row_losses * shares).sum()
        found = torch.autograd.grad(loss, replica.parameters, allow_unused=True)
    read = tracer.memory.read
    if any(read(tensor) is not node for tensor, node in values if tensor.numel()):
        raise Unsupported("it changes a parameter as it runs")
    changed = [(node.array, read(tensor)) for tensor, node in buffers.values() if tensor.numel()]
    return Graph(
        loss=read(loss.reshape(())).to(shares.dtype),
        parameters=[node.array for _, node in values],
        gradients=[None if gradient is None else read(gradient) for gradient in found],
        buffers=[(array, node) for array, node in changed if not (isinstance(node, Stored) and node.array is array)],
        row_losses=None if row_losses is None else read(row_losses),
        batch=batch,
        draws=tracer.draws,
        conditions=tracer.conditions,
    )
