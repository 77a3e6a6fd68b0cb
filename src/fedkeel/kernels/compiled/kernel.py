"""The Python side of `steps.h`: what it can run, and how a block is handed to it."""

import ctypes
import importlib.util
import math
from functools import cache, lru_cache
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.core.allocation import Recycler
from fedkeel.core.arrays import Ints
from fedkeel.core.moves import Moves
from fedkeel.core.subspace import WIDEST_DENSE_BASIS, Subspace, matrix_shape
from fedkeel.core.training import LocalResult, StepRule
from fedkeel.data.examples import Examples, TensorExamples
from fedkeel.kernels import dropout
from fedkeel.kernels.batches import Batches
from fedkeel.kernels.compiled.fusion import fuse
from fedkeel.kernels.compiled.structs import CLayer, COptimizer, CParameter, Job
from fedkeel.kernels.kernel import Block, Capacity, Kernel, Unsupported, clients_that_fit
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.stack.factored import most_factored_rows
from fedkeel.kernels.stack.kernel import StackKernel
from fedkeel.tasks.losses import BinaryCrossEntropy, CrossEntropy, SquaredError

MOST_PARAMETERS = 1 << 21
MOST_LINEAR_PRODUCTS = 1 << 28
"""Those of a batch's forward pass. Past either of these a client's step leaves the cache, and PyTorch's own matrix
products do better. Its convolutions do not, so a network that is mostly those takes a batch of any size."""

_PRODUCTS_IN_A_BLOCK = 400_000_000
"""Counted in the forward pass. It is some tens of milliseconds of work."""

_MOST_AUGMENTED_NUMBERS = 1 << 26
"""C cannot augment, so a block's batches are made beforehand. This is 256 MiB of them."""
_AUGMENTED_AT_ONCE = 256

_LOSSES = CrossEntropy, SquaredError, BinaryCrossEntropy


@cache
def library() -> ctypes.CDLL | None:
    """The compiled code, if the installation built it and this processor can run it."""
    spec = importlib.util.find_spec(f"{__package__}._steps")
    loaded = None if spec is None else ctypes.CDLL(spec.origin)
    if loaded is None or not loaded.is_supported():
        return None
    # PyTorch's own choice, so that its ATEN_CPU_CAPABILITY=avx2 also holds this code to AVX2.
    loaded.train = loaded.train_16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else loaded.train_8  # type: ignore[attr-defined]
    return loaded


def usable_library(like: Tensor) -> ctypes.CDLL:
    if (loaded := library()) is None:
        raise Unsupported("this installation has no compiled code for this processor")
    if not like.is_cpu or like.dtype != torch.float32:
        raise Unsupported("the run is not in float32 on the CPU")
    return loaded


@lru_cache(maxsize=2)
def _basis_matrices(subspace: Subspace) -> list[Tensor]:
    return [basis.lift(torch.eye(basis.rank, dtype=torch.float32)).contiguous() for basis in subspace.bases]


def _checked_loss(kind: type, output_shape: tuple[int, ...], examples: TensorExamples) -> int:
    """The loss's number in C. C checks no bounds, so the targets must be exactly what it will read."""
    y = examples.y
    width = math.prod(output_shape)
    if kind is CrossEntropy:
        fits = y.dtype == torch.int64 and y.dim() == len(output_shape) == 1 and bool(0 <= y.min() <= y.max() < width)
    else:
        fits = kind in _LOSSES and y.dtype == torch.float32 and y[0].numel() == width
    if not fits or examples.x.dtype not in (torch.float32, torch.uint8):
        raise Unsupported("the loss is not cross-entropy on one label, mse or bce")
    return _LOSSES.index(kind)


