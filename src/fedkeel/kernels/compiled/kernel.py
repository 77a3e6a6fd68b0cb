"""The Python side of `steps.c`: what it can run, and the structs that describe a block to it."""

import ctypes
import importlib.util
from ctypes import c_double, c_int64, c_void_p
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.core.problem import Outcome, StepRule
from fedkeel.core.subspace import WIDEST_DENSE_BASIS, Subspace
from fedkeel.data.examples import Examples, TensorExamples
from fedkeel.kernels.kernel import Block, Capacity, Kernel, Unfit, clients_that_fit
from fedkeel.kernels.losses import BinaryCrossEntropy, CrossEntropy, SquaredError
from fedkeel.kernels.stack.kernel import StackKernel

MOST_PARAMETERS = 1 << 20
LARGEST_BATCH = 128
"""Past either of these a client's step leaves the cache, and PyTorch's own matrix products do better."""

_LOSSES = CrossEntropy, SquaredError, BinaryCrossEntropy


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Parameter(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "rows columns wide_at narrow_at rank"), ("basis", c_void_p), ("rate", c_double))


class _Layer(ctypes.Structure):
    _fields_ = (("weight", _Parameter), ("bias", _Parameter), ("relu", c_int64))


class _Job(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        *_fields(c_int64, "depth loss"),
        *_fields(c_void_p, "x y"),
        ("x_is_bytes", c_int64),
        *_fields(c_void_p, "order begins sizes"),
        *_fields(c_int64, "clients steps widest_batch"),
        ("lr", c_void_p),
        *_fields(c_double, "pull weight_decay"),
        *_fields(c_void_p, "start anchor shift"),
        *_fields(c_int64, "start_stride anchor_stride shift_stride"),
        *_fields(c_void_p, "moves loss_sums"),
        ("moves_stride", c_int64),
    )


@cache
def library() -> ctypes.CDLL | None:
    """The compiled code, if the installation built it and this processor can run it."""
    spec = importlib.util.find_spec(f"{__package__}._steps")
    loaded = None if spec is None else ctypes.CDLL(spec.origin)
    return loaded if loaded is not None and loaded.is_supported() else None


@lru_cache(maxsize=2)
def _basis_matrices(subspace: Subspace) -> list[Tensor]:
    return [basis.lift(torch.eye(basis.rank, dtype=torch.float32)).contiguous() for basis in subspace.bases]


