"""Recording a forward pass as calls to PyTorch's layers, whatever the module's class, to see whether it is a chain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedkeel.core import trees
from fedkeel.core.dispatch import PrivateGenerator, WriteWatch
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.dropout import DROPOUTS
from fedkeel.kernels.kernel import Unsupported
from fedkeel.tasks.task import Task

Lowered = TypeVar("Lowered")

Op = Literal[
    "linear", "conv", "relu", "dropout", "max_pool", "by_channel", "pointwise", "identity", "reshape", "query", "other"
]

NOT_PARAMETERS = "a layer's weights are not parameters"

RESHAPES = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze, Tensor.contiguous),
}
_CASTS = {Tensor.to, Tensor.float, Tensor.double, Tensor.long, Tensor.type_as}
_QUERIES = {"size", "dim", "numel", "__len__", "__get__", "is_contiguous", "is_floating_point"}
_RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_POINTWISE = {
    *(functional.leaky_relu, functional.gelu, functional.silu, functional.elu, functional.selu),
    *(functional.softplus, functional.hardtanh, functional.relu6, functional.hardswish, functional.mish),
    *(torch.tanh, torch.sigmoid, Tensor.tanh, Tensor.sigmoid),
    *(Tensor.mul, Tensor.div, Tensor.add, Tensor.sub, torch.mul, torch.div, torch.add, torch.sub),
}
_BY_CHANNEL = {functional.avg_pool2d, functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d}
_SOFTMAXES = {functional.log_softmax, functional.softmax, torch.log_softmax, torch.softmax}


@dataclass
class Node:
    """One call, read as a layer. Nodes are equal if they do the same to each row, whatever the size of the batch.

    Attributes:
        tensors: Those among its arguments.
        shape: Of its result, for one row.
        weights: The names of its parameters and buffers, by their role. No other node has any of them.
        obstacle: Why a layer of a known kind had to be left as `other`.
    """

    function: Any = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    result: Any = field(compare=False)
    tensors: list[Tensor] = field(compare=False)
    has_gradient: bool
    shape: tuple[int, ...]
    op: Op = "other"
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", str(self.function))

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else None

    def named(self, names: str) -> dict[str, Any]:
        """Its arguments by name. `names` are those of the positions after the input."""
        return dict(zip(names.split(), self.args[1:], strict=False)) | self.kwargs

    def refusal(self) -> Unsupported:
        return Unsupported(self.obstacle or f"it calls {self.name}, which has no tuned form")

    def require_gradient(self) -> None:
        if not self.has_gradient:
            raise Unsupported("part of it defines its own gradient, or has none")


@dataclass(frozen=True)
class Trace:
    """A forward pass on `input`. `output` is a last node that does nothing, whose input the module returned."""

    input: Tensor
    nodes: list[Node]
    output: Node
    buffers: set[str]


def _pair(value: Any) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * 2 if len(values) == 1 else values


def _convolution_geometry(given: dict[str, Any]) -> dict[str, Any]:
    padding = given.get("padding", 0)
    dilation = _pair(given.get("dilation", 1))
    if padding == "valid":
        padding = 0
    elif padding == "same":
        reach = [gap * (side - 1) for gap, side in zip(dilation, given["weight"].shape[2:], strict=True)]
        if any(total % 2 for total in reach):
            raise Unsupported("a convolution pads one side more than the other")
        padding = [total // 2 for total in reach]
    stride = _pair(given.get("stride", 1))
    return {"stride": stride, "padding": _pair(padding), "dilation": dilation, "groups": given.get("groups", 1)}


def _pooling_geometry(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_size": _pair(given["kernel_size"]),
        "stride": _pair(given.get("stride") or given["kernel_size"]),
        "padding": _pair(given.get("padding", 0)),
        "dilation": _pair(given.get("dilation", 1)),
        "ceil_mode": given.get("ceil_mode", False),
    }


_Reading = tuple[Op, dict[str, Any], dict[str, Tensor | None]]
"""A layer's kind, its options, and its weights by role."""


def _read_weighted(node: Node) -> _Reading | None:
    """The call as a layer that has parameters or buffers, if it is one."""
    function = node.function
    if function is functional.linear:
        given = node.named("weight bias")
        weight, bias = given["weight"], given.get("bias")
        # PyTorch broadcasts other shapes, and C would read past their end.
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise Unsupported("a Linear layer has no matrix, or not one bias for each output")
        return "linear", {}, {"weight": weight, "bias": bias}
    if function is functional.conv2d and node.input.dim() == 4:
        given = node.named("weight bias stride padding dilation groups")
        options = _convolution_geometry(given) | {"size": tuple(given["weight"].shape[2:])}
        return "conv", options, {"weight": given["weight"], "bias": given.get("bias")}
    return None