def _in_memory(batches: Batches) -> tuple[TensorExamples, Ints, Ints]:
    """Rows that C can read as they are, and the `order` and `begins` of the batches among them."""
    examples = batches.examples
    assert isinstance(examples, TensorExamples)
    if not examples.random:
        return examples, batches.order, batches.begins
    rows, keys, begins = batches.each_row()
    x = torch.empty(len(rows), *examples.x.shape[1:], dtype=torch.float32)
    for first in range(0, len(rows), _AUGMENTED_AT_ONCE):
        some = slice(first, first + _AUGMENTED_AT_ONCE)
        x[some] = examples.take(rows[some], keys[some])[0]
    return TensorExamples(x, examples.y[rows]), np.arange(len(rows)), begins


def _kept_moments(descent: Descent) -> list[list[Tensor]]:
    """For each parameter, the state of the optimiser that outlives this descent. C holds any other by itself."""
    if descent.objective.moments is None:
        return []
    return [descent.moments(index, start) for index, start in enumerate(descent.starts)]


def _describe_descent(
    parameter: CParameter, index: int, descent: Descent, bases: list[Tensor] | None, moments: list[list[Tensor]]
) -> None:
    """Fill in the fields of a parameter that may differ from one descent to the next."""
    parameter.trains = descent.trains(index)
    parameter.rate = descent.rate(index)
    parameter.pull = descent.pull(index)
    if (subspace := descent.objective.subspace) is not None and bases is not None:
        parameter.narrow_at = sum(subspace.narrow.sizes[:index])
        parameter.rank, parameter.basis = len(bases[index]), bases[index].data_ptr()
    for field, moment in zip(("first", "second", "count"), moments[index] if moments else (), strict=False):
        setattr(parameter, field, moment.data_ptr())