class CompiledKernel(Kernel):
    """The few objectives that it cannot take go to the stack kernel that it was made from."""

    name = "compiled"

    def __init__(self, stack: StackKernel, rule: StepRule, examples: Examples, largest_batch: int) -> None:
        network, like = stack.network, next(stack.network.template.parameters())
        self._stack, self._layout = stack, network.layout
        self._layers: list[tuple[str | None, str | None, bool]] = []
        for link in stack.links:
            if link.kind == "linear":
                self._layers.append((link.weight, link.bias, False))
            elif link.kind == "relu" and self._layers:
                self._layers[-1] = (*self._layers[-1][:2], True)
            elif link.kind != "reshape":
                raise Unfit("it has layers other than Linear and ReLU")
        if (loaded := library()) is None:
            raise Unfit("this installation has no compiled code for this processor")
        if not like.is_cpu or like.dtype != torch.float32:
            raise Unfit("the run is not in float32 on the CPU")
        if not rule.plain:
            raise Unfit("the local optimiser is not plain SGD")
        if network.layout.size > MOST_PARAMETERS or largest_batch > LARGEST_BATCH:
            raise Unfit("the model or the batch is too large to stay in the cache")
        if {name for layer in self._layers for name in layer[:2] if name} != set(network.layout.names):
            raise Unfit("some parameters are frozen or unused")
        if type(examples) is not TensorExamples:
            raise Unfit("the rows are not one tensor in memory")
        self._library, self._x, self._y = loaded, examples.x.contiguous(), examples.y.contiguous()
        self._loss = self._checked_loss(type(network.loss), stack.links[-1].shape)

    def _checked_loss(self, kind: type, output_shape: tuple[int, ...]) -> int:
        """C checks no bounds, so the targets must be exactly what it will read."""
        y, width = self._y, int(np.prod(output_shape))
        if kind is CrossEntropy:
            fits = (
                y.dtype == torch.int64 and y.dim() == len(output_shape) == 1 and bool(0 <= y.min() <= y.max() < width)
            )
        else:
            fits = kind in _LOSSES and y.dtype == torch.float32 and y[0].numel() == width
        if not fits or self._x.dtype not in (torch.float32, torch.uint8):
            raise Unfit("the loss is not cross-entropy on one label, mse or bce")
        return _LOSSES.index(kind)

    def capacity(self, batch: int, rows_seen: int, formed: bool) -> Capacity:
        # Clients take turns, so a block need only be small enough for its results to stay in the cache.
        return Capacity(clients_that_fit(4 * self._layout.size * (2 if formed else 1), self._x), step_cost=0)

    def train(self, block: Block) -> Outcome:
        objective, k = block.descent.objective, len(block.work)
        subspace, rule = objective.subspace, block.descent.rule
        too_wide = subspace is not None and any(m > WIDEST_DENSE_BASIS for _, m in subspace.wide.shapes)
        if objective.tolerance is not None or too_wide or (subspace is not None and rule.weight_decay):
            return self._stack.train(block)
        width = self._layout.size if subspace is None else subspace.size
        # NumPy asks for huge pages. A fault for each small one took a quarter of the round.
        moves, loss_sums = torch.from_numpy(np.empty((k, width), np.float32)), torch.empty(k, dtype=torch.float32)
        # These names keep alive all that the job points to.
        bases = None if subspace is None else _basis_matrices(subspace)
        anchor = objective.start if objective.anchor is None else objective.anchor
        given = {"start": objective.start, "anchor": anchor, "shift": objective.shift}
        vectors = {name: vector.float().contiguous() for name, vector in given.items() if vector is not None}
        batches = block.batches
        arrays = {"order": batches.order, "begins": batches.begins, "sizes": batches.sizes, "lr": block.work.lr}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        layers = [
            _Layer(*(self._parameter(name, block, bases) for name in (weight, bias)), relu)
            for weight, bias, relu in self._layers
        ]
        tensors = vectors | {"x": self._x, "y": self._y, "moves": moves, "loss_sums": loss_sums}
        job = _Job(
            layers=(_Layer * len(layers))(*layers),
            depth=len(layers),
            loss=self._loss,
            x_is_bytes=self._x.dtype == torch.uint8,
            clients=k,
            steps=len(batches.sizes),
            widest_batch=int(batches.sizes.max()),
            pull=objective.pull,
            weight_decay=rule.weight_decay,
            moves_stride=width,
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            **{name: array.ctypes.data for name, array in arrays.items()},
            **{f"{name}_stride": vector.shape[1] if vector.dim() == 2 else 0 for name, vector in vectors.items()},
        )
        if self._library.train(ctypes.byref(job)):
            raise MemoryError
        return block.outcome(Moves.of(moves), loss_sums)

    def _parameter(self, name: str | None, block: Block, bases: list[Tensor] | None) -> _Parameter:
        if name is None:
            return _Parameter()
        index, subspace = self._stack.positions[name], block.descent.objective.subspace
        rows, columns = (1, *self._layout.shapes[index])[-2:]
        wide_at = sum(self._layout.sizes[:index])
        parameter = _Parameter(rows, columns, wide_at, wide_at, rate=block.descent.rate(index))
        if subspace is not None and bases is not None:
            parameter.narrow_at = sum(subspace.narrow.sizes[:index])
            parameter.rank, parameter.basis = len(bases[index]), bases[index].data_ptr()
        return parameter
