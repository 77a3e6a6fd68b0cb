"""Batches that are one tensor, or dicts and tuples of tensors, nested to any depth. Each has its rows first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Tree = Any


def tensors(tree: Tree) -> list[Tensor]:
    # One tensor is the usual case, and walking a tree would show in the time of a small step.
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def apply(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """The same tree, with `function` of each tensor in its place."""
    return function(tree) if isinstance(tree, Tensor) else pytree.tree_map_only(Tensor, function, tree)


def count_rows(tree: Tree) -> int:
    return len(tensors(tree)[0])


def count_numbers(tree: Tree) -> int:
    return sum(tensor.numel() for tensor in tensors(tree))


def device(tree: Tree) -> torch.device:
    return tensors(tree)[0].device


def row_shapes(tree: Tree) -> Any:
    """The same tree with a list for each tensor: the shape of one row."""
    return pytree.tree_map_only(Tensor, lambda tensor: list(tensor.shape[1:]), tree)


def clone(tree: Tree) -> Tree:
    return apply(torch.clone, tree)


def select(tree: Tree, rows: Tensor | slice | int) -> Tree:
    return apply(lambda tensor: tensor[rows], tree)


def cast(tree: Tree, dtype: torch.dtype, device: torch.device) -> Tree:
    """The tree in this type and on this device. Among several tensors, integers are tokens or masks and stay so."""
    if isinstance(tree, Tensor):
        return tree.to(dtype).to(device)
    return apply(lambda tensor: (tensor.to(dtype) if tensor.is_floating_point() else tensor).to(device), tree)


def finite_rows(tree: Tree) -> Tensor:
    """For each row, whether all its numbers are finite."""
    return torch.stack([tensor.reshape(len(tensor), -1).isfinite().all(1) for tensor in tensors(tree)]).all(0)