def _read_unweighted(node: Node) -> tuple[Op, dict[str, Any]]:
    """The kind and options of any other call. With a `function` among them, that is how to make it again."""
    function = node.function
    x = node.input
    result = node.result
    if function in _CASTS and result is x:
        return "identity", {}
    if len(node.tensors) > 1 or not isinstance(result, Tensor):
        return "other", {}
    if function in RESHAPES and result.dtype == x.dtype:
        return "reshape", {}
    if function in _RELUS:
        return "relu", {}
    if function in DROPOUTS:
        is_active = node.kwargs["training"] and node.kwargs["p"] > 0
        return ("dropout", {"function": function, "p": node.kwargs["p"]}) if is_active else ("identity", {})
    if function in (functional.max_pool2d, torch.max_pool2d) and x.dim() == 4:
        return "max_pool", _pooling_geometry(node.named("kernel_size stride padding dilation ceil_mode"))
    if function in _SOFTMAXES and x.dim() == 2 and node.named("dim")["dim"] in (1, -1):
        return "pointwise", {"function": function, "args": (-1,), "kwargs": {}}
    if function in _POINTWISE or (function in _BY_CHANNEL and x.dim() == 4):
        kwargs = node.kwargs | {"inplace": False} if "inplace" in node.kwargs else node.kwargs
        options = {"function": function, "args": node.args[1:], "kwargs": kwargs}
        return "pointwise" if function in _POINTWISE else "by_channel", options
    return "other", {}


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self._claimed: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        node = self.run(function, args, kwargs or {})
        self.nodes.append(node)
        try:
            self._read(node)
        except Unsupported as obstacle:
            # A kernel may stop at an earlier node, and then gives that one's reason.
            node.obstacle = str(obstacle)
        return node.result

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        tensors = trees.tensors([args, kwargs])
        result = function(*args, **kwargs)
        shape = tuple(result.shape[1:]) if isinstance(result, Tensor) else ()
        return Node(function, args, kwargs, result, tensors, torch.is_grad_enabled(), shape)

    def _read(self, node: Node) -> None:
        if node.name in _QUERIES and not isinstance(node.result, Tensor):
            node.op = "query"
        elif isinstance(node.input, Tensor):
            op, options, weights = _read_weighted(node) or (*_read_unweighted(node), {})
            node.weights = {role: self._claim(tensor) for role, tensor in weights.items() if tensor is not None}
            node.op, node.options = op, options

    def _claim(self, weight: Tensor) -> str:
        """Its name. Tuned kernels write a gradient or step at once, which is right only if one layer has the weight."""
        if id(weight) not in self._names:
            raise Unsupported(NOT_PARAMETERS)
        if id(weight) in self._claimed:
            raise Unsupported("two layers share a parameter")
        self._claimed.add(id(weight))
        return self._names[id(weight)]


def trace(template: nn.Module, x: Tensor) -> Trace:
    """The module's forward pass in training mode on this batch."""
    module = copy_module(template, share=True).train()
    tracer = _Tracer(module)

    def refuse_write(name: str) -> None:
        raise Unsupported(f"it changes {name} as it runs")

    # The parameters' memory is the template's, and dropout would otherwise draw from the caller's generator.
    with WriteWatch(module.named_parameters(), refuse_write), PrivateGenerator(0), torch.enable_grad(), tracer:
        outputs = Task().outputs(module, x)
    output = tracer.run(lambda _: None, (outputs,), {})
    return Trace(x, tracer.nodes, output, {name for name, _ in module.named_buffers()})


class CheckedTrace(Generic[Lowered]):
    """A module's lowered trace. Python may branch on the size of the batch, so each size is checked against it.

    Args:
        sample: Gives inputs with any number of rows.
        batch_size: The most rows in the run's batches.
    """

    def __init__(
        self, lower: Callable[[Trace], Lowered], template: nn.Module, sample: Callable[[int], Tensor], batch_size: int
    ) -> None:
        self._lowered_at: Callable[[int], Lowered] = lambda rows: lower(trace(template, sample(rows)))
        self._holds: dict[int, bool] = {}
        self.lowered = self._lowered_at(2)
        if batch_size > 1 and not all(map(self.holds_for, (3, min(batch_size, 256)))):
            raise Unsupported("its layers depend on the size of the batch")

    def holds_for(self, rows: int) -> bool:
        if rows not in self._holds:
            try:
                self._holds[rows] = self._lowered_at(rows) == self.lowered
            except Exception:
                self._holds[rows] = False
        return self._holds[rows]
