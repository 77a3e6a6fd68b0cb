"""Batches that are one tensor, or dicts and tuples of tensors, nested to any depth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from fedkeel.core.arrays import Ints

Tree = Any


@dataclass(frozen=True, eq=False)
class BatchInputs:
    """A batch's inputs, unless they are one plain tensor.

    Its tensors need not have their rows first, as those of a packed sequence do not. So it is never sliced or joined.

    Attributes:
        content: What the module gets: as its one argument, or with `keywords` as its keyword arguments.
        again: Makes the inputs and targets of the rows at these positions of the batch, as a new batch.
    """

    content: Tree
    rows: int
    device: torch.device
    keywords: bool
    again: Callable[[Ints], tuple[Tree, Tree]]


class Fields(dict[str, Any]):
    """Stands for a mapping that is no dict, such as a tokenizer's, whose entries are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


pytree.register_pytree_node(
    BatchInputs,
    lambda inputs: ([inputs.content], (inputs.rows, inputs.device, inputs.keywords, inputs.again)),
    lambda parts, facts: BatchInputs(next(iter(parts)), *facts),
)
pytree.register_pytree_node(
    Fields,
    lambda fields: ([*fields.values()], [*fields]),
    lambda parts, names: Fields(zip(names, parts, strict=True)),
    flatten_with_keys_fn=lambda fields: ([(pytree.MappingKey(name), fields[name]) for name in fields], [*fields]),
)


def tensors(tree: Tree) -> list[Tensor]:
    # One tensor is the usual case, and walking a tree would show in the time of a small step.
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def apply(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """The same tree, with `function` of each tensor in its place."""
    return function(tree) if isinstance(tree, Tensor) else pytree.tree_map_only(Tensor, function, tree)


def count_rows(tree: Tree) -> int:
    return tree.rows if isinstance(tree, BatchInputs) else len(tensors(tree)[0])


def count_numbers(tree: Tree) -> int:
    return sum(tensor.numel() for tensor in tensors(tree))


def device(tree: Tree) -> torch.device:
    return tree.device if isinstance(tree, BatchInputs) else tensors(tree)[0].device


def row_shapes(tree: Tree) -> Any:
    """The same tree with a list for each tensor: the shape of one row."""
    return pytree.tree_map_only(Tensor, lambda tensor: list(tensor.shape[1:]), tree)


def described(tree: Tree) -> str:
    """Its structure, with each tensor's type and whole shape, for a message."""

    def word(leaf: Any) -> str:
        is_tensor = isinstance(leaf, Tensor)
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}" if is_tensor else type(leaf).__name__

    content = tree.content if isinstance(tree, BatchInputs) else tree
    return str(pytree.tree_map(word, content, is_leaf=is_packed)).replace("'", "")


def clone(tree: Tree) -> Tree:
    return apply(torch.clone, tree)


def select(tree: Tree, rows: Tensor | slice | int) -> Tree:
    """Of tensors that all have their rows first."""
    return apply(lambda tensor: tensor[rows], tree)


def rows_of(batch: tuple[Tree, Tree], positions: Tensor) -> tuple[Tree, Tree]:
    """The inputs and targets of some of a batch's rows. Inputs that are made again may come with fewer rows."""
    x, y = batch
    if isinstance(x, BatchInputs):
        return x.again(positions.cpu().numpy())
    return select(x, positions), select(y, positions)


def is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def cast(tree: Tree, dtype: torch.dtype, device: torch.device) -> Tree:
    """The tree in this type and on this device. Among several tensors, integers are tokens or masks and stay so."""
    return tree.to(dtype).to(device) if isinstance(tree, Tensor) else cast_floats(tree, dtype, device)


def cast_floats(tree: Tree, dtype: torch.dtype, device: torch.device) -> Tree:
    """As `cast`, but integers always stay so. Other objects that can move, such as graphs, are moved."""
    if isinstance(tree, BatchInputs):
        return replace(tree, content=cast_floats(tree.content, dtype, device), device=device)

    def placed(leaf: Any) -> Any:
        values = leaf.data if is_packed(leaf) else leaf
        if isinstance(values, Tensor) and values.is_floating_point():
            leaf = leaf.to(dtype=dtype)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return pytree.tree_map(placed, tree, is_leaf=is_packed)


def is_finite(tree: Tree) -> bool:
    return all(part.isfinite().all() for part in tensors(tree))


def finite_rows(tree: Tree) -> Tensor:
    """For each row, whether all its numbers are finite. Inputs that cannot be sliced get one answer for all."""
    if isinstance(tree, BatchInputs):
        return torch.full((tree.rows,), is_finite(tree), device=tree.device)
    return torch.stack([tensor.reshape(len(tensor), -1).isfinite().all(1) for tensor in tensors(tree)]).all(0)
