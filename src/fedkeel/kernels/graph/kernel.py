"""The plain loop, with each step's gradients from `passes.c`."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from fedkeel.kernels.autograd import Gradients, LoopKernel
from fedkeel.kernels.compiled.kernel import usable_library
from fedkeel.kernels.graph.lowering import LayerGraph
from fedkeel.kernels.graph.nodes import Kind, as_nodes, products
from fedkeel.kernels.graph.places import as_positions
from fedkeel.kernels.kernel import Block, Unsupported
from fedkeel.kernels.network import Network

MOST_PARAMETERS = 1 << 21
"""Past this the weights, which are repacked at every step, leave the cache."""
FEWEST_USES_OF_A_WEIGHT = 15
"""In a batch's forward pass, on average. With fewer, repacking costs more than the products gain."""
MOST_FLOATS = 1 << 27
"""In one worker's memory. It also keeps every offset within 32 bits."""


class _Workspace:
    """One thread's nodes, with their memory for batches of up to `rows`, and the gradients that they write."""

    def __init__(self, network: Network, graph: LayerGraph, lay_out: Callable[..., int], rows: int) -> None:
        self.rows = rows
        self.nodes = as_nodes(graph.layers)
        self._memory = torch.zeros(lay_out(self.nodes, len(self.nodes), rows, None), dtype=torch.float32)
        lay_out(self.nodes, len(self.nodes), rows, self._memory.data_ptr())
        self.inputs = self._view(0, "values")
        self.outputs, self.deltas = (self._view(-1, part) for part in ("values", "deltas"))
        layout = network.layout
        frozen = dict(network.template.named_parameters())
        positions = {name: i for i, name in enumerate(layout.names)}
        # A layer that the output does not need may still get a gradient of zero from autograd, and so be decayed.
        self.gradients: list[Tensor | None] = [
            self._memory.new_zeros(1, *shape) if name in network.trial.differentiated else None
            for name, shape in zip(layout.names, layout.shapes, strict=True)
        ]
        self._trained: list[tuple[ctypes.Structure, str, int]] = []
        self._buffered: list[tuple[ctypes.Structure, str, str]] = []
        self._frozen: list[Tensor] = []
        for node, layer in zip(self.nodes, graph.layers, strict=True):
            for role, name in layer.tensors.items():
                if (index := positions.get(name)) is not None:
                    self.gradients[index] = gradient = self._memory.new_empty(1, *layout.shapes[index])
                    setattr(node, f"{role}_gradient", gradient.data_ptr())
                    self._trained.append((node, role, index))
                elif name in frozen:
                    self._frozen.append(frozen[name].detach().contiguous())
                    setattr(node, role, self._frozen[-1].data_ptr())
                else:
                    self._buffered.append((node, role, name))

    def _view(self, index: int, part: str) -> Tensor:
        node = self.nodes[index]
        first = (getattr(node, part) - self._memory.data_ptr()) // 4
        rows = self._memory[first : first + self.rows * node.positions * node.stride]
        return rows.view(self.rows, node.positions, node.stride)[..., : node.channels]

    def bind(self, values: list[Tensor], buffers: dict[str, Tensor], client: int) -> None:
        for node, role, index in self._trained:
            setattr(node, role, values[index].data_ptr() + 4 * client * values[index].stride(0))
        for node, role, name in self._buffered:
            setattr(node, role, buffers[name].data_ptr() + 4 * client * buffers[name].stride(0))


class GraphKernel(LoopKernel):
    """Takes each step's gradients in C. A batch that it cannot take goes through autograd, which words any error."""

    name = "graph"

    def __init__(self, network: Network, graph: LayerGraph, x: Tensor, batch: int, only_if_faster: bool) -> None:
        super().__init__(network)
        self._graph = graph
        self._threads = threading.local()
        self._row = (x.shape[1:], x.dtype)
        self._library = usable_library(next(network.template.parameters()))
        self._lay_out = self._library.graph_lay_out
        self._lay_out.argtypes = (c_void_p, c_int64, c_int64, c_void_p)
        self._lay_out.restype = c_int64
        size = sum(parameter.numel() for parameter in network.template.parameters())
        fixed, with_one = (self._lay_out(as_nodes(graph.layers), len(graph.layers), rows, None) for rows in (0, 1))
        self._most_rows = (MOST_FLOATS - fixed) // (with_one - fixed)
        if size > MOST_PARAMETERS or batch > self._most_rows:
            raise Unsupported("the model or the batch is too large to stay in the cache")
        if only_if_faster and batch * products(graph.layers) < FEWEST_USES_OF_A_WEIGHT * size:
            raise Unsupported("a step uses each weight too few times")
        tables = [layer.window["image"][0] for layer in graph.layers if layer.kind == Kind.EMBEDDING]
        self._symbols = min(tables, default=None)

    def _takes(self, x: Tensor) -> bool:
        """Whether C can take this batch. It checks no bounds, and one row may leave BatchNorm a single value."""
        if (x.shape[1:], x.dtype) != self._row or len(x) > self._most_rows:
            return False
        if len(x) == 1 and self._network.has_batch_norm:
            return False
        return self._symbols is None or bool(0 <= x.min() <= x.max() < self._symbols)

    def _workspace(self, rows: int) -> _Workspace:
        space: _Workspace | None = getattr(self._threads, "space", None)
        if space is None or space.rows < rows:
            space = self._threads.space = _Workspace(self._network, self._graph, self._lay_out, rows)
        return space

    def _of_one(self, block: Block, values: list[Tensor], step: int, client: int, x: Tensor, y: Tensor) -> Gradients:
        if not self._takes(x):
            return super()._of_one(block, values, step, client, x, y)
        graph = self._graph
        rows = len(x)
        space = self._workspace(len(x))
        space.bind(values, block.buffers, client)
        space.inputs[:rows] = as_positions(x)
        self._library.graph_forward(space.nodes, c_int64(len(space.nodes)), c_int64(rows))
        found, deltas = space.outputs[:rows], space.deltas[:rows]
        found, deltas = (found.mT, deltas.mT) if graph.channels_second else (found, deltas)
        outputs = found.clone(memory_format=torch.contiguous_format).view(rows, *graph.output_shape).requires_grad_()
        with torch.enable_grad():
            loss = self._network.loss(outputs.clone(), y)
        deltas.copy_(torch.autograd.grad(loss, outputs)[0].reshape(deltas.shape))
        self._library.graph_backward(space.nodes, c_int64(len(space.nodes)), c_int64(rows))
        if graph.counters:
            torch._foreach_add_([block.buffers[name][client] for name in graph.counters], 1)
        return loss.detach(), space.gradients