class CompiledKernel(Kernel):
    """Takes all of a block's steps in C. The few objectives that it cannot take go to the stack kernel."""

    name = "compiled"
    needs_lock = False

    def __init__(self, stack: StackKernel, rule: StepRule, examples: Examples, largest_batch: int) -> None:
        network = stack.network
        self._stack = stack
        self._layout = network.layout
        self._layers = fuse(stack.chain, stack.input_shape)
        self._weights = [node.weights for node in stack.chain if node.weights]
        self._like = next(network.template.parameters())
        self._library = usable_library(self._like)
        if {name for names in self._weights for name in names.values()} != set(network.layout.names):
            raise Unsupported("some parameters are frozen or unused")
        if not isinstance(examples, TensorExamples):
            raise Unsupported("the rows are not one tensor in memory")
        sizes = dict(zip(self._layout.names, self._layout.sizes, strict=True))
        uses = [math.prod(layer.geometry.convolved) or 1 for layer in self._layers]
        products = [sizes[names["weight"]] * each for names, each in zip(self._weights, uses, strict=True)]
        self._products = sum(products)
        linear = sum(each for each, layer in zip(products, self._layers, strict=True) if not layer.geometry.channels)
        batch_is_too_large = 2 * linear > self._products and linear * largest_batch > MOST_LINEAR_PRODUCTS
        if network.layout.size > MOST_PARAMETERS or batch_is_too_large:
            raise Unsupported("the model or the batch is too large to stay in the cache")
        positions, starts = stack.positions, [0, *accumulate(self._layout.sizes)]
        for layer, names in zip(self._layers, self._weights, strict=True):
            for role, name in names.items():
                at = starts[positions[name]]
                setattr(layer, role, CParameter(*matrix_shape(self._layout.shapes[positions[name]]), at, at))
        self._inputs = math.prod(stack.input_shape)
        self._recycler = Recycler()
        self._loss = _checked_loss(type(network.loss), stack.chain[-1].shape, examples)

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        # Clients take turns, so a block need only keep its results in the cache, and leave work for other cores.
        # Results that are only summed are read twice at most, so half of them may leave it. Smaller blocks would keep
        # an algorithm's own rows there too, but the Python around each block costs more than that saves.
        in_cache = clients_that_fit(4 * self._layout.size * (1.5 if dense_rows else 0.5), self._like)
        return Capacity(max(1, min(in_cache, _PRODUCTS_IN_A_BLOCK // (rows_seen * self._products))), step_cost=0)

    def train(self, block: Block) -> LocalResult:
        objective = block.descent.objective
        k = len(block.work)
        subspace, rule = objective.subspace, block.descent.rule
        too_wide = subspace is not None and any(m > WIDEST_DENSE_BASIS for _, m in subspace.wide.shapes)
        decays_in_subspace = subspace is not None and (rule.weight_decay or rule.decoupled_decay)
        if objective.tolerance is not None or too_wide or decays_in_subspace:
            return self._stack.train(block)
        batches = block.batches
        if batches.examples.random and batches.sizes.sum() * self._inputs > _MOST_AUGMENTED_NUMBERS:
            return self._stack.train(block)
        width = self._layout.size if subspace is None else subspace.size
        moves = self._recycler.empty((k, width), torch.float32)
        norms = torch.empty(k, dtype=torch.float32)
        loss_sums = torch.empty(k, dtype=torch.float32)
        # These names keep alive all that the job points to.
        bases = None if subspace is None else _basis_matrices(subspace)
        given = {"start": objective.start, "anchor": objective.anchor, "shift": objective.shift}
        vectors = {name: vector.float().contiguous() for name, vector in given.items() if vector is not None}
        vectors.setdefault("anchor", vectors["start"])
        kept = _kept_moments(block.descent)
        moments = [[moment.contiguous() for moment in each] for each in kept]
        examples, order, begins = _in_memory(batches)
        arrays = {"order": order, "begins": begins, "sizes": batches.sizes, "lr": block.work.lr}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        generators = self._dropout_generators(block)
        layers = (CLayer * len(self._layers))(*self._layers)
        for layer, names in zip(layers, self._weights, strict=True):
            for role, name in names.items():
                _describe_descent(getattr(layer, role), self._stack.positions[name], block.descent, bases, moments)
        for position, states in generators.items():
            layers[position].generators = states.ctypes.data
        tensors = vectors | {
            "x": examples.x.contiguous(),
            "y": examples.y.contiguous(),
            "moves": moves,
            "norms": norms,
            "loss_sums": loss_sums,
        }
        job = Job(
            layers=layers,
            depth=len(layers),
            loss=self._loss,
            x_is_bytes=examples.x.dtype == torch.uint8,
            ordered_rows=len(order),
            clients=k,
            steps=len(batches.sizes),
            widest_batch=int(batches.sizes.max()),
            most_factored_rows=self._most_factored_rows(block),
            optimizer=COptimizer.of(rule),
            clip=rule.clip or 0,
            weight_decay=rule.weight_decay,
            moves_stride=width,
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            **{name: array.ctypes.data for name, array in arrays.items()},
            **{f"{name}_stride": vector.shape[1] if vector.dim() == 2 else 0 for name, vector in vectors.items()},
        )
        if self._library.train(ctypes.byref(job)):
            raise MemoryError
        for moment, changed in zip(chain(*kept), chain(*moments), strict=True):
            moment.copy_(changed)
        return block.outcome(Moves.with_norms(moves, norms), loss_sums)

    def _dropout_generators(self, block: Block) -> dict[int, NDArray[np.uint64]]:
        """By the position of each layer that has dropout, the states that its masks come from, `[steps, k, 4]`."""
        found: dict[int, NDArray[np.uint64]] = {}
        for call, position in enumerate(i for i, layer in enumerate(self._layers) if layer.dropout):
            generators = [dropout.generators(block.work.keys, step, call) for step in range(len(block.batches.sizes))]
            found[position] = np.array(
                [[each.state["state"]["state"] for each in row] for row in generators], np.uint64
            )
        return found

    def _most_factored_rows(self, block: Block) -> int:
        descent, first = block.descent, self._layers[0]
        is_linear = descent.rule.plain and not descent.rule.decoupled_decay
        trains = descent.trains(self._stack.positions[self._weights[0]["weight"]])
        if first.geometry.channels or descent.objective.subspace or not (is_linear and trains):
            return 0
        most_seen = int(block.batches.sizes.sum(0).max())
        return min(most_seen, most_factored_rows((first.outputs, first.inputs)))
